"""Labels and preference pairs, from files as people bring them to rows of a store."""

import json
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import jobsdk
import tiny
from jobsdk import InputError
from jobsdk.data.tagging import Classified
from shell import SHARED_DATA, needs_shared_data

ROWS = tiny.tagged(12)
TEXTS = [{"text": f"the {name} {n}", "label": name} for n in range(4) for name in ("owl", "cat")]


@pytest.fixture
def prepared(model):
    def prepared(data, family="xlm-roberta", **settings):
        manifest = jobsdk.prepare(model=model(family), data=data, output="store", **settings)
        return manifest, sorted(jobsdk.open_store("store"), key=str)

    return prepared


def named(manifest, item):
    return [manifest.labels[label] for label in item["labels"] if label != -100]


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_each_tag_lies_on_its_words_first_piece(prepared, model, family):
    manifest, items = prepared(tiny.write_conll(Path("a.conll"), ROWS), family)
    assert (manifest.task, manifest.labels) == (
        "token_classification",
        ["O", "B-BEAST", "B-BIRD", "I-BIRD"],
    )
    words, expected = AutoTokenizer.from_pretrained(model(family)), []
    for row in ROWS:
        found = words(row["tokens"], is_split_into_words=True)
        labels = [-100] * len(found.input_ids)
        for index, tag in enumerate(row["ner_tags"]):
            labels[found.word_to_tokens(index).start] = manifest.labels.index(tag)
        expected.append(
            {"input_ids": found.input_ids, "labels": labels, "seq_lengths": [len(labels)]}
        )
    assert items == sorted(expected, key=str)


def conll(template, between="", top=""):
    def lines(row):
        pairs = enumerate(zip(row["tokens"], row["ner_tags"], strict=True), 1)
        return "".join(
            template.format(n=n, word=w, tag=t, low=t[0].lower() + t[1:]) for n, (w, t) in pairs
        )

    return top + f"{between}\n".join(map(lines, ROWS))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", conll("{word} NN B-NP {tag}\n", top="-DOCSTART- -X- -X- O\n\n")),
        ("a.tsv", conll("{word}\t{low}\r\n", between="\t\r", top="\ufefftoken\ttag\r\n")),
        ("a.iob2", conll("{n}\t{word}\t{tag}\t-\t-\n", between="\n# text = the owl")),
        ("a.bio", conll("{word}   {tag} \n", between="\n\n")),
        ("a.jsonl", "".join(json.dumps(row) + "\n" for row in ROWS)),
        ("a.csv", pandas.DataFrame(ROWS).to_csv()),
        ("b.tsv", pandas.DataFrame(ROWS).to_csv(sep="\t", index=False)),
        ("b.csv", pandas.DataFrame(ROWS).map(" ".join).to_csv(header=["Words", "Tags"])),
    ],
    ids=lambda value: value[:7],
)
def test_tags_in_any_spelling_give_the_same_rows(prepared, name, text):
    Path(name).write_bytes(text.encode())
    assert prepared(name)[1] == prepared(tiny.write_conll(Path("clean.conll"), ROWS))[1]


def test_numbered_tags_get_their_names_from_the_data_or_from_labels(prepared):
    clean, expected = prepared(ROWS)
    numbered = [row | {"ner_tags": list(map(clean.labels.index, row["ner_tags"]))} for row in ROWS]
    table = datasets.Dataset.from_list(numbered)
    table = table.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=clean.labels)))
    table.to_parquet("a.parquet")
    assert prepared(table)[1] == prepared("a.parquet")[1] == expected
    assert prepared(numbered, labels=",".join(clean.labels))[1] == expected
    with pytest.raises(InputError, match="labels=O,B-PER"):
        prepared(numbered)


@given(
    st.lists(st.tuples(st.integers(1, 9), st.sampled_from(["O", "B-X", "I-X"])), min_size=1),
    st.integers(8, 20),
)
def test_windows_keep_every_word_once_within_the_frame(words, length):
    starts = np.cumsum([0, *(pieces for pieces, _ in words)]).tolist()
    tags, frame = [tag for _, tag in words], (np.array([900]), np.array([901]))
    spans = [(start, start + 1) for start in starts[:-1]]
    windows = Classified(np.arange(starts[-1]), spans, tags, frame, True).fit(length)
    assert all(len(w.ids) <= length and (w.ids[0], w.ids[-1]) == (900, 901) for w in windows)
    assert [w.ids[at] for w in windows for at, _ in w.answers] == starts[:-1]
    assert [tag for w in windows for tag in w.labels] == tags
    if max(pieces for pieces, _ in words) <= length - 2:
        assert [token for w in windows for token in w.ids[1:-1]] == list(range(starts[-1]))


def test_a_long_sentence_is_windowed_outside_its_entities(prepared):
    row = {"tokens": ["cat", "owl", "owl"] * 60, "ner_tags": ["O", "B-BIRD", "I-BIRD"] * 60}
    manifest, items = prepared([row])
    assert (manifest.max_length, len(items)) == (64, 3)
    assert sum(len(named(manifest, item)) for item in items) == 180
    assert all(named(manifest, item)[0] != "I-BIRD" for item in items)


