"""Classifiers and DPO: the plain libraries' numbers, and whole jobs on two backends."""

import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM
from seqscore.scoring import score_label_sequences
from transformers import pipeline
from trl import DPOConfig, DPOTrainer

import jobsdk
import tiny
from jobsdk import Job
from jobsdk.planning.recipe import Setup
from jobsdk.training import hardware, loading, probe
from shell import ROOT, require_mounts

FP32 = {"bf16": False}
WORDS = {"task": "token_classification", "max_length": None}
TEXTS = [{"text": " ".join(row["tokens"]), "label": row["tokens"][0]} for row in tiny.tagged(60)]
PAIRS = [
    {"prompt": ask[:1], "chosen": ask[1:], "rejected": tiny.chat("", "an eel")["messages"][1:]}
    for ask in (row["messages"] for row in tiny.chats(16))
]


def guesses(trainer):
    """Row by row through the plain model: the labels, what it says, and the losses."""
    names = trainer.model.config.id2label
    for item in trainer.eval_dataset.store:
        ids, labels = (
            torch.tensor(item[n], device=trainer.args.device) for n in ("input_ids", "labels")
        )
        logits = trainer.model.eval()(ids[None]).logits.flatten(0, -2)
        logits, labels = logits[(labels != -100)[: len(logits)]], labels[labels != -100]
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none").tolist()
        yield (
            [names[n] for n in labels.tolist()],
            [names[n] for n in logits.argmax(1).tolist()],
            losses,
        )


