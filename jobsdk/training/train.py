"""One rank of training, from the store to a saved model."""

import os
from pathlib import Path

import torch
from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerBase

from jobsdk.data.encoding import load_tokenizer
from jobsdk.data.store import Manifest, open_store
from jobsdk.job import Job
from jobsdk.planning.schedule import make_schedule, worth_packing
from jobsdk.progress import note
from jobsdk.runtime import restore
from jobsdk.runtime.layout import Layout
from jobsdk.runtime.outcome import Stopped
from jobsdk.runtime.workers import be_worker
from jobsdk.training import hardware
from jobsdk.training.arguments import compute_dtype, make_config
from jobsdk.training.checkpoints import Checkpoints
from jobsdk.training.isolation import keeps_documents_apart
from jobsdk.training.loading import load_model
from jobsdk.training.reporting import Reporting
from jobsdk.training.trainer import StoreTrainer


def train(job: Job, layout: Layout, folder: Path) -> None:
    trainer, checkpoints = build_trainer(job, layout, folder)
    trainer.train(resume_from_checkpoint=restore.newest_checkpoint(layout))
    if checkpoints.stopped:
        raise Stopped
    if trainer.is_world_process_zero():
        _save(trainer, job, folder, layout.adapter if job.merge else layout.staged_model)
    trainer.accelerator.end_training()


def build_trainer(job: Job, layout: Layout, folder: Path) -> tuple[StoreTrainer, Checkpoints]:
    dtype, device = compute_dtype(job), hardware.device()
    if device.type == "cuda":
        torch.cuda.set_device(device)  # or every rank would take memory on the first GPU too
    model = load_model(job, folder, dtype, device)
    tokenizer = load_tokenizer(folder, job.trust_remote_code)
    packed = _should_pack(job, model, len(open_store(layout.store)))
    rows = open_store(layout.store, job.seed, packed=packed)
    held_out = None
    if "eval" in rows.manifest.splits:
        held_out = open_store(layout.store, split="eval", packed=packed)
    _adopt_format(model, tokenizer, rows.manifest)

    longest = rows.manifest.max_length if packed else rows.split.longest_document
    schedule = make_schedule(job, len(rows), longest, int(os.environ.get("WORLD_SIZE", 1)))
    config = make_config(job, schedule, layout, evaluate=held_out is not None)
    trainer = StoreTrainer(job, model, tokenizer, config, rows, held_out)
    checkpoints = Checkpoints(trainer, job, rows, layout)
    trainer.add_callback(checkpoints)  # first, since Reporting follows what it decides
    trainer.add_callback(Reporting(trainer, layout.metrics, len(rows) / job.batch_size))
    note(
        f"{schedule.steps:,} steps of {job.batch_size} {'packed' if packed else 'unpacked'} rows "
        f"({schedule.steps * job.batch_size / len(rows):.2f} epochs), on {device.type} in "
        f"{str(dtype).removeprefix('torch.')}."
    )
    return trainer, checkpoints


def _should_pack(job: Job, model: PreTrainedModel, packed_rows: int) -> bool:
    if not worth_packing(job, packed_rows):
        return False
    if keeps_documents_apart(model):
        return True
    note(
        f"Rows are not packed: in this {model.config.model_type} model, documents that share a "
        "row would see each other."
    )
    return False


def _adopt_format(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, manifest: Manifest
) -> None:
    """Make the result prompt and stop as it was trained to."""
    tokenizer.chat_template = manifest.chat_template or tokenizer.chat_template
    stops = model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else stops or []
    if manifest.stop_token_id not in stops:
        model.generation_config.eos_token_id = [*stops, manifest.stop_token_id]


def _save(trainer: StoreTrainer, job: Job, base: Path, destination: Path) -> None:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if job.method == "full":
        stored = AutoConfig.from_pretrained(base, trust_remote_code=job.trust_remote_code)
        model.to(stored.dtype or torch.float32)
        model.config.use_cache = True  # the trainer turned it off
        model.save_pretrained(destination)
    else:
        # The default asks the Hub whether the vocabulary was resized. It never is.
        model.save_pretrained(destination, save_embedding_layers=False)
        model.generation_config.save_pretrained(destination)
    trainer.processing_class.save_pretrained(destination)


if __name__ == "__main__":
    be_worker(train)
