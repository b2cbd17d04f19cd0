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

# One run of the pipeline schedule (a round) takes at most `MICRO_BATCHES_PER_STAGE * stages` micro-batches.
# The schedule allocates buffers for all of them at once, so a step with more micro-batches runs in several rounds.
MICRO_BATCHES_PER_STAGE = 8


def round_sizes(micro_batches: int, stages: int) -> list[int]:
    """Split a step's micro-batches into nearly equal rounds, and return the number of micro-batches in each round.

    A round is one run of the pipeline schedule.
    """
    rounds = math.ceil(micro_batches / (MICRO_BATCHES_PER_STAGE * stages))
    return [len(range(start, micro_batches, rounds)) for start in range(rounds)]


class _StageModule(nn.Module):
    """Wraps one pipeline stage as the module that torch's pipeline schedule calls.

    The schedule sends tensors of one fixed shape between stages. So hidden states are padded to the shape of `example`,
    which is [1, tokens in the longest micro-batch, hidden_size].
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
        """Run this stage on micro-batch number `index`, and return the padded hidden states for the next stage.

        The last stage returns the loss instead, as a tensor of shape [1].
        """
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
    """A pipeline schedule that runs `count` micro-batches of up to `length` tokens each.

    The engine reuses a schedule for as long as it can, because building one causes a host-device sync.
    """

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
        # For each parameter name, the pipeline stages that hold the parameter. A tied embedding is held by two stages.
        self._holders = stages_holding(model, flow, plan)
        # Hidden states have the embedding's dtype, which is fp32 if the embedding is trained.
        self._hidden_dtype = model.get_input_embeddings().weight.dtype
        self._held_names = [name for name, holders in self._holders.items() if self._stage_index in holders]
        for name, aliases in parameter_aliases(model).items():
            if name not in self._held_names:
                # This parameter belongs to another stage, but the model's code may still read it. Replace it with a
                # single zero that is expanded to the parameter's shape, which takes no memory.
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
        """Sum each gradient over all ranks that hold its parameter.

        A parameter is held by every data-parallel replica of this stage. A tied weight, such as an embedding that is
        also the LM head, may be held by the replicas of another stage too.
        """
        for name in self._held_names:
            parameter = self.model.get_parameter(name)
            # A stage that did not use its copy of a shared parameter has no gradient for it. Give it a gradient of
            # zeros, because the stage still has to join the all-reduce.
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
        """Run the micro-batches through the pipeline, and return their losses. Every stage but the last returns zeros.

        Each loss is multiplied by `weight` for the backward pass. If `weight` is None, no backward pass runs.
        """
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
        # The schedule's inputs and targets are only placeholders. `_StageModule` reads the real data from
        # `module.batches`, at the position given by the `index` argument below.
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
        # `_loss_weight` already normalizes the loss over the whole step. `scale_grads=False` stops the schedule from
        # also dividing the gradients by the number of micro-batches.
        schedule = Schedule1F1B(stage, count, lambda loss, _: loss.sum() * self._loss_weight, scale_grads=False)
        return _Schedule(schedule, module, count, length, trains)

    def free_buffers(self) -> None:
        self._schedule = None

    def close(self) -> None:
        self.free_buffers()

    def gather_parameter(self, name: str) -> Tensor:
        # `holder` is the index of a stage that has the parameter. It also serves as a rank, because stage i of the
        # first data-parallel replica runs on rank i.
        holder = self._holders[name][0]
        parameter = self.model.get_parameter(name).detach()
        if holder == 0 or dist.get_rank() not in (0, holder):
            return parameter
        if dist.get_rank() == holder:
            dist.send(parameter.cpu(), 0)
            return parameter
        received = torch.empty(parameter.shape, dtype=parameter.dtype)
        dist.recv(received, holder)
        return received

    def all_gather_parameter(self, name: str, dtype: torch.dtype) -> Tensor:
        holders = self._holders[name]
        parameter = self.model.get_parameter(name).detach()
        if len(holders) < self._group.size():
            if self._stage_index == holders[0]:
                sent = parameter.to(dtype)
            else:
                sent = torch.empty(parameter.shape, dtype=dtype, device=self.setup.device)
            dist.broadcast(sent, group=self._group, group_src=holders[0])
            if self._stage_index not in holders[1:]:
                return sent
        return parameter.to(dtype)
