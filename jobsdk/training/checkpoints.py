"""When to save and when to stop, agreed by all ranks."""

import signal
import time
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState

from jobsdk.data.store import Store
from jobsdk.errors import JobsdkError
from jobsdk.job import Job
from jobsdk.runtime import restore
from jobsdk.runtime.layout import Layout
from jobsdk.training.trainer import StoreTrainer

SAVE_SECONDS = 600


class Checkpoints(TrainerCallback):
    def __init__(self, trainer: StoreTrainer, job: Job, store: Store, layout: Layout) -> None:
        self._layout = layout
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

    def on_save(self, _: Any, state: TrainerState, *__: Any, **___: Any) -> None:
        self._trainer.accelerator.wait_for_everyone()
        self._saved = time.monotonic()
        if state.is_world_process_zero:
            restore.seal(self._layout, state.global_step, self._job, self._store)
