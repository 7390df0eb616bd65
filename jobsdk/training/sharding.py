"""FSDP: each rank keeps a part of every layer, and gathers one layer at a time.

Adapters stay whole on every rank. A full model is gathered to be saved. So a checkpoint has the
same files under every placement, and on any number of ranks.
"""

import contextlib
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel

from jobsdk.job import Job
from jobsdk.training.loading import layers_of
from jobsdk.training.trainer import StoreTrainer


def shard(model: PreTrainedModel, job: Job, dtype: torch.dtype, device: torch.device) -> None:
    """Layer by layer, so that neither the host nor the GPU has to hold the whole in fp32."""
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    layers, full = layers_of(model)[1], job.method == "full"
    in_layers = set(map(id, layers.parameters()))
    whole = {
        p for p in model.parameters() if not full and (p.requires_grad or id(p) not in in_layers)
    }
    frozen = {p for p in model.parameters() if job.method == "lora" and not p.requires_grad}
    for tensor in (*whole, *model.buffers()):
        tensor.data = tensor.data.to(dtype) if tensor in frozen else tensor.data
        tensor.data = tensor.data.to(device)
    # A cast would ruin 4-bit weights, which pass for floats. Frozen ones need none.
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    options = {"mp_policy": policy} if full else {"ignored_params": whole}
    for module in (*layers, model):
        for parameter in module.parameters():
            if (full or parameter in frozen) and not isinstance(parameter, DTensor):
                parameter.data = parameter.data.to(torch.float32 if full else dtype)
            frozen.discard(parameter)  # which would keep the whole of it alive
        fully_shard(module, mesh=mesh, **options)


class ShardedTrainer(StoreTrainer):
    """Goes before a task's trainer. It takes transformers 5.27's path for a model that came
    sharded, and adds the checkpoints that this path lacks."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.is_distributed_loading_by_transformers = True

    def _move_model_to_device(self, *_: Any) -> None:
        """Sharding has done that."""

    def _defer_fsdp_gradient_reduction(self) -> Any:
        return contextlib.nullcontext()  # deferred, every rank would hold all of the gradients

    def whole_weights(self, dtype: torch.dtype | None = None) -> dict[str, torch.Tensor] | None:
        if not self.full:
            return None
        self.model.reshard()  # an evaluation leaves the embeddings gathered
        names = {name for name, _ in self.model.named_parameters()}
        tied = {name for name, _ in self.model.named_parameters(remove_duplicate=False)} - names
        weights = {k: v for k, v in self.model.state_dict().items() if k not in tied}
        return {name: self._gather(tensor, dtype) for name, tensor in weights.items()}

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        weights = self.whole_weights()
        if self.args.should_save:
            self._save(output_dir, state_dict=weights)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        saved = self.optimizer.state_dict()
        saved["state"] = {
            index: {name: self._gather(value) for name, value in state.items()}
            for index, state in saved["state"].items()
        }
        if self.args.should_save:
            torch.save(saved, Path(output_dir, "optimizer.pt"))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, "scheduler.pt"))

    def _set_weights(self, stored: dict[str, torch.Tensor]) -> None:
        self.model.reshard()
        own = self.model.named_parameters()
        super()._set_weights({name: _own_part(stored[name], like) for name, like in own})

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and (path := Path(checkpoint, "optimizer.pt")).exists():
            saved = torch.load(path, map_location="cpu", mmap=True)
            parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
            for index, state in saved["state"].items():
                state |= {
                    name: _own_part(value, parameters[index]) for name, value in state.items()
                }
            self.optimizer.load_state_dict(saved)
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, "scheduler.pt")))

    def _gather(self, value: Any, dtype: torch.dtype | None = None) -> Any:
        """Into the RAM of the rank that saves. All ranks must call it."""
        if not isinstance(value, DTensor):
            return value
        whole = value.full_tensor()
        return whole.to("cpu", dtype) if self.args.should_save else None


def _own_part(value: Any, like: torch.Tensor) -> Any:
    if not (isinstance(like, DTensor) and torch.is_tensor(value) and value.shape == like.shape):
        return value
    return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
