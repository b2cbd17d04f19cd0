"""The teacher of a distillation job: a frozen model that has the same tokens as the model being trained."""

from dataclasses import dataclass
from functools import cache

import torch

from launcher.model.spec import ModelSpec
from launcher.parallel.plans import Precision
from launcher.recipe.compose import load_recipe
from launcher.recipe.schema import USUAL_BATCH_SIZE, MethodSection, Recipe

# The keys of the recipe's `train` section that can turn a library of kernels off. That holds for the teacher too.
_KERNEL_KEYS = ("liger", "triton", "scan_kernels")


@dataclass(frozen=True, eq=False)
class Teacher:
    """A teacher as its config describes it. No weights have been read."""

    name: str
    spec: ModelSpec
    # The `method` section that `spec` was built with. It says whether the teacher has an adapter or 4-bit weights.
    method: MethodSection
    # A hash of everything that decides the teacher's outputs: its weights, adapter, quantization and config.
    identity: str
    # The number of tokens that the loss scores. Either model's output head may have further rows, as padding.
    vocabulary: int
    # The shape of the teacher's output head: the width of its input, and whether it has a bias.
    hidden_size: int
    has_bias: bool

    def state_bytes(self, dtype: torch.dtype) -> int:
        """Return the size of the hidden state that is stored for one target token."""
        return self.hidden_size * dtype.itemsize

    def recipe_for(self, student: Recipe, precision: Precision, devices: int) -> Recipe:
        """Return the recipe for the teacher's pass over the data of a job that computes in `precision`.

        The student's layout and memory settings do not apply. The result is for the planner and the ranks to read:
        overrides cannot be applied to it.
        """
        defaults = _default_recipe(student.objective.teacher_strategy)
        train = {
            "precision": "bf16" if precision == "bf16-pure" else precision,
            # The hidden states do not depend on the batch size, which only has to give every device some work.
            "batch_size": max(USUAL_BATCH_SIZE, devices),
            **{key: False for key in _KERNEL_KEYS if getattr(student.train, key) is False},
        }
        sections = {
            "model": self.spec.settings.model_copy(update={"attention": "auto"}),
            "method": self.method,
            "data": student.data,
            "objective": student.objective,
            "train": defaults.train.model_copy(update=train),
        }
        return defaults.model_copy(update=sections)


@cache
def _default_recipe(strategy: str) -> Recipe:
    return load_recipe(None, ["model.name=none", f"strategy={strategy}"])
