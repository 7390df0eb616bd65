"""`DiskGuard`: the job's guard on the disk, for a `Trainer` of the user's own."""

import math
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rich.filesize import decimal
from transformers import TrainerCallback

from jobsdk.errors import InputError, JobsdkError
from jobsdk.folders import make_folder, size_of
from jobsdk.planning.recipe import state_bytes
from jobsdk.progress import note
from jobsdk.runtime import space


class DiskGuard(TrainerCallback):
    """`Trainer(..., callbacks=[jobsdk.DiskGuard()])`.

    Before the first step it says what the checkpoints will need, and raises `InputError` if that
    does not fit. Later a save that cannot finish is not begun: training goes on without it, or
    raises `JobsdkError` if it is of the best model so far. Both name what holds the disk.
    """

    def __init__(self) -> None:
        self._size = 0
        """Of one checkpoint while training goes on: an estimate, and then the last one's."""
        self._has_explained = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        model, folder = parts["model"], Path(args.output_dir)
        weights = _weight_bytes(model) + space.small_files(model, parts.get("processing_class"))
        optimiser = 0 if args.save_only_model else _optimiser_bytes(parts["optimizer"], args)
        self._size, self._has_explained = weights + optimiser, False
        if refusal := _agreed(state, partial(_budget, args, state, folder, weights, optimiser)):
            raise InputError(refusal)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save and not control.should_evaluate:  # which comes first
            self._guard(args, state, control, is_best=False)

    on_epoch_end = on_step_end

    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        is_best = _is_best(args, state, parts["metrics"])
        if self._size and (is_best if args.save_strategy == "best" else control.should_save):
            self._guard(args, state, control, is_best=is_best)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._size = size_of(Path(args.output_dir, f"checkpoint-{state.global_step}")) or self._size

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._size = 0

    def _guard(self, args: Any, state: Any, control: Any, *, is_best: bool) -> None:
        folder, name = Path(args.output_dir), f"checkpoint-{state.global_step}"

        def look() -> str:
            if space.has_room(folder, self._size, _spare(args, state, folder)):
                return ""
            if self._has_explained and not is_best:
                return "The disk is still full."
            self._has_explained = True
            return space.explain_full(folder, self._size, name)

        if not (problem := _agreed(state, look)):
            return
        if is_best:
            raise JobsdkError(
                f"{problem} This is the best model so far, and it is still in memory. Free some, "
                "then call trainer.save_model() or trainer.train(resume_from_checkpoint=True)."
            )
        control.should_save = False
        if state.is_world_process_zero:
            note(f"{problem} Training goes on without {name}.")


def _budget(args: Any, state: Any, folder: Path, weights: int, optimiser: int) -> str:
    """Says what the checkpoints need, and returns why that does not fit."""
    if not (saves := _count_saves(args, state)):
        note("No checkpoint will be saved.")
        return ""
    make_folder(folder, "output_dir")
    has_best = args.metric_for_best_model is not None
    limit = max(args.save_total_limit or 0, 0)
    there = sum(map(size_of, _checkpoints(folder)))

    def needed(size: int, limit: int) -> int:
        """Trainer deletes the oldest only once the newest is written, and never the best."""
        most = max(limit, 1 + has_best) + 1
        return min(saves * size, max(most * size - there, size)) if limit else saves * size

    size = weights + optimiser
    at_once = math.ceil(needed(size, limit) / size)
    why = ""
    if 0 < limit < at_once:
        best = ", and the best is kept too" * (has_best and limit == 1)
        why = f" (save_total_limit={limit} deletes one only after the next is written{best})"
    budget = (
        f"A checkpoint takes {decimal(size)}: {decimal(weights)} of weights and "
        f"{decimal(optimiser)} of optimiser state. With {at_once} at once{why}, they need "
        f"{decimal(needed(size, limit))} in {folder}, and "
        f"{decimal(shutil.disk_usage(folder).free)} is free."
    )
    if space.has_room(folder, needed(size, limit)):
        note(budget)
        return ""
    changes = {
        "save_total_limit=1": needed(size, 1),
        "save_only_model=True": needed(weights, limit),
        "save_total_limit=1 and save_only_model=True": needed(weights, 1),
        'save_strategy="no"': 0,
    }
    change = next(name for name, less in changes.items() if space.has_room(folder, less))
    return (
        f"{budget} {space.what_holds(folder)} Free some, move output_dir, or set {change}, "
        "which fits."
    )


def _count_saves(args: Any, state: Any) -> int:
    """That are still to come, at most."""
    strategy, every = args.save_strategy, state.save_steps
    if strategy == "best":
        strategy, every = args.eval_strategy, state.eval_steps
    if strategy == "epoch":
        return int(state.num_train_epochs - math.floor(state.epoch or 0))
    if strategy == "no":
        return 0
    every = every or state.max_steps
    return int(math.ceil(state.max_steps / every) - state.global_step // every)


def _weight_bytes(model: Any) -> int:
    if getattr(model, "peft_config", None):
        return sum(p.numel() * p.element_size() for p in model.parameters() if p.requires_grad)
    # By identity, since tied weights are saved once.
    tensors = {id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}
    return sum(t.numel() * t.element_size() for t in tensors.values() if hasattr(t, "numel"))


def _optimiser_bytes(optimiser: Any, args: Any) -> int:
    """It has no state before its first step."""
    kind = type(getattr(optimiser, "optimizer", optimiser))
    name = args.optim.value if "8bit" in args.optim.value else kind.__name__.lower()
    size = 0.0
    for group in optimiser.param_groups:
        each = state_bytes(name) + 4 * bool(group.get("momentum") or group.get("amsgrad"))
        for weight in group["params"]:
            # torch's own keep their state in the weight's precision.
            scale = weight.element_size() / 4 if kind.__module__.startswith("torch.") else 1
            size += weight.requires_grad * weight.numel() * each * scale
    return int(size)


def _is_best(args: Any, state: Any, metrics: dict[str, float]) -> bool:
    """Whether the user is to get this very model back."""
    value = metrics.get(f"eval_{str(args.metric_for_best_model).removeprefix('eval_')}")
    if value is None or not (args.load_best_model_at_end or args.save_strategy == "best"):
        return False
    best = state.best_metric
    return best is None or bool(value > best if args.greater_is_better else value < best)


def _checkpoints(folder: Path) -> list[Path]:
    """The oldest first."""
    found = (path for path in folder.glob("checkpoint-*/") if path.name[11:].isdecimal())
    return sorted(found, key=lambda path: (path.stat().st_mtime, int(path.name[11:])))


def _spare(args: Any, state: Any, folder: Path) -> space.Spare:
    """Without a limit, the user wants them all."""
    for path in _checkpoints(folder)[:-1] if args.save_total_limit else ():
        if path.name != Path(state.best_model_checkpoint or "").name:
            note(space.DROPPED.format(path.name))
            yield partial(shutil.rmtree, path, ignore_errors=True)


def _agreed(state: Any, look: Callable[[], str]) -> str:
    """The first rank's finding, on every rank, since all must save or none."""
    from accelerate.utils import broadcast_object_list

    return str(broadcast_object_list([look() if state.is_world_process_zero else ""])[0])
