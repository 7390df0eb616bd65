"""The plan's training memory against torch's own count of the tensors.

    python benchmarks/memory.py fake
    python benchmarks/memory.py tight
    python benchmarks/memory.py real
    python benchmarks/memory.py merge
    python benchmarks/memory.py ranks
    python benchmarks/memory.py published POINTS.csv

fake       Full-size models on fake tensors, through MemTracker, with the plan's figure for a GPU.
tight      The least that QLoRA takes, beside TRL's way with one row, measured as in fake.
real       Small models through jobsdk's own trainer, on the GPU if there is one.
merge      The RAM of a merge, for Mistral-7B's layers of zeros: 4 of them, and all 32.
ranks      The private RAM of all ranks together once FSDP has loaded a model, for 2 and 4 ranks.
published  Peaks that others published for other stacks, which give bounds only.

A model marked * was among those whose layers the formulas were derived from.
"""

import csv
import json
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
warnings.simplefilter("ignore")

import bitsandbytes as bnb  # noqa: E402
import psutil  # noqa: E402
import torch  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily  # noqa: E402
from torch.distributed._tools.mem_tracker import MemTracker  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402
from trl.trainer.utils import add_fused_lm_head  # noqa: E402

import hollow  # noqa: E402
import jobsdk  # noqa: E402
from jobsdk.folders import size_of  # noqa: E402
from jobsdk.layout import Layout  # noqa: E402
from jobsdk.planning import ledger, memory, timing  # noqa: E402
from jobsdk.planning.amounts import Amount  # noqa: E402
from jobsdk.planning.headers import read_shapes  # noqa: E402
from jobsdk.planning.machine import Gpu, Machine  # noqa: E402
from jobsdk.planning.model import find_model  # noqa: E402
from jobsdk.planning.recipe import Recipe, Setup, loss_tile_rows  # noqa: E402
from jobsdk.runtime.hosts import Hosts  # noqa: E402
from jobsdk.training import adapters, attention, hardware, loss  # noqa: E402
from jobsdk.training.loading import _quantisable_falcon, add_adapters, load_model  # noqa: E402
from jobsdk.training.merge import merge_into  # noqa: E402
from jobsdk.training.sharding import shard  # noqa: E402
from jobsdk.training.train import build_trainer  # noqa: E402

