"""The fast ways give the tokenizer's own ids, and its own places for the answers."""

import json
import random
from itertools import islice

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

import corpus
import jobsdk
import tiny
import vocabularies
from jobsdk.data import engines, pieces
from jobsdk.data.encoding import Encoder

ODD = [
    *" \n\t\r'.,(_/sStTaA1", *("  ", "'ll", "the", " owl", "123", "é", "e\u0301", "猫"),
    *("\xa0", "\u2028"),
    *("\x1c", "\x85", "\u017f", "\u212a", "٣", "²", "😀", "\0", "\x04"),
    *("▁", "<0x0A>", "</s>", "<|im_end|>"),
]  # fmt: skip
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def odd_texts(count):
    pick = random.Random(0)
    return ["".join(pick.choices(ODD, k=pick.randint(1, 30))) for _ in range(count)]


def assert_exact(engine, backend, texts, unknown=""):
    """Past an `unknown` character, which a tokenizer drops, its own offsets are off."""
    pick = random.Random(1)
    answers = [[tuple(sorted(pick.sample(range(len(text) + 1), 2)))] for text in texts]
    answers = [
        None if set(text) & set(unknown) else a for text, a in zip(texts, answers, strict=True)
    ]
    pairs = (each.encode(texts, answers) for each in (engine, engines.Reference(backend)))
    for text, ours, theirs in zip(texts, *pairs, strict=True):
        assert (ours.ids.tolist(), ours.answers) == (theirs.ids.tolist(), theirs.answers), ascii(
            text
        )


def trained(model, trainer, splitter, normalizer=None):
    backend = Tokenizer(model)
    backend.pre_tokenizer, backend.normalizer = splitter, normalizer
    options = {
        "vocab_size": 1500,
        "special_tokens": ["?", "</s>", "<|im_end|>"],
        "show_progress": False,
    }
    backend.train_from_iterator(odd_texts(3000), trainer(**options))
    return backend


@pytest.mark.parametrize("normalizer", [None, normalizers.NFC()])
@pytest.mark.parametrize("pattern", [None, *engines.TESTED_PATTERNS], ids=range(4))
def test_fastokens_is_exact_on_each_kind_that_it_is_used_for(pattern, normalizer):
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if pattern:
        splitter = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(pattern), "isolated"), BYTES]
        )
    backend = trained(models.BPE(), trainers.BpeTrainer, splitter, normalizer)
    description = json.loads(backend.to_str())
    assert engines.Fastokens.suits(description)
    assert_exact(engines.Fastokens(backend, description), backend, odd_texts(3000))


@pytest.mark.parametrize(
    "backend",
    [
        lambda: trained(models.BPE(), trainers.BpeTrainer, pre_tokenizers.Metaspace()),
        lambda: trained(models.BPE(), trainers.BpeTrainer, pre_tokenizers.ByteLevel()),
        lambda: trained(
            models.WordPiece(unk_token="?"),
            trainers.WordPieceTrainer,
            pre_tokenizers.BertPreTokenizer(),
            normalizers.BertNormalizer(),
        ),
        lambda: tiny.tokenizer("mistral").backend_tokenizer,
    ],
    ids=["metaspace", "prefix space", "wordpiece", "mistral"],
)
def test_pieces_are_exact_on_other_kinds(backend):
    backend = backend()
    description = json.loads(backend.to_str())
    assert not engines.Fastokens.suits(description)
    cuts = pieces.find_cuts(backend, description)
    assert " " in cuts
    unknown = [
        mark
        for mark in set("".join(ODD))
        if backend.encode(f"a{mark}").ids == backend.encode("a").ids
    ]
    assert_exact(pieces.Pieces(backend, cuts), backend, odd_texts(3000), unknown)


@pytest.mark.online
@pytest.mark.parametrize("name", vocabularies.NAMES)
def test_real_tokenizers_are_fast_and_exact(name, tmp_path):
    words = vocabularies.load(name, tmp_path)
    engine = Encoder(words, fast=True).engine
    assert type(engine) is (
        engines.Fastokens if name in ("smollm2", "gpt2", "mistral") else pieces.Pieces
    )
    texts = odd_texts(2000) + list(islice(corpus.passages(), 500))
    assert_exact(engine, words.backend_tokenizer, texts, "\x1c\x04" * (name == "xlm-r"))


def test_an_engine_that_goes_wrong_is_caught_and_its_work_redone(job, monkeypatch):
    tiny.write_jsonl(job["data"], tiny.chats(6000))
    right = jobsdk.prepare(**job, output="right")
    encode = engines.Fastokens.encode
    monkeypatch.setattr(
        engines.Fastokens,
        "encode",
        lambda self, texts, spans: encode(self, [t.upper() for t in texts], spans),
    )
    redone = jobsdk.prepare(**job, output="redone")
    assert (right.notes, redone.fingerprint) == ([], right.fingerprint)
    assert "differed from the model's own" in redone.notes[0]
