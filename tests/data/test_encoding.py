import json
import re
from contextlib import suppress

import numpy as np
import pytest
import trl
from hypothesis import given
from hypothesis import strategies as st

import masks
import tiny
from jobsdk import InputError
from jobsdk.data.chat import ChatFormat
from jobsdk.data.encoding import Encoder
from jobsdk.data.examples import Completion, Conversation, Encoded, Text, trained_mask
from jobsdk.data.files import BadRow
from jobsdk.data.skeletons import Skeletons

TALK = tiny.chat("Name a cat", "the owl", "and a dog? \n", "big fox", system="Be brief.")
CALL = {"id": "abc123456", "type": "function", "function": {"name": "look", "arguments": {"a": 1}}}
TOOL_TALK = [
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "sunny", "tool_call_id": "abc123456"},
    {"role": "assistant", "content": "Fine."},
]


def conversation(messages, tools=None):
    answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    return Conversation(messages, answers, tools)


def encode(words, example):
    encoder = Encoder(words)
    (document,) = encoder.encode([encoder.render(example)])[0].fit(10_000)
    return document


def learnt(words, document):
    return words.decode(document.ids[trained_mask([document])])


def with_template(name):
    words = tiny.tokenizer("falcon")
    words.chat_template = (tiny.TEMPLATES / f"{name}.jinja").read_text()
    marks = re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", words.chat_template)
    words.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": sorted(set(marks))})
    return words


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", "the owl<|im_end|>\nbig fox<|im_end|>\n"),
        ("mistral", "the owl</s> big fox</s>"),
        ("falcon", "the owl</s>\nbig fox</s>\n"),
    ],
)
def test_only_answers_and_their_stop_tokens_are_learnt(family, expected):
    words = tiny.tokenizer(family)
    assert learnt(words, encode(words, conversation(TALK["messages"]))) == expected


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_only_the_completion_and_eos_are_learnt(family):
    words = tiny.tokenizer(family)
    for completion in (" the owl", " the owl" + words.eos_token):
        document = encode(words, Completion("Name a cat", completion))
        assert learnt(words, document).strip() == "the owl" + words.eos_token


@pytest.mark.parametrize(
    "example",
    [
        conversation(TALK["messages"]),
        Text("the owl"),
        Text("<s>the owl"),
        Completion("Name", " the owl"),
        Completion("<s>Name", " the owl"),
    ],
)
@pytest.mark.parametrize("template", [True, False])
def test_there_is_exactly_one_bos(example, template):
    words = tiny.tokenizer("mistral")
    words.chat_template = words.chat_template if template else None
    ids = encode(words, example).ids.tolist()
    assert ids[0] == words.bos_token_id
    assert ids.count(words.bos_token_id) == 1


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        *((n, TALK["messages"]) for n in ("smollm2", "mistral", "llama3", "qwen2_5", "gemma3")),
        *((n, TALK["messages"][1:]) for n in ("mistral_v3", "mistral_7b_v0_3", "gemma", "phi3")),
        *((n, TOOL_TALK) for n in ("qwen2_5", "llama3_1", "mistral_7b_v0_3")),
    ],
)
def test_tokens_and_masks_equal_trls(name, messages):
    words = with_template(name)
    marked = trl.get_training_chat_template(words, require_prefix_preservation=False)
    theirs = words.apply_chat_template(
        messages, chat_template=marked, return_assistant_tokens_mask=True
    )
    ours = encode(words, conversation(messages))
    assert ours.ids.tolist() == theirs["input_ids"]
    assert trained_mask([ours]).tolist() == [bool(flag) for flag in theirs["assistant_masks"]]


@pytest.mark.parametrize("name", ["mistral_7b_v0_3", "mistral_v3", "gemma"])
def test_a_system_prompt_that_the_template_drops_or_rejects_is_kept(name):
    words = with_template(name)
    document = encode(words, conversation(TALK["messages"]))
    assert "Be brief.\n\nName a cat" in words.decode(document.ids)
    assert "brief" not in learnt(words, document)


