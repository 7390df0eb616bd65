"""When to save and when to stop, agreed by all ranks."""

import signal
import time
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback, TrainerControl, TrainerState

from jobsdk.data.store import Store
from jobsdk.errors import JobsdkError
from jobsdk.folders import size_of
from jobsdk.job import Job
from jobsdk.planning.schedule import SAVE_SECONDS
from jobsdk.runtime import deadline, restore
from jobsdk.runtime.layout import Layout
from jobsdk.training.trainer import StoreTrainer


class Checkpoints(TrainerCallback):
    def __init__(self, trainer: StoreTrainer, job: Job, store: Store, layout: Layout) -> None:
        self._layout = layout
        self._trainer = trainer
        self._job = job
        self._store = store
        self._saved = time.monotonic()
        self._signalled = False
        self._before_save = 0
        self.stopped = False
        self.out_of_time = False
        self.peak_bytes = 0
        """The most that the checkpoints have taken of the disk."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **__: Any
    ) -> None:
        due = not self._job.save_steps and time.monotonic() - self._saved >= SAVE_SECONDS
        # Each rank has its own clock and its own signal, and they must act at the same step.
        accelerator = self._trainer.accelerator
        late = deadline.has_passed() and state.global_step < state.max_steps
        votes = torch.tensor([self._signalled, late, due], device=accelerator.device).int()
        self.stopped, self.out_of_time, due = map(bool, accelerator.reduce(votes, "sum").tolist())
        self.stopped |= self.out_of_time
        if self.stopped:
            control.should_training_stop = True
            control.should_evaluate = False
        if (self.stopped or due) and args.save_strategy != "no":
            control.should_save = True
        if control.should_save or control.should_training_stop:
            self._refuse_non_finite_weights()
            self._before_save = size_of(self._layout.checkpoints)

    def _refuse_non_finite_weights(self) -> None:
        """A step's loss is measured before its update, so it can be finite when they are not."""
        trained = (p for p in self._trainer.model.parameters() if p.requires_grad)
        own = (p.to_local() if isinstance(p, DTensor) else p for p in trained)
        if not all(parameter.isfinite().all() for parameter in own):
            raise JobsdkError(
                f"The weights are not finite at step {self._trainer.state.global_step}, so "
                "training has diverged and no model was exported. Lower learning_rate."
            )

    def on_save(self, _: Any, state: TrainerState, *__: Any, **___: Any) -> None:
        self._trainer.accelerator.wait_for_everyone()
        self._saved = time.monotonic()
        if state.is_world_process_zero:
            restore.seal(self._layout, state.global_step, self._job, self._store)
            newest = size_of(self._layout.checkpoints / f"checkpoint-{state.global_step}")
            self.peak_bytes = max(self.peak_bytes, self._before_save + newest)
