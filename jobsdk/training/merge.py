"""Merge the adapter into the original weights, never into their 4-bit copy."""

from pathlib import Path

from peft import PeftModel
from transformers import AutoModelForCausalLM, GenerationConfig

from jobsdk.data.encoding import load_tokenizer
from jobsdk.job import Job
from jobsdk.planning.recipe import Setup
from jobsdk.runtime.layout import Layout
from jobsdk.runtime.workers import be_worker


def merge(job: Job, layout: Layout, folder: Path, _: Setup) -> None:
    base = AutoModelForCausalLM.from_pretrained(
        folder, dtype="auto", trust_remote_code=job.trust_remote_code
    )
    adapted = PeftModel.from_pretrained(base, layout.adapter, torch_device="cpu")
    model = adapted.merge_and_unload(safe_merge=True)
    model.generation_config = GenerationConfig.from_pretrained(layout.adapter)
    model.save_pretrained(layout.staged_model, max_shard_size="5GB")
    load_tokenizer(layout.adapter, job.trust_remote_code).save_pretrained(layout.staged_model)


if __name__ == "__main__":
    be_worker(merge)
