"""What a run says while it trains: `metrics.jsonl`, and progress in the log."""

import json
import math
import re
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from jobsdk.errors import JobsdkError
from jobsdk.layout import Layout
from jobsdk.progress import REPORT_SECONDS, Progress, log_metrics
from jobsdk.runtime.checkpoints import RunState
from jobsdk.runtime.usage import report_worker
from jobsdk.training import hardware

# Every score of an evaluation is kept. Its timings would differ between equal runs.
_KEPT = re.compile(
    r"loss|grad_norm|learning_rate|mean_token_accuracy|entropy|rewards/\w+"
    r"|eval_(?!runtime|\w+_per_second|\w+_time$|num_tokens).+"
)


class Reporting(TrainerCallback):
    def __init__(self, run: RunState, metrics: Path, steps_per_epoch: float) -> None:
        self._run, self._metrics, self._steps_per_epoch = run, metrics, steps_per_epoch
        self._gpu_bytes = 0
        self._latest: dict[str, float] = {}
        self._first_step = 0
        self._began = self._reported = time.monotonic()

    def on_train_begin(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        self._began, self._first_step = time.monotonic(), state.global_step
        if state.global_step:
            args.eval_on_start = bool(self._run.unwritten)
            if state.is_world_process_zero:
                self._latest = last_line(self._metrics)
        self._report(state)

    def on_step_end(self, _: Any, state: TrainerState, control: TrainerControl, **__: Any) -> None:
        if not control.should_log and time.monotonic() - self._reported >= REPORT_SECONDS:
            self._report(state)

    def on_train_end(self, _: Any, state: TrainerState, *__: Any, **___: Any) -> None:
        self._report(state)

    def on_log(
        self, _: Any, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **__: Any
    ) -> None:
        run, step = self._run, state.global_step
        figures = {name: value for name, value in logs.items() if _KEPT.fullmatch(name)}
        if not math.isfinite(figures.get("eval_loss", 0)):
            raise JobsdkError(
                f"The eval_loss is {figures['eval_loss']} at step {step}, so training has "
                "diverged and no model was exported. Lower learning_rate."
            )
        if "loss" in figures:  # the trainer's own mean would begin anew after a restart
            figures["loss"] = fmean(run.losses[run.logged_step - step :])
            run.logged_step = step
        if not figures.keys() & {"loss", "eval_loss"}:
            return
        # With fp16 an infinite gradient norm is routine, but JSON has no way to write it.
        run.unwritten |= {name: value for name, value in figures.items() if math.isfinite(value)}
        if "loss" in figures and control.should_evaluate:
            return  # the evaluation that follows belongs on the same line
        self._latest |= run.unwritten
        if state.is_world_process_zero:
            self._write(step)
        run.unwritten = {}
        self._report(state)

    def _write(self, step: int) -> None:
        run = self._run
        line = {"step": step, **run.unwritten, "epoch": round(step / self._steps_per_epoch, 4)}
        line |= {"tokens": run.tokens, "seconds": round(run.seconds, 3)}
        if count := sum(rollback.back_to < step for rollback in run.rollbacks):
            line["rollbacks"] = count
        with self._metrics.open("a") as file:
            file.write(json.dumps(line) + "\n")
        log_metrics(json.dumps(line))

    def _report(self, state: TrainerState) -> None:
        self._reported = time.monotonic()
        step, steps, run = state.global_step, state.max_steps, self._run
        elapsed, done = self._reported - self._began, step - self._first_step
        if (gpu_bytes := hardware.peak_gpu_bytes()) > self._gpu_bytes:
            self._gpu_bytes = gpu_bytes
            report_worker(Layout.from_environment(), gpu=gpu_bytes)
        if state.is_world_process_zero:
            Progress(
                phase="train",
                step=step,
                steps=steps,
                loss=self._latest.get("loss"),
                eval_loss=self._latest.get("eval_loss"),
                tokens_per_second=round(run.tokens / run.seconds, 1) if run.seconds else None,
                seconds_left=int(elapsed * (steps - step) / done) if done else None,
            ).report()


def last_line(metrics: Path) -> dict[str, float]:
    return dict(json.loads(metrics.read_bytes().rstrip().rpartition(b"\n")[2] or b"{}"))
