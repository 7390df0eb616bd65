"""AutoTrain's settings as job files. test_incidents.py runs one locally."""

import json
from pathlib import Path

import pytest

from jobsdk import InputError
from jobsdk.autotrain import convert
from jobsdk.jobfile import as_job
from shell import ROOT, SHARED_DATA, cli, needs_shared_data, require_mounts

SECRET = "hf_" + "a1B2" * 9


def converted(content, *words):
    """The job that the printed file gives, and the file's comments."""
    Path("theirs").write_text(content if isinstance(content, str) else json.dumps(content))
    text = convert(Path("theirs"), words).as_yaml()
    assert SECRET not in text
    Path("job.yaml").write_text(text)
    return as_job("job.yaml", {}), "\n".join(line for line in text.split("\n") if line[:1] == "#")


def test_the_example_converts_by_one_command_and_runs_on_sagemaker(aws, model):
    require_mounts()
    Path("examples").symlink_to(ROOT / "examples")
    where = {"instance_type": "ml.m5.xlarge", "role": aws.role}
    done = cli("convert", "examples/autotrain/config.yml", model=model("llama"), **where)
    assert "No equal: use_flash_attention_2='true'" in done.stderr
    Path("job.yaml").write_text(done.stdout)
    done = cli("submit", "job.yaml", epochs=1)
    assert "10 steps of 4 " in done.stderr
    assert Path("pirate/model/model.safetensors").exists(), done.stderr


@needs_shared_data
def test_a_real_form_keeps_its_meaning_on_eight_gpus():
    words = ("model=a/b", "data=d.jsonl", "instance_type=ml.g6e.48xlarge")
    job, notes = converted((SHARED_DATA / "autotrain_params.json").read_text(), *words)
    assert (job.batch_size, job.max_length, job.learning_rate, job.epochs) == (64, 1024, 3e-5, 3)
    assert (job.method, job.merge, job.lora_dropout, job.logging_steps) == (
        "qlora",
        True,
        0.05,
        None,
    )
    assert job.trainer_args == {
        **{"optim": "adamw_torch", "lr_scheduler_type": "linear", "warmup_steps": 0.1},
        **{"weight_decay": 0, "max_grad_norm": 1, "save_total_limit": 1, "fp16": True},
    }
    left = ("auto_find_batch_size", "chat_template", "distributed_backend", "eval_strategy")
    left += ("padding", "unsloth", "use_flash_attention_2", "target_modules")
    assert [name for name in left if name not in notes] == []


def test_the_word_false_is_false_and_what_is_left_out_takes_autotrains_default():
    job, notes = converted(
        {"model": "a/b", "data_path": "c/d", "peft": "false", "lora_r": "8", "lr": 1}
    )
    assert (job.method, job.batch_size, job.max_length) == ("full", 8, 1024)
    assert job.data == "hf://datasets/c/d:train"
    assert "change nothing: lora_r." in notes
    assert "convert with processes=N" in notes


def test_yaml_with_a_folder_a_token_and_settings_without_an_equal(monkeypatch):
    monkeypatch.setenv("HF_USERNAME", "me")
    Path("my data").mkdir()
    Path("my data/valid.csv").touch()
    text = f"""\ufefftask: llm:sft\r
base_model: a/b
project_name: tuned
data:
  path: my data/
  train_split: train
  valid_split: valid
  chat_template: chatml
  column_mapping: {{text_column: talk}}
params:
  peft: True
  quantization: int8
  batch_size: 3
  target_modules: q_proj,v_proj
  "odd\\nseed: 1": {SECRET}
hub: {{username: "${{HF_USERNAME}}", token: {SECRET}, push_to_hub: true}}
"""
    job, notes = converted(text, "processes=2", "trainer_args.optim=sgd")
    assert (job.data, job.eval_data) == tuple(
        f"{Path.cwd()}/my data/{n}" for n in ("train.*", "valid.csv")
    )
    assert (job.method, job.batch_size, job.seed, job.hub_model_id) == ("lora", 24, 42, "me/tuned")
    assert job.columns == {"messages": "talk"}
    assert job.trainer_args == {"warmup_steps": 0.1, "eval_strategy": "epoch", "optim": "sgd"}
    for name in ("token", "quantization='int8'", "target_modules='q_proj", "='chatml'", "'odd"):
        assert name in notes


@pytest.mark.parametrize(
    ("task", "columns"),
    [
        ("llm-dpo", {"text_column": "chosen", "rejected_text_column": "rejected"}),
        ("text-classification", {"text_column": "text", "target_column": "label"}),
        ("token_classification", {"tokens_column": "tokens", "tags_column": "ner_tags"}),
    ],
)
def test_the_other_tasks_keep_their_columns_and_their_own_settings(task, columns):
    data = {"path": "c/d", "valid_split": "en:test"}
    data["column_mapping"] = {theirs: f"my {ours}" for theirs, ours in columns.items()}
    own = {"dpo_beta": 0.3} if task == "llm-dpo" else {"early_stopping_patience": 2}
    job, _ = converted({"task": task, "base_model": "a/b", "data": data, "params": own})
    assert job.task == task.removeprefix("llm-").replace("-", "_")
    assert job.columns == {ours: f"my {ours}" for ours in columns.values()}
    assert job.model_dump(include=set(own)) == own
    assert job.eval_data == "hf://datasets/c/d:en:test"
    expected = ("qlora", 1024, 3e-5) if task == "llm-dpo" else ("full", 128, 5e-5)
    assert (job.method, job.max_length, job.learning_rate) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"task": "llm-orpo"}, "'llm_orpo' has no equal"),
        ({"task": "llm", "params": {"trainer": "reward"}}, "'reward' has no equal"),
        ({"batch_size": "two"}, "batch_size='two': should be a whole number"),
        ({"lr": "fast"}, "learning_rate='fast'"),
        ({"lr": "1", "peft": "maybe"}, "peft='maybe': should be true or false"),
        ({"max_seq_length": "128"}, "Add task=text_classification or"),
        ({"model": "a/b", "data": "chat.jsonl", "epochs": 1}, "does not hold AutoTrain's"),
        ("[" * 5000, "16 levels"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_converted_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        converted(content)
