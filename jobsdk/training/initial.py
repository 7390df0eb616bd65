"""Random weights for pre-training, written once so that the ranks load them like any others."""

import shutil
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, set_seed

from jobsdk.job import Job
from jobsdk.layout import Layout
from jobsdk.planning.model import find_model
from jobsdk.planning.recipe import Setup


def write_initial(job: Job, layout: Layout, folder: Path, _: Setup) -> None:
    trusted = {"trust_remote_code": job.trust_remote_code}
    config = AutoConfig.from_pretrained(folder, **trusted)
    shutil.rmtree(layout.initial_model, ignore_errors=True)
    for name in find_model(job.replace(model=folder, revision=None)).small_files:
        (layout.initial_model / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, layout.initial_model / name)
    set_seed(job.seed)
    model = AutoModelForCausalLM.from_config(config, dtype=config.dtype or torch.float32, **trusted)
    model.save_pretrained(layout.initial_model, max_shard_size="2GB")
