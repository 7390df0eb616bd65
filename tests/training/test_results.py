"""Whole runs, and what they hand back."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load, load_file

import jobsdk
import tiny
from jobsdk import RunFailed
from shell import SHARED_DATA, cli, cli_json, needs_shared_data, output_of

ANSWER = """
import sys
sys.modules["jobsdk"] = None  # any import of it now fails
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
words = AutoTokenizer.from_pretrained(sys.argv[1])
chat = [{"role": "user", "content": sys.argv[2]}]
prompt = words.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
reply = model.generate(**prompt, max_new_tokens=20, do_sample=False)
print(words.decode(reply[0, prompt["input_ids"].shape[1]:]))
"""


def answer(folder, question="Name cat dog 3"):
    command = [sys.executable, "-c", ANSWER, folder, question]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.mark.parametrize(
    ("family", "method"),
    [("falcon", "qlora"), ("mistral", "lora"), ("llama", "full")],
)
def test_the_result_loads_without_jobsdk_gives_the_answer_and_stops(model, job, family, method):
    job |= {"model": model(family), "method": method, "learning_rate": 1e-2}
    run = jobsdk.launch(**job, max_steps=40, eval_share=0.1)
    status = run.wait()
    metrics = run.metrics()
    assert [line["step"] for line in metrics] == list(range(1, 41))
    assert metrics[-1]["loss"] < metrics[0]["loss"] / 3
    assert status.eval_loss == pytest.approx(metrics[-1]["eval_loss"], abs=1e-4)
    assert status.eval_loss < metrics[0]["loss"] / 3
    assert answer(run.download()) == "the big owl" + tiny.tokenizer(family).eos_token


def test_a_full_model_comes_back_in_the_precision_that_it_had(job, tmp_path):
    folder = tiny.save_model("llama", tmp_path / "half", torch.bfloat16)
    tiny.write_jsonl(job["data"], [{"text": "the big owl " * 50}] * 4)
    run = jobsdk.launch(**job | {"model": folder}, method="full", max_steps=2)
    run.wait()
    weights = load_file(run.download() / "model.safetensors")
    assert {tensor.dtype for tensor in weights.values()} == {torch.bfloat16}


def test_the_result_is_pushed_in_private_with_a_card_and_never_into_the_open(hub, job):
    job |= {"hub_model_id": "acme/tuned", "max_steps": 1}
    assert "needs a token that may write" in cli("submit", **job).stderr
    logged_in = ["env", "HF_TOKEN=hf_x", "HF_HUB_DISABLE_XET=1"]
    hub.pushed["acme/open"] = {"private": False}
    assert (
        "is public" in cli("submit", **job | {"hub_model_id": "acme/open"}, prefix=logged_in).stderr
    )
    cli_json("submit", **job, prefix=logged_in)
    pushed = hub.pushed["acme/tuned"]
    assert pushed["private"]
    assert load(pushed["adapter_model.safetensors"])
    assert b'    data: "chat.jsonl"\n' in pushed["README.md"]
    assert b"    max_steps: 1\n" in pushed["README.md"]


def test_loader_workers_run_under_a_long_path(job):
    arguments = {"dataloader_num_workers": 1}
    run = jobsdk.launch(**job, max_steps=2, output="long" * 30, trainer_args=arguments)
    assert run.wait(timeout=100).state == "completed"


def test_a_run_that_diverges_fails_and_exports_nothing(job):
    run = jobsdk.launch(**job, method="full", learning_rate=1e30, max_steps=8, save_steps=1)
    with pytest.raises(
        RunFailed, match=r"diverged .* each of 3 tries .* Lower learning_rate"
    ) as failure:
        run.wait()
    assert failure.value.exit_code == 1
    assert not list((output_of(run) / "model").iterdir())
    for weights in output_of(run).glob("checkpoints/*/model.safetensors"):
        assert all(tensor.isfinite().all() for tensor in load_file(weights).values())


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_qlora_trains_on_cuda(model, job, family):
    run = jobsdk.launch(**job | {"model": model(family)}, learning_rate=1e-2, max_steps=40)
    run.wait()
    assert "on cuda" in run.logs()
    assert answer(run.download()) == "the big owl" + tiny.tokenizer(family).eos_token


@pytest.mark.online
@needs_shared_data
def test_smollm2_learns_gsm8k_in_4_bits():
    name, data = "HuggingFaceTB/SmolLM2-135M-Instruct", SHARED_DATA / "messages_gsm8k.jsonl"
    settings = {"max_length": 512, "batch_size": 1, "max_rows": 1, "max_steps": 5, "output": "out"}
    run = jobsdk.attach(cli_json("submit", model=name, data=data, **settings)["run"])
    assert "79% of the 134,515,008 weights are in 4 bits" in run.logs()
    losses = [line["loss"] for line in run.metrics()]
    assert losses[-1] < 0.95 * losses[0]
    assert "Paris" in answer("out/model", "What is the capital of France?")
