"""Checkpoints in the workers: room for one, its seal, rotation, and its way to other hosts."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from jobsdk.folders import size_of
from jobsdk.job import Job
from jobsdk.layout import Layout
from jobsdk.planning.disk import checkpoint_limit
from jobsdk.planning.recipe import optimiser_bytes
from jobsdk.runtime import checkpoints, health, space
from jobsdk.runtime.checkpoints import RunState
from jobsdk.runtime.hosts import Hosts
from jobsdk.training.trainer import StoreTrainer

_SENT_AT_ONCE = 2**26


class Saver:
    def __init__(
        self, trainer: StoreTrainer, job: Job, layout: Layout, run: RunState, step: int
    ) -> None:
        self._saved_step = step
        self._trainer, self._job, self._layout, self._run = trainer, job, layout, run
        self._trained = sum(p.numel() for p in trainer.model.parameters() if p.requires_grad)
        self._extras = space.small_files(trainer.model, trainer.processing_class)
        self.peak_bytes = 0
        """The most that the checkpoints have taken of the disk."""

    def save(self, write: Callable[[], None]) -> None:
        """All ranks call it, and `write` is the trainer's own saving."""
        trainer, layout, step = self._trainer, self._layout, self._trainer.state.global_step
        if step == self._saved_step:  # nothing has changed, and it may be the only good one
            return
        self._saved_step = step
        if not trainer.is_world_process_zero():
            write()
            return
        each = 4 + optimiser_bytes(self._job) * (not trainer.args.save_only_model)
        metrics = layout.metrics.stat().st_size if layout.metrics.exists() else 0
        self.make_room(layout.checkpoints, each, f"checkpoint-{step}", metrics)
        try:
            write()
            store = trainer.train_dataset.store
            checkpoints.seal(
                layout, step, self._job, store.manifest.fingerprint, self._run, packed=store.packed
            )
        except Exception:
            checkpoints.remove(layout, [step])
            raise
        self.peak_bytes = max(self.peak_bytes, size_of(layout.checkpoints))
        if limit := checkpoint_limit(self._job):
            checkpoints.remove(layout, self._by_worth()[max(limit, 2 * self._is_suspect) :])

    def make_room(self, folder: Path, bytes_each: float, what: str, more: int = 0) -> None:
        """For so many bytes of each trained weight."""
        spare = checkpoints.spare(
            self._layout, self._by_worth(), self._trainer.state.best_global_step
        )
        space.make_room(folder, int(bytes_each * self._trained) + self._extras + more, what, spare)

    @property
    def _is_suspect(self) -> bool:
        return bool(health.high_steps(self._run.losses))

    def _by_worth(self) -> list[int]:
        """The newest, the best, and while the loss is high the last from before it rose."""
        steps, state = checkpoints.steps_in(self._layout), self._trainer.state
        high = health.high_steps(self._run.losses)
        healthy = [step for step in steps if high and step < state.global_step - high][:1]
        best = [state.best_global_step] if self._trainer.args.load_best_model_at_end else []
        return [
            step for step in dict.fromkeys([*steps[:1], *best, *healthy, *steps]) if step in steps
        ]


def from_first_rank(value: Any) -> Any:
    if distributed.is_initialized():
        distributed.broadcast_object_list(box := [value])
        return box[0]
    return value


def on_every_host(trainer: StoreTrainer, layout: Layout, step: int) -> str:
    """A checkpoint's folder. Only the first host has it, and sends it to the others."""
    folder, hosts = checkpoints.folder_of(layout, step), Hosts.of(layout)
    if len(hosts.names) == 1:
        return str(folder)
    is_source = trainer.is_world_process_zero()
    manifest = from_first_rank(
        is_source and checkpoints.CheckpointManifest.load(folder / checkpoints.MANIFEST)
    )
    is_writer = hosts.rank > 0 and trainer.is_local_process_zero()
    copy = layout.scratch / "received" / layout.name
    if is_writer:
        shutil.rmtree(copy, ignore_errors=True)
    for name, size in manifest.files.items():
        if is_writer:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
        with (
            (folder / name).open("rb")
            if is_source
            else open(copy / name if is_writer else os.devnull, "wb") as file
        ):
            for start in range(0, size, _SENT_AT_ONCE):
                block = torch.empty(min(_SENT_AT_ONCE, size - start), dtype=torch.uint8)
                if is_source:
                    file.readinto(block.numpy().data)
                distributed.broadcast(block := block.to(trainer.args.device), 0)
                if is_writer:
                    file.write(block.cpu().numpy().data)
    trainer.accelerator.wait_for_everyone()
    return str(copy if hosts.rank else folder)
