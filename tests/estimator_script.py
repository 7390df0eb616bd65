"""One job with a script that notes what it was given, and what it must find on any backend."""

import json
from pathlib import Path

_MAIN = """
import json, os, sys, helper
print("key", os.getenv("WANDB_API_KEY"))
seen = {
    "words": sys.argv[1:],
    "variables": dict(os.environ, WANDB_API_KEY=""),
    "code": os.listdir("/opt/ml/code"),
    "training": os.listdir("/opt/ml/input/data/training"),
    "test": open(os.environ["SM_CHANNEL_TEST_SET"] + "/deep/a b.bin").read(),
}
json.dump(seen, open("/opt/ml/model/" + helper.NAME, "w"))
"""
TITLE = 'it\'s $HOME $$ ${local_rank} "x" é'


def settings():
    files = {"code/.env": "PASSWORD=1", "code/helper.py": "NAME = 'seen.json'"}
    files |= {"code/main.py": _MAIN, "rows.xyz": "", "held/deep/a b.bin": "held out"}
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    arguments = {"title": TITLE, "rate": "1e5", "r": 4, "-v": None, "fp16": False}
    arguments |= {"target-modules": ["q", "v"], "scale": {"b": 2, "a": 1}}
    return {
        "script": "main.py",
        "source_dir": "code",
        "channels": {"training": Path("rows.xyz"), "test-set": "held"},
        "hyperparameters": arguments,
    }


def check(run):
    """It returns the script's environment."""
    run.wait()
    seen = json.loads((run.download() / "seen.json").read_text())
    assert seen["words"] == [
        *("--title", TITLE, "--rate", "1e5", "--r", "4", "-v", "", "--fp16", "False"),
        *("--target-modules", "['q', 'v']", "--scale", "a=1,b=2"),
    ]
    assert set(seen["code"]) - {"__pycache__"} == {"helper.py", "main.py"}
    assert (seen["training"], seen["test"]) == (["rows.xyz"], "held out")
    variables = seen["variables"]
    names = ("HP_TITLE", "HP_RATE", "HP_FP16", "HP_TARGET_MODULES", "CHANNELS", "USER_ENTRY_POINT")
    expected = [TITLE, "1e5", "false", '["q","v"]', '["test-set","training"]', "main.py"]
    assert [variables[f"SM_{name}"] for name in names] == expected
    whole = json.loads(variables["SM_TRAINING_ENV"])
    assert whole["hyperparameters"] == json.loads(variables["SM_HPS"])
    assert (whole["hyperparameters"]["r"], whole["hyperparameters"]["fp16"]) == (4, False)
    assert (whole["job_name"], whole["hosts"], whole["is_master"]) == (run.id, ["algo-1"], True)
    assert whole["channel_input_dirs"]["training"] == variables["SM_CHANNEL_TRAINING"]
    return variables
