import json
import operator
import struct
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoTokenizer, TokenizersBackend

import jobsdk
import tiny
from jobsdk import InputError, JobsdkError
from jobsdk.data import tasks
from jobsdk.data.order import row_at
from jobsdk.data.packing import pack
from shell import SHARED_DATA, cli_json, needs_shared_data


def documents(store):
    for item in store:
        start = 0
        for length in item["seq_lengths"]:
            yield tuple(item["input_ids"][start : start + length])
            start += length


@given(st.integers(1, 300), st.integers(0, 2**32), st.integers(0, 10**6))
def test_an_epoch_has_each_row_once(rows, seed, epoch):
    assert sorted(row_at(epoch * rows + i, rows, seed) for i in range(rows)) == list(range(rows))


def test_the_order_is_fixed_for_good_and_differs_by_seed_and_epoch():
    assert [row_at(i, 1000, 0) for i in (0, 1, 2, 1000, 1001)] == [730, 930, 336, 2, 504]
    assert [row_at(i, 10**12, 7) for i in (0, 1)] == [281652263535, 584993588345]


def test_neighbours_in_the_file_are_not_neighbours_in_a_batch():
    labels = [row_at(i, 10_000, 0) // 1000 for i in range(10_000)]
    same = sum(labels[i] == labels[i + 1] for i in range(9999)) / 9999
    assert same == pytest.approx(0.1, abs=0.015)


@given(st.lists(st.integers(1, 50), max_size=200))
def test_packing_keeps_every_document_and_wastes_little(lengths):
    rows = pack(lengths, 50)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    filled = sorted(sum(lengths[index] for index in row) for row in rows)
    assert all(size <= 50 for size in filled)
    assert len(filled) < 2 or filled[0] + filled[1] > 50  # no two rows would fit in one


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_store_of_many_shards_gives_back_every_example(family, model, data, monkeypatch):
    monkeypatch.setattr(tasks, "CHUNK_BYTES", 1000)
    monkeypatch.setattr("jobsdk.torchless.helper", lambda *_, **__: nullcontext(operator.call))
    manifest = jobsdk.prepare(model=model(family), data=data, max_length=96, output="store")
    assert manifest.splits["train"].shards > 2
    words = AutoTokenizer.from_pretrained(model(family))
    words.chat_template = manifest.chat_template
    expected = Counter(
        tuple(words.apply_chat_template(row["messages"])["input_ids"]) for row in tiny.chats(64)
    )
    packed, single = jobsdk.open_store("store"), jobsdk.open_store("store", packed=False)
    assert Counter(documents(packed)) == Counter(documents(single)) == expected
    assert len(packed) < len(single) == 64
    for item in single:
        assert tiny.trained_text(words, item).strip() == "the big owl" + words.eos_token
    assert list(packed) == list(jobsdk.open_store("store")) != list(jobsdk.open_store("store", 1))


def test_a_vocabulary_past_16_bits_is_stored_whole(tmp_path):
    folder = tiny.save_model("falcon", tmp_path / "wide")
    backend = Tokenizer(WordLevel({f"<{i}>": i for i in range(66_000)}, "<0>"))
    words = TokenizersBackend(tokenizer_object=backend, eos_token="<1>")
    words.save_pretrained(folder)
    settings = {"model": folder, "data": tiny.write_jsonl(tmp_path / "d", [{"text": "<65999>"}])}
    with pytest.raises(InputError, match="only 384 embeddings"):
        jobsdk.prepare(**settings, output="store")
    config = json.loads((folder / "config.json").read_text()) | {"vocab_size": len(words)}
    (folder / "config.json").write_text(json.dumps(config))
    jobsdk.prepare(**settings, output="store")
    assert jobsdk.open_store("store")[0]["input_ids"] == [len(words) - 1, words.eos_token_id]


def test_a_held_out_share_is_not_trained_on_and_takes_its_copies_along(job):
    tiny.write_jsonl(job["data"], tiny.chats(50) * 2)
    jobsdk.prepare(**job, eval_share=0.2, output="store")
    held = list(documents(jobsdk.open_store("store", split="eval")))
    trained = list(documents(jobsdk.open_store("store")))
    assert (len(held), len(trained)) == (20, 80)
    assert not set(held) & set(trained)


def test_lost_answers_are_counted_and_too_many_stop_the_job(job, capsys):
    long = "owl " * 80
    rows = [*tiny.chats(8), tiny.chat("a", long), tiny.chat("a", "b", "c", long)]
    tiny.write_jsonl(job["data"], rows)
    needed = len(tiny.tokenizer("llama").apply_chat_template(rows[-1]["messages"])["input_ids"])
    with pytest.raises(InputError, match=f"2 of 10 .* max_length={needed} .*share=0.2"):
        jobsdk.prepare(**job, output="store")
    split = jobsdk.prepare(**job, max_overlong_share=0.2, output="store").splits["train"]
    assert (split.examples, split.cut, split.dropped) == (10, 1, 1)
    assert "1 dropped as too long, 1 cut" in capsys.readouterr().err
    split = jobsdk.prepare(**job | {"max_length": needed}, output="whole").splits["train"]
    assert (split.cut, split.dropped) == (0, 0)


def test_a_folder_is_all_of_its_jsonl_and_no_data_is_left_out_unseen(job):
    Path("sets/more").mkdir(parents=True)
    for name in ("a.jsonl", "more/b.ndjson", ".hidden.jsonl", "README.md"):
        tiny.write_jsonl(Path("sets", name), tiny.chats(5))
    job |= {"data": "sets"}
    assert jobsdk.prepare(**job, output="store").splits["train"].examples == 10
    Path("sets/c.csv").write_text("text\nthe owl")
    assert jobsdk.prepare(**job, output="store").splits["train"].examples == 11
    Path("sets/a.jsonl.gz").write_text("packed")
    with pytest.raises(InputError, match=r"a\.jsonl\.gz, which may be the same rows twice"):
        jobsdk.prepare(**job, output="again")


def test_prepare_leaves_other_files_alone(job):
    with pytest.raises(InputError, match="is not empty"):
        jobsdk.prepare(**job, output=".")


def test_a_damaged_or_newer_store_is_refused(job):
    assert cli_json("prepare", **job, output="store")["splits"]["train"]["examples"] == 64
    shard, manifest = next(Path("store").glob("*/*.bin")), Path("store/manifest.json")
    shard.write_bytes(shard.read_bytes()[:-9] + b"scribbled")
    with pytest.raises(JobsdkError, match="is damaged"):
        list(jobsdk.open_store("store"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(JobsdkError, match="cut short"):
        list(jobsdk.open_store("store"))
    manifest.write_text(manifest.read_text().replace('"format": 3', '"format": 99'))
    with pytest.raises(InputError, match="has format 99"):
        jobsdk.open_store("store")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_format_opens(version, job):
    """Written out by hand, so that a change to the writer cannot hide one to the format."""
    starts = "00000000 02000000  00000000 02000000 05000000" + " 00000000 0b000000" * (version == 3)
    Path("old").mkdir()
    size = Path("old/a.bin").write_bytes(bytes.fromhex(starts + "0700 0800 0900 0a00 0001  58"))
    split = {"shards": [{"name": "a.bin", "rows": 1, "documents": 2, "tokens": 5}]}
    if version > 1:
        counts = (1, 2, 5, size)[: version + 1]
        Path("old/train.index").write_bytes(struct.pack(f"<44s{len(counts)}I", b"a.bin", *counts))
        split = {"shards": 1, "index": "train.index", "rows": 1, "documents": 2, "tokens": 5}
    manifest = {"format": version, "fingerprint": "f", "token_type": "<u2", "max_length": 8}
    manifest |= {"chat_template": None, "stop_token_id": 2, "splits": {"train": split}}
    Path("old/manifest.json").write_text(json.dumps(manifest))
    assert list(jobsdk.open_store("old")) == [
        {"input_ids": [7, 8, 9, 10, 256], "labels": [-100, 8, -100, 10, 256], "seq_lengths": [2, 3]}
    ]
    assert jobsdk.plan(model=job["model"], data="old").fits


def test_the_same_rows_keep_the_fingerprint_that_their_checkpoints_have(job):
    manifest = jobsdk.prepare(**job, output="store")
    assert manifest.fingerprint.startswith("dcca8dbee9c88adc")  # as in format 2
    assert manifest.splits["train"].size < manifest.splits["train"].tokens


@pytest.mark.online
@needs_shared_data
def test_real_chats_equal_the_real_tokenizers_rendering():
    name, path = "HuggingFaceTB/SmolLM2-135M-Instruct", SHARED_DATA / "messages_gsm8k.jsonl"
    jobsdk.prepare(model=name, data=path, output="store")
    words = AutoTokenizer.from_pretrained(name)
    chats = [json.loads(line)["messages"] for line in path.read_text().splitlines()]
    expected = Counter(tuple(words.apply_chat_template(chat)["input_ids"]) for chat in chats)
    assert Counter(documents(jobsdk.open_store("store"))) == expected
