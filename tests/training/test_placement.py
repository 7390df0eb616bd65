"""Several ranks, and the try of the worst batch."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import jobsdk
from shell import output_of

# On the second rank alone, more than one row at once does not fit, as on a GPU that is shared.
SHORT_OF_MEMORY = """
import os
if "RANK" in os.environ:
    import torch
    from jobsdk.training import probe
    probe.can_run_out = lambda _: True
    def refuse(module, arguments):
        if isinstance(module, torch.nn.Embedding) and arguments[0].numel() > 40:
            raise torch.OutOfMemoryError
    if os.environ["RANK"] == "1":
        torch.nn.modules.module.register_module_forward_pre_hook(refuse)
"""


def same_metrics(*runs):
    for run in runs:
        run.wait()
    for one, two in zip(*(run.metrics() for run in runs), strict=True):
        for name in ("loss", "grad_norm", "eval_loss", "tokens"):
            assert one.get(name, 0) == pytest.approx(two.get(name, 0), rel=1e-4)


@pytest.fixture
def job(job, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    arguments = {"bf16": False}
    return job | {"max_steps": 4, "batch_size": 4, "eval_share": 0.11, "trainer_args": arguments}


@pytest.mark.parametrize(("family", "method"), [("falcon", "qlora"), ("mixtral", "full")])
def test_fsdp_trains_like_one_process_and_gives_the_same_files(model, job, family, method):
    job |= {"model": model(family), "method": method}
    runs = [jobsdk.launch(**job), jobsdk.launch(**job, processes=2, placement="fsdp")]
    same_metrics(*runs)
    assert "placement fsdp" in runs[1].logs()
    for folder in ("model", "checkpoints/checkpoint-4"):
        one, two = (load_file(*output_of(run).glob(f"{folder}/*.safetensors")) for run in runs)
        torch.testing.assert_close(one, two, atol=1e-4, rtol=0)


def test_one_rank_out_of_memory_lowers_the_micro_batch_of_all_and_keeps_the_step(job):
    Path("sitecustomize.py").write_text(SHORT_OF_MEMORY)
    short = jobsdk.launch(**job, processes=2, environment={"PYTHONPATH": str(Path.cwd())})
    same_metrics(jobsdk.launch(**job), short)
    assert "do not fit in memory, so the micro-batch is 1. batch_size stays 4." in short.logs()
