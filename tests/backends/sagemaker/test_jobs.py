"""Jobs that really run, through the stand-in."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import estimator_script
import jobsdk
import notebooks
import tiny
from jobsdk import RunFailed
from shell import cli, cli_json, require_mounts, until
from standin_job import IMAGE_ENVIRONMENT

TOKEN = "hf_" + "s3cR" * 9
ENDLESS = {"max_steps": 10**6, "logging_steps": 5}


@pytest.fixture(autouse=True)
def needs_namespaces():
    require_mounts()


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def test_the_mistral_notebook_and_another_machine_gets_its_model(aws, hub, model, monkeypatch):
    name = "mistralai/Mistral-7B-Instruct-v0.2"
    hub.repositories[name] = {"main": model("mistral")}
    aws.image_environment["HF_ENDPOINT"] = hub.url
    aws.put({"chat.jsonl": jsonl(tiny.chats(400))}, "bucket")
    monkeypatch.setenv("JOBSDK_ROLE", aws.role)
    assert "estimated cost" in notebooks.execute("mistral_spot")
    (run,) = map(jobsdk.attach, aws.jobs)
    status = run.status()
    assert aws.jobs[run.id].request["EnableManagedSpotTraining"]
    assert status.output == f"s3://{aws.BUCKET}/jobsdk/runs/{run.id}/"
    assert status.billed_seconds == aws.jobs[run.id].description["BillableTimeInSeconds"]
    assert aws.objects(f"{status.output}checkpoints/checkpoint-{status.step}/jobsdk-checkpoint")

    assert run.usage()["completed"]
    last = run.metrics()[-1]
    names = {"train:step": "step", "train:loss": "loss", "eval:loss": "eval_loss"}
    for metric in aws.jobs[run.id].request["AlgorithmSpecification"]["MetricDefinitions"]:
        key = names.get(metric["Name"], metric["Name"].partition(":")[2])
        assert float(re.findall(metric["Regex"], run.logs())[-1]) == last[key]

    monkeypatch.setenv("JOBSDK_HOME", "another-machine")
    assert [listed["run"] for listed in cli_json("list")] == [run.id]
    folder = Path(cli_json("download", run.id)["path"])
    assert folder == Path("outputs", run.id, "model").absolute() == jobsdk.attach(run.id).download()
    merged, base = (load_file(f / "model.safetensors") for f in (folder, model("mistral")))
    assert merged.keys() == base.keys()
    assert not all(torch.equal(merged[key], base[key]) for key in base)
    arn = aws.jobs[run.id].description["TrainingJobArn"]
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert jobsdk.attach(arn).status().model == name


def test_submit_reads_a_gated_model_through_secrets_manager(aws, hub, model, cloud_job):
    hub.repositories["acme/tiny"] = {"main": model("llama")}
    hub.gated["acme/tiny"] = TOKEN
    aws.image_environment["HF_ENDPOINT"] = hub.url
    cloud_job |= {"model": "acme/tiny", "output": "out"}
    login = Path("home/.cache/huggingface/token")
    login.parent.mkdir(parents=True)
    login.write_text(TOKEN)

    refused = cli("submit", **cloud_job)
    assert refused.returncode == 2
    assert "there is no Hub token" in refused.stderr
    assert "jobsdk secret hf" in refused.stderr
    assert cli("secret", "hf", stdin="hf_other\n").returncode == 0
    assert "your Hub token has no access" in cli("submit", **cloud_job).stderr
    assert not aws.jobs

    stored = cli("secret", "hf")
    login.unlink()
    done = cli("submit", "--json", **cloud_job)
    assert done.returncode == 0, done.stderr
    assert Path("out/model/adapter_model.safetensors").exists()
    assert len(Path("out/metrics.jsonl").read_text().splitlines()) == 3

    (job,) = aws.jobs.values()
    texts = [stored.stdout, stored.stderr, done.stdout, done.stderr, json.dumps(job.request)]
    texts.append(cli("logs", json.loads(done.stdout)["run"]).stdout)
    blobs = [aws.read(uri) for uri in aws.objects(f"s3://{aws.BUCKET}/")]
    blobs += [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in blob for blob in blobs + [text.encode() for text in texts])


def test_inputs_on_s3_under_network_isolation_take_in_nothing_else(aws, model, cloud_job):
    weights = {f"base/{path.name}": path.read_bytes() for path in model("llama").iterdir()}
    aws.put(weights | {"base/pytorch_model.bin": b"a second format"})
    aws.put({"train/a.jsonl": jsonl(tiny.chats(10)), "train/deep/b c.jsonl": jsonl(tiny.chats(7))})
    aws.put({"train/_SUCCESS": b"", "train_old/a.jsonl": b"broken", "train.jsonl": b"broken"})
    aws.put({"eval.jsonl": jsonl(tiny.chats(4)), "eval.jsonl.bak": b"broken"})
    cloud_job |= {"model": "s3://data/base", "data": "s3://data/train", "output": "s3://data/out"}
    run = jobsdk.launch(
        **cloud_job, eval_data="s3://data/eval.jsonl", image="own:1", enable_network_isolation=True
    )
    run.wait()
    assert "train: 17 examples" in run.logs()
    assert "eval: 4 examples" in run.logs()
    arrived = {path.name for path in aws.folder.glob("*/*/ml/input/data/*/*")}
    assert not arrived & {"pytorch_model.bin", "eval.jsonl.bak", "train.jsonl", "train_old"}
    assert (run.download("here") / "adapter_model.safetensors").exists()
    assert aws.BUCKET not in [bucket["Name"] for bucket in aws.s3.list_buckets()["Buckets"]]


def test_a_spot_job_goes_on_from_its_last_whole_checkpoint(aws, job, cloud_job):
    settings = {"max_steps": 120, "save_steps": 30, "logging_steps": 1, "lora_dropout": 0.1}
    run = jobsdk.launch(**cloud_job | settings, spot=True)
    checkpoints = run.status().output + "checkpoints/checkpoint-"
    until(lambda: aws.objects(checkpoints + "30/training_args.bin") and run.status().step > 40)
    # A later one of which S3 has only part.
    half = checkpoints.removeprefix(f"s3://{aws.BUCKET}/") + "149/"
    aws.put({half + "jobsdk-checkpoint.json": aws.read(aws.objects(checkpoints)[0])}, aws.BUCKET)
    live = run.report().html
    assert all(part in live for part in ('state running"', '"Loss"', '"RAM"', "train: 64 examples"))
    aws.jobs[run.id].interrupt()
    uninterrupted = jobsdk.launch(**job | settings)
    status = run.wait()
    uninterrupted.wait()

    assert "checkpoint-149 is incomplete" in run.logs()
    step = re.search(r"Going on from checkpoint-(\d0)\.", run.logs())[1]
    aws.denied.add("logs")  # a completed run's report needs no log
    page = jobsdk.attach(run.id).report().html
    assert f"Restart: it went on from step {step}." in page
    assert f"{status.billed_seconds} s billed, 1 x ml.m5.xlarge" in page
    assert status.billed_seconds < aws.jobs[run.id].description["TrainingTimeInSeconds"]
    figures = [
        [(m["step"], m["loss"], m["tokens"]) for m in r.metrics()] for r in (run, uninterrupted)
    ]
    assert figures[0] == figures[1]
    ours, theirs = (
        load_file(r.download() / "adapter_model.safetensors") for r in (run, uninterrupted)
    )
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def test_two_uneven_hosts_train_like_one_and_another_machine_resumes_them(
    aws, job, cloud_job, monkeypatch
):
    settings = {"max_steps": 80, "trainer_args": {"bf16": False, "ddp_timeout": 10}}
    aws.late_hosts["algo-2"] = 12
    first = jobsdk.launch(**cloud_job | settings, instance_count=2)
    alone = jobsdk.launch(**job, **settings)
    until(first.metrics)
    stopped = first.stop()
    assert (stopped.state, stopped.instance_count) == ("stopped", 2)
    assert "\n[algo-2] [jobsdk] phase=prepare\n" in first.logs()
    alone.wait()
    expected = [line["loss"] for line in alone.metrics()]

    aws.late_hosts.clear()
    monkeypatch.setenv("JOBSDK_HOME", "another-machine")
    job["data"].unlink()
    assert "was trained with seed=42" in cli("resume", first.id, seed=1).stderr
    started = cli_json("resume", "--detach", first.id, instance_type="ml.m5.2xlarge")
    assert "-r1 is running" in cli("resume", first.id).stderr
    run = jobsdk.attach(started["run"])
    assert run.wait().instance_type == "ml.m5.2xlarge"
    assert f"Going on from checkpoint-{stopped.step}." in run.logs()
    assert [line["loss"] for line in run.metrics()] == pytest.approx(expected, rel=1e-3)
    assert (run.download() / "adapter_config.json").exists()


def test_a_rank_that_fails_on_another_host_gives_the_job_its_own_error(aws, cloud_job):
    Path("sitecustomize.py").write_text(
        "import os\nif os.getenv('RANK') == '1':\n    import torch\n"
        "    def fail(*_, **__): raise RuntimeError('a broken card')\n"
        "    torch.Tensor.backward = fail\n"
    )
    aws.image_environment["PYTHONPATH"] = f"{Path.cwd()}:{IMAGE_ENVIRONMENT['PYTHONPATH']}"
    with pytest.raises(RunFailed) as failure:
        jobsdk.launch(**cloud_job, instance_count=2).wait()
    assert failure.value.cause == "RuntimeError: a broken card"


def test_a_run_at_its_time_limit_saves_and_is_not_complete(aws, cloud_job):
    run = jobsdk.launch(**cloud_job | ENDLESS)
    until(run.metrics)
    aws.jobs[run.id].stop("MaxRuntimeExceeded")
    with pytest.raises(RunFailed, match=r"time limit\. Raise max_cost_usd or max_runtime"):
        run.wait()
    status = run.status()
    assert status.state == "stopped"
    assert aws.objects(f"{status.output}checkpoints/checkpoint-{status.step}/jobsdk-checkpoint")
    assert cli("download", run.id).returncode == 1


def test_a_job_whose_save_outlasts_the_grace_stops_itself_in_time(aws, cloud_job, monkeypatch):
    monkeypatch.setattr("jobsdk.backends.sagemaker.offers.GRACE_SECONDS", 0)
    run = jobsdk.launch(**cloud_job | ENDLESS, max_runtime_in_seconds=2)
    with pytest.raises(RunFailed, match="time limit"):
        run.wait()
    status = run.status()
    assert status.state == "stopped"
    assert aws.objects(f"{status.output}checkpoints/checkpoint-{status.step}/jobsdk-checkpoint")


def test_what_only_the_job_can_find_comes_back_as_its_own_words(cloud_job):
    done = cli("submit", **cloud_job, **{"trainer_args.weight_decai": 1})
    assert done.returncode == 2
    assert done.stderr.endswith("trainer_args.weight_decai. Did you mean weight_decay?\n")


def test_a_script_for_the_old_estimator_runs_and_no_secret_gets_out(aws):
    assert cli("secret", "wandb", stdin="k3y" * 13).returncode == 0
    run = jobsdk.launch(**estimator_script.settings(), instance_type="ml.m5.xlarge", role=aws.role)
    variables = estimator_script.check(run)
    assert variables["SM_CURRENT_INSTANCE_TYPE"] == "ml.m5.xlarge"
    assert "RANK" not in variables
    assert "key <WANDB_API_KEY>\n" in run.logs()
