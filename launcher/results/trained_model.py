"""A trained model, wherever it came from. `results/opening.py` opens one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from launcher.hardware.devices import DTYPES
from launcher.model.result_record import ResultRecord
from launcher.model.spec import ModelSpec
from launcher.recipe.schema import Recipe
from launcher.runs.checkpoints.store import Checkpoint


@dataclass(frozen=True)
class TrainedModel:
    """`spec` builds it. Its trained weights are in `checkpoint`, or if there is none, in the files of `spec`."""

    spec: ModelSpec
    recipe: Recipe
    record: ResultRecord
    checkpoint: Checkpoint | None
    # The recipe of its run, if that is at hand.
    recipe_file: Path | None
    open_start: Callable[[], ModelSpec]

    @cached_property
    def start(self) -> ModelSpec:
        """The model as its run began. It has the shapes of `spec`."""
        return self.open_start()

    @property
    def title(self) -> str:
        return f"step {self.record.step} of {self.record.steps}" if self.record.step else "the model"

    @property
    def dtype(self) -> torch.dtype:
        """What training computed in, or if that is not known, what the model is stored in."""
        return DTYPES[self.record.precision] if self.record.precision else self.spec.config().dtype or torch.float32
