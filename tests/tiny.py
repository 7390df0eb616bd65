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
    if family in ("bert", "xlm-roberta"):
        return save_encoder(family, folder)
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


def save_encoder(family, folder):
    """`bert` with WordPiece and no EOS, or `xlm-roberta`, as they come: with a head for masks."""
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    letters = [chr(code) for code in range(33, 127)]
    if family == "bert":
        pieces = [*special, *_ANIMALS, *letters, *(f"##{letter}" for letter in letters)]
        backend = Tokenizer(
            models.WordPiece(dict(map(reversed, enumerate(pieces))), unk_token="<unk>")
        )
        backend.pre_tokenizer, backend.decoder = (
            pre_tokenizers.BertPreTokenizer(),
            decoders.WordPiece(),
        )
    else:
        pieces = [*special, "▁", *(f"▁{name}" for name in _ANIMALS), *letters]
        backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    names = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "unk_token": "<unk>"}
    transformers.TokenizersBackend(tokenizer_object=backend, **names).save_pretrained(folder)
    sizes = {"vocab_size": 256, "intermediate_size": 128, "pad_token_id": 1, **_SHAPE}
    positions = 64 + 2 * (family != "bert")
    config = transformers.AutoConfig.for_model(family, max_position_embeddings=positions, **sizes)
    torch.manual_seed(0)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return folder


def tagged(count, seed=0):
    """Sentences in which `big owl` is a BIRD and `fox` a BEAST."""
    pick, parts = random.Random(seed), ["the", "cat", "saw", "a", "fox", "big owl"]
    tags = {"fox": "B-BEAST", "big": "B-BIRD", "owl": "I-BIRD"}
    sentences = (" ".join(pick.choices(parts, k=pick.randint(2, 7))).split() for _ in range(count))
    return [{"tokens": ws, "ner_tags": [tags.get(w, "O") for w in ws]} for ws in sentences]


def write_conll(path, rows, mark="\t"):
    lines = (map(mark.join, zip(row["tokens"], row["ner_tags"], strict=True)) for row in rows)
    path.write_text("".join("\n".join(each) + "\n\n" for each in lines))
    return path
