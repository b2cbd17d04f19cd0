"""The FSDP engine, which shards the weights, gradients and optimizer state over the devices.

By default, a layer's weights are gathered only while the layer runs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from launcher.engines.base import all_gather_shards, load_buffers, local_part
from launcher.engines.local_update import LocalUpdateEngine
from launcher.model.experts.sites import Experts, experts_in, own_parameters
from launcher.model.forward.micro_batch import MicroBatch
from launcher.model.forward.wrapping import Forward, wrap_forward
from launcher.model.skeleton import replace_parameter
from launcher.model.weights.formats.modules import weight_formats
from launcher.parallel.expert_group import ExpertGroup
from launcher.parallel.plans import Choice

# Whether FSDP can shard uint8 parameters, which is how quantized weights are stored. Before torch 2.13, FSDP fails on
# them, and its mixed precision would cast them to floats.
_SHARDS_BYTES = torch.__version__ >= "2.13"


def holds_whole_experts(choice: Choice) -> bool:
    """Say whether, under expert parallelism, each rank holds its own experts whole, without FSDP sharding them.

    In that case the experts' frozen weights are passed to FSDP as `ignored_params`, and are never all-gathered.
    """
    return choice.layout.expert == choice.layout.shard > 1 and choice.offload != "all"


class FsdpEngine(LocalUpdateEngine):
    """Shards each parameter by rows with FSDP2. Each decoder layer, the embedding and the head are separate units.

    Under expert parallelism, a rank first keeps only its share of each layer's experts. Those form a further unit,
    which is sharded over the ranks that hold the same experts.
    """

    def load(self) -> None:
        setup = self.setup
        model = self.model
        mesh = setup.mesh.shard_mesh()
        on_host = setup.plan.offload == "all"
        buffers = dict(model.named_buffers(remove_duplicate=False))
        offload = CPUOffloadPolicy(pin_memory=setup.device.type != "cpu") if on_host else OffloadPolicy()
        self._expert_parameters = self._divide_experts()
        self._shard_units(mesh, offload)
        self.training_model.to_empty(device="cpu" if on_host else setup.device)
        load_buffers(model, buffers, setup.initial, setup.device)
        self._shard_rank = mesh.get_local_rank("shard")
        for name, parameter in model.named_parameters():
            shard = local_part(parameter)
            start = self._first_row(name)
            shard.copy_(setup.initial.parameter(name, slice(start, start + len(shard))))
            setup.activity.beat()

    def _divide_experts(self) -> set[str]:
        """Under expert parallelism, drop the other ranks' experts, and return the names of the expert parameters."""
        setup = self.setup
        if setup.plan.layout.expert == 1:
            return set()
        self._expert_group = ExpertGroup(setup.mesh.expert_group(), setup.activity.waiting)
        self._expert_group.connect(setup.device)
        for experts in experts_in(self.model):
            experts.divide_among(self._expert_group)
        by_expert = own_parameters(self.model)
        return {name for name, parameter in self.model.named_parameters() if parameter in by_expert}

    def _first_row(self, name: str) -> int:
        """Return the row of the full parameter `name` at which this rank's shard starts.

        For an expert parameter, rows are counted over all experts, including those that other ranks hold.
        """
        layout = self.setup.plan.layout
        rows = len(self.model.get_parameter(name))
        expert_parallel_size = layout.expert if name in self._expert_parameters else 1
        shard_index, expert_rank = divmod(self._shard_rank, expert_parallel_size)
        rows_per_shard = -(-rows // (layout.shard // expert_parallel_size))
        return expert_rank * rows + shard_index * rows_per_shard

    def first_element(self, name: str) -> int:
        return self._first_row(name) * self.model.get_parameter(name).shape[1:].numel()

    def _shard_units(self, mesh: DeviceMesh, offload: OffloadPolicy) -> None:
        """Apply `fully_shard` to each layer, then to the embedding and the head, and last to the whole model."""
        plan = self.setup.plan
        policy = MixedPrecisionPolicy(
            param_dtype=self.training_model.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        shard = partial(
            fully_shard,
            mesh=mesh,
            mp_policy=policy,
            offload_policy=offload,
            reshard_after_forward=None if plan.keep_gathered == "none" else False,
        )
        expert_mesh = self.setup.mesh.shard_mesh(plan.layout.expert)
        for layer in self.training_model.layers:
            if _SHARDS_BYTES or not weight_formats(layer):
                self._shard_layer(layer, shard, expert_mesh)
            else:
                # Turn off FSDP's mixed-precision cast for this layer, because it would corrupt the quantized weights.
                # Autocast still casts the adapter's weights.
                with _bytes_as_floats(layer):
                    self._shard_layer(layer, partial(shard, mp_policy=replace(policy, param_dtype=None)), expert_mesh)
        embedding = self.model.get_input_embeddings()
        head = self.training_model.head
        # A tied embedding and head must be in the same FSDP unit, so they are left in the root module's unit.
        if embedding.weight is not head.weight:
            shard(embedding)
            shard(head, reshard_after_forward=False)
        unsharded_experts = {weight for weight in own_parameters(self.model) if not isinstance(weight, DTensor)}
        shard(self.training_model, ignored_params=unsharded_experts)

    def _shard_layer(self, layer: nn.Module, shard: Callable[..., Any], expert_mesh: DeviceMesh) -> None:
        plan = self.setup.plan
        by_expert = own_parameters(layer) if plan.layout.expert > 1 else set()
        shard(layer, ignored_params=by_expert)
        if not by_expert:
            return
        unit = _LocalExperts(experts_in(layer))
        layer.own_experts = unit
        managed = by_expert
        if holds_whole_experts(plan.choice):
            # No other rank holds these experts, so an all-gather would only make a needless local copy of them. Have
            # FSDP ignore the experts' frozen weights. FSDP must still manage the experts' trainable weights, because it
            # casts them to the compute dtype.
            managed = {parameter for parameter in by_expert if parameter.requires_grad}
        shard(unit, mesh=expert_mesh, ignored_params=set(unit.parameters()) - managed)
        wrap_forward(layer, unit)

    def accumulate(self, batches: Sequence[MicroBatch], weight: float, loss_scale: float) -> Tensor:
        losses = []
        for number, batch in enumerate(batches, 1):
            if number in (1, len(batches)):
                self._set_communication(is_last=number == len(batches))
            loss = self.training_model(batch)
            (loss * (weight * loss_scale * self.gradient_divisor)).backward()
            losses.append(loss.detach())
        # FSDP averaged the experts' gradients only over the ranks that hold the same experts. Dividing by the
        # expert-parallel size makes that an average over all ranks, as for every other gradient.
        for name in self._expert_parameters:
            gradient = self.model.get_parameter(name).grad
            if gradient is not None:
                local_part(gradient).div_(self._expert_group.size)
        return torch.stack(losses)

    def _set_communication(self, is_last: bool) -> None:
        """Tell FSDP whether to reshard weights and reduce gradients after the next micro-batch.

        After a step's last micro-batch, FSDP does both. After an earlier micro-batch, it skips the resharding if
        `plan.keep_gathered` is "weights", and skips both if it is "all".
        """
        root = cast(FSDPModule, self.training_model)
        plan = self.setup.plan
        reduce_scatters = is_last or plan.keep_gathered != "all"
        root.set_reshard_after_backward(is_last or plan.keep_gathered == "none")
        root.set_requires_gradient_sync(reduce_scatters)
        # If the sharded model has several replicas, all-reduce their gradients only once, after the last micro-batch.
        # Under offload=all, all-reduce after every micro-batch instead. Deferring the all-reduce would keep the
        # accumulated gradients in device memory, which offloading is meant to free.
        defers_all_reduce = plan.layout.shard < plan.layout.devices and plan.offload != "all"
        root.set_requires_all_reduce(is_last if defers_all_reduce else reduce_scatters)

    def losses(self, batches: Sequence[MicroBatch]) -> Tensor:
        losses = super().losses(batches)
        # FSDP leaves the LM head and the root module gathered, expecting a backward pass. Evaluation has no backward
        # pass, so reshard them here.
        for module in self.training_model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        return losses

    def gather_parameter(self, name: str) -> Tensor:
        parameter = self.model.get_parameter(name).detach()
        unsharded = parameter.full_tensor() if isinstance(parameter, DTensor) else parameter
        return self._expert_group.all_gather(unsharded) if name in self._expert_parameters else unsharded

    def all_gather_parameter(self, name: str, dtype: torch.dtype) -> Tensor:
        parameter = self.model.get_parameter(name)
        unsharded = local_part(parameter)
        if isinstance(parameter, DTensor):
            group = parameter.device_mesh.get_group("shard")
            shard_elements = -(-len(parameter) // group.size()) * parameter.shape[1:].numel()
            padded = all_gather_shards(unsharded, shard_elements, group, dtype, self.setup.device)
            unsharded = padded[: parameter.numel()].view(parameter.shape)
        if name not in self._expert_parameters:
            return unsharded.to(dtype)
        owners = self._expert_group.process_group
        all_experts = all_gather_shards(unsharded, unsharded.numel(), owners, dtype, self.setup.device)
        return all_experts.view(-1, *parameter.shape[1:])


class _LocalExperts(nn.Module):
    """The FSDP unit for this rank's experts in one layer.

    This module's `forward` wraps the forward pass of the whole decoder layer. FSDP therefore gathers the experts once
    per layer, even if the layer saves memory by calling the experts separately on each slice (tile) of its tokens.
    """

    def __init__(self, held: list[Experts]) -> None:
        super().__init__()
        self.held = nn.ModuleList(experts.module for experts in held)

    def forward(self, layer_forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return layer_forward(*args, **kwargs)


@contextmanager
def _bytes_as_floats(layer: nn.Module) -> Iterator[None]:
    """Make a layer's quantized uint8 weights bf16 during the `with` block, because older FSDP rejects uint8.

    The weights are still on the meta device, so only their dtype changes and no values are converted.
    """

    def retype(dtype: torch.dtype) -> None:
        for name in weight_formats(layer):
            replace_parameter(layer, [name], layer.get_parameter(name).detach().to(dtype), trainable=False)

    retype(torch.bfloat16)
    yield
    retype(torch.uint8)
