"""All that a rank is told."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.data.corpus import Corpus
from launcher.model.spec import ModelSpec
from launcher.parallel.plans import Plan
from launcher.recipe.schema import Recipe
from launcher.runs.checkpoints.store import Checkpoint
from launcher.runs.folder import RunFolder


@dataclass(frozen=True)
class Reference:
    """The model that an objective compares with. Without `spec`, it is the job's own as the run begins."""

    spec: ModelSpec | None
    # A hash of all that decides its log-probabilities, but the tokens and the precision.
    identity: str


@dataclass(frozen=True)
class PlannedModel:
    """A model with its plan, its tokenized data and its weights at hand. `resumed` has its trained weights."""

    recipe: Recipe
    spec: ModelSpec
    plan: Plan
    corpus: Corpus
    eval_corpus: Corpus | None
    weight_files: list[Path]
    resumed: Checkpoint | None


@dataclass(frozen=True)
class Evaluation(PlannedModel):
    """A trained model to evaluate, with the models that it is compared with."""

    # The model as its run began.
    base: ModelSpec
    # The reference model, if the objective needs one.
    reference: ModelSpec | None
    # The training step that the model is from, if that is known.
    step: int | None


@dataclass(frozen=True)
class Job(PlannedModel):
    """A run that is planned, and whose folder is begun."""

    folder: RunFolder
    steps: int
    # Everything that decides the result.
    settings: dict[str, Any]
    lock_token: str
    # What trackers know the run by.
    identity: str
    reference: Reference | None = None
    # The step whose checkpoint is kept for having the least evaluation loss so far.
    best_step: int | None = None
    # The step that the run's model/ already holds.
    model_step: int | None = None
    # Whether the first process has any. Every rank goes by this, whatever its own caller gave.
    has_callbacks: bool = False
    # Whether to write a trace of one step.
    profiles: bool = False

    @property
    def steps_done(self) -> int:
        return self.resumed.manifest.step if self.resumed else 0
