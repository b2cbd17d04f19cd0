"""Pipeline parallelism: each rank holds one stage of the layers, and micro-batches pass through in 1F1B order."""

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
    """Divide a step's micro-batches into rounds of nearly equal size, and return the sizes."""
    rounds = math.ceil(micro_batches / (MICRO_BATCHES_PER_STAGE * stages))
    return [len(range(start, micro_batches, rounds)) for start in range(rounds)]


class _StageModule(nn.Module):
    """Adapts one stage to torch's pipeline schedule.

    The schedule needs a fixed shape, so hidden states travel padded to `example`: [1, most tokens, hidden_size].
    """

    def __init__(self, training_model: TrainingModel, stage: Stage, is_first: bool, example: Tensor) -> None:
        super().__init__()
        self.training_model = training_model
        self._stage = stage
        self._is_first = is_first
        self._example = example
        # The micro-batches of the current round, and their losses so far.
        self.batches: Sequence[MicroBatch] = []
        self.losses: list[Tensor] = []

    def forward(self, received: Tensor, index: Tensor) -> Tensor:
        """Run micro-batch `index`. Return its padded hidden states, or on the last stage its loss: [1]."""
        batch = self.batches[int(index)]
        length = batch.input_ids.numel()
        hidden = None
        if not self._is_first:
            hidden = received[:, :length].reshape(*batch.input_ids.shape, *received.shape[2:]).clone()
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
    """A schedule for rounds of `count` micro-batches of up to `length` tokens. Cached, as building it syncs the GPU."""

    schedule: Schedule1F1B
    module: _StageModule
    count: int
    length: int
    trains: bool

    def serves(self, count: int, length: int, trains: bool) -> bool:
        return (count, trains) == (self.count, self.trains) and length <= self.length


class PipelineEngine(LocalUpdateEngine):
    def load(self) -> None:
        plan = self.setup.plan
        model = self.model
        device = self.setup.device
        flow = self.training_model.traits.flow
        self._stage_index = plan.layout.stage(dist.get_rank())
        self._is_first = self._stage_index == 0
        self._is_last = self._stage_index == plan.layout.pipeline - 1
        self._stage = Stage(model, flow, plan.layers_of(self._stage_index), self._is_last)
        # For each parameter, the stages that hold it. A tied embedding has two.
        self._holders = stages_holding(model, flow, plan)
        # Hidden states have the embedding's dtype, which is fp32 if the embedding is trained.
        self._hidden_dtype = model.get_input_embeddings().weight.dtype
        self._held_names = [name for name, holders in self._holders.items() if self._stage_index in holders]
        for name, aliases in parameter_aliases(model).items():
            if name not in self._held_names:
                # Model code may still read another stage's parameter, so expand a single zero to its shape.
                empty = model.get_parameter(name)
                replace_parameter(model, aliases, empty.new_zeros((), device=device).expand(empty.shape), False)
        self._group = self.setup.mesh.pipeline_group()
        self._replica_groups = {
            holders: self.setup.mesh.replica_group(holders) for holders in sorted(set(self._holders.values()))
        }
        self._schedule: _Schedule | None = None
        self._loss_weight = 0.0
        load_whole(self.setup, self._held_names)

    def copies(self, name: str) -> int:
        return self.setup.plan.layout.data * len(self._holders[name])

    def resident_weights(self) -> Iterable[Tensor]:
        return map(self.model.get_parameter, self._held_names)

    def accumulate(self, batches: Sequence[MicroBatch], weight: float, loss_scale: float) -> Tensor:
        losses = self._run(batches, weight * loss_scale)
        self._all_reduce_gradients()
        return losses

    def _all_reduce_gradients(self) -> None:
        """Sum each gradient over the ranks that hold its parameter: a stage's replicas, and stages with tied copies."""
        for name in self._held_names:
            parameter = self.model.get_parameter(name)
            # A stage may never use its copy of a shared parameter, and still has to join the all-reduce.
            if len(self._holders[name]) > 1 and parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        all_reduces = []
        for name in sorted(self._held_names, key=lambda name: self._holders[name]):
            group = self._replica_groups[self._holders[name]]
            gradient = self.model.get_parameter(name).grad
            if group and gradient is not None:
                all_reduces.append(dist.all_reduce(gradient, group=group, async_op=True))
        for pending in all_reduces:
            pending.wait()

    def losses(self, batches: Sequence[MicroBatch]) -> Tensor:
        return self._run(batches, None)

    @property
    def gradient_divisor(self) -> int:
        return 1

    def _run(self, batches: Sequence[MicroBatch], weight: float | None) -> Tensor:
        """Run micro-batches in rounds: forward and backward with this loss `weight`, or only forward if it is None."""
        remaining = iter(batches)
        sizes = round_sizes(len(batches), self.setup.plan.layout.pipeline)
        losses = [loss for size in sizes for loss in self._round(list(itertools.islice(remaining, size)), weight)]
        return torch.stack(losses) if losses else torch.zeros(len(batches), device=self.setup.device)

    def _round(self, batches: list[MicroBatch], weight: float | None) -> list[Tensor]:
        count = len(batches)
        length = max(batch.input_ids.numel() for batch in batches)
        trains = weight is not None
        if not (self._schedule and self._schedule.serves(count, length, trains)):
            self._schedule = None  # Free the old schedule's buffers before the new one allocates.
            self._schedule = self._make_schedule(count, length, trains)
        schedule = self._schedule.schedule
        module = self._schedule.module
        module.batches = batches
        module.losses = []
        self._loss_weight = weight or 0.0
        # The stage finds its micro-batch by index, so the schedule's inputs and targets are only placeholders.
        placeholder = torch.zeros(count, device=self.setup.device)
        inputs = [placeholder] if self._is_first else []
        target = placeholder if self._is_last else None
        run = schedule.step if trains else schedule.eval
        run(*inputs, index=torch.arange(count), target=target, return_outputs=False)
        return module.losses

    def _make_schedule(self, count: int, length: int, trains: bool) -> _Schedule:
        stages = self.setup.plan.layout.pipeline
        shape = (1, length, *self.training_model.traits.flow.hidden_shape)
        hidden = torch.empty(shape, dtype=self._hidden_dtype, device="meta", requires_grad=True)
        number = torch.empty(1, device="meta")
        module = _StageModule(self.training_model, self._stage, self._is_first, hidden)
        example_input = number if self._is_first else hidden
        example_output = number.clone().requires_grad_() if self._is_last else hidden
        stage = PipelineStage(
            module, self._stage_index, stages, self.setup.device, example_input, example_output, group=self._group
        )
        # The loss is already weighted by the step's targets; the schedule must not average it again.
        schedule = Schedule1F1B(stage, count, lambda loss, _: loss.sum() * self._loss_weight, scale_grads=False)
        return _Schedule(schedule, module, count, length, trains)

    def close(self) -> None:
        self._schedule = None

    def gather_parameter(self, name: str) -> Tensor:
        holder = self._holders[name][0]  # In the first pipeline, a stage's index is also its rank.
        parameter = self.model.get_parameter(name).detach()
        if holder == 0 or dist.get_rank() not in (0, holder):
            return parameter
        if dist.get_rank() == holder:
            dist.send(parameter.cpu(), 0)
            return parameter
        received = torch.empty(parameter.shape, dtype=parameter.dtype)
        dist.recv(received, holder)
        return received
