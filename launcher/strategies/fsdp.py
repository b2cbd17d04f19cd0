"""Weights, gradients and optimizer state sharded over the devices; a layer is gathered only while it runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from launcher.model.micro_batch import MicroBatch
from launcher.model.quantization import packings
from launcher.model.skeleton import replace_parameter
from launcher.strategies.base import load_buffers, local_part
from launcher.strategies.groups import made_once, started
from launcher.strategies.local_update import LocallyUpdated

# Earlier versions fail on a parameter of integers, and would cast it to the compute type. 4-bit weights are bytes.
_SHARDS_BYTES = torch.__version__ >= "2.13"


class FullySharded(LocallyUpdated):
    def load(self) -> None:
        setup, model = self.setup, self.model
        layout, on_host = setup.plan.layout, setup.plan.offload == "all"
        # Neighbouring ranks form a shard group, and the groups replicate each other.
        shape = {"replica": layout.devices // layout.shard, "shard": layout.shard}
        make_mesh = partial(init_device_mesh, setup.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
        mesh = made_once(("mesh", *make_mesh.args), make_mesh)
        for axis in shape:
            if shape[axis] > 1:
                started(mesh.get_group(axis), setup.device)
        buffers = dict(model.named_buffers(remove_duplicate=False))
        offload = CPUOffloadPolicy(pin_memory=setup.device.type != "cpu") if on_host else OffloadPolicy()
        self._shard_units(mesh if shape["replica"] > 1 else mesh["shard"], offload)
        self.trainee.to_empty(device="cpu" if on_host else setup.device)
        load_buffers(model, buffers, setup.initial, setup.device)
        self._place = mesh.get_local_rank("shard")
        for name, parameter in model.named_parameters():
            piece, start = local_part(parameter), self._first_row(parameter)
            piece.copy_(setup.initial.parameter(name, slice(start, start + len(piece))))
            setup.activity.beat()

    def _first_row(self, parameter: Tensor) -> int:
        return -(-len(parameter) // self.setup.plan.layout.shard) * self._place

    def first_element(self, name: str) -> int:
        parameter = self.model.get_parameter(name)
        return self._first_row(parameter) * parameter.shape[1:].numel()

    def _shard_units(self, mesh: DeviceMesh, offload: OffloadPolicy) -> None:
        policy = MixedPrecisionPolicy(self.trainee.compute_dtype, torch.float32, cast_forward_inputs=False)
        reshards = False if self.setup.plan.keep_gathered != "none" else None
        shard = partial(
            fully_shard, mesh=mesh, mp_policy=policy, offload_policy=offload, reshard_after_forward=reshards
        )
        for layer in self.trainee.layers:
            if _SHARDS_BYTES or not packings(layer):
                shard(layer)
            else:
                with _bytes_as_floats(layer):  # With no cast, autocast does that for the adapter.
                    shard(layer, mp_policy=replace(policy, param_dtype=None))
        embedding, head = self.model.get_input_embeddings(), self.trainee.head
        if embedding.weight is not head.weight:  # A tied pair has to share a unit, and stays with the root.
            shard(embedding)
            shard(head, reshard_after_forward=False)
        shard(self.trainee)

    def accumulate(self, batches: Sequence[MicroBatch], weight: float, loss_scale: float) -> Tensor:
        losses = []
        for number, batch in enumerate(batches, 1):
            if number in (1, len(batches)):
                self._set_traffic(is_last=number == len(batches))
            loss = self.trainee(batch)
            (loss * (weight * loss_scale * self.gradient_divisor)).backward()
            losses.append(loss.detach())
        return torch.stack(losses)

    def _set_traffic(self, is_last: bool) -> None:
        """What the plan has room to keep is sent only in a step's last pass."""
        root, plan = cast(FSDPModule, self.trainee), self.setup.plan
        sums = is_last or plan.keep_gathered != "all"
        root.set_reshard_after_backward(is_last or plan.keep_gathered == "none")
        root.set_requires_gradient_sync(sums)
        # A sum that waits for the other groups would wait on the device, and not on the host.
        is_grouped = plan.layout.shard < plan.layout.devices and plan.offload != "all"
        root.set_requires_all_reduce(is_last if is_grouped else sums)

    def losses(self, batches: Sequence[MicroBatch]) -> Tensor:
        losses = super().losses(batches)
        # The last units stay gathered for a backward pass that is not coming.
        for module in self.trainee.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        return losses

    def whole(self, name: str) -> Tensor:
        return cast(DTensor, self.model.get_parameter(name).detach()).full_tensor()


@contextmanager
def _bytes_as_floats(layer: nn.Module) -> Iterator[None]:
    """Give a layer's 4-bit weights a floating type while it is sharded. They have no values yet."""

    def retype(dtype: torch.dtype) -> None:
        for name in packings(layer):
            replace_parameter(layer, [name], layer.get_parameter(name).detach().to(dtype), trainable=False)

    retype(torch.bfloat16)
    yield
    retype(torch.uint8)
