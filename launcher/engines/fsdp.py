"""FSDP: weights, gradients and optimizer state sharded over the devices; a layer is gathered only while it runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from launcher.engines.base import load_buffers, local_part
from launcher.engines.local_update import LocalUpdateEngine
from launcher.model.experts.sites import Experts, experts_in, own_parameters
from launcher.model.forward.micro_batch import MicroBatch
from launcher.model.forward.wrapping import Forward, wrap_forward
from launcher.model.skeleton import replace_parameter
from launcher.model.weights.formats.modules import weight_formats
from launcher.parallel.expert_group import ExpertGroup
from launcher.parallel.plans import Choice

# Earlier versions fail on a parameter of integers, and would cast it to the compute type. 4-bit weights are bytes.
_SHARDS_BYTES = torch.__version__ >= "2.13"


def holds_whole_experts(choice: Choice) -> bool:
    """Say whether expert parallelism leaves each rank's experts unsharded. FSDP then ignores their frozen weights."""
    return choice.layout.expert == choice.layout.shard > 1 and choice.offload != "all"


class FsdpEngine(LocalUpdateEngine):
    def load(self) -> None:
        setup, model = self.setup, self.model
        mesh, on_host = setup.mesh.shard_mesh(), setup.plan.offload == "all"
        buffers = dict(model.named_buffers(remove_duplicate=False))
        offload = CPUOffloadPolicy(pin_memory=setup.device.type != "cpu") if on_host else OffloadPolicy()
        self._spread = self._spread_experts()
        self._shard_units(mesh, offload)
        self.training_model.to_empty(device="cpu" if on_host else setup.device)
        load_buffers(model, buffers, setup.initial, setup.device)
        self._place = mesh.get_local_rank("shard")
        for name, parameter in model.named_parameters():
            piece, start = local_part(parameter), self._first_row(name)
            piece.copy_(setup.initial.parameter(name, slice(start, start + len(piece))))
            setup.activity.beat()

    def _spread_experts(self) -> set[str]:
        """Cut the experts' parameters down to this rank's experts, and name them."""
        setup = self.setup
        if setup.plan.layout.expert == 1:
            return set()
        self._experts = ExpertGroup(setup.mesh.expert_group(), setup.activity.waiting)
        self._experts.connect(setup.device)
        for experts in experts_in(self.model):
            experts.divide_among(self._experts)
        own = own_parameters(self.model)
        return {name for name, parameter in self.model.named_parameters() if parameter in own}

    def _first_row(self, name: str) -> int:
        layout, rows = self.setup.plan.layout, len(self.model.get_parameter(name))
        owners = layout.expert if name in self._spread else 1
        place, owner = divmod(self._place, owners)
        return owner * rows + -(-rows // (layout.shard // owners)) * place

    def first_element(self, name: str) -> int:
        return self._first_row(name) * self.model.get_parameter(name).shape[1:].numel()

    def _shard_units(self, mesh: DeviceMesh, offload: OffloadPolicy) -> None:
        policy = MixedPrecisionPolicy(self.training_model.compute_dtype, torch.float32, cast_forward_inputs=False)
        reshards = False if self.setup.plan.keep_gathered != "none" else None
        shard = partial(
            fully_shard, mesh=mesh, mp_policy=policy, offload_policy=offload, reshard_after_forward=reshards
        )
        owners = self.setup.plan.layout.expert
        expert_mesh = self.setup.mesh.shard_mesh(owners)
        for layer in self.training_model.layers:
            # With no cast, autocast does that for the adapter.
            is_retyped = not _SHARDS_BYTES and bool(weight_formats(layer))
            shard_layer = partial(shard, mp_policy=replace(policy, param_dtype=None)) if is_retyped else shard
            with _bytes_as_floats(layer) if is_retyped else nullcontext():
                own = own_parameters(layer) if owners > 1 else set()
                shard_layer(layer, ignored_params=own)
                if own:
                    layer.own_experts = unit = _OwnExperts(experts_in(layer))
                    # Gathering what no other rank shares would only copy it. Trained weights still need their cast.
                    managed = (
                        {p for p in own if p.requires_grad} if holds_whole_experts(self.setup.plan.choice) else own
                    )
                    shard_layer(unit, mesh=expert_mesh, ignored_params=set(unit.parameters()) - managed)
                    wrap_forward(layer, unit)
        embedding, head = self.model.get_input_embeddings(), self.training_model.head
        if embedding.weight is not head.weight:  # A tied pair has to share a unit, and stays with the root.
            shard(embedding)
            shard(head, reshard_after_forward=False)
        left_whole = {p for p in own_parameters(self.model) if not isinstance(p, DTensor)}
        shard(self.training_model, ignored_params=left_whole)

    def accumulate(self, batches: Sequence[MicroBatch], weight: float, loss_scale: float) -> Tensor:
        losses = []
        for number, batch in enumerate(batches, 1):
            if number in (1, len(batches)):
                self._set_traffic(is_last=number == len(batches))
            loss = self.training_model(batch)
            (loss * (weight * loss_scale * self.gradient_divisor)).backward()
            losses.append(loss.detach())
        # FSDP took their mean over the ranks that hold the same experts, and not over all.
        for gradient in (self.model.get_parameter(name).grad for name in self._spread):
            if gradient is not None:
                local_part(gradient).div_(self._experts.size)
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
        own = self.model.get_parameter(name).detach()
        whole = own.full_tensor() if isinstance(own, DTensor) else own
        return self._experts.all_gather(whole) if name in self._spread else whole


class _OwnExperts(nn.Module):
    """FSDP's unit for a rank's experts of a layer. It runs the whole layer, which may call them once for each tile."""

    def __init__(self, held: list[Experts]) -> None:
        super().__init__()
        self.held = nn.ModuleList(experts.module for experts in held)

    def forward(self, layer_forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return layer_forward(*args, **kwargs)


@contextmanager
def _bytes_as_floats(layer: nn.Module) -> Iterator[None]:
    """Give a layer's 4-bit weights a floating type while it is sharded. They have no values yet."""

    def retype(dtype: torch.dtype) -> None:
        for name in weight_formats(layer):
            replace_parameter(layer, [name], layer.get_parameter(name).detach().to(dtype), trainable=False)

    retype(torch.bfloat16)
    yield
    retype(torch.uint8)
