import pickle
from pathlib import Path

import pytest
from pydantic import ValidationError

from jobsdk import InputError, Job, RunFailed
from jobsdk.jobfile import as_job, from_words

BASE = {"model": "acme/model", "data": "chat.jsonl"}
WORDS = ["model=acme/model", "data=chat.jsonl"]
SECRET = "hf_" + "a1B2" * 9


def from_yaml(text, name="job.yaml"):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return as_job(path, {})


def test_python_yaml_and_words_give_the_same_job():
    expected = Job(
        **BASE,
        learning_rate=2e-5,
        max_steps=1000,
        merge=True,
        columns={"prompt": "question"},
        trainer_args={"adam_epsilon": 1e-7, "save_strategy": "no", "report_to": ["none"]},
        environment={"LEVEL": "1.10"},
    )
    text = """
model: acme/model
data: chat.jsonl
learning_rate: 2e-5
max_steps: 1e3
merge: yes
eval_data:
columns: {prompt: question}
trainer_args:
  adam_epsilon: 1e-7
  save_strategy: no
  report_to: [none]
environment:
  LEVEL: 1.10
"""
    words = "learning_rate=2e-5 max_steps=1_000 merge=true columns.prompt=question eval_data=null"
    words += " trainer_args.adam_epsilon=1e-7 trainer_args.save_strategy=no"
    words += " trainer_args.report_to=[none] environment.LEVEL=1.10"
    assert from_yaml(text) == expected
    assert from_words(WORDS + words.split()) == expected
    assert expected.learning_rate == 2e-5


@pytest.mark.parametrize("text", ["0123456", "12e4567", "true", "1.10", "a=b: [c]", "$(ls) 'x'"])
def test_text_stays_text(text):
    assert from_words([*WORDS, f"revision={text}"]).revision == text


def test_a_commit_that_looks_like_a_number_stays_text_in_yaml():
    assert from_yaml("model: a/b\ndata: d\nrevision: 0123e45").revision == "0123e45"


def test_a_file_as_windows_and_people_save_it():
    text = "\ufeff# my job\r\n\r\nModel: acme/model\r\nDATA: chat.jsonl\r\nMax-Length: 64\r\n"
    assert from_yaml(text + "method: LoRA\r\n") == Job(**BASE, max_length=64, method="lora")


def test_paths_in_a_file_are_relative_to_it_and_overrides_to_the_shell(tmp_path):
    (tmp_path / "my jobs" / "base").mkdir(parents=True)
    from_yaml("model: base\ndata: ../chat.jsonl\noutput: out\nscratch: s", "my jobs/job.yaml")
    job = from_words(["my jobs/job.yaml", "scratch=fast"])
    assert job.model == str(tmp_path / "my jobs" / "base")
    assert job.data == str(tmp_path / "chat.jsonl")
    assert job.output == str(tmp_path / "my jobs" / "out")
    assert job.scratch == str(tmp_path / "fast")


def test_a_dotted_override_keeps_the_other_entries():
    from_yaml("model: a/b\ndata: d\ntrainer_args: {weight_decay: 0.1, optim: sgd}")
    job = from_words(["job.yaml", "trainer_args.optim=adafactor"])
    assert job.trainer_args == {"weight_decay": 0.1, "optim": "adafactor"}


def test_an_instance_type_implies_sagemaker_and_the_same_job_runs_in_docker():
    job = Job(**BASE).replace(instance_type="ml.g5.xlarge", spot=True)
    assert job.backend == "sagemaker"
    assert job.replace(backend="docker").backend == "docker"


