"""Data parallelism: a whole copy of the model on each device."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from launcher.costs.stage import Timeline
from launcher.engines.base import load_whole
from launcher.engines.local_update import LocalUpdateEngine
from launcher.engines.memory import EngineMemory
from launcher.engines.rules import EngineRules
from launcher.model.adapters import stock_name
from launcher.model.micro_batch import MicroBatch
from launcher.model.skeleton import parameter_aliases

_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # In torch 2.13.
_NO_BUFFER_SYNC: dict[str, Any] = {"forward_sync_buffers" if _RENAMED else "broadcast_buffers": False}


class DdpRules(EngineRules):
    copies_the_model = True


class DdpMemory(EngineMemory):
    def training_peak(self, gradients: float) -> float:
        line = Timeline(gradients)
        self.run_micro_batch(line, keeps_gradients=False)
        return line.peak


class DdpEngine(LocalUpdateEngine):
    rules, memory = DdpRules(), DdpMemory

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

    def accumulate(self, batches: Sequence[MicroBatch], weight: float, loss_scale: float) -> Tensor:
        losses = []
        for batch in batches:
            with nullcontext() if batch is batches[-1] else self._wrapped.no_sync():
                loss = self._wrapped(batch)
                (loss * (weight * loss_scale * self.gradient_divisor)).backward()
            losses.append(loss.detach())
        return torch.stack(losses)

    def clear_gradients(self) -> None:
        self.model.zero_grad(set_to_none=False)  # They stay as views of DDP's buckets.

    def warm_up(self, filler: MicroBatch) -> None:
        """Run past DDP's first micro-batch, after which it rearranges its buckets and so the order of its sums."""
        self.accumulate([filler], 1, 1)
        self.model.zero_grad()
        self.accumulate([filler], 1, 1)
        self.clear_gradients()

    def gather_parameter(self, name: str) -> Tensor:
        return self.model.get_parameter(name).detach()
