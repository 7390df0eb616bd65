"""The lines of Python that load a run's model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jobsdk.keys import on_s3
from jobsdk.report.findings import Findings

_CHAT = """chat = [{"role": "user", "content": "Hello!"}]
print(model(chat, max_new_tokens=100)[0]["generated_text"][-1]["content"])"""
_TEXT = 'print(model("Once upon a time", max_new_tokens=100)[0]["generated_text"])'
_CLASSIFY = 'print(model("Maria flew from Lisbon to Oslo."))'
# By task: the pipeline, its further arguments, and a first use.
_USES = {
    "token_classification": ("token-classification", ', aggregation_strategy="first"', _CLASSIFY),
    "text_classification": ("text-classification", "", _CLASSIFY),
    "sft": ("text-generation", "", _CHAT),
    "dpo": ("text-generation", "", _CHAT),
}


def loading_lines(found: Findings) -> str:
    job, status = found.job, found.status
    imports, lines = [], []
    if status.backend == "sagemaker":
        imports = ["import jobsdk"]
        lines.append(f"folder = str(jobsdk.attach({status.run!r}, {job['region']!r}).download())")
    else:
        lines.append(f"folder = {str(Path(status.output, 'model'))!r}")
    if job.get("script"):
        return "\n".join([*imports, *lines, "# It holds what your script saved in SM_MODEL_DIR."])
    task = found.history.task or job.get("task") or "text"
    kind, options, use = _USES.get(task, ("text-generation", "", _TEXT))
    options += ", trust_remote_code=True" * bool(job.get("trust_remote_code"))
    imports.append("from transformers import pipeline")
    if _is_adapter(job) and on_s3(job["model"]):
        lines.append(f"base = 'base'  # your own copy of {job['model']!r}")
        lines.append(f'model = pipeline("{kind}", model=base, tokenizer=folder{options})')
        lines.append("model.model.load_adapter(folder)")
    else:
        needs = "  # an adapter, so it needs peft" * _is_adapter(job)
        lines.append(f'model = pipeline("{kind}", model=folder{options}){needs}')
    return "\n".join([*imports, "", *lines, use])


def _is_adapter(job: Mapping[str, Any]) -> bool:
    return job.get("method") in ("lora", "qlora") and not job.get("merge")
