"""Giving a student's loss the teacher's output head, and the teacher's stored states for each micro-batch."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.data.corpus import Corpus
from launcher.errors import RunFailed
from launcher.hardware.devices import DTYPES
from launcher.hardware.transfers import host_buffer
from launcher.model.builder import build_model
from launcher.model.forward.micro_batch import MicroBatch
from launcher.model.weights.initial import InitialValues
from launcher.objectives import objective_of
from launcher.objectives.base import Objective
from launcher.objectives.distillation import Distillation
from launcher.objectives.head import Head
from launcher.runs.teacher_states import Extent, advise_reading, read_into, target_ranges
from launcher.training.job import PlannedModel, Teaching


def objective_on_this_rank(job: PlannedModel, device: torch.device) -> Objective:
    """Return the job's objective. In distillation, load the teacher's head if this rank computes the loss."""
    objective = objective_of(job.recipe)
    layout = job.plan.layout
    if isinstance(objective, Distillation) and layout.stage(dist.get_rank()) == layout.pipeline - 1:
        assert job.teacher
        return replace(objective, teacher=StoredTeacherOutputs(job.teacher, DTYPES[job.plan.precision], device))
    return objective


class StoredTeacherOutputs:
    """Holds the teacher's head on the device, and reads the teacher's states from disk as the loss needs them.

    A step's states can take many gigabytes. So they wait in the operating system's page cache, and only one
    micro-batch's states are on the device at a time.
    """

    def __init__(self, teaching: Teaching, dtype: torch.dtype, device: torch.device) -> None:
        self.head = _load_head(teaching, dtype, device)
        self._contents = teaching.contents
        self._extents: WeakKeyDictionary[MicroBatch, list[Extent]] = WeakKeyDictionary()

    def prefetch(self, corpus: Corpus, micro_batch: MicroBatch) -> None:
        extents = list(self._contents[corpus.digest].extents(target_ranges(corpus, micro_batch.token_ranges)))
        self._extents[micro_batch] = extents
        advise_reading(extents)

    def states(self, micro_batch: MicroBatch) -> Tensor:
        weight = self.head.weight
        states = host_buffer((len(micro_batch.targets), weight.shape[1]), weight.dtype, weight.device)
        if len(states):
            try:
                read_into(states, self._extents[micro_batch])
            except OSError as error:
                raise RunFailed(
                    f"cannot read the teacher's states from {error.filename}: {error.strerror}. The same command "
                    "computes them again, and goes on from the last checkpoint."
                ) from None
        return states.to(weight.device, non_blocking=True)


def _load_head(teaching: Teaching, dtype: torch.dtype, device: torch.device) -> Head:
    """Read the rows of the teacher's output head that the loss scores, and none of the teacher's other weights."""
    teacher = teaching.teacher
    model = build_model(teacher.spec, dtype)
    values = InitialValues(teacher.spec, model, teaching.weight_files, 0, device)
    # A tied head has the name of the embedding here.
    names = {parameter: name for name, parameter in model.named_parameters()}

    def load(parameter: Tensor) -> Tensor:
        return values.parameter(names[parameter], slice(0, teacher.vocabulary)).to(device, dtype, copy=True)

    head = model.get_output_embeddings()
    return Head(load(head.weight), load(head.bias) if teacher.has_bias else None, teacher.spec.traits.logits)
