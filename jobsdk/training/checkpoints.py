"""When to save, when to stop, and the manifest that says a checkpoint is whole."""

import signal
import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState

from jobsdk.data.store import Store
from jobsdk.errors import JobsdkError
from jobsdk.formats import Versioned
from jobsdk.job import Job
from jobsdk.training.trainer import StoreTrainer

SAVE_SECONDS = 600
MANIFEST = "jobsdk-checkpoint.json"


class CheckpointManifest(Versioned):
    step: int
    files: dict[str, int]
    """Sizes in bytes. The trainer writes in place, so a folder alone proves nothing."""
    store_fingerprint: str
    packed: bool
    job: dict[str, Any]


class Checkpoints(TrainerCallback):
    def __init__(self, trainer: StoreTrainer, job: Job, store: Store) -> None:
        self._trainer = trainer
        self._job = job
        self._store = store
        self._saved = time.monotonic()
        self._signalled = False
        self.stopped = False

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))

    def on_step_end(self, args: Any, _: TrainerState, control: TrainerControl, **__: Any) -> None:
        due = not self._job.save_steps and time.monotonic() - self._saved >= SAVE_SECONDS
        # Each rank has its own clock and its own signal, and they must act at the same step.
        accelerator = self._trainer.accelerator
        votes = torch.tensor([int(self._signalled), int(due)], device=accelerator.device)
        self.stopped, due = map(bool, accelerator.reduce(votes, "sum").tolist())
        if self.stopped:
            control.should_training_stop = True
            control.should_evaluate = False
        if (self.stopped or due) and args.save_strategy != "no":
            control.should_save = True
        if control.should_save or control.should_training_stop:
            self._refuse_non_finite_weights()

    def _refuse_non_finite_weights(self) -> None:
        """A step's loss is measured before its update, so it can be finite when they are not."""
        trained = (p for p in self._trainer.model.parameters() if p.requires_grad)
        if not all(parameter.isfinite().all() for parameter in trained):
            raise JobsdkError(
                f"The weights are not finite at step {self._trainer.state.global_step}, so "
                "training has diverged and no model was exported. Lower learning_rate."
            )

    def on_save(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        self._trainer.accelerator.wait_for_everyone()
        self._saved = time.monotonic()
        if state.is_world_process_zero:
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            files = (path for path in sorted(folder.rglob("*")) if path.is_file())
            CheckpointManifest(
                step=state.global_step,
                files={str(path.relative_to(folder)): path.stat().st_size for path in files},
                store_fingerprint=self._store.manifest.fingerprint,
                packed=self._store.packed,
                job=self._job.model_dump(exclude={"environment"}),
            ).save(folder / MANIFEST)
