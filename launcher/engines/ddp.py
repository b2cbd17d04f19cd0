"""Data parallelism: a whole copy of the model on each device."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from launcher.engines.base import load_whole
from launcher.engines.local_update import LocalUpdateEngine
from launcher.model.adapters.names import stock_name
from launcher.model.forward.micro_batch import MicroBatch
from launcher.model.skeleton import parameter_aliases

# torch 2.13 renamed DDP's `broadcast_buffers` option to `forward_sync_buffers`.
_HAS_NEW_NAME = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_NO_BUFFER_SYNC: dict[str, Any] = {"forward_sync_buffers" if _HAS_NEW_NAME else "broadcast_buffers": False}


def _sum_bucket(started: list[dist.Work], bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """All-reduce a bucket of gradients as a sum, and append the operation's handle to `started`.

    This replaces DDP's default hook, which averages and so launches an extra division kernel per parameter.
    """
    started.append(dist.all_reduce(bucket.buffer(), async_op=True))
    return started[-1].get_future().then(lambda done: done.value()[0])


class DdpEngine(LocalUpdateEngine):
    gradient_divisor = 1

    def load(self) -> None:
        load_whole(self.setup, parameter_aliases(self.model))
        if self.setup.plan.is_forward_only:
            # A run that only evaluates has no backward pass. Do not wrap its model in DDP, which would allocate
            # gradient buckets.
            return
        self._wrapped = DistributedDataParallel(
            self.training_model,
            init_sync=False,  # Every rank has loaded the same weights, so DDP need not broadcast them.
            gradient_as_bucket_view=True,
            find_unused_parameters=self._has_unused_parameters(),
            **_NO_BUFFER_SYNC,
        )
        self._all_reduces: list[dist.Work] = []
        self._wrapped.register_comm_hook(self._all_reduces, _sum_bucket)

    def _has_unused_parameters(self) -> bool:
        """Say whether any trainable parameter may get no gradient in a backward pass."""
        traits = self.training_model.traits
        trainable = [name for name, parameter in self.model.named_parameters() if parameter.requires_grad]
        # Cut each LoRA weight's name down to the name of the module that it adapts, such as `...q_proj`. The lists
        # of unused weights and modules in `traits` were made before LoRA was added, so they have no LoRA names.
        trained = {stock_name(name).split(".lora_")[0] for name in trainable}
        idle_modules = {name.rpartition(".")[0] for name in traits.unused} | traits.flow.uncalled
        return bool(trained & (traits.unused | traits.flow.gradientless | idle_modules))

    def accumulate(self, batches: Sequence[MicroBatch], weight: float, loss_scale: float) -> Tensor:
        losses = []
        for number, batch in enumerate(batches, 1):
            with nullcontext() if number == len(batches) else self._wrapped.no_sync():
                loss = self._wrapped(batch)
                (loss * (weight * loss_scale)).backward()
            losses.append(loss.detach())
        # The all-reduces have finished, but NCCL keeps each bucket alive until `wait()` is called on its all-reduce.
        # Without these calls, the buckets that DDP discards in `warm_up` would stay in memory as a second set of
        # gradients.
        while self._all_reduces:
            self._all_reduces.pop().wait()
        return torch.stack(losses)

    def clear_gradients(self) -> None:
        gradients = [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
        # Zero the gradients instead of setting them to None, so that they stay views of DDP's buckets. `_foreach_zero_`
        # needs only a few kernel launches for all of them.
        torch._foreach_zero_(gradients)

    def warm_up(self, filler: MicroBatch) -> None:
        """Run two dummy passes, so that DDP rebuilds its gradient buckets before the first real step.

        DDP rebuilds the buckets once, after its first pass. That changes the order in which gradients are summed, so a
        resumed run's first step would otherwise round differently from the same step of an uninterrupted run.
        """
        self.accumulate([filler], 1, 1)
        self.model.zero_grad()
        self.accumulate([filler], 1, 1)
        self.clear_gradients()

    def gather_parameter(self, name: str) -> Tensor:
        return self.model.get_parameter(name).detach()
