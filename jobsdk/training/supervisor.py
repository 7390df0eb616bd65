"""When to save, to stop and to go back, agreed by all ranks at the end of each step."""

import signal
import time
from typing import Any, NoReturn

import torch
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback, TrainerControl, TrainerState

from jobsdk.errors import JobsdkError
from jobsdk.job import Job
from jobsdk.layout import Layout
from jobsdk.planning.schedule import SAVE_SECONDS
from jobsdk.progress import note
from jobsdk.runtime import checkpoints, deadline, health
from jobsdk.runtime.checkpoints import RunState
from jobsdk.training.trainer import EvaluationCutShort, StoreTrainer


class WentBack(Exception):
    """Training diverged. The job starts its workers again, from the checkpoint that is left."""


class Supervisor(TrainerCallback):
    def __init__(self, trainer: StoreTrainer, job: Job, layout: Layout, run: RunState) -> None:
        self._trainer, self._job, self._layout, self._run = trainer, job, layout, run
        self._saved = self._step_began = time.monotonic()
        self._signalled = False
        self._rates: list[float] = []
        self.stopped = False
        self.out_of_time = False

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))

    def on_step_begin(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        self._step_began = time.monotonic()
        # Dropout is then a function of the step, and no rank has a random state to save.
        torch.manual_seed(hash((self._job.seed, state.global_step, args.process_index)) % 2**63)
        self._trainer.rate_factor = health.rate_factor(self._run.rollbacks, state.global_step)

    def on_pre_optimizer_step(self, *_: Any, optimizer: Any, **__: Any) -> None:
        self._rates = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * self._trainer.rate_factor

    def on_optimizer_step(self, *_: Any, optimizer: Any, **__: Any) -> None:
        for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **__: Any
    ) -> None:
        run, is_last = self._run, state.global_step >= state.max_steps
        due = not self._job.save_steps and time.monotonic() - self._saved >= SAVE_SECONDS
        # Each rank has its own clock and its own signal, and they must act at the same step.
        late = deadline.has_passed() and not is_last
        loss, tokens, *votes = self._sum(
            *self._trainer.take_step_totals(), self._signalled, late, due
        )
        signalled, self.out_of_time, due = map(bool, votes)
        run.tokens += round(tokens)
        run.seconds += time.monotonic() - self._step_began
        remembered = max(health.REMEMBERED_STEPS, state.global_step - run.logged_step)
        run.losses = [*run.losses[1 - remembered :], loss / args.world_size]
        if found := health.diagnose(run.losses, is_last=is_last):
            self._go_back(state.global_step - found[0], found[1])
        control.should_log |= control.should_evaluate or is_last
        control.should_save |= due and args.save_strategy != "no"
        if signalled or self.out_of_time:
            self._stop(control)
        if control.should_save or control.should_training_stop:
            self._require_finite_weights(state.global_step)

    def on_prediction_step(
        self, _: Any, state: TrainerState, control: TrainerControl, **__: Any
    ) -> None:
        """An evaluation can take longer than the time that a stop allows."""
        if self._trainer.is_in_train and self._sum(self._signalled or self.stopped)[0]:
            self._require_finite_weights(state.global_step)
            self._stop(control)
            raise EvaluationCutShort

    def on_save(self, *_: Any, **__: Any) -> None:
        self._saved = time.monotonic()

    def _stop(self, control: TrainerControl) -> None:
        self.stopped = control.should_training_stop = True
        control.should_save = self._trainer.args.save_strategy != "no"

    def _sum(self, *values: Any) -> list[float]:
        """Over all ranks."""
        device = self._trainer.accelerator.device
        own = torch.stack(
            [torch.as_tensor(value, dtype=torch.float64, device=device) for value in values]
        )
        return list(self._trainer.accelerator.reduce(own, "sum").tolist())

    def _require_finite_weights(self, step: int) -> None:
        """A step's loss is measured before its update, so it can be finite when they are not."""
        trained = (p for p in self._trainer.model.parameters() if p.requires_grad)
        own = (p.to_local() if isinstance(p, DTensor) else p for p in trained)
        if self._sum(not all(parameter.isfinite().all() for parameter in own))[0]:
            self._go_back(step + 1, "the weights were not finite")

    def _go_back(self, step: int, reason: str) -> NoReturn:
        """`step` had the first bad loss: from its own rows, or from the update before it."""
        trainer, layout, earlier = self._trainer, self._layout, self._run.rollbacks
        shown = min(step, trainer.state.global_step)
        if not health.has_tries_left(earlier, step):
            raise JobsdkError(
                f"Training diverged at step {shown}, where {reason}, and did so after each of "
                f"{health.TRIES} tries with a halved rate. No model was exported. Lower "
                "learning_rate."
            )
        if trainer.is_world_process_zero():
            steps = checkpoints.steps_in(layout)
            checkpoints.remove(layout, [saved for saved in steps if saved > step - 2])
            back_to = max((saved for saved in steps if saved <= step - 2), default=0)
            rows = trainer.train_dataset.rows_to_skip(range(max(1, step - 1), shown + 1))
            rollback = health.Rollback(step=shown, reason=reason, back_to=back_to, rows=rows)
            health.Rollbacks(rollbacks=[*earlier, rollback]).save(layout.rollbacks)
            note(
                f"Training diverged at step {shown}, where {reason}. It goes back to step "
                f"{back_to}, leaves out {len(rows)} rows and halves the learning rate."
            )
        raise WentBack
