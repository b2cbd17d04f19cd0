"""The description of a prepared job, which is pickled and sent to every rank."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launcher.data.corpus import Corpus
from launcher.model.spec import ModelSpec
from launcher.model.teacher import Teacher
from launcher.parallel.plans import Plan
from launcher.recipe.schema import Recipe
from launcher.recipe.scoring import Scoring
from launcher.results.judging.questions import Question
from launcher.runs.checkpoints.store import Checkpoint
from launcher.runs.folder import RunFolder
from launcher.runs.teacher_states import Contents


@dataclass(frozen=True)
class Reference:
    """The frozen reference model for DPO.

    `spec` describes a separate model to load. If `spec` is None, the reference is the job's own model before training.
    """

    spec: ModelSpec | None
    # A hash of the settings that determine the reference model's log-probabilities. It is one part of their cache key.
    # The other parts are the hash of the tokenized data and the precision.
    identity: str


@dataclass(frozen=True)
class Teaching:
    """A distillation job's teacher, with its weight files and the folder for the stores of its hidden states."""

    teacher: Teacher
    folder: Path
    weight_files: list[Path] = field(default_factory=list)
    # Where each stored state is, by the digest of its corpus. The teacher's pass fills this in.
    contents: dict[str, Contents] = field(default_factory=dict)

    def on_this_node(self) -> "Teaching":
        """Return a copy that has the paths of the teacher's weights on this node, downloading them if necessary."""
        return replace(self, weight_files=self.teacher.spec.source.weight_files())


@dataclass(frozen=True)
class PlannedModel:
    """A model with its tokenized data, its weight files, and a plan for running it, such as how to shard it.

    `resumed` is the checkpoint to load trained weights from, or None if there is no checkpoint to load.
    """

    recipe: Recipe
    spec: ModelSpec
    plan: Plan
    corpus: Corpus
    eval_corpus: Corpus | None
    weight_files: list[Path]
    resumed: Checkpoint | None
    teacher: Teaching | None = field(default=None, kw_only=True)

    @property
    def image_corpus(self) -> Corpus | None:
        """The training data if it has images, or else the evaluation data if that has images."""
        return next((corpus for corpus in (self.corpus, self.eval_corpus) if corpus and corpus.images), None)


@dataclass(frozen=True)
class Evaluation(PlannedModel):
    """A trained model to evaluate, with the models that it is compared with."""

    # The model as it was before fine-tuning, if that is to be evaluated too.
    base: ModelSpec | None
    # The reference model, if the objective needs one.
    reference: ModelSpec | None
    # The training step at which the evaluated weights were saved, or None if that is unknown.
    step: int | None


@dataclass(frozen=True)
class Job(PlannedModel):
    """A training job that is ready to run.

    Its parallelism plan is chosen, and its run folder is set up and locked against other jobs.
    """

    folder: RunFolder
    steps: int
    # Every setting that affects the trained model, including hashes of the data. Each checkpoint stores this dict.
    settings: dict[str, Any]
    lock_token: str
    # The run's id, which experiment trackers use too.
    identity: str
    reference: Reference | None = None
    # The task metrics that each evaluation measures, and what picks the best step.
    scoring: Scoring = field(default_factory=Scoring)
    # The held-out rows that the task metrics are measured on.
    questions: tuple[Question, ...] = ()
    # For GRPO, the rows whose prompts the steps sample replies to, by their examples' numbers.
    prompt_rows: dict[int, Question] = field(default_factory=dict)
    # The best step by `train.best_by` so far, if the run keeps that step's checkpoint.
    best_step: int | None = None
    # The step whose weights are already saved in the run's model/ folder, if any.
    model_step: int | None = None
    # Whether the user passed callbacks, such as `on_step`, to the Python API. Only rank 0 invokes the callbacks, and it
    # then broadcasts whether they asked to stop. All ranks must take part in that broadcast, so all ranks use rank 0's
    # value of this flag.
    has_callbacks: bool = False
    # Whether to write a PyTorch profiler trace of one step.
    profiles: bool = False

    @property
    def steps_done(self) -> int:
        return self.resumed.manifest.step if self.resumed else 0
