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

_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # In torch 2.13.
_NO_BUFFER_SYNC: dict[str, Any] = {"forward_sync_buffers" if _RENAMED else "broadcast_buffers": False}


def _sum_bucket(started: list[dist.Work], bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Sum a bucket over the ranks. DDP's own mean would divide each parameter's gradient in a launch of its own."""
    started.append(dist.all_reduce(bucket.buffer(), async_op=True))
    return started[-1].get_future().then(lambda done: done.value()[0])


class DdpEngine(LocalUpdateEngine):
    gradient_divisor = 1

    def load(self) -> None:
        load_whole(self.setup, parameter_aliases(self.model))
        trainable = [name for name, parameter in self.model.named_parameters() if parameter.requires_grad]
        traits = self.training_model.traits
        idle_modules = {name.rpartition(".")[0] for name in traits.unused} | traits.flow.uncalled
        owners = {stock_name(name).split(".lora_")[0] for name in trainable}
        self._wrapped = DistributedDataParallel(
            self.training_model,
            init_sync=False,  # Every rank has loaded the same values.
            gradient_as_bucket_view=True,
            find_unused_parameters=bool(owners & (traits.unused | traits.flow.gradientless | idle_modules)),
            **_NO_BUFFER_SYNC,
        )
        self._sums: list[dist.Work] = []
        self._wrapped.register_comm_hook(self._sums, _sum_bucket)

    def accumulate(self, batches: Sequence[MicroBatch], weight: float, loss_scale: float) -> Tensor:
        losses = []
        for number, batch in enumerate(batches, 1):
            with nullcontext() if number == len(batches) else self._wrapped.no_sync():
                loss = self._wrapped(batch)
                (loss * (weight * loss_scale)).backward()
            losses.append(loss.detach())
        # They are done, but NCCL holds a bucket until it is waited for: after warming up, a second set of gradients.
        while self._sums:
            self._sums.pop().wait()
        return torch.stack(losses)

    def clear_gradients(self) -> None:
        gradients = [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
        torch._foreach_zero_(gradients)  # In a few launches. They stay as views of DDP's buckets.

    def warm_up(self, filler: MicroBatch) -> None:
        """Run past DDP's first micro-batch, after which it rearranges its buckets and so the order of its sums."""
        self.accumulate([filler], 1, 1)
        self.model.zero_grad()
        self.accumulate([filler], 1, 1)
        self.clear_gradients()

    def gather_parameter(self, name: str) -> Tensor:
        return self.model.get_parameter(name).detach()
