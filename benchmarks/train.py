"""Training, against TRL in the same run.

    python benchmarks/train.py [DATA] [STEPS]

On a CPU it is QLoRA of SmolLM2-135M-Instruct. On a GPU it is of Mistral-7B's and Falcon-7B's shapes
with random weights, behind SmolLM2's tokenizer. DATA is a JSONL file of chats; without one, they
are made of the installed libraries' text.

All get the same chats, once, in the same number of steps, so the same tokens a step on average,
and learn the answers alone, with adapters of rank 16 on every linear layer. jobsdk has its default
settings. TRL has its own, but for a learning rate and schedule like jobsdk's; for its micro-batch
it gets the better of its default and jobsdk's. Each runs in a fresh process.

Tokens a second are real tokens over the seconds in all steps. The share of the matrix rate counts
the products that QLoRA needs, over this device's rate on one large product. The evaluation loss is
that of the saved adapter, on other chats, by plain transformers and PEFT.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil

import corpus

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, HELD_OUT = 4, 48  # packed rows a step, and chats to evaluate on


def quantised(model):
    import torch
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    from jobsdk.training import hardware, loading

    bits = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    with loading._quantisable_falcon():  # or TRL would train Falcon in 16 bits
        return AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.bfloat16, quantization_config=bits, device_map=hardware.device()
        )


def trl(model, folder, length, steps, packing, micro_batch):
    import torch
    from datasets import load_dataset
    from peft import LoraConfig
    from transformers import TrainerCallback, set_seed
    from trl import SFTConfig, SFTTrainer

    folder, steps, packing, marks = Path(folder), int(steps), packing == "True", []
    chats = load_dataset("json", data_files=str(folder / "chats"), cache_dir=folder)["train"]
    rows = ROWS if packing else math.ceil(len(chats) / steps)
    each = max(n for n in range(1, int(micro_batch) + 1) if rows % n == 0)

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            marks.append(time.time())

        on_step_end = on_step_begin

    config = SFTConfig(
        folder / "trl",
        use_cpu=not torch.cuda.is_available(),
        max_length=int(length),
        packing=packing,
        assistant_only_loss=True,
        per_device_train_batch_size=each,
        gradient_accumulation_steps=rows // each,
        max_steps=steps,
        learning_rate=2e-4,
        warmup_steps=steps * 3 // 100,
        save_strategy="no",
    )
    base, adapters = quantised(model), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    adapters.task_type = "CAUSAL_LM"
    set_seed(42)
    trainer = SFTTrainer(base, config, train_dataset=chats, peft_config=adapters, callbacks=[Clock])
    trainer.train()
    trainer.model.save_pretrained(folder / "out/model")
    seconds = sum(marks[1::2]) - sum(marks[::2])
    figures = {"first": marks[0], "seconds": seconds, "gpu": torch.cuda.max_memory_reserved()}
    (folder / "figures").write_text(json.dumps(figures))


def ours(model, folder, length, *_):
    import jobsdk

    folder = Path(folder)
    settings = {"max_length": length, "batch_size": ROWS, "packing": True}
    run = jobsdk.launch(model=model, data=folder / "chats", output=folder / "out", **settings)
    (folder / "pid").write_text(str(run.status().pid))
    metrics = folder / "out/metrics.jsonl"
    while not (metrics.exists() and metrics.stat().st_size) and run.status().state == "running":
        time.sleep(0.1)
    seen = time.time()
    run.wait()
    first, *_, last = run.metrics()
    figures = {"first": seen - first["seconds"], "seconds": last["seconds"]}
    figures |= {"tokens": last["tokens"], "gpu": (run.usage().get("gpu") or {}).get("actual")}
    (folder / "figures").write_text(json.dumps(figures))


def evaluate(model, folder):
    import torch
    from peft import PeftModel

    import jobsdk
    from jobsdk.training import loading

    base = quantised(model)
    loading._keep_trainable_on_cpu(base)  # its other kernel rounds otherwise
    adapted, total, count = PeftModel.from_pretrained(base, f"{folder}/out/model").eval(), 0, 0
    for item in jobsdk.open_store(f"{folder}/held", packed=False):
        ids, labels = (torch.tensor([item[n]], device=base.device) for n in ("input_ids", "labels"))
        with torch.no_grad():
            loss = adapted(input_ids=ids, labels=labels).loss.item()
        count += (trained := int((labels != -100).sum()))
        total += loss * trained
    print(total / count)


def measure(mode, model, folder, *settings):
    """In a fresh process. RAM is the most that all of its processes held together."""
    subprocess.run(["rm", "-rf", folder / "out", folder / "pid"], check=True)
    command, began, ram = [sys.executable, __file__], time.time(), 0
    with (folder / "log").open("w") as log:
        words = [mode, model, folder, *map(str, settings)]
        process = subprocess.Popen([*command, *words], stdout=log, stderr=log)
    while process.poll() is None:
        with suppress(psutil.Error, OSError, ValueError):
            pid = int((folder / "pid").read_text()) if mode == "ours" else process.pid
            top = psutil.Process(pid)
            ram = max(ram, sum(p.memory_info().rss for p in [top, *top.children(recursive=True)]))
        time.sleep(0.25)
    if process.returncode:
        sys.exit((folder / "log").read_text()[-3000:])
    figures = json.loads((folder / "figures").read_text())
    return figures | {"first": figures["first"] - began, "memory": figures["gpu"] or ram}


def matrix_rate():
    import torch

    from jobsdk.training import hardware

    size = 8192 if hardware.count_gpus() else 2048
    square, seconds = torch.randn(size, size, device=hardware.device()).bfloat16(), []
    for _ in range(8):
        began = time.perf_counter()
        (square @ square)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def choose_chats(model, folder, data, length, steps):
    """As many as pack into just so many steps, and none that is longer than a row."""
    from transformers import AutoTokenizer

    import jobsdk

    words = AutoTokenizer.from_pretrained(model)
    rows = map(json.loads, Path(data).read_text().splitlines()) if data else corpus.rows("chat")
    sized = ((row, len(words.apply_chat_template(row["messages"])["input_ids"])) for row in rows)
    sized = ((json.dumps({"messages": row["messages"]}), n) for row, n in sized if n <= length)
    (folder / "other").write_text("\n".join(line for line, _ in islice(sized, HELD_OUT)))
    jobsdk.prepare(model=model, data=folder / "other", output=folder / "held", max_length=length)
    lines, room = [], steps * ROWS * length
    for line, count in sized:
        if (room := room - count) < 0:
            break
        lines.append(line)
    while True:
        (folder / "chats").write_text("\n".join(lines))
        settings = {"output": folder / "store", "max_length": length}
        split = jobsdk.prepare(model=model, data=folder / "chats", **settings).splits["train"]
        if split.rows <= steps * ROWS and len(lines) % steps == 0:
            return split
        del lines[len(lines) - (len(lines) % steps or steps) :]


def compare(model, folder, data, length, steps):
    import jobsdk
    from jobsdk.planning.headers import read_shapes
    from jobsdk.planning.model import find_model

    split = choose_chats(model, folder, data, length, steps)
    shapes = read_shapes(find_model(jobsdk.Job(model=model, data="unread")))
    head = shapes.vocabulary * shapes.hidden * split.trained_tokens / split.tokens
    needed, rate = 4 * (shapes.linear + head), matrix_rate()
    print(
        f"{Path(model).name}: {split.examples} chats, {split.tokens:,} tokens "
        f"({split.trained_tokens:,} trained), {steps} steps; {rate / 1e12:.2f} TFLOP/s in bf16"
    )
    settings = {"max_length": length, "batch_size": ROWS, "packing": True}
    planned = jobsdk.plan(model=model, data=folder / "chats", **settings).as_dict()["seconds"]
    slow, quick = (split.tokens / planned["train"][end] for end in ("high", "low"))
    print(f"The plan expects {slow:.0f} to {quick:.0f} tokens/s.")
    ways = {"jobsdk": ("ours", length)}
    for name, packing in (("TRL, packing", True), ("TRL, defaults", False)):
        trials = {n: measure("trl", model, folder, length, 1, True, n) for n in (1, 8) if packing}
        best = min(trials, key=lambda n: trials[n]["seconds"], default=8)
        ways[name] = ("trl", length, steps, packing, best)
    for name, (mode, *settings) in ways.items():
        found = measure(mode, model, folder, *settings)
        command = [sys.executable, __file__, "evaluate", model, folder]
        loss = float(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])
        speed = found.get("tokens", split.tokens) / found["seconds"]
        print(
            f"{name:14}{speed:7.0f} tokens/s {found['memory'] / 1e9:5.1f} GB "
            f"{speed * needed / rate:4.0%} of the matrix rate, first step after "
            f"{found['first']:.1f} s, evaluation loss {loss:.4f}",
            flush=True,
        )


def main(data="", steps=6):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import hollow

    for name in ("mistral-7b", "falcon-7b") if torch.cuda.is_available() else (None,):
        with tempfile.TemporaryDirectory() as folder:
            if model := name and f"{folder}/{name}":
                words = AutoTokenizer.from_pretrained(SMOL)
                config = hollow.config_of(name)
                config.vocab_size = max(config.vocab_size, len(words))
                with torch.device("cuda"):
                    AutoModelForCausalLM.from_config(config).save_pretrained(model)
                words.save_pretrained(model)
                torch.cuda.empty_cache()
            compare(model or SMOL, Path(folder), data, 2048 if name else 1024, int(steps))


if __name__ == "__main__":
    modes = {mode.__name__: mode for mode in (trl, ours, evaluate)}
    mode = modes.get("".join(sys.argv[1:2]))
    mode(*sys.argv[2:]) if mode else main(*sys.argv[1:])
