"""`prepare`: its sources, its workers, and what it keeps."""

import gzip
import os
import pickle
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pandas
import psutil
import pytest
import torch
import transformers

import jobsdk
import tiny
from jobsdk import InputError
from shell import JOBSDK, SHARED_DATA, cli, cli_json, needs_shared_data, until
from standin import error


def contents(folder):
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()
    }


def texts(name, count):
    return [{"text": f"{name} {number}"} for number in range(count)]


def decoded(job, **options):
    words = tiny.tokenizer("llama")
    store = jobsdk.open_store(job["output"], packed=False, **options)
    return [words.decode(item["input_ids"], skip_special_tokens=True) for item in store]


@pytest.fixture
def job(job):
    return job | {"output": "store"}


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Chunks of each kind: ranges of one file, parts of a compressed one, and small files."""
    folder = tmp_path_factory.mktemp("many")
    rows = [tiny.chat(f"Name {n}", "the owl") | {"unused": "x" * 3000} for n in range(9000)]
    content = tiny.write_jsonl(folder / "a.jsonl", rows).read_bytes()
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(content, 1))
    for number in range(3):
        tiny.write_jsonl(folder / f"c{number}.jsonl", tiny.chats(10))
    return folder


def test_the_store_does_not_depend_on_the_workers(job, many):
    for workers in (1, 3):
        made = jobsdk.prepare(
            **job | {"data": many, "output": f"by {workers}"}, dataset_num_proc=workers
        )
    assert (made.splits["train"].examples, made.splits["train"].shards) == (18030, 8)
    assert contents("by 1") == contents("by 3")


def test_after_kill_9_no_process_is_left_and_only_unfinished_chunks_are_redone(job, many):
    job |= {"data": many, "dataset_num_proc": 2}
    command = [*JOBSDK, "prepare", *(f"{key}={value}" for key, value in job.items())]
    with subprocess.Popen(command) as process:
        until(lambda: list(Path("store").glob("*/t*.json")))
        family = psutil.Process(process.pid).children(recursive=True)
        for member in family:
            member.suspend()
        os.kill(process.pid, signal.SIGKILL)
    for member in family:
        member.resume()
    until(lambda: not [p for p in family if p.is_running() and p.status() != "zombie"], 10)
    assert not Path("store/manifest.json").exists()
    finished = [path.with_suffix(".train.bin") for path in Path("store").glob("*/t*.json")]
    stamps = [path.stat().st_mtime_ns for path in finished]
    again = jobsdk.prepare(**job)
    assert [path.stat().st_mtime_ns for path in finished] == stamps
    assert again == jobsdk.prepare(**job | {"output": "whole"})


def test_a_store_is_used_again_only_if_nothing_has_changed(job, model, capsys):
    def is_reused(**changes):
        capsys.readouterr()
        jobsdk.prepare(**job | changes)
        return "is used again" in capsys.readouterr().err

    assert [is_reused(), is_reused(), is_reused(learning_rate=1)] == [False, True, True]
    before = job["data"].stat()
    job["data"].write_text(job["data"].read_text().replace("big", "elk"))
    os.utime(job["data"], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not is_reused()
    assert all("the elk owl" in text for text in decoded(job))
    next(Path("store").glob("*/*.bin")).write_bytes(b"")
    assert [is_reused(), is_reused()] == [False, True]
    for changes in (
        {"max_length": 65},
        {"packing": False},
        {"model": model("falcon")},
        {"eval_share": 0.1},
    ):
        assert not is_reused(**changes)
    assert len(list(Path("store").glob("*/"))) == 1

    whole = contents("store")
    job["data"].write_text(job["data"].read_text() * 40 + "broken")
    with pytest.raises(InputError, match="line 2561"):
        jobsdk.prepare(**job)
    assert contents("store") == whole


def test_a_bad_row_deep_in_a_file_names_its_line_and_may_be_skipped(job, many):
    lines = (many / "a.jsonl").read_bytes().splitlines(keepends=True)
    lines[7000] = b'{"messages": []}\n'
    job["data"].write_bytes(b"".join(lines))
    with pytest.raises(InputError, match=r"chat\.jsonl, line 7001: there is no assistant"):
        jobsdk.prepare(**job)
    made = jobsdk.prepare(**job, skip_bad_rows=True)
    assert (made.skipped, made.splits["train"].examples) == (1, 8999)


def test_skipping_does_not_hide_data_that_is_mostly_bad_or_not_utf8(job):
    job["data"].write_bytes(b'{"text": "a"}\n' + '{"text": "é"}\n'.encode("cp1252") * 2)
    with pytest.raises(InputError, match=r"2 rows are bad and only 1 .* line 2: this is not UTF-8"):
        jobsdk.prepare(**job, skip_bad_rows=True)


def test_the_report_has_the_counts_and_a_marked_sample(job):
    done = cli("prepare", **job)
    assert done.stdout == f"{Path('store').absolute()}\n"
    for part in (
        "train: 64 examples",
        "% trained)",
        "% full)",
        "95% up to",
        "0 dropped",
        "⟦the big owl",
    ):
        assert part in done.stderr


def test_globs_and_lists_name_exactly_their_files(job, aws):
    Path("d [1]/sub").mkdir(parents=True)
    for name in ("a1", "a2", "b", "sub/a3"):
        path = tiny.write_jsonl(Path("d [1]", f"{name}.jsonl"), [{"text": name}])
        aws.put({f"d/{name}.jsonl": path.read_bytes()})
    for folder in ("d [1]", "s3://data/d"):
        for data, names in {
            f"{folder}/a*.jsonl": ["a1", "a2"],
            f"{folder}/**/a?.jsonl": ["a1", "a2", "sub/a3"],
            (f"{folder}/b.jsonl", f"{folder}/sub"): ["b", "sub/a3"],
        }.items():
            jobsdk.prepare(**job | {"data": data})
            assert sorted(decoded(job)) == names
        with pytest.raises(InputError, match="is in both data="):
            jobsdk.prepare(**job | {"data": f"{folder}/a*"}, eval_data=f"{folder}/a1.jsonl")


def test_weights_set_each_sources_share_and_each_goes_round_without_repeats(job):
    for name, count in (("cat", 900), ("dog", 100)):
        tiny.write_jsonl(Path(f"{name}.jsonl"), texts(name, count))
    cli_json("prepare", **job | {"data": "{cat.jsonl: 0.7, dog.jsonl: 0.3}"})
    epoch = Counter(decoded(job))
    assert Counter((text[:3], times) for text, times in epoch.items()) == {
        ("cat", 1): 700,
        ("dog", 3): 100,
    }
    store = jobsdk.open_store("store", packed=False)
    assert len({tuple(store.at(position)["input_ids"]) for position in range(2000)}) == 1000


def test_a_hub_data_set_is_streamed_only_as_far_as_its_limit(job, hub, tmp_path):
    (tmp_path / "set/en").mkdir(parents=True)
    rows = [row | {"id": os.urandom(500).hex()} for row in texts("owl", 10_000)]
    for part in range(6):
        pandas.DataFrame(rows).to_json(f"set/en/train-{part}.jsonl", orient="records", lines=True)
    pandas.DataFrame(texts("fox", 5)).to_parquet("set/en/held.parquet")
    hub.repositories["acme/huge"] = {"main": tmp_path / "set"}
    splits = [{"split": "train", "path": "en/train-*"}, {"split": "test", "path": "en/held*"}]
    hub.cards["acme/huge"] = {
        "configs": [{"config_name": n, "data_files": splits} for n in ("en", "fr")]
    }
    assert "has the configs en, fr" in cli("prepare", **job | {"data": "acme/huge"}).stderr
    assert "does not exist here" in cli("prepare", **job | {"data": "acme/typo"}).stderr

    job |= {"data": "acme/huge:en"}
    cli_json("prepare", **job, max_rows=30, eval_data="acme/huge:en:test")
    assert sorted(decoded(job)) == sorted(row["text"] for row in rows[:30])
    assert len(decoded(job, split="eval")) == 5
    assert hub.bytes_sent < 35e6  # of 62 MB, for the sample and the store
    assert 1000 <= cli_json("prepare", **job, max_tokens=1000)["splits"]["train"]["tokens"] < 1010


@needs_shared_data
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    ("name", "examples"),
    [
        ("alpaca_identity.json", 91),
        ("sharegpt_fastchat.json", 500),
        ("messages_gsm8k.jsonl", 449),
        ("messages_tools_stock.jsonl", 86),
    ],
)
def test_public_data_needs_no_setting(model, family, name, examples):
    made = jobsdk.prepare(
        model=model(family), data=SHARED_DATA / name, max_length=4096, output="store"
    )
    split = made.splits["train"]
    assert (split.examples, split.documents, split.cut) == (examples, examples, 0)


def test_a_store_is_data_for_its_own_tokenizer_and_settings_only(job, model):
    jobsdk.prepare(**job, eval_share=0.1)
    job |= {"data": "store", "output": None}
    for changes, message in (
        ({"model": model("mistral")}, "another tokenizer"),
        ({"max_length": 32}, "prepared with max_length=64"),
        ({"eval_share": 0.5}, "prepared with eval_share=0.1"),
    ):
        with pytest.raises(InputError, match=message):
            jobsdk.plan(**job | changes)
    assert jobsdk.launch(**job, max_steps=2).wait().eval_loss
    next(Path("store").glob("*/*.eval.bin")).unlink()
    with pytest.raises(InputError, match="missing or cut short"):
        jobsdk.plan(**job)


def test_a_store_on_s3_is_read_ahead_by_range_through_faults(job, aws):
    tiny.write_jsonl(job["data"], tiny.chats(400))
    jobsdk.prepare(**job)
    aws.put({f"store/{name}": content for name, content in contents("store").items()})
    here, there = jobsdk.open_store("store", 3), jobsdk.open_store("s3://data/store", 3)
    aws.faults["GET"] += [error("InternalError", status=500)] * 3
    assert [there[index] for index in (0, 2, 4)] == [here[index] for index in (0, 2, 4)]
    until(lambda: all(read.done() for read in there._prefetcher._pending.values()))
    aws.denied.add("GET")
    assert there[6] == here[6]
    aws.denied.clear()
    assert pickle.loads(pickle.dumps(there))[1] == here[1]


def test_a_plain_trainer_with_workers_keeps_a_rows_documents_apart(job):
    jobsdk.prepare(**job | {"max_length": 128})
    store, single = jobsdk.open_store("store"), jobsdk.open_store("store", packed=False)
    net = transformers.AutoModelForCausalLM.from_pretrained(job["model"])
    (whole,) = torch.utils.data.DataLoader(single, len(single), collate_fn=single.collator)
    (packed,) = torch.utils.data.DataLoader(store, len(store), collate_fn=store.collator)
    expected = net(**whole).loss.item()
    assert net(**packed).loss.item() == pytest.approx(expected, rel=1e-5)
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=len(store),
        max_steps=1,
        dataloader_num_workers=2,
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        net, arguments, data_collator=store.collator, train_dataset=store
    )
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)
