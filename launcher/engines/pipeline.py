"""Layers split into stages, a process each, with micro-batches flowing through them in a 1F1B schedule."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from launcher.engines.base import load_whole
from launcher.engines.local_update import LocalUpdateEngine
from launcher.model.forward.micro_batch import MicroBatch
from launcher.model.forward.stage import Stage, StageFinished, stages_holding
from launcher.model.forward.training_model import TrainingModel
from launcher.model.skeleton import parameter_aliases, replace_parameter

# The schedule allocates a buffer for every micro-batch at once, so a long step is run in several rounds.
MICRO_BATCHES_PER_STAGE = 8


def round_sizes(micro_batches: int, stages: int) -> list[int]:
    rounds = math.ceil(micro_batches / (MICRO_BATCHES_PER_STAGE * stages))
    return [len(range(start, micro_batches, rounds)) for start in range(rounds)]


class _StageModule(nn.Module):
    """One stage, as the schedule calls it. That needs one shape, so hidden states are padded while they travel."""

    def __init__(self, training_model: TrainingModel, stage: Stage, is_first: bool, example: Tensor) -> None:
        super().__init__()
        self.training_model = training_model
        self._stage = stage
        self._is_first = is_first
        self._example = example
        # Of the round that is running.
        self.batches: Sequence[MicroBatch] = []
        self.losses: list[Tensor] = []

    def forward(self, received: Tensor, index: Tensor) -> Tensor:
        batch = self.batches[int(index)]
        length, rows = batch.input_ids.numel(), batch.input_ids.shape
        hidden = None if self._is_first else received[:, :length].reshape(*rows, *received.shape[2:]).clone()
        try:
            with self._stage.receiving(hidden) as embedded:
                loss = self.training_model(batch, embedded)
        except StageFinished as finished:
            padded = received.new_zeros(self._example.shape, dtype=self._example.dtype)
            padded[:, :length] = finished.hidden.flatten(0, 1)[None]
            return padded
        self.losses.append(loss.detach())
        return loss[None]


@dataclass(frozen=True)
class _Schedule:
    """A schedule for rounds of `count` micro-batches of at most `length` tokens. Making one waits for the device."""

    schedule: Schedule1F1B
    module: _StageModule
    count: int
    length: int
    trains: bool

    def serves(self, count: int, length: int, trains: bool) -> bool:
        return (count, trains) == (self.count, self.trains) and length <= self.length


class PipelineEngine(LocalUpdateEngine):
    def load(self) -> None:
        plan, model, device = self.setup.plan, self.model, self.setup.device
        stages = plan.layout.pipeline
        self._index = plan.layout.stage(dist.get_rank())
        self._stage = Stage(
            model, self.training_model.traits.flow, plan.layers_of(self._index), self._index == stages - 1
        )
        self._holders = stages_holding(model, self.training_model.traits.flow, plan)
        # Hidden states keep the embeddings' type: fp32 if those are trained.
        self._hidden_dtype = model.get_input_embeddings().weight.dtype
        self._own = [name for name, holders in self._holders.items() if self._index in holders]
        for name, aliases in parameter_aliases(model).items():
            if name not in self._own:  # One zero in the parameter's shape, for the code that runs before the layers.
                empty = model.get_parameter(name)
                replace_parameter(model, aliases, empty.new_zeros((), device=device).expand(empty.shape), False)
        self._group = self.setup.mesh.pipeline_group()
        self._peers = {
            holders: self.setup.mesh.replica_group(holders) for holders in sorted(set(self._holders.values()))
        }
        self._kept: _Schedule | None = None
        self._loss_weight = 0.0
        load_whole(self.setup, self._own)

    def copies(self, name: str) -> int:
        return self.setup.plan.layout.data * len(self._holders[name])

    def resident_weights(self) -> Iterable[Tensor]:
        return map(self.model.get_parameter, self._own)

    def accumulate(self, batches: Sequence[MicroBatch], weight: float, loss_scale: float) -> Tensor:
        losses = self._run(batches, weight * loss_scale)
        for name in self._own:  # A stage may have no use for its copy, and still has to take part in the sum.
            if (
                len(self._holders[name]) > 1
                and (own := self.model.get_parameter(name)).requires_grad
                and own.grad is None
            ):
                own.grad = torch.zeros_like(own)
        # Replicas of a stage, and the two ends of a tied embedding, each have part of the gradient.
        sums = [
            dist.all_reduce(gradient, group=peers, async_op=True)
            for name in sorted(self._own, key=lambda name: self._holders[name])
            if (peers := self._peers[self._holders[name]])
            and (gradient := self.model.get_parameter(name).grad) is not None
        ]
        for pending in sums:
            pending.wait()
        return losses

    def losses(self, batches: Sequence[MicroBatch]) -> Tensor:
        return self._run(batches, None)

    @property
    def gradient_divisor(self) -> int:
        return 1

    def _run(self, batches: Sequence[MicroBatch], weight: float | None) -> Tensor:
        remaining = iter(batches)
        sizes = round_sizes(len(batches), self.setup.plan.layout.pipeline)
        losses = [loss for size in sizes for loss in self._round(list(itertools.islice(remaining, size)), weight)]
        return torch.stack(losses) if losses else torch.zeros(len(batches), device=self.setup.device)

    def _round(self, batches: list[MicroBatch], weight: float | None) -> list[Tensor]:
        count, length = len(batches), max(batch.input_ids.numel() for batch in batches)
        if not (self._kept and self._kept.serves(count, length, weight is not None)):
            self._kept = None  # Its buffers go before the next one's come.
            self._kept = self._make_schedule(count, length, weight is not None)
        schedule, module = self._kept.schedule, self._kept.module
        module.batches, module.losses, self._loss_weight = batches, [], weight or 0.0
        placeholder = torch.zeros(count, device=self.setup.device)
        inputs = [placeholder] if self._index == 0 else []
        target = placeholder if self._index == self.setup.plan.layout.pipeline - 1 else None
        run = schedule.eval if weight is None else schedule.step
        run(*inputs, index=torch.arange(count), target=target, return_outputs=False)
        return module.losses

    def _make_schedule(self, count: int, length: int, trains: bool) -> _Schedule:
        stages = self.setup.plan.layout.pipeline
        is_first, is_last = self._index == 0, self._index == stages - 1
        shape = (1, length, *self.training_model.traits.flow.hidden_shape)
        hidden = torch.empty(shape, dtype=self._hidden_dtype, device="meta", requires_grad=True)
        number = torch.empty(1, device="meta")
        module = _StageModule(self.training_model, self._stage, is_first, hidden)
        examples = (number if is_first else hidden, number.clone().requires_grad_() if is_last else hidden)
        stage = PipelineStage(module, self._index, stages, self.setup.device, *examples, group=self._group)
        # The loss is already weighted by the step's targets; the schedule must not average it again.
        schedule = Schedule1F1B(stage, count, lambda loss, _: loss.sum() * self._loss_weight, scale_grads=False)
        return _Schedule(schedule, module, count, length, trains)

    def close(self) -> None:
        self._kept = None

    def gather_parameter(self, name: str) -> Tensor:
        holder, parameter = self._holders[name][0], self.model.get_parameter(name).detach()
        if holder == 0 or dist.get_rank() not in (0, holder):
            return parameter
        if dist.get_rank() == holder:
            dist.send(parameter.cpu(), 0)
            return parameter
        received = torch.empty(parameter.shape, dtype=parameter.dtype)
        dist.recv(received, holder)
        return received
