"""DeepSpeed's ZeRO-3: every parameter partitioned over all ranks."""

import logging
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.engines.base import Engine, EngineInputs, all_gather_shards, load_buffers
from launcher.engines.optim.optimizers import make_optimizer, parameter_groups, set_learning_rate
from launcher.engines.optim.shard import OptimizerShard, Segment
from launcher.model.forward.micro_batch import MicroBatch
from launcher.model.forward.wrapping import wrap_forward
from launcher.model.skeleton import decoder_layers, parameter_aliases, replace_parameter
from launcher.parallel.collectives import sum_over_ranks
from launcher.parallel.plans import fused_operations


def _start_deepspeed(device_type: str) -> Any:
    os.environ["DS_ACCELERATOR"] = device_type
    # DeepSpeed binds its logger to `sys.stdout` on import, so redirecting here sends its logs to standard error.
    with redirect_stdout(sys.stderr):
        import deepspeed
    # Silence warnings about how DeepSpeed calls torch, because a user can do nothing about them.
    warnings.filterwarnings("ignore", r"`torch.distributed.\w+` is deprecated|Full backward hook is firing")
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    if device_type == "cpu":
        # Stop DeepSpeed from compiling its shared-memory communication backend, which works only within one host.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("nccl" if device_type == "cuda" else "gloo", auto_mpi_discovery=False, verbose=False)
    return deepspeed


class Zero3Engine(Engine):
    """Runs the model inside a DeepSpeed engine. All use of DeepSpeed's private attributes is kept in this file."""

    def __init__(self, setup: EngineInputs) -> None:
        super().__init__(setup)
        self._deepspeed = _start_deepspeed(setup.device.type)
        config = setup.plan.deepspeed or {}
        trainable = {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        # Make the optimizer's groups before loading. They depend on the parameters' shapes, which are lost when
        # DeepSpeed partitions the parameters.
        groups = parameter_groups(trainable, setup.optimizer, decoder_layers(self.model)[0])
        self._load(config)
        # Make DeepSpeed gather each decoder layer's weights all at once. Otherwise, ranks that route their tokens to
        # different experts would issue mismatched all-gathers.
        self._deepspeed.utils.set_z3_leaf_modules(
            self.training_model, list({type(layer) for layer in self.training_model.layers})
        )
        for layer in self.training_model.layers:
            wrap_forward(layer, partial(_without_keeping_weights, layer))
        optimizer = None  # Without an optimizer, DeepSpeed only gathers and releases the weights.
        if not setup.plan.is_forward_only:
            for group in groups:  # `_load` created new parameter objects, so look each parameter up again by its name.
                group["params"] = [self.model.get_parameter(name) for name in group.pop("names")]
            fused = fused_operations(setup.plan.kernels)
            self._optimizer = make_optimizer(groups, setup.optimizer, setup.plan.precision, fused)
            optimizer = self._optimizer
        with redirect_stdout(sys.stderr):
            self._engine = self._deepspeed.initialize(model=self.training_model, optimizer=optimizer, config=config)[0]

    def _load(self, config: dict[str, Any]) -> None:
        """Load the parameters one at a time, and partition each over the ranks.

        Only rank 0 reads the values. DeepSpeed sends them to the other ranks.
        """
        setup = self.setup
        # Call `zero.Init` only for the first parameter. That call partitions the parameter, and gives the parameter a
        # `convert_to_zero_parameters` method, which is then used to partition all the others.
        first = None
        for name, aliases in parameter_aliases(self.model).items():
            empty = self.model.get_parameter(name)
            # In its bf16 mode, DeepSpeed keeps its own fp32 master weights, so the model's parameters are created in
            # bf16.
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

    def free_buffers(self) -> None:
        # At the end of a forward pass, DeepSpeed prefetches weights for a backward pass, even if none follows.
        self._engine.empty_partition_cache()

    def update(
        self, learning_rate: float, loss_scale: float, losses: Tensor, tower_norm: Tensor | None = None
    ) -> Tensor:
        # Reading the losses causes a host-device sync. That costs little, because DeepSpeed's step syncs anyway.
        if not math.isfinite(sum_over_ranks([float(losses.sum())])[0]):
            return torch.tensor(math.nan)
        set_learning_rate(self._optimizer, learning_rate)
        self.setup.activity.start()
        with self._counting_in_the_norm(tower_norm):
            self._engine.step()  # DeepSpeed clips the gradients, and skips the update if their norm is not finite.
        self.setup.activity.stop()
        return torch.as_tensor(math.inf if self._engine.optimizer.overflow else self._engine.get_global_grad_norm())

    @contextmanager
    def _counting_in_the_norm(self, extra_norm: Tensor | None) -> Iterator[None]:
        """Within this block, DeepSpeed treats `extra_norm` as the gradient norm of one more parameter group."""
        zero = self._engine.optimizer
        if extra_norm is not None:
            own_norms = zero._get_norm_groups
            zero._get_norm_groups = lambda: [*(norms := own_norms()), extra_norm.to(norms[0])]
        try:
            yield
        finally:
            vars(zero).pop("_get_norm_groups", None)

    def gather_parameter(self, name: str) -> Tensor:
        parameter = self.model.get_parameter(name)
        with self._deepspeed.zero.GatheredParameters([parameter]):
            return parameter.detach().to("cpu", copy=True)

    def all_gather_parameter(self, name: str, dtype: torch.dtype) -> Tensor:
        # Gather the partitions directly. DeepSpeed's own gather gives a tensor that it frees again, in its own dtype.
        parameter: Any = self.model.get_parameter(name)
        partition = parameter.ds_tensor.detach()
        padded = all_gather_shards(partition, partition.numel(), None, dtype, self.setup.device)
        return padded[: parameter.ds_numel].view(parameter.ds_shape)

    def optimizer_shards(self) -> list[OptimizerShard]:
        """List this rank's optimizer shards, which are DeepSpeed's flat fp32 tensors.

        Each tensor concatenates this rank's padded partitions of several parameters.
        """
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
    """Run a layer without letting autograd save views of the layer's weights for the backward pass.

    A saved view would keep the gathered weight in memory after DeepSpeed has released it.
    """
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
