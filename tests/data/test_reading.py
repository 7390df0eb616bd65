import gzip
import io
import json
from pathlib import Path

import datasets
import pandas
import pyarrow
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet

from jobsdk import InputError, Job
from jobsdk.data import files, json_rows
from jobsdk.data.examples import Completion, Conversation, Text
from jobsdk.data.files import BadRow
from jobsdk.data.inputs import find_inputs
from jobsdk.data.reading import Rows, objects_of
from jobsdk.data.sources import Reader
from tiny import chat

ROW = json.dumps(chat("Hi", "Grüß dich"), ensure_ascii=False)
CLEAN = Conversation(chat("Hi", "Grüß dich")["messages"], [1])


def opened(data, **settings):
    job = Job(model="a/b", data=data, **settings)
    sources = find_inputs(job)["train"]
    return [Rows(job, s, name, Reader(s.folder, None)) for s in sources for name in s.files]


def examples_in(data, **settings):
    found = []
    for rows in opened(data, **settings):
        for batch in rows.batches():
            for place, row in zip(batch.places, objects_of(batch), strict=True):
                try:
                    found.append(rows.example(row))
                except BadRow as problem:
                    raise rows.file.error(batch.origin, place, problem) from None
    return list(filter(None, found))


def read(content, name="d.jsonl", **settings):
    if isinstance(content, dict):
        content = json.dumps(content)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return examples_in(name, **settings)


def as_bytes(write, rows):
    write(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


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
        f'{ROW[:-1]}, "title": "\\ud800"}},\n{ROW[:-1]}, "title": "é"}}'.encode().replace(
            "é".encode(), b"\xe9"
        ),
        f"[{ROW}, {ROW}]",
        f"```json\n[{ROW},\n// more\n{ROW}]\n```",
        f"```jsonl\n// exported\n{ROW}\n# more\n{ROW}\n```",
        "\ufeff" + json.dumps([json.loads(ROW)] * 2, indent=2).replace("\n", "\r\n"),
        json.dumps(json.loads(ROW), indent=1) * 2,
        gzip.compress(f"{ROW}\n".encode()) * 2,
        zstandard.compress(f"{ROW}\n".encode()) * 2,
        zstandard.compress(f"[{ROW}, {ROW}]".encode()),
        as_bytes(parquet.write_table, [json.loads(ROW) | {"image": b"\xff"}] * 2),
        as_bytes(feather.write_feather, [json.loads(ROW)] * 2),
    ],
    ids=lambda value: ascii(value[-20:]),
)
def test_files_as_people_save_them_read_like_a_clean_one(content):
    assert read(content) == [CLEAN, CLEAN]


def test_a_spreadsheets_tab_delimited_text_is_a_table_unless_it_is_called_text():
    content = "Prompt\tCompletion\r\nq\ta\r\n"
    assert read(content, "d.txt") == [Completion("q", "a")]
    assert read(content, "d.txt", task="text") == [Text("Prompt\tCompletion\nq\ta\n")]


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
        (f"{ROW}\n\n{ROW[:-9]}", "d.jsonl, line 3: not valid JSON"),
        (f"[{ROW},\n{ROW}", "line 2: the array has no closing"),
        (f"[{ROW},\n\n{ROW[:-2]}]", "line 3: not valid JSON"),
        (json.dumps(CLEAN.messages), "That is one message"),
        (f'{{"data": [{ROW}]}}', "holds the rows, take them out"),
        ('{"My question": "a", "b": "c"}', "columns.instruction='My question' columns.output=b"),
        (b"PK\x03\x04\x14\x00\x00\x00", "a spreadsheet or a zip file"),
        ("version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (repr(json.loads(ROW)), "json.dumps"),
        (f"[{ROW},\n3]", "line 2: expected an object"),
        (gzip.compress(ROW.encode(), mtime=0)[:-9], "damaged or cut short"),
        (zstandard.compress(ROW.encode() * 9)[:-5], "damaged or cut short"),
        (as_bytes(parquet.write_table, [{"text": "a"}])[:-9], "not a whole parquet file"),
        (as_bytes(parquet.write_table, [{"text": "a"}, {"text": None}]), "d.jsonl, row 2"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference pairs"),
        ({"instruction": "", "output": "a"}, "has no question"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "Do not shift"),
        (f"My data\n{ROW}", "line 1: .* no title"),
        (ROW.encode("utf-16"), "not UTF-8"),
        ('{"text": ' + "[" * 100_000, "recursion"),
        (f'{ROW}\n{{"text": "a"}}', "line 2: `messages` is missing"),
        ({"q": "a", "a": "b"}, "found 'q', 'a'.* add: columns.instruction=q columns.output=a"),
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
        read({"text": "a" * files.MAX_ROW_BYTES})


CELLS = [Completion("null", "NA"), Completion('a, "b";\nc', "007")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.csv", 'prompt,completion\nnull,NA\n"a, ""b"";\nc",007\n'),
        ("d.csv", '\ufeffPrompt ;ID;Completion;\r\nnull;1;NA;\r\n;;;\r\n"a, ""b"";\r\nc";2;007;'),
        ("D.CSV", 'My rows, 2027\n\nsep=,\nprompt,completion\n\nnull,NA\n"a, ""b"";\nc",007'),
        ("d.tsv", 'prompt\tcompletion\nnull\tNA\nprompt\tcompletion\n"a, ""b"";\nc"\t007\n'),
        ("d.csv", 'prompt, completion\nnull, NA\n"a, ""b"";\nc", "007"'),
        ("d.csv.gz", gzip.compress(b'prompt|completion\nnull|NA\n"a, ""b"";\nc"|007\n')),
    ],
    ids=range(6),
)
def test_cells_are_text_under_any_separator_or_title(name, content):
    assert read(content, name) == CELLS


def test_a_tsv_that_quotes_nothing_keeps_its_quotes():
    assert read('text\tid\n"Hi" she said\t1\n', "d.tsv") == [Text('"Hi" she said')]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('prompt,completion\n"a\nb",c\nd,e,f', "line 4: the row has 3 cells"),
        ('prompt,completion\na,b\n"c,d\ne,f', "line 3: not valid CSV"),
        ("Title\nq;a\n1;2", "line 3: found 'q', 'a'"),
        ("text,text\na,b", "two columns are named 'text'"),
    ],
)
def test_a_bad_csv_names_its_line(content, message):
    with pytest.raises(InputError, match=message):
        read(content, "d.csv")


