"""`TrainedModel`, the description of a trained model that `export`, `evaluate` and `generate` all work from.

`opening.py` creates it.
"""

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
    """A trained model from a checkpoint, a folder or the Hub, with no weights loaded yet.

    `spec` says how to build the model. The trained weights are in `checkpoint`, or if that is None, in the files that
    `spec` names.
    """

    spec: ModelSpec
    recipe: Recipe
    record: ResultRecord
    checkpoint: Checkpoint | None
    # The recipe.yaml of the run that trained the model, if it is available.
    recipe_file: Path | None
    # A function that returns the spec of the model as it was before training. The `start` property calls it on demand,
    # because the base model may be slow to find or may no longer exist.
    open_start: Callable[[], ModelSpec]

    @cached_property
    def start(self) -> ModelSpec:
        """The spec of the model as it was before this run trained it. It has the same parameter shapes as `spec`."""
        return self.open_start()

    @property
    def title(self) -> str:
        return f"step {self.record.step} of {self.record.steps}" if self.record.step else "the model"

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that training computed in, or if that is unknown, the dtype that the model is stored in."""
        if self.record.precision:
            return DTYPES[self.record.precision]
        return self.spec.config().dtype or torch.float32