FITTED = {"mistral-7b", "falcon-7b", "falcon-40b", "mixtral-8x7b", "gemma-2-2b", "qwen3-4b"}
FITTED |= {"smollm2-135m", "gpt2"}
PLAIN = {"recomputed": 0}
# Model, method, length, micro-batch, and further settings.
FAKE = [
    ("falcon-40b", "qlora", 4096, 1, {"lora_r": 4}),
    ("falcon-7b", "lora", 512, 8, {}),
    ("falcon-7b", "full", 2048, 1, {}),
    ("mistral-7b", "qlora", 2048, 4, {}),
    ("mistral-7b", "qlora", 2048, 2, {"recomputed": 0.25, "dequantised": True}),
    ("mistral-7b", "qlora", 8192, 1, {"lora_r": 64}),
    ("mistral-7b", "lora", 1024, 1, PLAIN),
    ("mistral-7b", "full", 4096, 2, {}),
    ("mixtral-8x7b", "qlora", 2048, 1, {}),
    ("llama-3-8b", "qlora", 512, 1, {"parked": True}),
    ("llama-3-8b", "lora", 8192, 2, {"lora_dropout": 0.05}),
    ("llama-3-70b", "qlora", 8192, 1, {}),
    ("llama-2-7b", "qlora", 4096, 1, PLAIN),
    ("llama-3.2-1b", "qlora", 8192, 4, {}),
    ("llama-3.2-3b", "full", 1024, 4, PLAIN),
    ("qwen2.5-14b", "qlora", 4096, 2, {"trainer_args": {"bf16": False}}),
    ("qwen3-30b-a3b", "lora", 4096, 1, {}),
    ("qwen3-30b-a3b", "full", 512, 1, {}),
    ("phi-3-mini", "qlora", 4096, 2, {}),
]
SMALL = {"num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8, "vocab_size": 49152}
NARROW = SMALL | {"intermediate_size": 1792, "num_key_value_heads": 4}
WIDE = NARROW | {"num_hidden_layers": 8, "hidden_size": 1024, "intermediate_size": 3584}
TWO = {"processes": 2}
# Model, its changed sizes, method, length, and further settings.
REAL = [
    ("smollm2-135m", {}, "qlora", 512, PLAIN | {"dequantised": True}),
    ("smollm2-135m", {}, "full", 512, {"batch_size": 1}),
    ("gpt2", {}, "lora", 1024, {}),
    ("falcon-40b", SMALL, "qlora", 2048, {}),
    ("falcon-7b", SMALL, "full", 512, {}),
    ("mistral-7b", NARROW, "lora", 8192, {"batch_size": 1}),
    ("mixtral-8x7b", NARROW, "qlora", 512, {}),
    ("llama-3-8b", NARROW, "lora", 1024, PLAIN),
    ("llama-3-8b", WIDE, "full", 512, TWO | {"placement": "ddp", "batch_size": 4}),
    ("llama-3-8b", WIDE, "full", 512, TWO | {"placement": "fsdp", "batch_size": 4}),
    ("llama-3-8b", WIDE, "qlora", 512, TWO | {"placement": "fsdp", "batch_size": 4}),
]


def predict(folder, job, length, setup, *, on_gpu=True, bf16=True):
    shapes = read_shapes(find_model(job.replace(model=folder)))
    return Recipe(job, shapes, setup, setup.processes, length, on_gpu, bf16)


def tensor_bytes(recipe):
    return ledger.total(memory.tensors(recipe), "train")


def _as_on_a_gpu(query, key, value, *_):
    """One fused kernel, whatever the length."""
    heads = (part[None] for part in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(
        *heads, is_causal=True, enable_gqa=True
    )[0]


def measure_fake(config, job, length, setup, as_trl=False):
    """The peak of a micro-batch that meets earlier gradients and the optimiser's state."""
    half = job.trainer_args.get("bf16", True)
    dtype = torch.bfloat16 if half else torch.float32
    bnb.functional.quantize_4bit(torch.ones(64, 64), compress_statistics=True)  # fills its tables
    config.attn_pdrop = 0.0  # CUDA's attention kernels take dropout, and the CPU's does not
    with torch.device("meta"), _quantisable_falcon():
        loaded = torch.float32 if job.method == "full" else dtype
        model = AutoModelForCausalLM.from_config(config, dtype=loaded)
    with ExitStack() as stack:
        # On a GPU these work in place, as Triton kernels or with `out_dtype`.
        for name in ("_forward_tile", "_backward_tile", "_addmm_fp32"):
            stack.enter_context(patch(f"trl.kernels.chunked_logprob.{name}", lambda *_, **__: None))
        if loaded == torch.float32:  # torch has a fake grouped product for bf16 only
            stack.enter_context(
                patch("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False)
            )
        stack.enter_context(patch("torch.nn.Module.to", lambda module, *_, **__: module))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        _make_fake(model)
        scales = _quantise(model, dtype) if job.method == "qlora" else []
        add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
        if setup.recomputed:
            model.activation_checkpointing_enable(every_n_layers=round(1 / setup.recomputed))
        ids = torch.zeros(1, setup.micro_batch * length, dtype=torch.long)
        batch = {"input_ids": ids, "labels": ids, "position_ids": ids, "fused_lm_head": True}
        if attention.suits(model) and not as_trl:
            attention.use_in(model)
            stack.enter_context(patch.object(attention, "_alone", _as_on_a_gpu))
            stack.enter_context(patch.object(attention, "has_one_kernel", lambda *_: False))
            batch["document_lengths"] = (length,) * setup.micro_batch
            batch["document_starts"] = torch.zeros(setup.micro_batch + 1)
        else:
            batch |= dict.fromkeys(("input_ids", "labels", "position_ids"), ids.view(-1, length))
        is_mixture = hasattr(config, "output_router_logits")
        if has_own_loss := loss.suits(model) and not (as_trl or is_mixture):
            loss.add_to(model, dtype)
            rows = loss_tile_rows(config.vocab_size, large=not setup.parked)
            stack.enter_context(patch.object(loss, "loss_tile_rows", lambda *_, **__: rows))
            del batch["fused_lm_head"]
            batch |= {"trained": ids[0], "targets": ids[0]}
        model = (model if job.method == "full" else add_adapters(model, job)).train()
        if not as_trl:
            adapters.fuse(model, dtype)
        for name, p in list(model.named_parameters()) if as_trl else ():
            if p.requires_grad:  # TRL has the adapters of a quantised model in bf16
                owner = model.get_submodule(name.removesuffix(".weight"))
                owner.weight = torch.nn.Parameter(p.to(dtype))
        adapters.keep_dequantised(model, keep=setup.dequantised)
        scales += [
            m.dequantised for m in model.modules() if hasattr(m, "dequantised")
        ] * setup.dequantised
        trained = [p for p in model.parameters() if p.requires_grad]
        for parameter in trained:
            parameter.grad = torch.empty_like(parameter)
        moments = [torch.empty_like(parameter) for parameter in 2 * trained * (not setup.parked)]
        tracker = MemTracker()
        tracker.track_external(*model.parameters(), *(p.grad for p in trained), *moments, *scales)
        with patch.object(tracker, "_mod_tracker"), tracker:  # only the total is wanted
            with torch.autocast("cpu", enabled=half):
                found = model(**batch)
                total = found["loss"] if has_own_loss else found.log_probs.sum()
            total.backward()
            del found
            moments += [torch.empty_like(p) for p in 2 * trained * setup.parked]  # the update
        return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def _make_fake(model):
    for module in model.modules():
        for name, p in module.named_parameters(recurse=False):
            module._parameters[name] = torch.nn.Parameter(torch.empty(p.shape, dtype=p.dtype))
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = torch.empty(buffer.shape, dtype=buffer.dtype)
    model.tie_weights()


def _quantise(model, dtype):
    """bitsandbytes' own layer and operations. Its parameter class cannot hold a fake tensor."""
    scales = []
    for name, old in list(model.named_modules()):
        if isinstance(old, torch.nn.Linear) and old is not model.get_output_embeddings():
            with unset_fake_temporarily(), torch.device("meta"):
                new = bnb.nn.Linear4bit(old.in_features, old.out_features, False, dtype)
            packed, state = bnb.functional.quantize_4bit(
                old.weight.data, quant_type="nf4", compress_statistics=True
            )
            new.weight, new.bias = torch.nn.Parameter(packed, requires_grad=False), old.bias
            vars(new.weight).update(quant_state=state, compress_statistics=True, quant_type="nf4")
            new.support_avx512bf16_for_cpu, new.quant_state = False, state
            model.set_submodule(name, new)
            scales += [state.absmax, state.state2.absmax]
    model.is_loaded_in_4bit = True
    return scales


def _setup(settings, **more):
    """With the job's own settings apart."""
    own = {
        name: settings[name] for name in ("recomputed", "dequantised", "parked") if name in settings
    }
    return Setup(**own, **more), {k: v for k, v in settings.items() if k not in own}


def compare_fake(folder, name, method, length, rows, settings, **changes):
    """Predicted and measured bytes."""
    setup, settings = _setup(settings, micro_batch=rows)
    job = jobsdk.Job(model=folder, data="unread", method=method, batch_size=2 * rows, **settings)
    recipe = predict(hollow.save(name, folder, **changes), job, length, setup)
    return tensor_bytes(recipe), measure_fake(hollow.config_of(name, **changes), job, length, setup)


def fake():
    for name, method, length, rows, settings in FAKE:
        with tempfile.TemporaryDirectory() as folder:
            figures = compare_fake(Path(folder), name, method, length, rows, settings)
        _print(name, f"{method} {rows} x {length} {settings or ''}", *figures)


def tight():
    for name in ("mistral-7b", "llama-3-8b", "falcon-40b"):
        for length in (512, 2048, 8192):
            job, config = jobsdk.Job(model=name, data="unread"), hollow.config_of(name)
            ours, trl = (
                measure_fake(deepcopy(config), job, length, Setup(parked=not way), way)
                for way in (0, 1)
            )
            print(
                f"{name:12}{length:5}  jobsdk {ours / 1e9:.2f} GB, TRL {trl / 1e9:.2f} GB",
                flush=True,
            )


def real():
    words = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    pick = random.Random(0)
    for name, changes, method, length, settings in REAL:
        if settings.get("processes", 1) > torch.cuda.device_count() > 0:
            continue
        with tempfile.TemporaryDirectory() as folder:
            config = hollow.config_of(name, **changes)
            AutoModelForCausalLM.from_config(config).save_pretrained(Path(folder, "model"))
            words.save_pretrained(Path(folder, "model"))
            texts = (words.decode(pick.choices(range(300, 9000), k=99)) for _ in range(length))
            Path(folder, "data").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
            settings = {"batch_size": 2, "method": method, "max_length": length} | settings
            command = [*Hosts().python(settings.get("processes", 1)), __file__, "one"]
            done = subprocess.run([*command, folder, json.dumps(settings)], capture_output=True)
            if done.returncode:
                sys.exit(done.stderr.decode())
            figures = json.loads(Path(folder, "figures").read_text())
        _print(name, f"{'small ' * bool(changes)}{settings}", *figures)


def one(folder, settings):
    """One rank of a real run: two steps, so that the second has the optimiser's state."""
    folder, settings = Path(folder), json.loads(settings)
    ranks = {
        "placement": settings.get("placement", "single"),
        "processes": settings.get("processes", 1),
    }
    setup, settings = _setup(settings, **ranks)
    arguments = {"save_strategy": "no"} | settings.pop("trainer_args", {})
    inputs = {"model": folder / "model", "data": folder / "data", "packing": True, "max_steps": 2}
    job = jobsdk.Job(**inputs, **settings, trainer_args=arguments)
    layout = Layout(folder, folder, os.environ.get("RANK", "0"))
    layout.output_data.mkdir(parents=True, exist_ok=True)
    layout = replace(layout, store=str(folder / f"store-{layout.name}"))
    jobsdk.prepare(job, output=layout.store)
    trainer = build_trainer(job, layout, folder / "model", setup).trainer
    if on_gpu := bool(hardware.count_gpus()):
        torch.cuda.reset_peak_memory_stats()
        trainer.train()
        peak = torch.cuda.max_memory_allocated()
    else:
        own = [getattr(p, "_local_tensor", p) for p in trainer.model.parameters()]
        states = filter(None, (getattr(m, "quant_state", None) for m in trainer.model.modules()))
        copies = (getattr(m, "dequantised", None) for m in trainer.model.modules())
        held = [*own, *(state.absmax for state in states), *(c for c in copies if c is not None)]
        peak = (_tracked if setup.processes > 1 else _profiled)(trainer, held)
    recipe = predict(job.model, job, job.max_length, setup, on_gpu=on_gpu, bf16=hardware.has_bf16())
    recipe = replace(recipe, longest_document=trainer.train_dataset.store.split.longest_document)
    if trainer.is_world_process_zero():
        (folder / "figures").write_text(json.dumps([tensor_bytes(recipe), peak]))


def _profiled(trainer, held):
    """Every allocation, those within an operation too."""
    before = sum(tensor.nbytes for tensor in held)
    with torch.profiler.profile(profile_memory=True) as profile:
        trainer.train()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda e: e.start_ns())
    return before + max(accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def _tracked(trainer, held):
    """The profiler does not see what Gloo's own threads free."""
    tracker = MemTracker()
    tracker.track_external(*held)
    with patch.object(tracker, "_mod_tracker"), tracker:
        trainer.train()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def merge(layers=None):
    if not layers:
        for count in ("4", "32"):
            subprocess.run([sys.executable, __file__, "merge", count], check=True)
        return
    with tempfile.TemporaryDirectory() as name:
        folder, changes = Path(name), {"num_hidden_layers": int(layers)}
        job = jobsdk.Job(model=hollow.save("mistral-7b", folder / "base", **changes), data="unread")
        add_adapters(AutoModelForCausalLM.from_pretrained(job.model), job).save_pretrained(
            folder / "a"
        )
        began = time.perf_counter()
        merge_into(job, folder / "base", folder / "a", folder / "merged")
        size, peak = size_of(folder / "merged"), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"{size / 1e9:.1f} GB in {time.perf_counter() - began:.0f} s and {peak / 1e6:.1f} GB of RAM"
    )


def ranks(folder=None):
    if not folder:
        with tempfile.TemporaryDirectory() as folder:
            hollow.save("mistral-7b", Path(folder), num_hidden_layers=4)
            for count in (2, 4):
                subprocess.run([*Hosts().python(count), __file__, "ranks", folder], check=True)
        return
    torch.distributed.init_process_group("gloo")
    job, cpu = jobsdk.Job(model=folder, data="unread", method="lora"), torch.device("cpu")
    before = psutil.Process().memory_info()
    model = add_adapters(load_model(job, Path(folder), torch.float32, [cpu], Setup("fsdp")), job)
    shard(model, job, torch.float32, cpu)
    after = psutil.Process().memory_info()
    torch.distributed.all_reduce(
        used := torch.tensor(after.rss - after.shared - before.rss + before.shared)
    )
    if not torch.distributed.get_rank():
        size = 4 * sum(parameter.numel() for parameter in model.parameters())
        count = torch.distributed.get_world_size()
        print(f"{count} ranks: {used / 1e9:.1f} GB for a model of {size / 1e9:.1f} GB")


def published(path):
    """The plan's whole figure for a GPU, and its range of tokens a second, beside each point."""
    for point in csv.DictReader(Path(path).read_text().splitlines()):
        name = re.sub(r"-v0\.2|^code", "", point["model"].lower()).replace("3.1-8b", "3-8b")
        name, method = name.replace("llama-7b", "llama-2-7b"), point["method"].split()[0]
        length, rows, gpus = (int(point[key]) for key in ("seq_len", "micro_batch", "n_gpus"))
        rank = re.match(r"r(\d+)", point["lora"])
        recomputed = point["checkpointing"].startswith("yes")
        settings = {"lora_r": int(rank[1])} if rank else {}
        placement = "single" if gpus == 1 else "fsdp" if "fsdp" in point["parallel"] else "ddp"
        with tempfile.TemporaryDirectory() as folder:
            job = jobsdk.Job(
                model=hollow.save(name, Path(folder)),
                data="unread",
                method=method,
                batch_size=rows * gpus,
                **settings,
            )
            recipe = predict(folder, job, length, Setup(placement, gpus, rows, (), recomputed))
        tokens = 1000 * length
        card = Machine("", (Gpu(point["gpu"], 0, True),) * gpus, 0, True, 0)
        step = timing.step_seconds(
            recipe, card, Amount(1000, 1000, 1000, tokens, tokens, length, 0), 1000
        )
        rates = [round(job.batch_size * length / seconds) for seconds in (step.high, step.low)]
        print(
            f"{point['id']:>2} {name:13}{method:6}{placement:7}{point['evidence']:14}"
            f"plan {ledger.total(memory.gpu(recipe), 'train') / 2**30:5.1f} GiB, "
            f"published {point['peak']} {point['unit']} {point['metric']}; "
            f"plan {rates} tokens/s, published {point['tokens_per_s'] or '-'}"
        )


def _print(name, setting, predicted, measured):
    name += "*" * (name in FITTED)
    sizes = f"{predicted / 1e9:8.3f} GB planned {measured / 1e9:8.3f} GB measured"
    print(f"{name:15}{sizes} {predicted / measured - 1:+7.1%}  {setting}", flush=True)


if __name__ == "__main__":
    modes = (fake, tight, real, one, merge, ranks, published)
    {mode.__name__: mode for mode in modes}[sys.argv[1]](*sys.argv[2:])
