"""The example's trainer on a small disk, without the guard and with it, and then a job."""

import json
import runpy
import shutil
import sys
from pathlib import Path

from transformers import TrainerCallback

import jobsdk
from jobsdk import DiskGuard
from jobsdk.jobfile import from_words

make_trainer = runpy.run_path(sys.argv[1])["make_trainer"]
Path("disk/hub-cache").mkdir()
Path("disk/hub-cache/blob").write_bytes(bytes(5 * 10**6))


class OtherProgram(TrainerCallback):
    """From this step on, it leaves only a megabyte free at each one."""

    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step >= self.step:
            with open("disk/other.log", "ab") as log:
                log.write(bytes(max(0, shutil.disk_usage("disk").free - 10**6)))


def attempt(*callbacks, **settings):
    trainer, error = make_trainer("xlmr", "disk/out", list(callbacks), **settings), None
    try:
        trainer.train()
    except Exception as raised:
        error = f"{type(raised).__name__}: {raised}"
    saved = [
        path.name + ": without trainer_state.json" * (not (path / "trainer_state.json").exists())
        for path in sorted(Path("disk/out").iterdir())
    ]
    shutil.rmtree("disk/out")
    Path("disk/other.log").unlink(missing_ok=True)
    return {"error": error, "steps": trainer.state.global_step, "saved": saved}


small = {"save_only_model": True, "use_cpu": True}
latest = small | {"load_best_model_at_end": False}
attempts = [
    attempt(use_cpu=True),
    attempt(DiskGuard(), use_cpu=True),
    attempt(DiskGuard(), **small),
    attempt(OtherProgram(4), DiskGuard(), **latest, save_total_limit=2),
    attempt(OtherProgram(4), DiskGuard(), **latest),
    attempt(OtherProgram(2), DiskGuard(), **small),
]
task = {"model": "xlmr", "data": "tagged.conll", "eval_share": 0.2, "output": "disk/job"}
plan = jobsdk.plan(**task)
advice = plan.changes[0].split(" and ")
run = jobsdk.launch(from_words(advice, **task))
job = {"problem": plan.problems[0], "state": run.wait().state, "last": run.metrics()[-1]}
print(json.dumps([*attempts, job]))
