"""FSDP: weights, gradients and optimizer state sharded over the devices; a layer is gathered only while it runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from launcher.engines.base import load_buffers, local_part
from launcher.engines.fsdp_memory import FsdpMemory
from launcher.engines.local_update import LocalUpdateEngine
from launcher.engines.rules import OFFLOADS, EngineRules
from launcher.errors import Refusal
from launcher.hardware.devices import Hardware
from launcher.model.formats.modules import weight_formats
from launcher.model.micro_batch import MicroBatch
from launcher.model.skeleton import replace_parameter
from launcher.parallel.mesh import Layout, divisors
from launcher.plans import Choice
from launcher.recipe.schema import StrategySection

# Earlier versions fail on a parameter of integers, and would cast it to the compute type. 4-bit weights are bytes.
_SHARDS_BYTES = torch.__version__ >= "2.13"


class FsdpRules(EngineRules):
    offloads = OFFLOADS

    def shard_degrees(self, settings: StrategySection, hardware: Hardware) -> list[int]:
        count, per_node = len(hardware.devices), hardware.per_node
        # Sharding within a few nodes keeps the weights' traffic off most of the network.
        within_nodes = [size for size in divisors(count)[:-1] if size % per_node == 0 and per_node > 1]
        return [count, *within_nodes] if settings.shard == "auto" else [settings.shard]

    def obstacle(self, layout: Layout, hardware: Hardware) -> Refusal | None:
        problem = (
            f"strategy.shard=1 shards nothing: each of the {layout.devices} {hardware.noun}s would hold a whole copy."
        )
        return Refusal("replicates", problem) if layout.shard == 1 < layout.devices else None

    def keep_gathered(self, asked: tuple[str, ...], layout: Layout) -> tuple[str, ...]:
        return asked if layout.shard > 1 else asked[:1]

    def weight_transfers(self, choice: Choice, is_first: bool, is_last: bool) -> tuple[int, int]:
        gathers = 2 if choice.keep_gathered == "none" else 1 if is_first else 0
        return gathers, 1 if choice.keep_gathered != "all" or is_last else 0

    def replica_sums(self, choice: Choice, micro_batches: int) -> int:
        return micro_batches if choice.offload == "all" else 1


class FsdpEngine(LocalUpdateEngine):
    rules, memory = FsdpRules(), FsdpMemory

    def load(self) -> None:
        setup, model = self.setup, self.model
        mesh, on_host = setup.mesh.shard_mesh(), setup.plan.offload == "all"
        buffers = dict(model.named_buffers(remove_duplicate=False))
        offload = CPUOffloadPolicy(pin_memory=setup.device.type != "cpu") if on_host else OffloadPolicy()
        self._shard_units(mesh, offload)
        self.training_model.to_empty(device="cpu" if on_host else setup.device)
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
        policy = MixedPrecisionPolicy(self.training_model.compute_dtype, torch.float32, cast_forward_inputs=False)
        reshards = False if self.setup.plan.keep_gathered != "none" else None
        shard = partial(
            fully_shard, mesh=mesh, mp_policy=policy, offload_policy=offload, reshard_after_forward=reshards
        )
        for layer in self.training_model.layers:
            if _SHARDS_BYTES or not weight_formats(layer):
                shard(layer)
            else:
                with _bytes_as_floats(layer):  # With no cast, autocast does that for the adapter.
                    shard(layer, mp_policy=replace(policy, param_dtype=None))
        embedding, head = self.model.get_input_embeddings(), self.training_model.head
        if embedding.weight is not head.weight:  # A tied pair has to share a unit, and stays with the root.
            shard(embedding)
            shard(head, reshard_after_forward=False)
        shard(self.training_model)

    def accumulate(self, batches: Sequence[MicroBatch], weight: float, loss_scale: float) -> Tensor:
        losses = []
        for number, batch in enumerate(batches, 1):
            if number in (1, len(batches)):
                self._set_traffic(is_last=number == len(batches))
            loss = self.training_model(batch)
            (loss * (weight * loss_scale * self.gradient_divisor)).backward()
            losses.append(loss.detach())
        return torch.stack(losses)

    def _set_traffic(self, is_last: bool) -> None:
        """Send what the plan has room to keep only in a step's last micro-batch."""
        root, plan = cast(FSDPModule, self.training_model), self.setup.plan
        sums = is_last or plan.keep_gathered != "all"
        root.set_reshard_after_backward(is_last or plan.keep_gathered == "none")
        root.set_requires_gradient_sync(sums)
        # A sum that waits for the other groups would wait on the device, and not on the host.
        is_grouped = plan.layout.shard < plan.layout.devices and plan.offload != "all"
        root.set_requires_all_reduce(is_last if is_grouped else sums)

    def losses(self, batches: Sequence[MicroBatch]) -> Tensor:
        losses = super().losses(batches)
        # The last units stay gathered for a backward pass that is not coming.
        for module in self.training_model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        return losses

    def gather_parameter(self, name: str) -> Tensor:
        return cast(DTensor, self.model.get_parameter(name).detach()).full_tensor()


@contextmanager
def _bytes_as_floats(layer: nn.Module) -> Iterator[None]:
    """Give a layer's 4-bit weights a floating type while it is sharded. They have no values yet."""

    def retype(dtype: torch.dtype) -> None:
        for name in weight_formats(layer):
            replace_parameter(layer, [name], layer.get_parameter(name).detach().to(dtype), trainable=False)

    retype(torch.bfloat16)
    yield
    retype(torch.uint8)
