"""What the planner needs for a distillation job: the size of the teacher's pass, and a stand-in for its outputs."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from launcher.data.corpus import Corpus
from launcher.errors import Refusal
from launcher.model.forward.micro_batch import MicroBatch
from launcher.model.teacher import Teacher
from launcher.objectives.head import Head
from launcher.planning.costs.tracing.fake_tensors import fake_like


class PassSize(NamedTuple):
    """The tokens that the teacher has to run on, and how many of them predict a target and so are stored."""

    tokens: int
    targets: int


@dataclass(frozen=True, eq=False)
class TeacherLoad:
    """A job's teacher, and the work that it has to do."""

    teacher: Teacher
    # The folder of the stores of hidden states.
    folder: Path
    # Returns what the stores of a compute dtype still lack. None if the data was not measured.
    missing: Callable[[torch.dtype], PassSize] | None = field(default=None, repr=False)

    def is_stored(self, dtype: torch.dtype) -> bool:
        """Say whether every state that the job needs is stored, so that the teacher need not run, or even fit."""
        return bool(self.missing and not self.missing(dtype).targets)


def about_the_teacher(refusal: Refusal, teacher: Teacher) -> Refusal:
    """Reword a refusal of the teacher's pass, so that it is not taken for a refusal of the model that trains."""
    message = re.sub(r"(?<![\w.])strategy=", "objective.teacher_strategy=", refusal.message)
    return Refusal(refusal.code, f"for objective.teacher={teacher.name}, {message}")


@dataclass(frozen=True)
class FakeTeacherOutputs:
    """Stands in for the teacher's head and stored states while the student is traced on fake tensors."""

    teacher: Teacher
    dtype: torch.dtype

    @cached_property
    def head(self) -> Head:
        teacher = self.teacher
        weight = torch.empty(teacher.vocabulary, teacher.hidden_size, device="meta")
        bias = fake_like(weight[:, 0], self.dtype) if teacher.has_bias else None
        return Head(fake_like(weight, self.dtype), bias, teacher.spec.traits.logits)

    def prefetch(self, corpus: Corpus, micro_batch: MicroBatch) -> None:
        pass

    def states(self, micro_batch: MicroBatch) -> Tensor:
        return self.head.weight.new_empty(len(micro_batch.targets), self.teacher.hidden_size)
