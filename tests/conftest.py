import logging
import os
import threading
from functools import cache

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side
# No test may find a real account: no profile, no metadata service, and a closed port for AWS.
for name in [name for name in os.environ if name.startswith(("AWS_", "JOBSDK_"))]:
    del os.environ[name]
os.environ |= {
    "AWS_ACCESS_KEY_ID": "client",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
}
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402

import hollow  # noqa: E402
import jobsdk  # noqa: E402
import tiny  # noqa: E402
from hub import Hub  # noqa: E402
from jobsdk.backends.records import SAGEMAKER_PREFIX, run_ids  # noqa: E402
from standin import StandIn  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """Each test has its own working folder and run records, and leaves no run behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JOBSDK_HOME", str(tmp_path / "records"))
    yield
    for run_id in run_ids():
        if not run_id.startswith(SAGEMAKER_PREFIX):
            jobsdk.attach(run_id).stop()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny model of a family."""
    return cache(lambda family: tiny.save_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """The folder of a large model with its true shapes, whose weights take no disk."""

    @cache
    def large(name, suffix="safetensors"):
        folder = hollow.save(name, tmp_path_factory.mktemp(name), suffix=suffix)
        tiny.tokenizer("llama").save_pretrained(folder)
        return folder

    return large


@pytest.fixture
def data(tmp_path):
    return tiny.write_jsonl(tmp_path / "chat.jsonl", tiny.chats(64))


@pytest.fixture
def job(model, data):
    """Settings for a short run."""
    return {"model": model("llama"), "data": data, "max_length": 64, "batch_size": 2}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub, an empty home and no login, for subprocesses."""
    server = Hub()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE_", "XDG_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def aws(tmp_path, monkeypatch):
    """An empty account but for a role that SageMaker may assume."""
    with StandIn(tmp_path / "aws") as account:
        monkeypatch.setenv("AWS_ENDPOINT_URL", account.url)
        monkeypatch.setenv("AWS_DEFAULT_REGION", account.REGION)
        yield account


@pytest.fixture
def cloud_job(aws, job):
    return job | {"instance_type": "ml.m5.xlarge", "role": aws.role, "max_steps": 3}
