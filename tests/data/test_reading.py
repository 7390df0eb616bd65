import json
from pathlib import Path

import pytest

from jobsdk import InputError, Job
from jobsdk.data import jsonl
from jobsdk.data.examples import Completion, Conversation, Text, read_examples
from tiny import chat

ROW = json.dumps(chat("Hi", "Grüß dich"), ensure_ascii=False)
CLEAN = Conversation(chat("Hi", "Grüß dich")["messages"], [1])


def read(content, **settings):
    if isinstance(content, dict):
        content = json.dumps(content)
    Path("d.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    job = Job(model="a/b", data="d.jsonl", **settings)
    return [example for _, example in read_examples(jsonl.data_files(job)["train"][0], job)]


@pytest.mark.parametrize(
    "content",
    [
        f"{ROW}\n{ROW}",
        f"{ROW}\r{ROW}\r",
        f"\ufeff{ROW}\r\n\ufeff{ROW}\r\n",
        f"\n  {ROW}  \n\n \t\n{{}}\n{ROW}\n\n",
        f"{ROW}\n" + ROW.replace("messages", "Messages").replace("role", "ROLE"),
        f"{ROW}\n" + ROW.replace("user", "Human").replace("assistant", "Assistant"),
        f"{ROW}\n" + ROW.replace('"Hi"', '[{"type": "text", "text": "Hi"}]'),
        f"{ROW}\n" + ROW.replace('"Hi"', '"Hi", "tool_calls": null, "name": null'),
        f"{ROW}\n" + json.dumps({"messages": json.dumps(CLEAN.messages)}),
        f'{ROW[:-1]}, "id": "a", "text": "x"}}\n{ROW[:-1]}, "id": {10**30}, "score": NaN}}',
    ],
)
def test_files_as_people_save_them_read_like_a_clean_one(content):
    assert read(content) == [CLEAN, CLEAN]


def test_the_three_shapes_and_renamed_columns():
    assert read({"text": "null"}) == [Text("null")]
    assert read({"prompt": "2+2=", "completion": 4}) == [Completion("2+2=", "4")]
    columns = {"prompt": "Question", "completion": "answer"}
    assert read({"Question": "q", "answer": "a"}, columns=columns) == [Completion("q", "a")]
    assert read({"text": "t", "label": 1}, task="text") == [Text("t")]


def test_answers_inside_a_prompt_or_with_weight_zero_are_not_learnt():
    messages = chat("a", "b", "c", "d")["messages"]
    assert read({"prompt": messages[:3], "completion": messages[3:]})[0].trained == [3]
    messages[1]["weight"] = 0
    assert read({"messages": messages})[0].trained == [3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n\n", "has no rows"),
        (f"{ROW}\n\n{ROW[:-9]}", "d.jsonl, line 3: not valid JSON"),
        (f"[{ROW}]", "line 1: .* must be JSONL"),
        (f"My data\n{ROW}", "line 1: .* no title"),
        (json.dumps(chat("a", "b"), indent=1), "whole on one line"),
        (ROW.encode("utf-16"), "not UTF-8"),
        (ROW.encode("cp1252"), "not UTF-8"),
        ('{"text": ' + "[" * 100_000, "recursion limit"),
        ('{"text": "\\ud800"}', "not valid JSON"),
        (f'{ROW}\n{{"text": "a"}}', "line 2: `messages` is missing"),
        ({"q": "a", "a": "b"}, "found 'q', 'a'.* columns.prompt="),
        ({"text": "a", "label": "b"}, "would ignore `label`"),
        (chat("a", "b") | {"prompt": "a", "completion": "c"}, "has both"),
        ({"text": ["a"]}, "`text` must be text"),
        ({"prompt": "a", "completion": " "}, "`completion` is empty"),
        ({"messages": ["a"]}, "message 1 must be an object"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "role 'robot'"),
        (chat("a"), "no assistant message"),
        (chat("a", ""), "message 2 is an assistant's with no content"),
        (chat([{"type": "image_url"}], "a"), "each part of the content of message 1"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_names_its_line_and_cause(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_settings_that_do_not_fit_the_rows_are_named():
    with pytest.raises(InputError, match="task=sft does not fit"):
        read({"text": "a"}, task="sft")
    with pytest.raises(InputError, match=r"columns\.text=body .* The row has: 'text'"):
        read({"text": "a"}, columns={"text": "body"})


def test_an_endless_line_is_refused():
    with pytest.raises(InputError, match="over the limit of 32,000,000"):
        read({"text": "a" * jsonl.MAX_LINE_CHARACTERS})
