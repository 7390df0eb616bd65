"""The quick ways of training give what the plain one does."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.modeling_layers import GradientCheckpointingLayer

import jobsdk
import tiny
from jobsdk import Job
from jobsdk.planning.recipe import Setup
from jobsdk.training import attention, hardware, loading, probe
from jobsdk.training.agreement import same_with_gradients
from shell import until

QUICK = Setup(micro_batch=2, recomputed=0.5, dequantised=True)


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def plain_gradients(trainer, job, dtype, rows):
    """Each document alone, through transformers, bitsandbytes and PEFT as they come."""
    plain = loading.load_model(job, job.model, dtype, [hardware.device()], Setup())
    plain = plain if job.method == "full" else loading.add_adapters(plain, job)
    trained = {n: p for n, p in trainer.model.named_parameters() if p.requires_grad}
    plain.load_state_dict(trained, strict=False)
    count = sum(label != -100 for row in rows for label in row["labels"])
    for row in rows:
        both = torch.tensor([row["input_ids"], row["labels"]], device=hardware.device())
        for document in both.split(row["seq_lengths"], 1):
            with trainer.accelerator.autocast():
                logits = plain.eval()(input_ids=document[:1]).logits[0, :-1].float()
            loss = torch.nn.functional.cross_entropy(logits, document[1, 1:], reduction="sum")
            (loss / count).backward()
    return gradients(plain)


def error_of(build, model, family, setup=QUICK, bf16=False, **settings):
    trainer = build(family, setup, packing=True, trainer_args={"bf16": bf16}, **settings)
    for name, parameter in trainer.model.named_parameters():
        if "lora_B" in name:  # while they are zero, half of the gradients are too
            torch.nn.init.normal_(parameter, std=0.02)
    for module in trainer.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    rows = trainer.train_dataset.__getitems__([0, 1])
    batches, count = trainer.get_batch_samples(iter([trainer.data_collator(rows)]), 1, "cpu")
    with trainer.accelerator.autocast():
        inputs = trainer._prepare_inputs(batches[0])
        loss = trainer.compute_loss(trainer.model.train(), inputs, num_items_in_batch=count)
    loss.backward()
    job = Job(model=model(family), data="d", **settings)
    expected = plain_gradients(trainer, job, torch.bfloat16 if bf16 else torch.float32, rows)
    assert (trainer.collator.joins, trainer.collator.finds_trained) == (True, True)
    return float((gradients(trainer.model) - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"method": "full"}),
        ("mistral", {"lora_dropout": 0.5}),
        ("falcon", {}),
        ("falcon", {"method": "full"}),
        ("gpt2", {"method": "lora"}),
    ],
)
def test_gradients_equal_the_plain_paths(build, model, family, settings):
    assert error_of(build, model, family, **settings) < 1e-5
    assert error_of(build, model, family, Setup(recomputed=0), bf16=True, **settings) < 0.04


@pytest.mark.parametrize("scored", [0, 512])
def test_a_sliding_window_shorter_than_a_document_is_kept(build, tmp_path, monkeypatch, scored):
    monkeypatch.setattr(attention, "SCORED_LENGTH", scored)
    monkeypatch.setitem(tiny._CONFIGS["mistral"], "sliding_window", 5)
    folder = tiny.save_model("mistral", tmp_path / "windowed")
    assert error_of(build, lambda _: folder, folder) < 1e-5


def test_compiled_parts_give_the_same_gradients(build, model, capfd, monkeypatch):
    if not hardware.count_gpus():  # the same graphs, without half a minute of C++
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    assert error_of(build, model, "llama", Setup(compiled=True, recomputed=0.5)) < 1e-5
    assert "not compiled" not in capfd.readouterr().err


def test_a_quick_way_that_is_wrong_or_fails_is_not_taken(build, monkeypatch):
    inputs = [torch.randn(4, 4)]
    assert same_with_gradients(lambda x: x * x, torch.square, inputs)
    assert not same_with_gradients(lambda x: x * x.detach(), torch.square, inputs)
    assert not same_with_gradients(lambda x: x @ x[:1], torch.square, inputs)
    apart = attention.one_by_one
    monkeypatch.setattr(attention, "one_by_one", lambda *a: apart(*a[:3], [sum(a[3])], *a[4:]))
    monkeypatch.setattr("jobsdk.training.train.keeps_documents_apart", scale_logits)
    trainer = build("llama", packing=True, max_steps=1)
    assert (trainer.collator.joins, trainer.collator.finds_trained) == (False, False)
    assert trainer.train().training_loss > 0


def scale_logits(model):
    """As a model might without a word in its config."""
    return model.lm_head.register_forward_hook(lambda _, __, logits: 3 * logits)


def test_the_host_reads_no_value_within_a_step(build):
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
            seen.add(operation.__name__.partition(".")[0])
            return operation(*args, **kwargs or {})

    trainer, seen = build("llama", Setup(dequantised=True), packing=True, max_steps=1), set()
    step = trainer.training_step

    def watched(*args):
        with Reads():
            return step(*args)

    trainer.training_step = watched
    trainer.train()
    assert "addmm_" in seen
    assert not seen & {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero"}
    assert trainer.optimizer.defaults["fused"]


def recomputed(trainer):
    layers = (m for m in trainer.model.modules() if isinstance(m, GradientCheckpointingLayer))
    return [layer.gradient_checkpointing for layer in layers]


def test_what_memory_decides_changes_no_bit_of_the_result(build):
    results = []
    for share, dequantised in ((1, False), (0.5, True), (0, True)):
        setup = Setup(recomputed=share, dequantised=dequantised, parked=share == 1)
        trainer = build("llama", setup, max_steps=2, lora_dropout=0.1)
        trainer.train()
        assert sum(recomputed(trainer)) == 2 * share
        results.append([p for p in trainer.model.parameters() if p.requires_grad])
    assert all(map(torch.equal, 2 * results[0], results[1] + results[2]))


def test_short_of_memory_more_is_recomputed_before_the_micro_batch_is_lowered(build, monkeypatch):
    def step(trainer, job, setup, length):
        if setup.dequantised or not any(recomputed(trainer)):
            raise torch.OutOfMemoryError

    monkeypatch.setattr(probe, "can_run_out", lambda _: True)
    monkeypatch.setattr(probe, "_step", step)
    trainer = build("llama", Setup(micro_batch=2, recomputed=0, dequantised=True))
    assert (recomputed(trainer), trainer.args.per_device_train_batch_size) == ([True, False], 2)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [False, True])
def test_the_variable_length_kernel_is_taken_on_a_gpu_that_has_bf16(window):
    shapes = tuple(torch.Size([heads, 128]) for heads in (32, 8, 8))
    taken = attention.has_one_kernel(shapes, torch.bfloat16, hardware.device(), window)
    assert taken == hardware.has_bf16()


@pytest.mark.gpu
def test_a_run_in_4_bits_goes_on_from_its_checkpoint_on_a_gpu(job):
    job |= {"save_steps": 2, "trainer_args": {"lr_scheduler_type": "constant"}}
    part = jobsdk.launch(**job, max_steps=10**6, logging_steps=1)
    until(lambda: (part.status().step or 0) >= 3)
    part.stop()
    steps = part.status().step + 3
    resumed = part.resume(max_steps=steps)
    assert resumed.wait().step == steps
    whole = jobsdk.launch(**job, max_steps=steps, logging_steps=1)
    whole.wait()
    for one, other in zip(whole.metrics(), resumed.metrics(), strict=True):
        assert one["loss"] == pytest.approx(other["loss"], rel=0.02)
