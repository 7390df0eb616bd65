"""What is right by default, checked on the trainer that a job builds."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from bitsandbytes.nn import Linear4bit
from transformers import AutoModelForCausalLM, BertConfig, BertLMHeadModel, BitsAndBytesConfig

import jobsdk
import tiny
from jobsdk import InputError, Job, JobsdkError
from jobsdk.layout import Layout
from jobsdk.planning.recipe import Setup
from jobsdk.runtime import checkpoints
from jobsdk.training import hardware, loading
from jobsdk.training.arguments import compute_dtype, typed_trainer_args
from jobsdk.training.isolation import keeps_documents_apart
from jobsdk.training.supervisor import Supervisor

FP32 = {"bf16": False}
ALONE = Setup()


def load(folder, method="qlora"):
    job = Job(model=folder, data="d", method=method)
    return loading.load_model(job, folder, torch.float32, [hardware.device()], ALONE)


def first_loss(trainer):
    trainer.train()
    return trainer.state.log_history[0]["loss"]


def reference_loss(folder, store):
    """Each document alone through plain transformers."""
    plain = AutoModelForCausalLM.from_pretrained(folder)
    total = count = 0
    for item in store:
        ids, labels = torch.tensor([item["input_ids"]]), torch.tensor([item["labels"]])
        trained = int((labels[:, 1:] != -100).sum())
        total += plain(input_ids=ids, labels=labels).loss.item() * trained
        count += trained
    return total / count


@pytest.mark.parametrize(("family", "layers"), [("llama", 14), ("mistral", 14), ("falcon", 8)])
def test_every_linear_layer_is_nf4_with_double_quantisation(model, family, layers):
    quantised = [m for m in load(model(family)).modules() if isinstance(m, Linear4bit)]
    assert len(quantised) == layers
    for layer in quantised:
        assert layer.weight.dtype == torch.uint8
        assert layer.weight.numel() == layer.in_features * layer.out_features // 2
        assert layer.weight.quant_state.quant_type == "nf4"
        assert layer.weight.quant_state.nested


def test_a_model_that_only_claims_4_bits_is_caught(model):
    """Fails once transformers converts Falcon itself: then remove `_quantisable_falcon`."""
    config = BitsAndBytesConfig(load_in_4bit=True)
    plain = AutoModelForCausalLM.from_pretrained(model("falcon"), quantization_config=config)
    assert plain.is_loaded_in_4bit
    with pytest.raises(JobsdkError, match=r"should put 78% .* but 0% are"):
        loading.check_quantised(plain)


def test_experts_that_stay_in_16_bits_are_not_counted_as_quantised(model):
    quantised, expected, total = loading.count_weights(load(model("mixtral")))
    assert quantised == expected < total / 5


def test_an_encoder_that_calls_itself_causal_is_refused(tmp_path):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    BertLMHeadModel(BertConfig(**shape)).save_pretrained(tmp_path / "bert")
    with pytest.raises(InputError, match="is an encoder"):
        load(tmp_path / "bert", "lora")


def test_weights_missing_from_the_files_are_not_made_up(tmp_path):
    folder = tiny.save_model("llama", tmp_path / "short")
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(config.replace('layers": 2', 'layers": 3'))
    with pytest.raises(InputError, match="has no weights for 9 of its tensors"):
        load(folder, "lora")


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("packing", [True, False])
def test_batches_train_answers_and_stop_tokens_although_pad_is_eos(build, family, packing):
    trainer = build(family, packing=packing, batch_size=4)
    words = trainer.processing_class
    assert words.pad_token_id == words.eos_token_id
    answers = 0
    for batch in trainer.get_train_dataloader():
        for labels in batch["labels"].tolist():
            *learnt, rest = tiny.trained_text(words, {"labels": labels}).split(words.eos_token)
            assert {text.strip() for text in learnt} == {"the big owl"}
            assert not rest.strip()
            answers += len(learnt)
    assert answers >= 64


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "gpt2", "bloom"])
def test_packed_loss_equals_the_loss_of_each_document_alone(build, model, job, family):
    settings = {"method": "lora", "eval_data": job["data"], "trainer_args": FP32}
    packed = build(family, packing=True, **settings)
    store = packed.eval_dataset.store
    assert store.packed == (family != "bloom")
    expected = reference_loss(model(family), jobsdk.open_store(store.folder.location, packed=False))
    assert packed.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    unpacked = build(family, packing=False, **settings)
    assert unpacked.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_training_step_is_the_same_packed_or_not_in_any_micro_batch(build, job, family):
    rows = [tiny.chat("Name a cat", "the owl " * length) for length in (1, 2, 3, 9, 14, 20)]
    tiny.write_jsonl(job["data"], rows)
    settings = {"max_steps": 1, "max_length": 96}
    count = len(build(family, packing=True, **settings).train_dataset.store)
    assert 1 < count < 6
    steps = []
    for packing, batch_size, micro in ((True, count, 1), (False, 6, 1), (False, 6, 6)):
        arguments = FP32 | {"per_device_train_batch_size": micro}
        trainer = build(
            family, packing=packing, batch_size=batch_size, trainer_args=arguments, **settings
        )
        steps.append([first_loss(trainer), trainer.state.log_history[0]["grad_norm"]])
    assert steps[0] == pytest.approx(steps[1], rel=1e-4)
    assert steps[0] == pytest.approx(steps[2], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "apart"), [("falcon", True), ("mixtral", True), ("bloom", False)]
)
def test_the_leak_check_tells_architectures_apart(model, family, apart):
    assert keeps_documents_apart(load(model(family))) == apart


def test_evaluating_does_not_change_the_training_that_follows(build, job):
    """Without `_keep_trainable_on_cpu` this fails on a CPU with AVX-512 BF16."""
    losses = []
    for eval_steps in (1, 100):
        arguments = {"eval_steps": eval_steps}
        trainer = build("llama", max_steps=3, eval_data=job["data"], trainer_args=arguments)
        trainer.train()
        losses.append([log["grad_norm"] for log in trainer.state.log_history if "loss" in log])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize("method", ["qlora", "lora", "full"])
def test_trained_weights_are_fp32_and_only_those_of_the_method(build, method):
    named = list(build("falcon", method=method).model.named_parameters())
    trained = {name: p for name, p in named if p.requires_grad}
    assert {p.dtype for p in trained.values()} == {torch.float32}
    assert len(trained) == (len(named) if method == "full" else 16)


def test_precision_is_bf16_only_where_it_is_native(monkeypatch):
    job = Job(model="a/b", data="d")
    monkeypatch.setattr(hardware, "has_bf16", lambda: False)
    assert compute_dtype(job) == torch.float32
    monkeypatch.setattr(hardware, "has_bf16", lambda: True)
    assert compute_dtype(job) == torch.bfloat16
    assert compute_dtype(job.replace(trainer_args={"bf16": "no"})) == torch.float32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight_decai": 0.1}, "Did you mean weight_decay"),
        ({"weight_decay": "much"}, "trainer_args.weight_decay='much'"),
        ({"metric_for_best_model": "f1"}, "is not measured. Name one of: loss"),
        ({"lr_scheduler_type": "cosin"}, "cosin"),
    ],
)
def test_bad_trainer_args_are_named(build, arguments, message):
    with pytest.raises(InputError, match=message):
        typed_trainer_args(Job(model="a/b", data="d", trainer_args=arguments))
        build("llama", trainer_args=arguments)


def test_every_epoch_means_every_epoch_of_the_data(build):
    arguments = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    trainer = build("llama", epochs=2, batch_size=16, eval_share=0.25, trainer_args=arguments)
    trainer.train()
    assert [log["step"] for log in trainer.state.log_history if "eval_loss" in log] == [3, 6]
    assert len(list(Path(trainer.args.output_dir).glob("checkpoint-*"))) == 2


def test_without_save_steps_checkpoints_go_by_the_clock(build, monkeypatch):
    monkeypatch.setattr("jobsdk.training.supervisor.SAVE_SECONDS", 0)
    trainer = build("llama", max_steps=4)
    trainer.train()
    kept = sorted(path.name for path in Path(trainer.args.output_dir).glob("checkpoint-*"))
    assert kept == ["checkpoint-3", "checkpoint-4"]


def test_layers_spread_over_devices_train_as_on_one(build, monkeypatch):
    # The second device is cpu:1 here, and a tensor on the CPU forgets its device's number.
    monkeypatch.setattr("accelerate.utils.modeling.check_device_same", lambda *_: True)
    settings = {"max_steps": 2, "trainer_args": FP32}
    spread = build("falcon", Setup("spread", layers=(1, 1)), **settings)
    places = spread.model.hf_device_map
    assert (
        str(places["transformer.h.0"]) == str(places["lm_head"]) != str(places["transformer.h.1"])
    )
    assert first_loss(spread) == pytest.approx(first_loss(build("falcon", **settings)), rel=1e-5)


def test_a_full_mixture_of_experts_gets_its_experts_back_from_a_checkpoint(build):
    trained = build("mixtral", method="full", max_steps=1, learning_rate=0.1)
    trained.train()
    fresh = build("mixtral", method="full")
    fresh._load_from_checkpoint(f"{trained.args.output_dir}/checkpoint-1")
    pairs = zip(trained.model.parameters(), fresh.model.parameters(), strict=True)
    assert all(torch.equal(*pair) for pair in pairs)


def test_going_on_at_step_a_million_reads_no_earlier_row(build, monkeypatch):
    settings = {"max_steps": 10**6 + 2, "save_steps": 1, "trainer_args": {"save_total_limit": None}}
    first = build("llama", **settings | {"max_steps": 1})
    first.train()
    state = Path(first.args.output_dir, "checkpoint-1/trainer_state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"global_step": 10**6}))
    trainer, read = build("llama", **settings), []
    at = trainer.train_dataset.store.at
    monkeypatch.setattr(
        trainer.train_dataset.store, "at", lambda place: read.append(place) or at(place)
    )
    monkeypatch.setattr("jobsdk.training.reporting.last_line", lambda _: {})
    trainer.train(str(state.parent))
    assert read[:4] == [2 * 10**6 + offset for offset in range(4)]
    assert len(read) <= 6


def test_a_stop_cuts_an_evaluation_short_and_the_checkpoint_owes_it(build, job):
    trainer = build("llama", max_steps=4, eval_data=job["data"], trainer_args={"eval_steps": 2})
    (supervisor,) = (c for c in trainer.callback_handler.callbacks if isinstance(c, Supervisor))
    predict, batches = trainer.prediction_step, []

    def signalled_meanwhile(*args, **options):
        batches.append(setattr(supervisor, "_signalled", True))
        return predict(*args, **options)

    trainer.prediction_step = signalled_meanwhile
    trainer.train()
    assert (len(batches), supervisor.stopped) == (1, True)
    manifest = Path(trainer.args.output_dir, "checkpoint-2/jobsdk-checkpoint.json")
    assert "loss" in json.loads(manifest.read_text())["state"]["unwritten"]

    resumed = build.again()
    resumed.trainer.train(resumed.checkpoint)
    lines = (manifest.parents[2] / "output/data/metrics.jsonl").read_text().splitlines()
    logged = [
        (line["step"], "loss" in line, "eval_loss" in line) for line in map(json.loads, lines)
    ]
    assert logged == [(step, True, step % 2 == 0) for step in (1, 2, 3, 4)]


def test_a_checkpoint_as_the_first_release_sealed_it_goes_on(build):
    trainer = build("llama", max_steps=3, save_steps=2)
    trainer.train()
    folder = Path(trainer.args.output_dir)
    shutil.rmtree(folder / "checkpoint-3")
    manifest = folder / "checkpoint-2/jobsdk-checkpoint.json"
    kept = ("format", "step", "files", "store_fingerprint", "packed", "job")
    sealed = {key: json.loads(manifest.read_text())[key] for key in kept}
    manifest.write_text(json.dumps(sealed | {"format": 1}))
    layout = Layout(folder.parent, Path("scratch"), "run")
    unbroken = json.loads(layout.metrics.read_text().splitlines()[-1])
    checkpoints.restore(layout, Job(**sealed["job"]), sealed["store_fingerprint"])
    resumed = build.again()
    resumed.trainer.train(resumed.checkpoint)
    *_, last = lines = [json.loads(line) for line in layout.metrics.read_text().splitlines()]
    assert (len(lines), last["loss"], last["tokens"]) == (3, unbroken["loss"], unbroken["tokens"])
