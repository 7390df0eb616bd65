"""A classifier's score on held-out rows, beside a plain `transformers.Trainer`'s.

    python benchmarks/classify.py FILE MODEL [EPOCHS [SEEDS]]

FILE is CoNLL with tabs, or a CSV of a text and its label. A fifth of it is held out. Both get the
same rows, batch size, rate and schedule, and are judged at their last step. The plain side reads,
tokenises and aligns the file itself, and one function scores both saved models.
"""

import csv
import json
import random
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, stdev

import torch
import transformers
from seqscore.scoring import score_label_sequences

import jobsdk

BATCH, RATE = 16, 1e-4


def read(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".csv":
        return [{"text": a, "label": b} for a, b in csv.reader(text.splitlines(True))][1:]
    blocks = (block.splitlines() for block in re.split(r"\n\s*\n", text.strip()))
    columns = (zip(*(line.split("\t") for line in block), strict=True) for block in blocks)
    return [dict(zip(("tokens", "ner_tags"), pair, strict=True)) for pair in columns]


def encode(row, words, numbers):
    if "text" in row:
        return {**words(row["text"]), "labels": numbers[row["label"]]}
    found = words(list(row["tokens"]), is_split_into_words=True)
    owners = found.word_ids()
    firsts = (None if a == b else b for a, b in zip([None, *owners], owners, strict=False))
    return {**found, "labels": [-100 if n is None else numbers[row["ner_tags"][n]] for n in firsts]}


def kind_of(rows):
    if "text" in rows[0]:
        return transformers.AutoModelForSequenceClassification, transformers.DataCollatorWithPadding
    return (
        transformers.AutoModelForTokenClassification,
        transformers.DataCollatorForTokenClassification,
    )


def plain(model, rows, folder, epochs, seed):
    names = sorted({name for row in rows for name in row.get("ner_tags") or [row["label"]]})
    numbers, (kind, collator) = {name: n for n, name in enumerate(names)}, kind_of(rows)
    words = transformers.AutoTokenizer.from_pretrained(model)
    transformers.set_seed(seed)
    network = kind.from_pretrained(model, id2label=dict(enumerate(names)), label2id=numbers)
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=epochs,
        per_device_train_batch_size=BATCH,
        learning_rate=RATE,
        warmup_steps=0.03,
        seed=seed,
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        disable_tqdm=True,
    )
    encoded = [encode(row, words, numbers) for row in rows]
    trainer = transformers.Trainer(
        network, arguments, collator(words), encoded, processing_class=words
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.save_model(folder / "model")


def ours(model, rows, folder, epochs, seed):
    settings = {"epochs": epochs, "seed": seed, "batch_size": BATCH, "learning_rate": RATE}
    (data := folder.with_suffix(".jsonl")).write_text("\n".join(map(json.dumps, rows)))
    run = jobsdk.launch(model=model, data=data, output=folder, **settings)
    run.wait()


@torch.no_grad()
def score(folder, rows):
    """Entity F1, or accuracy."""
    network = kind_of(rows)[0].from_pretrained(folder)
    words, names = transformers.AutoTokenizer.from_pretrained(folder), network.config.id2label
    said, true = [], []
    for row in rows:
        found = encode(row, words, network.config.label2id)
        labels = torch.tensor(found["labels"]).flatten()
        guesses = network(torch.tensor([found["input_ids"]])).logits.argmax(-1).flatten()
        for side, numbers in ((said, guesses), (true, labels)):
            side.append([names[n] for n in numbers[labels != -100].tolist()])
    if "text" in rows[0]:
        return mean(a == b for a, b in zip(said, true, strict=True))
    return score_label_sequences(said, true, "BIO", repair="conlleval")[0].f1


def main(path, model, epochs=3, seeds=3):
    random.Random(0).shuffle(rows := read(Path(path)))
    held, rows = rows[: len(rows) // 5], rows[len(rows) // 5 :]
    for way in (ours, plain):
        scores, seconds = [], []
        for seed in range(int(seeds)):
            with tempfile.TemporaryDirectory() as name:
                began = time.perf_counter()
                way(model, rows, Path(name, "out"), float(epochs), seed)
                seconds.append(time.perf_counter() - began)
                scores.append(score(Path(name, "out/model"), held))
        spread = f" ± {stdev(scores):.3f}" if scores[1:] else ""
        print(f"{way.__name__}: {mean(scores):.3f}{spread} in {mean(seconds):.0f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
