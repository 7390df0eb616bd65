"""The merge that holds a part at a time, against PEFT's own."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import tiny
from jobsdk import Job
from jobsdk.training import merge
from jobsdk.training.loading import add_adapters


def as_bin(folder):
    """With the embeddings a second time, as in Falcon-40B's files."""
    torch.save(
        AutoModelForCausalLM.from_pretrained(folder).state_dict(), folder / "pytorch_model.bin"
    )
    for path in folder.glob("model*safetensors*"):
        path.unlink()


def without_prefix(folder):
    """As in GPT-2's own files."""
    tensors = load_file(path := folder / "model.safetensors")
    save_file({name.removeprefix("transformer."): t.clone() for name, t in tensors.items()}, path)


@pytest.mark.parametrize(
    ("family", "shard", "change"),
    [
        ("falcon", "1GB", as_bin),
        ("falcon", "100KB", str),
        ("mistral", "50KB", str),
        ("mixtral", "100KB", str),
        ("mixtral", "1GB", as_bin),
        ("gpt2", "1GB", without_prefix),
    ],
)
def test_it_equals_pefts_merge(tmp_path, monkeypatch, family, shard, change):
    monkeypatch.setattr(merge, "MERGED_SHARD_BYTES", 60_000)
    base = tiny.save_model(family, tmp_path / "base", torch.bfloat16, max_shard_size=shard)
    change(base)
    job = Job(model=base, data="d")
    adapted = add_adapters(AutoModelForCausalLM.from_pretrained(base), job)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    adapted.save_pretrained("adapter")
    merge.merge_into(job, base, tmp_path / "adapter", tmp_path / "merged")

    original = AutoModelForCausalLM.from_pretrained(base)
    before = {name: tensor.clone() for name, tensor in original.state_dict().items()}
    theirs = (
        PeftModel.from_pretrained(original, "adapter")
        .merge_and_unload(safe_merge=True)
        .state_dict()
    )
    ours = AutoModelForCausalLM.from_pretrained("merged").state_dict()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert sum(not torch.equal(ours[name], before[name]) for name in ours) >= 8
    assert len(list(tmp_path.glob("merged/*.safetensors"))) > 1
