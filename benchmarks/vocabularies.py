"""Real tokenizers of each kind, beside a tiny model that has as many embeddings."""

import subprocess
import sys
import zipfile
from pathlib import Path

import trl
from tokenizers import Regex, pre_tokenizers
from transformers import (
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    LlamaTokenizer,
    TokenizersBackend,
)

NAMES = ("smollm2", "gpt2", "mistral", "falcon", "xlm-r")
_ON_HUB = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "xlm-r": "FacebookAI/xlm-roberta-base"}
_TEMPLATES = Path(trl.__file__).parent / "chat_templates"


def load(name, folder):
    """`falcon` is GPT-2's vocabulary behind Falcon's pre-tokenisers. Those that have no chat
    template get SmolLM2's."""
    if name == "mistral":  # from its makers' own package
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder]
        subprocess.run([*pip, "mistral-common"], check=True, capture_output=True)
        wheel = zipfile.ZipFile(next(folder.glob("mistral_common*.whl")))
        (folder / "tokenizer.model").write_bytes(
            wheel.read("mistral_common/data/tokenizer.model.v1")
        )
        words = LlamaTokenizer.from_pretrained(folder, legacy=False, add_bos_token=True)
        words.chat_template = (_TEMPLATES / "mistral.jinja").read_text()
        return words
    words = AutoTokenizer.from_pretrained(_ON_HUB.get(name, "openai-community/gpt2"))
    if name == "falcon":
        backend = words.backend_tokenizer
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Punctuation("contiguous"),
                pre_tokenizers.ByteLevel(add_prefix_space=False),
                pre_tokenizers.Digits(),
                pre_tokenizers.Split(Regex("[0-9][0-9][0-9]"), "isolated"),
            ]
        )
        words = TokenizersBackend(tokenizer_object=backend, eos_token=words.eos_token)
    if not words.chat_template:
        words.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
        words.chat_template = (_TEMPLATES / "smollm2.jinja").read_text()
    return words


def save_model(name, folder):
    folder.mkdir(parents=True)
    words = load(name, folder)
    shape = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
    }
    LlamaForCausalLM(LlamaConfig(vocab_size=len(words), **shape)).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder
