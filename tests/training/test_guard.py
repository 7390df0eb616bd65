"""`DiskGuard`'s budget. A real small disk is in test_incidents.py."""

import re

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import jobsdk
from jobsdk.folders import size_of


@pytest.mark.parametrize("kind", ["adamw", "bf16", "lora", "momentum", "weights only"])
def test_the_size_said_before_the_first_step_is_that_of_a_checkpoint(kind, tmp_path, capsys):
    shape = {"n_embd": 256, "n_layer": 2, "n_head": 4, "vocab_size": 2000, "n_positions": 8}
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape))
    net = net.bfloat16() if kind == "bf16" else net
    if kind == "lora":
        net = get_peft_model(net, LoraConfig(r=256, fan_in_fan_out=True, task_type="CAUSAL_LM"))
    own = torch.optim.SGD(net.parameters(), momentum=0.9) if kind == "momentum" else None
    arguments = transformers.TrainingArguments(
        "out", max_steps=3, save_steps=2, save_only_model=kind == "weights only", use_cpu=True
    )
    transformers.Trainer(
        net,
        arguments,
        train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}],
        optimizers=(own, None),
        callbacks=[jobsdk.DiskGuard()],
    ).train()
    said = re.search(
        r"takes (\S+) MB: .* With 2 at once, they need (\S+) MB", capsys.readouterr().err
    )
    for megabytes, folder in zip(said.groups(), ("out/checkpoint-2", "out"), strict=True):
        assert 0.99 < float(megabytes) * 1e6 / size_of(tmp_path / folder) < 1.05