def test_a_template_without_tools_gets_them_as_text():
    words = tiny.tokenizer("llama")
    document = encode(words, conversation(TOOL_TALK, [CALL]))
    assert '<tools>\n{"id": "abc123456"' in words.decode(document.ids)
    assert "user\n<tool_response>\nsunny\n</tool_response>" in words.decode(document.ids)
    assert learnt(words, document) == (
        '<tool_call>\n{"name": "look", "arguments": {"a": 1}}\n</tool_call><|im_end|>\n'
        "Fine.<|im_end|>\n"
    )


def test_ids_that_mistral_rejects_are_respelt_and_still_pair_up():
    words = with_template("mistral_7b_v0_3")
    talk = json.loads(json.dumps(TOOL_TALK).replace("abc123456", "call_1"))
    text = words.decode(encode(words, conversation(talk)).ids)
    first, second = re.findall(r'id": "(\w{9})"', text)
    assert first == second


def test_masks_equal_trls_on_every_template_that_it_knows():
    """But for those in which TRL does not learn an answer's own reasoning."""
    pairs = {
        (name, case): masks.compare(words, tagged, messages)
        for name, words, tagged in masks.templates()
        for case, messages in masks.CASES.items()
    }
    assert sum(map(bool, pairs.values())) > 400
    different = [pair for pair in pairs.values() if pair and pair[0] != pair[1]]
    assert all("Hm." in theirs.partition("⟦")[0] for theirs, _ in different)


def test_a_skeleton_writes_what_the_template_would_on_every_template():
    odd = [
        "a\r\nb\n\nc",
        " <think>x</think> y\n",
        "<tool_response>z</tool_response>",
        "/no_think",
        "user",
    ]
    compared = 0
    for _, words, _ in masks.templates():
        with suppress(InputError):
            chat = ChatFormat(words, adds_bos=False)
            skeletons = Skeletons(chat)
            for text in [*odd, '\n plain é "text" {{ x }}\t']:
                talk = conversation(tiny.chat(text, text, text, "b", system=text)["messages"])
                with suppress(BadRow):
                    assert skeletons.render(talk, trusted=True)[0] == chat.render(talk)[0]
                    compared += 1
    assert compared > 500


def test_what_a_template_cannot_write_is_refused():
    twice = [TALK["messages"][1], *TALK["messages"][1:]]
    with pytest.raises(BadRow, match="roles must alternate"):
        encode(tiny.tokenizer("mistral"), conversation(twice))


def test_a_template_that_ends_on_no_token_still_teaches_the_model_to_stop():
    words = tiny.tokenizer("falcon")
    words.chat_template = (
        "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    assert learnt(words, encode(words, conversation(TALK["messages"][3:]))) == "big fox\n</s>"


def test_an_assistant_may_speak_first():
    words = tiny.tokenizer("llama")
    document = encode(words, conversation(TALK["messages"][2:]))
    assert learnt(words, document) == "the owl<|im_end|>\nbig fox<|im_end|>\n"


CHATML = tiny.tokenizer("llama")
PIECES = ["<|im_start|>assistant\n", "<|im_end|>", "user", "owl", " ", "\n", "é", "猫", "{{ x }}"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join).filter(str.strip)


@given(
    st.lists(st.tuples(TEXTS, TEXTS.filter(lambda t: t[0] not in " \n")), min_size=1, max_size=3)
)
def test_text_that_looks_like_a_template_does_not_move_the_mask(turns):
    messages = tiny.chat(*(text for turn in turns for text in turn))["messages"]
    document = encode(CHATML, conversation(messages))
    assert document.ids.tolist() == CHATML.apply_chat_template(messages)["input_ids"]
    assert learnt(CHATML, document) == "".join(f"{answer}<|im_end|>\n" for _, answer in turns)


@given(st.integers(2, 100), st.integers(8, 20))
def test_long_text_is_split_and_never_cut(length, max_length):
    pieces = Encoded(np.arange(length, dtype=np.uint32), None).fit(max_length)
    assert np.concatenate([piece.ids for piece in pieces]).tolist() == list(range(length))
    assert all(2 <= len(piece.ids) <= max_length for piece in pieces)


def test_a_long_conversation_keeps_only_whole_answers():
    encoded = Encoded(np.arange(30, dtype=np.uint32), [(5, 10), (20, 30)])
    (kept,) = encoded.fit(25)
    assert kept.ids[trained_mask([kept])].tolist() == [5, 6, 7, 8, 9]
    assert len(kept.ids) == 10
    assert encoded.fit(9) == []
