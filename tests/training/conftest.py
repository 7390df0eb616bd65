from pathlib import Path
from uuid import uuid4

import pytest
from accelerate.state import AcceleratorState

import jobsdk
from jobsdk import Job
from jobsdk.layout import Layout
from jobsdk.planning.recipe import Setup
from jobsdk.training.train import build_trainer

ALONE = Setup()


@pytest.fixture
def build(model, job, monkeypatch):
    """The trainer that a job builds, in this process."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda **_: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)  # pytest's process is not a worker

    def build(family, setup=ALONE, **settings):
        AcceleratorState._reset_state(reset_partial_state=True)
        folder = family if isinstance(family, Path) else model(family)
        spec = Job(**job | {"model": folder, "max_length": 128} | settings)
        layout = Layout(
            Path(uuid4().hex).absolute(), Path("scratch"), "run", f"{Path.cwd()}/{uuid4()}"
        )
        layout.output_data.mkdir(parents=True)
        layout.checkpoints.mkdir()
        jobsdk.prepare(spec, output=layout.store)
        spec = jobsdk.plan(spec).job if spec.early_stopping_patience else spec
        build.again = lambda: build_trainer(spec, layout, folder, setup)
        return build.again().trainer

    return build
