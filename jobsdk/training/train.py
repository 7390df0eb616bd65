"""One rank of training, from the store to a saved model."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from accelerate import PartialState
from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerBase

from jobsdk.data.encoding import load_tokenizer
from jobsdk.data.folder import Folder
from jobsdk.data.manifest import Manifest
from jobsdk.data.store import Store
from jobsdk.errors import InputError, JobsdkError
from jobsdk.job import Job
from jobsdk.keys import CLASSIFIERS, OWN_SHAPE_TASKS
from jobsdk.layout import Layout
from jobsdk.planning.recipe import Setup, count, takes_shortcuts
from jobsdk.planning.schedule import make_schedule, worth_packing
from jobsdk.progress import note
from jobsdk.runtime import checkpoints, deadline
from jobsdk.runtime.checkpoints import CheckpointManifest, RunState
from jobsdk.runtime.outcome import Ending
from jobsdk.runtime.usage import report_worker
from jobsdk.training import adapters, hardware
from jobsdk.training.arguments import compute_dtype, make_config
from jobsdk.training.compiling import compile_parts
from jobsdk.training.isolation import keeps_documents_apart
from jobsdk.training.loading import add_adapters, load_model
from jobsdk.training.probe import settle
from jobsdk.training.reporting import Reporting, last_line
from jobsdk.training.saving import Saver, from_first_rank, on_every_host
from jobsdk.training.sharding import ShardedTrainer, shard
from jobsdk.training.supervisor import Supervisor, WentBack
from jobsdk.training.trainer import EvaluationCutShort, StoreTrainer

_TIMEOUT_SECONDS = 1800  # the trainer's own
_TRAINERS: dict[Any, str] = {
    "dpo": "jobsdk.training.dpo:PreferenceTrainer",
    **dict.fromkeys(CLASSIFIERS, "jobsdk.training.classifier:ClassifierTrainer"),
}


@dataclass(frozen=True)
class Training:
    trainer: StoreTrainer
    supervisor: Supervisor
    saver: Saver
    checkpoint: str | None
    """To go on from."""


def train(job: Job, layout: Layout, folder: Path, setup: Setup) -> Ending:
    work = build_trainer(job, layout, folder, setup)
    trainer, ending = work.trainer, Ending.DONE
    try:
        trainer.train(resume_from_checkpoint=work.checkpoint)
    except WentBack:
        ending = Ending.AGAIN
    except EvaluationCutShort:  # that which a checkpoint still owed
        pass
    finally:
        report_worker(layout, gpu=hardware.peak_gpu_bytes(), checkpoints=work.saver.peak_bytes)
    trainer.accelerator.wait_for_everyone()
    if work.supervisor.out_of_time:
        raise JobsdkError(deadline.REACHED)
    if work.supervisor.stopped:
        ending = Ending.STOPPED
    if ending is Ending.DONE:
        best = trainer.state.best_global_step if trainer.args.load_best_model_at_end else None
        if from_first_rank(best in checkpoints.steps_in(layout)):
            trainer.load_best(on_every_host(trainer, layout, best or 0))
        _save(work, job, folder, layout.adapter if job.merge else layout.staged_model)
    trainer.accelerator.end_training()
    return ending


def build_trainer(job: Job, layout: Layout, folder: Path, setup: Setup) -> Training:
    dtype, devices = compute_dtype(job), hardware.devices(len(setup.layers))
    device, sharded = devices[0], setup.placement == "fsdp"
    if device.type == "cuda":
        torch.cuda.set_device(device)  # or every rank would take memory on the first GPU too
    store = Folder(layout.store, job.region)
    manifest = Manifest.of(store)
    model = load_model(job, folder, dtype, devices, setup, manifest.labels)
    if job.method != "full":
        model = add_adapters(model, job)
    if sharded:
        timeout = timedelta(seconds=count(job, "ddp_timeout") or _TIMEOUT_SECONDS)
        PartialState(cpu=device.type == "cpu", timeout=timeout)  # it starts the process group
        shard(model, job, dtype, device)
    adapters.fuse(model, dtype)
    with suppress(torch.OutOfMemoryError):  # then the try of the worst batch goes without
        adapters.keep_dequantised(model, keep=setup.dequantised)
    tokenizer = load_tokenizer(folder, job)
    is_language = job.task not in OWN_SHAPE_TASKS
    apart = is_language and keeps_documents_apart(model)
    packed = _should_pack(job, model, manifest.splits["train"].rows, apart=apart)
    by_row = packed or not is_language
    rows = Store(store, "train", job.seed, packed=by_row)
    held_out = Store(store, "eval", 0, packed=by_row) if "eval" in manifest.splits else None
    _adopt_format(model, tokenizer, manifest)

    schedule = make_schedule(job, len(rows))
    config = make_config(job, schedule, layout, evaluate=held_out is not None)
    kind: Any = resolve_name(_TRAINERS.get(job.task, "jobsdk.training.sft:LanguageTrainer"))
    kind = type(kind.__name__, (ShardedTrainer, kind), {}) if sharded else kind
    trainer = kind(job, model, tokenizer, config, rows, held_out)
    if takes_shortcuts(job):
        trainer.take_shortcuts(dtype, keeps_documents_apart=apart)
    if setup.compiled:
        compile_parts(model, dtype)
    longest = max(split.longest_document for split in manifest.splits.values())
    full_row = min(manifest.max_length, rows.split.tokens)
    setup = settle(trainer, job, setup, max(longest, full_row * packed))
    start, rollbacks = from_first_rank(
        trainer.is_world_process_zero() and checkpoints.starting_point(layout)
    )
    run = _state_at(start, layout, packed=by_row, steps=schedule.steps) if start else RunState()
    run.rollbacks = rollbacks
    trainer.train_dataset.skip(rollbacks)
    supervisor = Supervisor(trainer, job, layout, run)
    saver = Saver(trainer, job, layout, run, start.step if start else 0)
    trainer.save_with = saver.save
    trainer.add_callback(supervisor)  # first, since Reporting follows what it decides
    trainer.add_callback(Reporting(run, layout.metrics, len(rows) / job.batch_size))
    note(
        f"{schedule.steps:,} steps of {job.batch_size} {'packed' if packed else 'unpacked'} rows "
        f"({schedule.steps * job.batch_size / len(rows):.2f} epochs), on {device.type} in "
        f"{str(dtype).removeprefix('torch.')}: placement {setup.placement}, micro-batch "
        f"{setup.micro_batch}, {setup.recomputed:.0%} of the layers recomputed."
    )
    return Training(
        trainer, supervisor, saver, start and on_every_host(trainer, layout, start.step)
    )


def _state_at(start: CheckpointManifest, layout: Layout, *, packed: bool, steps: int) -> RunState:
    name = f"checkpoint-{start.step}"
    if start.step > steps:
        raise InputError(f"{name} is past the job's {steps} steps. Raise max_steps or epochs.")
    if start.packed != packed:
        raise InputError(f"{name} was trained with packing={start.packed}. Set that.")
    if "optimizer.pt" not in start.files:
        note(f"{name} has no optimiser state, so the run will differ from an unbroken one.")
    if start.state:
        return start.state
    line = last_line(layout.metrics) if layout.metrics.exists() else {}  # as release 0.1 kept it
    return RunState(
        tokens=int(line.get("tokens", 0)), seconds=line.get("seconds", 0), logged_step=start.step
    )


def _should_pack(job: Job, model: PreTrainedModel, packed_rows: int, *, apart: bool) -> bool:
    if not worth_packing(job, packed_rows):
        return False
    if apart:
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
    if manifest.labels:
        model.config.pad_token_id = tokenizer.pad_token_id = manifest.stop_token_id
        tokenizer.model_max_length = manifest.max_length  # for a pipeline that truncates
        model.config.problem_type = "single_label_classification"
        return
    tokenizer.chat_template = manifest.chat_template or tokenizer.chat_template
    stops = model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else stops or []
    if manifest.stop_token_id not in stops:
        model.generation_config.eos_token_id = [*stops, manifest.stop_token_id]


def _save(work: Training, job: Job, base: Path, destination: Path) -> None:
    trainer = work.trainer
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    stored = AutoConfig.from_pretrained(base, trust_remote_code=job.trust_remote_code)
    dtype = stored.dtype or torch.float32
    gathered = trainer.whole_weights(dtype)
    if not trainer.is_world_process_zero():
        return
    work.saver.make_room(destination.parent, dtype.itemsize if trainer.full else 4, "the result")
    if job.method == "full":
        if not gathered:
            model.to(dtype)
        model.config.use_cache = True  # the trainer turned it off
        model.save_pretrained(destination, state_dict=gathered)
        model.config.dtype = dtype
        model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
        model.config.save_pretrained(destination)  # it had noted those of the sharded model
    else:
        # The default asks the Hub whether the vocabulary was resized. It never is.
        model.save_pretrained(destination, save_embedding_layers=False)
        model.generation_config.save_pretrained(destination)
    trainer.processing_class.save_pretrained(destination)