def test_a_job_is_frozen_and_replace_checks_again():
    job = Job(**BASE)
    with pytest.raises(ValidationError):
        job.seed = 1
    assert job.replace(seed=1).seed == 1
    with pytest.raises(InputError, match="seed=-1"):
        job.replace(seed=-1)


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("learning_rat", "learning_rate"),
        ("lr", "learning_rate"),
        ("max_seq_length", "max_length"),
        ("epoch", "epochs"),
        ("lora_rank", "lora_r"),
        ("weight_decay", "trainer_args.weight_decay"),
    ],
)
def test_an_unknown_key_gets_the_nearest(key, meant):
    with pytest.raises(InputError, match=f"'{key}'. Did you mean {meant}\\?"):
        Job(**BASE, **{key: 1})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": None}, "data is required"),
        ({"data": ""}, "data=''"),
        ({"batch_size": 0}, "batch_size=0: should be greater than or equal to 1"),
        ({"batch_size": True}, "batch_size=True: should be a number"),
        ({"max_steps": 1.5}, "max_steps=1.5"),
        ({"learning_rate": "fast"}, "learning_rate='fast'"),
        ({"learning_rate": float("nan")}, "learning_rate=nan"),
        ({"method": "qlor"}, "method='qlor': should be 'qlora', 'lora' or 'full'"),
        ({"columns": {"question": "prompt"}}, "columns.question"),
        ({"method": "full", "merge": True}, "merge=True needs an adapter"),
        ({"method": "full", "lora_r": 8}, "lora_r=8 needs an adapter"),
        ({"eval_data": "e", "eval_share": 0.1}, "eval_data and eval_share"),
        ({"model": "./local", "revision": "v1"}, "revision is for Hub models"),
        ({"batch_size": 3, "processes": 2}, "batch_size=3 .* processes=2"),
        ({"data": "https://example.com/d.jsonl"}, "data is a URL"),
        ({"trainer_args": {"num_train_epochs": 2}}, "decided by epochs"),
        ({"trainer_args": {"assistant_only_loss": False}}, "not supported"),
        ({"data": "s3://bucket/sets", "eval_data": "s3://bucket/sets/test"}, "would be trained on"),
        ({"data": "s3://Bad_Name/x"}, "no valid bucket name"),
        ({"output": "s3://bucket/x"}, "output is a URL, but with backend=local"),
        ({"backend": "sagemaker", "scratch": "s3://bucket/x"}, "so output must be too"),
        ({"spot": True}, "spot means nothing to backend=local. Set backend=sagemaker"),
        ({"backend": "local", "instance_type": "ml.g5.xlarge"}, "instance_type means nothing"),
        ({"backend": "sagemaker", "subnets": ["a"]}, "subnets needs security_group_ids"),
        ({"backend": "sagemaker", "instance_count": 3}, "instance_count=3"),
        ({"backend": "docker", "image": "--privileged"}, "image='--privileged'"),
        ({"backend": "docker", "image": "a", "enable_network_isolation": True}, "way to the Hub"),
        ({"hyperparameters": {"a": 1}}, "hyperparameters needs script"),
        ({"script": "a.py", "channels": {"train": "d"}}, "channels.train and data are both set"),
        ({"script": "a.py", "channels": {"code": "d"}}, "channels.code is a name that jobsdk uses"),
        ({"script": "a.py", "channels": {"../a": "d"}}, "channels.../a: String should match"),
        ({"script": "a.py", "channels": {"a": "ftp://h/d"}}, "channels.a is a URL"),
        ({"script": "a.py", "torchrun": False, "processes": 2}, "processes=2 needs torchrun"),
        ({"script": "a.sh", "torchrun": True}, "starts its own processes"),
        ({"script": "a.py", "epochs": 2}, "Set hyperparameters.epochs"),
        ({"environment": {"HF_HOME": "/x"}}, "environment.HF_HOME .* set scratch"),
    ],
)
def test_a_bad_value_or_combination_names_the_setting(settings, message):
    with pytest.raises(InputError, match=message):
        Job(**BASE | settings)


@pytest.mark.parametrize(
    "word",
    [
        f"hf_token={SECRET}",
        f"environment.HF_TOKEN={SECRET}",
        f"environment.WANDB_API_KEY={SECRET[3:]}",
        f"environment.ANYTHING={SECRET}",
        f"environment.PIP_INDEX_URL=https://me:{SECRET[3:]}@example.com",
        f"trainer_args.hub_token={SECRET}",
        f"hyperparameters.hfToken={SECRET[3:]}",
        f"docker_args=--env=HF_TOKEN={SECRET[3:]}",
        f"environment={{HF_TOKEN: {SECRET}",
        SECRET,
    ],
)
def test_a_secret_is_refused_and_not_repeated(word):
    with pytest.raises(InputError) as refusal:
        from_words([*WORDS, word])
    assert SECRET[3:] not in str(refusal.value)
    assert "jobsdk secret hf" in str(refusal.value) or word == SECRET or "{" in word


def test_variables_that_only_sound_like_secrets_pass():
    variables = {"TOKENIZERS_PARALLELISM": "false", "MAX_TOKENS": "5", "SEP_TOKEN": "[SEP]"}
    assert Job(**BASE, environment=variables).environment == variables


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold settings"),
        ("model=a\ndata=b", "must hold settings"),
        ("model: a\nmodel: b", "line 2: found duplicate key"),
        ("model: a\nModel: b", "model is set twice"),
        ("model: a\n\tdata: b", "not valid YAML at line 2"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML at line 1"),
        (b"model: caf\xe9", "UTF-8"),
        ("model: " + "[" * 5000, "16 levels"),
        ("a: &a [1]\nb: [" + "*a," * 50 + "]", "16 aliases"),
        ("#" * 300_000, "over the limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_gets_a_clear_refusal(text, message):
    with pytest.raises(InputError, match=message):
        from_yaml(text)


def test_a_failure_survives_being_sent_between_processes():
    error = pickle.loads(pickle.dumps(RunFailed("run", "cause", "tail", 2)))
    assert (error.run, error.cause, error.log_tail, error.exit_code) == ("run", "cause", "tail", 2)
