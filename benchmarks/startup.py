"""How long a user waits before anything happens, beside the peers, in one run."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

REPEATS = 7
PROGRAMS = Path(sys.executable).parent
COMMANDS: dict[str, list[str | Path]] = {
    "import jobsdk": [sys.executable, "-c", "import jobsdk"],
    "from jobsdk import launch": [sys.executable, "-c", "from jobsdk import launch"],
    "from sagemaker.train import ModelTrainer": [
        sys.executable,
        "-c",
        "from sagemaker.train import ModelTrainer",
    ],
    "jobsdk --help": [PROGRAMS / "jobsdk", "--help"],
    "trl sft --help": [PROGRAMS / "trl", "sft", "--help"],
}


def seconds(command: list[str | Path]) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    for name, command in COMMANDS.items():
        print(f"{statistics.median(seconds(command) for _ in range(REPEATS)):6.2f} s  {name}")