def test_a_text_has_its_label_and_a_long_one_is_cut_and_counted(prepared, model):
    rows = [*TEXTS, {"text": "owl " * 99, "label": "owl"}]
    pandas.DataFrame(rows).to_csv("a.csv", sep=";", header=["Sentence", "Category"], index=False)
    manifest, items = prepared("a.csv", "bert")
    words = AutoTokenizer.from_pretrained(model("bert"))
    expected = [
        (words(r["text"], truncation=True, max_length=64).input_ids, [r["label"]]) for r in rows
    ]
    assert sorted((item["input_ids"], named(manifest, item)) for item in items) == sorted(expected)
    assert manifest.notes == ["1 texts were cut to max_length=64."]
    assert jobsdk.open_store("store").collator(items[:3])["labels"].shape == (3,)
    prepared("a.csv", "bert", eval_share=0.3)
    job = jobsdk.plan(model=model("bert"), data="store").job
    assert (job.task, job.trainer_args) == ("text_classification", {"load_best_model_at_end": True})


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (
            [*TEXTS, {"text": "a", "label": "Owl"}],
            {},
            "'Owl' .1 times. and 'owl' .4. look like one",
        ),
        ([*TEXTS, {"text": "a", "label": ["owl"]}], {}, "line 9: a label must be one name"),
        ([*TEXTS, {"text": "a", "label": ""}], {}, "line 9: the label is empty"),
        ([*TEXTS, {"text": "a", "label": "\uff4fwl."}], {}, "look like one"),
        ([{"said": "a", "kind": "b"}], {}, "columns.text=... columns.label=..."),
        (TEXTS[::2], {}, "Every label is 'owl'"),
        (TEXTS, {"labels": "owl,dog"}, "'cat' is not among the 2 in labels"),
        (TEXTS, {"task": "text", "columns": {"label": "label"}}, "is for task=text_classification"),
        (TEXTS, {"method": "qlora"}, "trains every weight, so remove method=qlora"),
        (TEXTS, {"early_stopping_patience": 2}, "needs eval_data or eval_share"),
        (TEXTS, {"task": "Token-Classification"}, "needs `tokens` and `ner_tags`"),
        ([{"text": "a", "label": n} for n in range(10_001)], {}, "the limit is 10,000"),
        ([{"tokens": ["a", "b"], "ner_tags": ["O"]}], {}, "2 `tokens` and 1 `ner_tags`"),
        ([*ROWS, {"tokens": ["My"], "ner_tags": ["title"]}], {}, "'title' .1 times. is neither O"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_labels_that_would_train_the_wrong_thing_are_refused(prepared, rows, settings, message):
    with pytest.raises(InputError, match=message):
        prepared(rows, **settings)


def test_a_named_label_makes_a_classifier_of_a_language_model_too(prepared):
    rows = [{"said": row["text"], "kind": row["label"]} for row in TEXTS]
    manifest, _ = prepared(rows, "llama", columns={"text": "said", "label": "kind"})
    assert (manifest.task, manifest.labels) == ("text_classification", ["cat", "owl"])


def test_a_line_with_other_columns_is_named(prepared):
    Path("a.conll").write_text(conll("{word}\t{tag}\n") + "\nthe\tO\nowl\n")
    with pytest.raises(InputError, match=r"a\.conll, line \d+: 'owl' has 1 columns"):
        prepared("a.conll")


ASK, GOOD, BAD = (
    tiny.chat("Name a cat", "the big owl")["messages"] + tiny.chat("", "an eel")["messages"][1:]
)


def sharegpt(message):
    return {
        "from": {"user": "human", "assistant": "gpt"}[message["role"]],
        "value": message["content"],
    }


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "Name a cat", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"conversations": [sharegpt(ASK)], "chosen": sharegpt(GOOD), "rejected": sharegpt(BAD)},
        {"input": {"messages": [ASK]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"question": "Name a cat", "chosen": "the big owl", "rejected": "an eel"},
        {"chosen": json.dumps([ASK, GOOD]), "rejected": json.dumps([ASK, BAD])},
    ],
)
def test_pairs_in_every_shape_are_the_templates_own_tokens(prepared, model, row):
    manifest, (item,) = prepared([row], "llama")
    words = AutoTokenizer.from_pretrained(model("llama"))
    both = [words.apply_chat_template([ASK, answer])["input_ids"] for answer in (GOOD, BAD)]
    assert (manifest.task, item["input_ids"]) == ("dpo", both[0] + both[1])
    assert item["seq_lengths"] == list(map(len, both))
    assert tiny.trained_text(words, item) == "the big owl<|im_end|>\nan eel<|im_end|>\n"


def test_a_pair_is_kept_whole_or_counted(prepared):
    rows = [{"chosen": f"Name {n} owl", "rejected": f"Name {n} eel"} for n in range(30)]
    long, tied = (
        rows[0] | {"rejected": "Name 0" + " eel" * 99},
        {"chosen": "a b", "rejected": "a b"},
    )
    manifest, items = prepared([*rows, long, tied], "llama", max_length=32)
    assert (len(items), manifest.splits["train"].dropped) == (30, 1)
    assert manifest.notes == ["1 rows with the same answer twice were passed over."]
    with pytest.raises(InputError, match="1 of 2 examples would lose an answer to max_length=32"):
        prepared([rows[0], long], "llama", max_length=32)


@needs_shared_data
@pytest.mark.parametrize(
    ("name", "family", "examples", "labels"),
    [
        ("ner_wnut17.conll", "bert", 3394, 13),
        ("classification_banking77.csv", "bert", 10_003, 77),
        ("preference_sharegpt.json", "falcon", 300, 0),
    ],
)
def test_public_files_are_read_whole(model, name, family, examples, labels):
    manifest = jobsdk.prepare(
        model=model(family), data=SHARED_DATA / name, output="store", max_overlong_share=1
    )
    assert (manifest.splits["train"].examples, len(manifest.labels)) == (examples, labels)
