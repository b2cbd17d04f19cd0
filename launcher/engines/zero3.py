"""DeepSpeed's ZeRO-3: every parameter partitioned over all ranks."""

import logging
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.engines.base import Engine, EngineInputs, load_buffers
from launcher.engines.optim.optimizers import make_optimizer, parameter_groups, set_learning_rate
from launcher.engines.optim.shard import OptimizerShard, Segment
from launcher.model.forward.micro_batch import MicroBatch
from launcher.model.forward.wrapping import wrap_forward
from launcher.model.skeleton import decoder_layers, parameter_aliases, replace_parameter
from launcher.parallel.collectives import sum_over_ranks
from launcher.parallel.plans import fused_operations


def _start_deepspeed(device_type: str) -> Any:
    os.environ["DS_ACCELERATOR"] = device_type
    with redirect_stdout(sys.stderr):  # DeepSpeed logs to whichever stream is standard output when it is imported.
        import deepspeed
    # These warnings are about how DeepSpeed calls torch, which a user cannot change.
    warnings.filterwarnings("ignore", r"`torch.distributed.\w+` is deprecated|Full backward hook is firing")
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    if device_type == "cpu":  # DeepSpeed would compile a shared-memory backend, which works on one host only.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("nccl" if device_type == "cuda" else "gloo", auto_mpi_discovery=False, verbose=False)
    return deepspeed


class Zero3Engine(Engine):
    """Runs the model inside a DeepSpeed engine, whose private attributes are used only in this file."""

    def __init__(self, setup: EngineInputs) -> None:
        super().__init__(setup)
        self._deepspeed = _start_deepspeed(setup.device.type)
        config = setup.plan.deepspeed or {}
        trainable = {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        # Grouping needs the parameters' shapes, which partitioning takes away.
        groups = parameter_groups(trainable, setup.optimizer, decoder_layers(self.model)[0])
        self._load(config)
        # A layer is gathered whole. Otherwise ranks whose tokens take different experts would gather different weights.
        self._deepspeed.utils.set_z3_leaf_modules(
            self.training_model, list({type(layer) for layer in self.training_model.layers})
        )
        for layer in self.training_model.layers:
            wrap_forward(layer, partial(_without_keeping_weights, layer))
        optimizer = None  # Without an optimizer, DeepSpeed only gathers and releases the weights.
        if not setup.plan.is_forward_only:
            for group in groups:  # Loading has replaced the parameters.
                group["params"] = [self.model.get_parameter(name) for name in group.pop("names")]
            fused = fused_operations(setup.plan.kernels)
            self._optimizer = make_optimizer(groups, setup.optimizer, setup.plan.precision, fused)
            optimizer = self._optimizer
        with redirect_stdout(sys.stderr):
            self._engine = self._deepspeed.initialize(model=self.training_model, optimizer=optimizer, config=config)[0]

    def _load(self, config: dict[str, Any]) -> None:
        """Partition each parameter as it is read. DeepSpeed sends rank 0's value to the others."""
        setup = self.setup
        first = None  # `zero.Init` partitions the first parameter, and gives it a method that partitions the others.
        for name, aliases in parameter_aliases(self.model).items():
            empty = self.model.get_parameter(name)
            # In its bf16 mode DeepSpeed keeps the fp32 weights itself.
            dtype = torch.bfloat16 if config["bf16"]["enabled"] else empty.dtype
            value = torch.empty_like(empty, dtype=dtype, device=setup.device)
            if dist.get_rank() == 0:
                value.copy_(setup.initial.parameter(name))
            parameter: Any = replace_parameter(self.model, aliases, value, empty.requires_grad)
            del value
            if first is None:
                self._deepspeed.zero.Init(nn.ParameterList([parameter]), config_dict_or_path=config)
                first = parameter
            else:
                first.convert_to_zero_parameters([parameter])
            setup.activity.beat()
        load_buffers(self.model, dict(self.model.named_buffers(remove_duplicate=False)), setup.initial, setup.device)

    def accumulate(self, batches: Sequence[MicroBatch], weight: float, loss_scale: float) -> Tensor:
        if loss_scale != 1 or self.setup.plan.precision == "fp16":
            self._engine.optimizer.override_loss_scale(loss_scale)
        losses = []
        for batch in batches:
            loss = self._engine(batch)
            self._engine.backward(loss * (weight * self.gradient_divisor), scale_wrt_gas=False)
            losses.append(loss.detach())
        return torch.stack(losses)

    def losses(self, batches: Sequence[MicroBatch]) -> Tensor:
        return torch.stack([self._engine(batch) for batch in batches])

    def update(self, learning_rate: float, loss_scale: float, losses: Tensor) -> Tensor:
        if not math.isfinite(sum_over_ranks([float(losses.sum())])[0]):  # A sync, but DeepSpeed's step has one anyway.
            return torch.tensor(math.nan)
        set_learning_rate(self._optimizer, learning_rate)
        self.setup.activity.start()
        self._engine.step()  # This clips, and skips the update if the norm is not finite.
        self.setup.activity.stop()
        return torch.as_tensor(math.inf if self._engine.optimizer.overflow else self._engine.get_global_grad_norm())

    def gather_parameter(self, name: str) -> Tensor:
        parameter = self.model.get_parameter(name)
        with self._deepspeed.zero.GatheredParameters([parameter]):
            return parameter.detach().to("cpu", copy=True)

    def optimizer_shards(self) -> list[OptimizerShard]:
        """List DeepSpeed's flat fp32 groups. Each concatenates this rank's padded partitions of some parameters."""
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        zero = self._engine.optimizer
        optimizer_shards = []
        for index, (flat, parameters) in enumerate(
            zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True)
        ):
            segments = []
            offset = 0
            for parameter in parameters:
                size = parameter.partition_numel()
                start = size * dist.get_rank()
                if start < parameter.ds_numel:
                    length = min(size, parameter.ds_numel - start)
                    segments.append(Segment(names[id(parameter)], start=start, offset=offset, length=length))
                offset += size
            if segments:
                group = self._optimizer.param_groups[zero.sub_group_to_group_id[index]]
                optimizer_shards.append(
                    OptimizerShard(flat, segments, self._optimizer, group, is_finer=parameters[0].dtype != flat.dtype)
                )
        return optimizer_shards

    def resident_weights(self) -> Iterable[Tensor]:
        parameters: list[Any] = list(self.model.parameters())
        return [tensor for parameter in parameters for tensor in (parameter.ds_tensor, parameter.data)]

    def close(self) -> None:
        self._engine.destroy()


def _without_keeping_weights(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a layer so that autograd saves no view of its weights, which would keep them gathered."""
    by_storage = {parameter.untyped_storage().data_ptr(): parameter for parameter in layer.parameters()}

    def pack(tensor: Tensor) -> Any:
        weight = by_storage.get(tensor.untyped_storage().data_ptr())
        if weight is None or weight.dtype != tensor.dtype:
            return tensor.detach()
        return weight, tensor.shape, tensor.stride(), tensor.storage_offset() - weight.storage_offset()

    def unpack(saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        weight, shape, stride, offset = saved
        return weight.detach().as_strided(shape, stride, weight.storage_offset() + offset)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return forward(*args, **kwargs)