@pytest.mark.parametrize("scheme", ["BIO", "IO"])
def test_entity_scores_are_those_of_the_whole_set(build, scheme):
    rows = json.loads(
        json.dumps(tiny.tagged(40)).replace(*["B-", "I-"] if scheme == "IO" else "  ")
    )
    settings = {"max_steps": 8, "learning_rate": 6e-3, "batch_size": 3, "trainer_args": FP32}
    trainer = build("bert", Setup(micro_batch=3), data=rows, eval_data=rows, **WORDS, **settings)
    trainer.train()
    found = trainer.evaluate()
    true, said, losses = zip(*guesses(trainer), strict=True)
    score, _ = score_label_sequences(
        said, true, scheme, repair="conlleval" * (scheme == "BIO") or None
    )
    assert 0 < score.f1 < 1
    expected = {"f1": score.f1, "precision": score.precision, "recall": score.recall}
    expected["loss"] = sum(map(sum, losses)) / sum(map(len, losses))
    assert {name: found[f"eval_{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("family", ["xlm-roberta", "llama"])
def test_accuracy_and_macro_f1_are_those_of_the_whole_set(build, family):
    settings = {
        "task": "text_classification",
        "max_length": 32,
        "max_steps": 4,
        "trainer_args": FP32,
    }
    trainer = build(family, Setup(micro_batch=2), data=TEXTS, eval_data=TEXTS, **settings)
    trainer.train()
    found, pairs = trainer.evaluate(), [(true[0], said[0]) for true, said, _ in guesses(trainer)]
    flat = [name for pair in pairs for name in pair]
    each = [2 * pairs.count((name, name)) / flat.count(name) for name in set(flat)]
    assert found["eval_macro_f1"] == pytest.approx(sum(each) / len(each))
    assert found["eval_accuracy"] == pytest.approx(sum(a == b for a, b in pairs) / len(pairs))


def test_a_classifiers_step_is_the_same_in_any_micro_batch(build):
    norms = []
    for rows in (1, 4):
        settings = {"max_steps": 1, "batch_size": 4, "trainer_args": FP32}
        trainer = build("bert", Setup(micro_batch=rows), data=tiny.tagged(9), **WORDS, **settings)
        trainer.model.train = lambda *_, model=trainer.model: torch.nn.Module.train(model, False)
        trainer.train()
        norms.append([trainer.state.log_history[0][name] for name in ("loss", "grad_norm")])
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


def test_patience_waits_for_a_first_score(build):
    no_entities = [{"tokens": ["the", "cat"], "ner_tags": ["O", "O"]}]
    settings = {"epochs": 4, "early_stopping_patience": 1, "batch_size": 8}
    trainer = build("bert", data=tiny.tagged(8), eval_data=no_entities, **WORDS, **settings)
    assert trainer.train().global_step == trainer.state.best_global_step == 4


def test_patience_ends_training_also_after_a_restart(build):
    settings = {"learning_rate": 0, "epochs": 9, "early_stopping_patience": 2, "batch_size": 8}
    trainer = build("bert", data=tiny.tagged(16), eval_data=tiny.tagged(16), **WORDS, **settings)
    trainer.train()
    assert (trainer.state.best_global_step, trainer.state.global_step) == (2, 6)
    kept = {path.name for path in Path(trainer.args.output_dir).glob("checkpoint-*")}
    assert kept == {"checkpoint-2", "checkpoint-6"}
    again = build.again()
    assert again.trainer.train(again.checkpoint).global_step == 6


@pytest.mark.parametrize("plain", [False, True])
def test_dpos_loss_on_a_batch_equals_plain_trls(build, model, plain):
    rows = [{"prompt": f"Name {n}", "chosen": " the owl", "rejected": " an eel"} for n in range(4)]
    rows = rows if plain else PAIRS[:4]
    settings = {"task": "dpo", "batch_size": 4, "dpo_beta": 0.3, "trainer_args": FP32}
    ours = build("llama", Setup(micro_batch=4, recomputed=0.5), data=rows, **settings)
    job = Job(model=model("llama"), data="d")
    base = loading.load_model(job, job.model, torch.float32, [hardware.device()], Setup())
    config = DPOConfig("trl", beta=0.3, bf16=False, use_cpu=not hardware.count_gpus())
    options = {"train_dataset": Dataset.from_list(rows), "processing_class": ours.processing_class}
    theirs = DPOTrainer(loading.add_adapters(base, job), args=config, **options)
    for pair in zip(ours.model.parameters(), theirs.model.parameters(), strict=True):
        if pair[0].requires_grad:
            pair[1].data = torch.nn.init.normal_(pair[0], std=0.05).data.clone()
    losses = []
    for trainer in (ours, theirs):
        batch = next(iter(trainer.get_train_dataloader()))
        batch.pop("tokens", None)
        losses.append(trainer.compute_loss(trainer.model.train(), batch).item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert losses[0] != pytest.approx(0.693, abs=0.02)
    assert [layer.gradient_checkpointing for layer in ours.base.model.layers] == [True, False]


@pytest.mark.parametrize(
    ("family", "data", "task"),
    [
        ("llama", PAIRS, "dpo"),
        ("bert", TEXTS, "text_classification"),
        ("bert", tiny.tagged(9), "token_classification"),
    ],
    ids=["dpo", "texts", "words"],
)
def test_the_worst_batch_can_be_tried(build, monkeypatch, family, data, task):
    monkeypatch.setattr(probe, "can_run_out", lambda _: True)
    trainer = build(family, Setup(micro_batch=2), data=data, task=task, max_length=64)
    assert trainer.args.per_device_train_batch_size == 2


@pytest.fixture(params=["local", "sagemaker"])
def finish(request, model):
    """An example's job with a tiny model, to its metrics and the folder of its result."""
    where = {}
    if request.param == "sagemaker":
        require_mounts()
        where = {"instance_type": "ml.m5.xlarge", "role": request.getfixturevalue("aws").role}

    def finish(example, family, **settings):
        run = jobsdk.launch(ROOT / "examples" / example, model=model(family), **where, **settings)
        run.wait()
        return run.metrics(), run.download()

    return finish


def test_a_tagger_is_its_best_checkpoint_and_loads_in_a_pipeline(finish):
    """What is held out calls a fox a bird, so in the end learning makes the score worse."""
    rows = tiny.tagged(60)
    held = json.loads(json.dumps(rows[:20]).replace("B-BEAST", "B-BIRD"))
    files = {"data": rows, "eval_data": held}
    files = {key: tiny.write_conll(Path(f"{key}.conll"), rows) for key, rows in files.items()}
    metrics, folder = finish(
        "entities.yaml", "bert", **files, eval_share=None, learning_rate=3e-3, trainer_args=FP32
    )
    scores = [line["eval_f1"] for line in metrics if "eval_f1" in line]
    assert len(scores) == scores.index(max(scores)) + 3
    tagger = pipeline("token-classification", folder, aggregation_strategy="first")
    assert "BIRD" in {entity["entity_group"] for entity in tagger("a cat saw the big owl")}
    said = [
        tagger(" ".join(row["tokens"]), ignore_labels=[], aggregation_strategy="none")
        for row in held
    ]
    said = [[t["entity"] for t in tokens if not t["word"].startswith("##")] for tokens in said]
    found, _ = score_label_sequences(
        said, [row["ner_tags"] for row in held], "BIO", repair="conlleval"
    )
    assert found.f1 == pytest.approx(max(scores))


def test_a_text_classifier_loads_in_a_pipeline(finish):
    metrics, folder = finish("intents.yaml", "bert", learning_rate=3e-3, epochs=2)
    assert {"eval_accuracy", "eval_macro_f1"} <= metrics[-1].keys()
    found = pipeline("text-classification", folder, top_k=None)("Where is my parcel?")[0]
    assert {each["label"] for each in found} == {"delivery", "refund", "account"}


def test_dpo_raises_the_chosen_answers(finish):
    metrics, folder = finish("preferences.yaml", "llama", learning_rate=3e-3, eval_share=0.2)
    assert metrics[0]["loss"] == pytest.approx(0.693, abs=1e-3)
    assert metrics[-1]["eval_loss"] < 0.6 and metrics[-1]["eval_rewards/accuracies"] > 0.7
    assert AutoPeftModelForCausalLM.from_pretrained(folder).peft_config["default"].r == 16
