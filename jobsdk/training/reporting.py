"""What a run says while it trains: `metrics.jsonl`, and progress in the log."""

import json
import math
import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState

from jobsdk.errors import JobsdkError
from jobsdk.progress import REPORT_SECONDS, Progress, log_metrics
from jobsdk.training.trainer import StoreTrainer

_KEPT = ("loss", "grad_norm", "learning_rate", "mean_token_accuracy", "entropy", "eval_loss")


class Reporting(TrainerCallback):
    def __init__(self, trainer: StoreTrainer, metrics: Path, steps_per_epoch: float) -> None:
        self._trainer = trainer
        self._metrics = metrics
        self._steps_per_epoch = steps_per_epoch
        self._record: dict[str, float] = {}
        self._latest: dict[str, float] = {}
        self._tokens = self._earlier_tokens = self._first_step = 0
        self._seconds = 0.0  # in training steps, so without evaluating and saving
        self._began = self._step_began = self._reported = time.monotonic()

    def on_train_begin(self, _: Any, state: TrainerState, *__: Any, **___: Any) -> None:
        self._began, self._first_step = time.monotonic(), state.global_step
        if state.global_step and state.is_world_process_zero:  # resumed from a checkpoint
            self._latest = json.loads(self._metrics.read_text().splitlines()[-1])
            self._tokens = self._earlier_tokens = int(self._latest["tokens"])
            self._seconds = self._latest["seconds"]
        self._report(state)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._step_began = time.monotonic()

    def on_step_end(self, _: Any, state: TrainerState, control: TrainerControl, **__: Any) -> None:
        accelerator = self._trainer.accelerator
        seen = torch.tensor(self._trainer.tokens_seen, device=accelerator.device)
        self._tokens = self._earlier_tokens + int(accelerator.reduce(seen, "sum"))
        self._seconds += time.monotonic() - self._step_began
        # A loss is logged, and so checked, before anything is evaluated or saved.
        if control.should_evaluate or control.should_save or control.should_training_stop:
            control.should_log = True
        if not control.should_log and time.monotonic() - self._reported >= REPORT_SECONDS:
            self._report(state)

    def on_log(
        self, _: Any, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **__: Any
    ) -> None:
        figures = {name: logs[name] for name in _KEPT if name in logs}
        for name in ("loss", "eval_loss"):
            if not math.isfinite(figures.get(name, 0)):
                raise JobsdkError(
                    f"The {name} is {figures[name]} at step {state.global_step}, so training has "
                    "diverged and no model was exported. Lower learning_rate."
                )
        # With fp16 an infinite gradient norm is routine, but JSON has no way to write it.
        self._record |= {name: value for name, value in figures.items() if math.isfinite(value)}
        if not self._record or ("loss" in figures and control.should_evaluate):
            return  # the evaluation that follows belongs on the same line
        self._latest |= self._record
        if state.is_world_process_zero:
            self._write(state.global_step)
        self._record = {}
        self._report(state)

    def _write(self, step: int) -> None:
        line = {"step": step, **self._record, "epoch": round(step / self._steps_per_epoch, 4)}
        line |= {"tokens": self._tokens, "seconds": round(self._seconds, 3)}
        with self._metrics.open("a") as file:
            file.write(json.dumps(line) + "\n")
        log_metrics(json.dumps(line))

    def _report(self, state: TrainerState) -> None:
        self._reported = time.monotonic()
        step, steps = state.global_step, state.max_steps
        elapsed, done = self._reported - self._began, step - self._first_step
        if state.is_world_process_zero:
            Progress(
                phase="train",
                step=step,
                steps=steps,
                loss=self._latest.get("loss"),
                eval_loss=self._latest.get("eval_loss"),
                tokens_per_second=round(self._tokens / self._seconds, 1) if step else None,
                seconds_left=int(elapsed * (steps - step) / done) if done else None,
            ).report()
