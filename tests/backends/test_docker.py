"""The Docker backend, on a private engine with a nearly empty image."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import estimator_script
import jobsdk
import notebooks
import tiny
from jobsdk import Job, RunFailed
from jobsdk.backends import docker
from jobsdk.layout import Layout
from shell import ROOT, cli, cli_json, output_of, until
from standin_job import IMAGE_ENVIRONMENT

TOKEN = "hf_" + "d0cK" * 9
# No image can be pulled here, so the container borrows this machine's programs.
BORROWED = [
    f"--volume={path}:{path}:ro"
    for path in {"/usr", sys.base_prefix, IMAGE_ENVIRONMENT["PYTHONPATH"]}
]


@pytest.fixture(scope="module")
def engine():
    if os.getuid() or not shutil.which("dockerd"):
        if os.environ.get("CI"):
            pytest.fail("CI must run the Docker tests: it needs root and dockerd")
        pytest.skip("needs root and dockerd")
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        folder = Path(name)
        patch.setenv("DOCKER_HOST", f"unix://{folder}/socket")
        options = [f"--{key}={folder}/{key}" for key in ("data-root", "exec-root", "pidfile")]
        options += [f"--{key}=false" for key in ("iptables", "ip6tables", "ip-forward", "ip-masq")]
        command = ["dockerd", *options, "--bridge=none", "--host", os.environ["DOCKER_HOST"]]
        with (folder / "log").open("w") as log:
            # In a mount namespace of its own, so that its mounts end with it.
            daemon = subprocess.Popen(["unshare", "--mount", *command], stdout=log, stderr=log)
        try:
            until(lambda: not subprocess.run(["docker", "info"], capture_output=True).returncode)
            root = folder / "image"
            for part in ("usr", "tmp", "root", "etc"):
                (root / part).mkdir(parents=True)
            for link in ("bin", "lib", "lib64"):
                (root / link).symlink_to(f"usr/{link}")
            archive = shutil.make_archive(str(root), "tar", root)
            changes = [f"--change=ENV {key}={value}" for key, value in IMAGE_ENVIRONMENT.items()]
            subprocess.run(["docker", "import", *changes, archive, "bare"], check=True)
            yield
        finally:
            daemon.terminate()
            daemon.wait()


@pytest.fixture
def boxed(engine, job):
    arguments = [*BORROWED, "--network=host"]
    return job | {"backend": "docker", "image": "bare", "docker_args": arguments, "max_steps": 2}


def containers():
    return subprocess.check_output(["docker", "ps", "--all", "--quiet"], text=True).split()


@pytest.mark.docker
def test_with_a_home_smaller_than_the_model_the_job_completes(boxed, hub, model):
    hub.repositories["acme/tiny"] = {"main": model("llama")}
    home_bytes = (model("llama") / "model.safetensors").stat().st_size // 2
    hub.gated["acme/tiny"] = TOKEN
    boxed |= {"model": "acme/tiny", "docker_args": " ".join(boxed["docker_args"])}
    boxed |= {"docker_system_disk_gb": home_bytes / 1e9, "output": 'out, "a:b"'}
    run = cli_json("submit", "--detach", **boxed, prefix=["env", f"HF_TOKEN={TOKEN}"])["run"]
    described = subprocess.check_output(["docker", "inspect", *until(containers)], text=True)
    assert cli_json("status", "--wait", run)["state"] == "completed"
    assert Path('out, "a:b"/model/adapter_model.safetensors').exists()
    assert len(jobsdk.attach(run).metrics()) == 2
    assert list(Path("home/.cache/huggingface/hub").rglob("model.safetensors"))

    assert json.loads(described)[0]["HostConfig"]["ShmSize"] > 2**30
    assert TOKEN not in described
    assert not [p for p in Path().rglob("*") if p.is_file() and TOKEN.encode() in p.read_bytes()]
    assert containers() == []


@pytest.mark.docker
def test_the_falcon_notebook(boxed, aws, hub, model, monkeypatch):
    for name in ("tiiuae/falcon-40b", "tiiuae/falcon-rw-1b"):
        hub.repositories[name] = {"main": model("falcon")}
    aws.image_environment["HF_ENDPOINT"] = hub.url
    monkeypatch.setenv("JOBSDK_ROLE", aws.role)
    changes = {
        'backend="docker"': f'backend="docker", image="bare", docker_args={boxed["docker_args"]}',
        "lora_r=4": "lora_r=4, processes=1",  # the stand-in has none of that type's four GPUs
    }
    assert "1 x ml.g5.12xlarge" in notebooks.execute("falcon_docker_sagemaker", changes)
    assert json.loads(Path("notebooks/falcon-adapter/adapter_config.json").read_text())["r"] == 4


@pytest.mark.docker
def test_inputs_on_s3_with_no_network_and_output_owned_by_the_user(boxed, aws, model, monkeypatch):
    aws.put({f"base/{path.name}": path.read_bytes() for path in model("llama").iterdir()})
    aws.put({"train/a.jsonl": boxed["data"].read_bytes(), "train_old/a.jsonl": b"broken"})
    boxed |= {"model": "s3://data/base", "data": "s3://data/train", "output": "out"}
    # The tests are root, so the container is given to someone who may write to these folders.
    home = Path.home()
    borrowed = [word.replace(f":{home}/", ":/borrowed/") for word in BORROWED]
    path = IMAGE_ENVIRONMENT["PATH"].replace(f"{home}/", "/borrowed/")
    environment = {"PATH": path, "LD_LIBRARY_PATH": path.split(":")[0] + "/../lib"}
    environment["PYTHONPATH"] = IMAGE_ENVIRONMENT["PYTHONPATH"].replace(f"{home}/", "/borrowed/")
    monkeypatch.setattr(os, "getuid", lambda: 4321)
    umask = os.umask(0)
    try:
        run = jobsdk.launch(
            **boxed | {"docker_args": borrowed},
            environment=environment,
            enable_network_isolation=True,
        )
    finally:
        os.umask(umask)
    run.wait()
    assert {path.stat().st_uid for path in Path("out").glob("[mc]*/*")} == {4321}
    assert "train: 64 examples" in run.logs()


@pytest.mark.docker
def test_a_stop_saves_and_a_killed_run_leaves_no_container(boxed):
    stopped, killed = (jobsdk.launch(**boxed | {"max_steps": 10**6}) for _ in range(2))
    os.killpg(until(lambda: (status := killed.status()).step and status.pid), 9)
    until(stopped.metrics)
    status = stopped.stop()
    assert status.state == "stopped"
    assert (output_of(stopped) / f"checkpoints/checkpoint-{status.step}").exists()
    until(lambda: not containers(), 20)
    assert killed.status().state == "failed"
    assert stopped.resume(max_steps=status.step + 2).wait().step == status.step + 2
    assert [line["step"] for line in stopped.metrics()].count(10) == 1
    assert f"Restart: it went on from step {status.step:,}." in stopped.report().html


@pytest.mark.docker
def test_a_script_for_the_old_estimator_runs(boxed):
    box = {key: boxed[key] for key in ("backend", "image", "docker_args")}
    variables = estimator_script.check(jobsdk.launch(**estimator_script.settings(), **box))
    assert variables["SM_MODEL_DIR"] == "/opt/ml/model"


@pytest.mark.docker
def test_a_memory_limit_holds_and_is_named(boxed):
    assert "of RAM" in jobsdk.plan(**boxed, docker_memory_gb=0.1).problems[0]
    # A limit that the plan is not told of, so that the pre-flight must find it in the cgroup.
    boxed["docker_args"].append("--memory=800000000")
    with pytest.raises(RunFailed, match=r"of RAM .* has (800|799)\.\d MB") as refusal:
        jobsdk.launch(**boxed).wait()
    assert refusal.value.exit_code == 2


@pytest.mark.docker
def test_the_dockerfile_builds_an_image_that_has_the_pins(engine, tmp_path):
    """Its base here is a shell whose `python3` only notes what it was asked to install."""
    root = tmp_path / "base"
    shell = shutil.which("sh")
    libraries = subprocess.check_output(["ldd", shell], text=True).split()
    for path in (shell, *(word for word in libraries if word.startswith("/"))):
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    python = root / shell[1:].replace("sh", "python3")
    python.write_text(
        f'#!{shell}\necho "$@"; for last; do :; done; while read l; do echo $l; done <$last'
    )
    python.chmod(0o755)
    archive = shutil.make_archive(str(root), "tar", root)
    subprocess.run(["docker", "import", archive, "base"], check=True)
    built = subprocess.check_output(
        ["docker", "build", "--network=none", "--build-arg=BASE_IMAGE=base", ROOT / "entrypoints"],
        env=os.environ | {"DOCKER_BUILDKIT": "0"},
        text=True,
    )
    assert "pip install --no-cache-dir --no-deps" in built
    assert "\ntrl==" in built


def test_gpus_are_passed_on_when_there_are_some():
    job = Job(model="a/b", data="d", backend="docker")
    layout = Layout(Path("/root"), Path("/scratch"), "run")
    with_gpu, without = (
        " ".join(docker.command(job, docker.Engine(False, gpus), layout, {}, None))
        for gpus in (["A10G"], [])
    )
    assert "--gpus all" in with_gpu
    assert "pytorch:2.13-cu133-" in with_gpu
    assert "--gpus" not in without
    assert "pytorch:2.13-cpu-" in without


@pytest.mark.parametrize("variable", ["PATH=", "DOCKER_HOST=unix://absent.sock"])
def test_no_engine_is_a_clear_refusal(job, variable):
    done = cli("submit", **job, backend="docker", prefix=["env", variable])
    assert done.returncode == 2
    assert "or set backend=local" in done.stderr
    assert not Path("outputs").exists()


def test_the_local_backend_takes_the_same_s3_inputs(job, aws):
    aws.put({"chat.jsonl": job["data"].read_bytes()})
    folder = Path("held out")
    folder.mkdir()
    for name in ("a.jsonl", "b.JSONL"):
        tiny.write_jsonl(folder / name, tiny.chats(3))
    run = jobsdk.launch(**job | {"data": "s3://data/chat.jsonl"}, eval_data=folder, max_steps=1)
    run.wait()
    assert "train: 64 examples" in run.logs()
    assert "eval: 6 examples" in run.logs()
