"""Large models that take no disk: the true config and safetensors headers, over sparse files."""

import json
import math
import os

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion


def _gated(kind, layers, hidden, heads, kv_heads, width, vocabulary, context, **more):
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": width,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        **more,
    }


def _falcon(layers, hidden, heads, **more):
    shape = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return {"model_type": "falcon", "vocab_size": 65024, **shape, **more}


_TIED = {"tie_word_embeddings": True}
CONFIGS = {
    "falcon-7b": _falcon(32, 4544, 71),
    "falcon-40b": _falcon(60, 8192, 128, new_decoder_architecture=True, num_kv_heads=8),
    "mistral-7b": _gated("mistral", 32, 4096, 32, 8, 14336, 32000, 32768, sliding_window=None),
    "mixtral-8x7b": _gated("mixtral", 32, 4096, 32, 8, 14336, 32000, 32768),
    "llama-2-7b": _gated("llama", 32, 4096, 32, 32, 11008, 32000, 4096),
    "llama-2-70b": _gated("llama", 80, 8192, 64, 8, 28672, 32000, 4096),
    "llama-3-8b": _gated("llama", 32, 4096, 32, 8, 14336, 128256, 8192),
    "llama-3-70b": _gated("llama", 80, 8192, 64, 8, 28672, 128256, 8192),
    "llama-3.2-1b": _gated("llama", 16, 2048, 32, 8, 8192, 128256, 131072, **_TIED),
    "llama-3.2-3b": _gated("llama", 28, 3072, 24, 8, 8192, 128256, 131072, **_TIED),
    "qwen2.5-14b": _gated("qwen2", 48, 5120, 40, 8, 13824, 152064, 32768),
    "qwen3-4b": _gated("qwen3", 36, 2560, 32, 8, 9728, 151936, 40960, **_TIED),
    "qwen3-30b-a3b": _gated("qwen3_moe", 48, 2048, 32, 4, 6144, 151936, 40960, head_dim=128),
    "phi-3-mini": _gated("phi3", 32, 3072, 32, 32, 8192, 32064, 4096),
    "gemma-2-2b": _gated("gemma2", 26, 2304, 8, 4, 9216, 256000, 8192),
    "smollm2-135m": _gated("llama", 30, 576, 9, 3, 1536, 49152, 8192, **_TIED),
    "gpt2": {"model_type": "gpt2"},
}
_SHARD_BYTES = 5 * 10**9


def config_of(name, **changes):
    settings = CONFIGS[name] | changes
    return AutoConfig.for_model(settings.pop("model_type"), dtype="bfloat16", **settings)


def save(name, folder, *, suffix="safetensors", **changes):
    """With `suffix="bin"` the files have a size and no content. Add a tokenizer to plan a job."""
    config = config_of(name, **changes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tensors = revert_weight_conversion(model, model.state_dict())  # experts, one by one
    if config.tie_word_embeddings and config.model_type != "falcon":  # which stores it twice
        del tensors["lm_head.weight"]

    shards, end = [{}], 0
    for key, tensor in tensors.items():
        size = 2 * math.prod(tensor.shape)
        if end and end + size > _SHARD_BYTES:
            shards.append({})
            end = 0
        shards[-1][key] = {
            "dtype": "BF16",
            "shape": tensor.shape,
            "data_offsets": [end, end + size],
        }
        end += size

    stem = "model" if suffix == "safetensors" else "pytorch_model"
    files = {}
    for number, shard in enumerate(shards, 1):
        path = folder / f"{stem}-{number:05}-of-{len(shards):05}.{suffix}"
        header = json.dumps(shard).encode() if suffix == "safetensors" else b""
        path.write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(path, 8 + len(header) + max(t["data_offsets"][1] for t in shard.values()))
        files |= dict.fromkeys(shard, path.name)
    (folder / f"{stem}.{suffix}.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )
    return folder