def test_sharegpt_and_alpaca_are_conversations():
    turns = [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]
    expected = [Conversation(chat("a\n\nb", "c", system="s")["messages"], [2])]
    assert read({"conversations": turns, "system": "s"}) == expected
    assert (
        read({"instruction": "a", "input": "b", "output": "c", "system": "s", "text": "t"})
        == expected
    )
    assert read({"instruction": "a", "context": "b", "response": "c", "system": "s"}) == expected
    columns = {"instruction": "q", "output": "r", "system": "rules"}
    assert read({"q": "a\n\nb", "r": "c", "rules": "s"}, columns=columns) == expected


def test_ready_ids_keep_their_labels_and_lose_their_padding():
    row = {
        "input_ids": [5, 6, 7, 8, 0],
        "labels": [-100, -100, 7, 8, 0],
        "attention_mask": [1, 1, 1, 1, 0],
    }
    (ready,) = read(row)
    assert (ready.ids.tolist(), ready.answers) == ([5, 6, 7, 8], [(2, 4)])


def test_a_text_file_is_read_whole_and_a_long_one_in_passages():
    assert read("\ufeff[1] One.\r\n\r\nTwo.", "d.txt") == [Text("[1] One.\n\nTwo.")]
    for text in ("猫" * 10**6, "One line.\nAnother.\n\n" * 10**5):
        passages = [example.text for example in read(text, "d.txt")]
        assert len(passages) > 1
        assert "".join(passages) == text


def test_what_pandas_and_datasets_hold_or_save_reads_alike():
    call = {"function": {"name": "f", "arguments": {"a": 1}}}
    other = {"function": {"name": "g", "arguments": {"b": "x"}}}
    rows = [
        {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": [c]}]}
        for c in (call, other)
    ]
    expected = read("\n".join(map(json.dumps, rows)))
    frame, table = pandas.DataFrame(rows).assign(junk=[1, "a"]), datasets.Dataset.from_list(rows)
    frame.to_csv("frame.csv")
    table.save_to_disk("saved")
    table.to_parquet("saved.parquet")
    Path("struct.parquet").write_bytes(as_bytes(parquet.write_table, rows))
    for data in (rows, frame, table, "frame.csv", "saved", "saved.parquet", "struct.parquet"):
        assert examples_in(data) == expected
    with pytest.raises(InputError, match="DatasetDict of train"):
        opened(datasets.DatasetDict(train=table))


@given(st.lists(st.sampled_from(["a", "bb", "\n", "\r\n", "\r"]), max_size=30), st.integers(1, 9))
def test_ranges_have_each_line_once_wherever_they_are_cut(pieces, step):
    content = "".join(pieces).encode()
    found = []
    for start in range(0, len(content), step):
        stream = io.BytesIO(content[max(0, start - 1) :])
        batches = json_rows.read_lines(None, stream, start, start + step)
        found += [line for batch in batches for line in batch.rows]
    assert found == content.splitlines(keepends=True)
