"""The description of a prepared job, which is pickled and sent to every rank."""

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
    """The frozen model that DPO compares with. If `spec` is None, it is the job's model before its first step."""

    spec: ModelSpec | None
    # A hash of everything that determines the reference's scores, except the tokens and the precision.
    identity: str


@dataclass(frozen=True)
class PlannedModel:
    """A model with its plan, tokenized data and weight files. `resumed` is a checkpoint of its trained weights."""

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

    # The model before its run's first step.
    base: ModelSpec
    # The reference model, if the objective needs one.
    reference: ModelSpec | None
    # The training step that the model is from, if that is known.
    step: int | None


@dataclass(frozen=True)
class Job(PlannedModel):
    """A training job that is planned, and whose run folder is locked and set up."""

    folder: RunFolder
    steps: int
    # Every setting that decides the result, with the data's fingerprints. Checkpoints store them.
    settings: dict[str, Any]
    lock_token: str
    # The run's id, which experiment trackers use too.
    identity: str
    reference: Reference | None = None
    # The step whose checkpoint is kept for having the least evaluation loss so far.
    best_step: int | None = None
    # The step that the run's model/ already holds.
    model_step: int | None = None
    # Whether rank 0's Python caller gave callbacks. All ranks go by this, since callbacks add a collective.
    has_callbacks: bool = False
    # Whether to write a trace of one step.
    profiles: bool = False

    @property
    def steps_done(self) -> int:
        return self.resumed.manifest.step if self.resumed else 0
