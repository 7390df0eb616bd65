"""Real architectures and tokenizers, small enough to train in a second."""

import json
import random
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

FAMILIES = ("llama", "mistral", "falcon")
TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
_ANIMALS = ["cat", "dog", "owl", "fox", "bee", "elk", "ant", "eel"]
_SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_GATED = _SHAPE | {"intermediate_size": 128, "num_key_value_heads": 2}
_CONFIGS = {
    "llama": _GATED | {"max_position_embeddings": 256},
    "mistral": _GATED | {"max_position_embeddings": 256},
    "mixtral": _GATED | {"num_local_experts": 4, "max_position_embeddings": 256},
    "falcon": _SHAPE | {"new_decoder_architecture": True, "num_kv_heads": 2},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128},
}


def chat(*contents, system=None):
    roles = ["user", "assistant"] * len(contents)
    turns = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def chats(count, seed=0):
    pick = random.Random(seed)
    return [
        chat(f"Name {' '.join(pick.choices(_ANIMALS, k=pick.randint(1, 6)))} {i}", "the big owl")
        for i in range(count)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tokenizer(family):
    """Llama: ChatML, pad is EOS. Mistral: adds BOS, no pad. The rest: no template, BOS or pad."""
    spaced = family in ("mistral", "mixtral")
    backend = Tokenizer(models.BPE())
    if spaced:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in (10, *range(33, 127))]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    text = [f"user assistant Name {' '.join(_ANIMALS)} the big owl [INST] ### User: Assistant:"]
    trainer = trainers.BpeTrainer(
        vocab_size=384, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(text, trainer)
    names = {"eos_token": "</s>"}
    if spaced:
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 1)]
        )
        names |= {"bos_token": "<s>", "chat_template": (TEMPLATES / "mistral.jinja").read_text()}
    if family == "llama":
        names = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
        names["chat_template"] = (
            "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
            "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
        )
    return transformers.TokenizersBackend(tokenizer_object=backend, **names)


def save_model(family, folder, dtype=torch.float32, **save_options):
    words = tokenizer(family)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=384,
        bos_token_id=words.bos_token_id,
        eos_token_id=words.eos_token_id,
        initializer_range=0.1,
        **_CONFIGS[family],
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).to(dtype)
    model.save_pretrained(folder, **save_options)
    words.save_pretrained(folder)
    return folder


def trained_text(words, item):
    return words.decode([label for label in item["labels"] if label != -100])
