"""Merge the adapter into the original weights, never into their 4-bit copy, a part at a time."""

import json
import shutil
import zipfile
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from jobsdk.errors import JobsdkError
from jobsdk.job import Job
from jobsdk.layout import Layout
from jobsdk.planning.memory import MERGED_SHARD_BYTES
from jobsdk.planning.model import find_model
from jobsdk.planning.recipe import Setup
from jobsdk.progress import Meter


def merge(job: Job, layout: Layout, folder: Path, _: Setup) -> None:
    merge_into(job, folder, layout.adapter, layout.staged_model)


@torch.no_grad()
def merge_into(job: Job, base: Path, adapter: Path, destination: Path) -> None:
    files = find_model(job.replace(model=base, revision=None))
    names = {file: _open(base / file)[0] for file in files.weights}
    changes = _Changes(job, base, adapter, {name for each in names.values() for name in each})
    destination.mkdir(parents=True, exist_ok=True)
    meter, written, total = Meter("export", files.weight_bytes), list[list[str]](), 0
    for file in files.weights:
        for shard in _merged_shards(
            base / file, [n for n in names[file] if n != changes.tied], changes
        ):
            save_file(shard, destination / str(len(written)), {"format": "pt"})
            written.append(list(shard))
            total += (size := sum(tensor.nbytes for tensor in shard.values()))
            meter.advance(size)
            shard.clear()
    places: dict[str, str] = {}
    for number, keys in enumerate(written):
        name = f"model-{number + 1:05}-of-{len(written):05}" if written[1:] else "model"
        (destination / str(number)).rename(destination / f"{name}.safetensors")
        places |= dict.fromkeys(keys, f"{name}.safetensors")
    if written[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (destination / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
    own = ("adapter_config.json", "adapter_model.safetensors", "README.md")
    shutil.copytree(adapter, destination, ignore=lambda *_: own, dirs_exist_ok=True)
    for name in files.small_files:
        if name == "config.json" or name.endswith(".py"):
            shutil.copyfile(base / name, destination / name)


def _merged_shards(
    path: Path, names: list[str], changes: "_Changes"
) -> Iterator[dict[str, torch.Tensor]]:
    shard, size, read = dict[str, torch.Tensor](), 0, _open(path)[1]
    for name in names:
        tensor = read(name)
        if name.endswith("bias") and tensor.ndim == 4:  # an old checkpoint's causal mask
            continue
        if shard and size + tensor.nbytes > MERGED_SHARD_BYTES:
            yield shard
            shard, size, read = {}, 0, _open(path)[1]  # anew, to let go of the pages that were read
        shard[name], size = changes.apply(name, tensor), size + tensor.nbytes
    if shard:
        yield shard


def _open(path: Path) -> tuple[list[str], Callable[[str], torch.Tensor]]:
    """The tensors' names, and how to get one. The file is mapped, not read."""
    if path.suffix == ".safetensors":
        file: Any = safe_open(path, "pt")
        return list(file.keys()), file.get_tensor
    tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return list(tensors), tensors.__getitem__


class _Changes:
    """What the adapter adds to each stored tensor. A file may name and cut its tensors otherwise
    than the model does, so each change goes through transformers' own way of saving."""

    def __init__(self, job: Job, base: Path, adapter: Path, stored: set[str]) -> None:
        trusted = {"trust_remote_code": job.trust_remote_code}
        config = AutoConfig.from_pretrained(base, **trusted)
        with torch.device("meta"):
            self._model = model = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, **trusted
            )
        head = model.get_output_embeddings()
        heads = (name for name, module in model.named_modules() if module is head)
        is_tied = head.weight is model.get_input_embeddings().weight
        self.tied = f"{next(heads)}.weight" if is_tied else None
        """The name under which a file may hold the embeddings a second time."""
        self._stored, self._layers = stored, dict[str, tuple[str, Any]]()
        table = next(
            n for n, p in model.named_parameters() if p is model.get_input_embeddings().weight
        )
        if not self._as_stored(table, head.weight):  # then the file has them under that name only
            self.tied = None
        for module in model.modules():  # weights that are on the CPU, and take no memory
            for name, empty in module.named_parameters(recurse=False):
                module.register_parameter(
                    name, torch.nn.Parameter(torch.zeros(()).expand(empty.shape))
                )
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        adapted = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
        self._delta = lru_cache(2)(
            lambda name, layer: self._as_stored(name, layer.get_delta_weight("default"))
        )
        for layer in (module for module in adapted.modules() if isinstance(module, LoraLayer)):
            weight = getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))
            keys = self._as_stored(name := names[id(weight)], weight.to("meta"))
            if not keys:
                raise JobsdkError(
                    f"The adapter changes {name}, which is not among the files' tensors, so it "
                    "cannot be merged. The adapter itself is whole, in adapter/."
                )
            self._layers |= dict.fromkeys(keys, (name, layer))

    def _as_stored(self, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        prefix = f"{self._model.base_model_prefix}."
        for convert in (lambda _, tensors: tensors, revert_weight_conversion):
            parts = convert(self._model, {name: tensor})
            for found in (parts, {key.removeprefix(prefix): part for key, part in parts.items()}):
                if found.keys() <= self._stored:
                    return dict(found)
        return {}

    def apply(self, name: str, stored: torch.Tensor) -> torch.Tensor:
        """A copy in any case, since tensors of a .bin file may share their memory."""
        own: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
        if name not in self._layers:
            return stored.to(**own)
        merged: torch.Tensor = self._delta(*self._layers[name])[name].to(stored.dtype, **own)
        if not torch.stack(merged.add_(stored).aminmax()).isfinite().all():  # in one pass
            raise JobsdkError(
                f"{name} overflows {merged.dtype} when merged. Use the adapter, in adapter/."
            )
        return merged
