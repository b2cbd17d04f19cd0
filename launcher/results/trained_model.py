"""`TrainedModel`, the description of a trained model that `export`, `evaluate` and `generate` all work from.

`opening.py` creates it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import torch

from launcher.hardware.devices import DTYPES
from launcher.model.result_record import ResultRecord
from launcher.model.spec import ModelSpec
from launcher.recipe.schema import Recipe
from launcher.runs.checkpoints.store import Checkpoint
from launcher.utils.digests import adapter_digest, base_digest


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
    def has_base(self) -> bool:
        """Whether this model was tuned from another. It was not if it is a published model, and its own start."""
        return bool(self.checkpoint or self.recipe.model.adapter) or self.record.base.name != self.recipe.model.name

    def identity(self) -> str:
        """Return a text that changes whenever the weights do. For a model from elsewhere, this hashes its files."""
        if self.record.run and self.record.step:
            return f"step {self.record.step} of run {self.record.run}"
        repository = self.spec.source.repository
        parts = [
            base_digest(Path(repository.name)) if repository.is_local else f"{repository.name}@{repository.revision}"
        ]
        if adapter := self.recipe.model.adapter:
            parts.append(adapter_digest(Path(adapter)) if Path(adapter).is_absolute() else adapter)
        return " with ".join(parts)

    def for_ranks(self, with_base: bool) -> Self:
        """Return a copy that can be pickled. Its `start` is the base model only if `with_base`."""
        return replace(self, open_start=partial(_opened, self.start if with_base else self.spec))

    @property
    def title(self) -> str:
        return f"step {self.record.step} of {self.record.steps}" if self.record.step else "the model"

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that training computed in, or if that is unknown, the dtype that the model is stored in."""
        if self.record.precision:
            return DTYPES[self.record.precision]
        return self.spec.config().dtype or torch.float32


def _opened(spec: ModelSpec) -> ModelSpec:
    return spec
