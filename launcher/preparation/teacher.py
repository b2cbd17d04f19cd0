"""Opening a distillation job's teacher, and finding how much of the teacher's pass is still to be done."""

import hashlib
import itertools
import json
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from launcher.data.batches import SequenceSet, make_sequences
from launcher.data.corpus import Corpus
from launcher.errors import BadInput, Refusal
from launcher.model.source import shipped_shape
from launcher.model.spec import ModelSpec
from launcher.model.teacher import Teacher
from launcher.planning.teacher import PassSize, TeacherLoad
from launcher.preparation.continuing import model_folder
from launcher.preparation.teacher_checks import shared_vocabulary
from launcher.recipe.compose import load_recipe, with_values
from launcher.recipe.schema import Recipe
from launcher.results.exporting.description import identity_of_model
from launcher.results.opening import open_trained, pinned_place, recipe_of
from launcher.results.trained_model import TrainedModel
from launcher.runs.teacher_states import Store, stores_folder, unstored
from launcher.utils.digests import adapter_digest, content_digest

# The key under which a run's stored settings record `Teacher.identity`.
TEACHER_KEY = "teacher content"


def with_pinned_teacher(recipe: Recipe) -> Recipe:
    """If the teacher is on the Hub, add its commit to its name, so that the run keeps that teacher."""
    name = recipe.objective.teacher
    if name and not Path(name).is_absolute():
        with suppress(BadInput):  # `open_teacher` reports it, or plans with a config that is bundled with shardfit.
            return with_values(recipe, {"objective.teacher": pinned_place(name)}, "the Hub")
    return recipe


def open_teacher(recipe: Recipe, student: ModelSpec, is_for_a_plan: bool = False) -> Teacher | None:
    """Open the config of the recipe's teacher, or return None if the objective has no teacher.

    For a plan, a bundled config stands in if the student's is bundled too, or if the teacher cannot be reached.
    """
    if not recipe.objective.needs.teacher:
        return None
    name = recipe.objective.teacher
    if not name:
        raise BadInput("objective=distill needs a teacher. Add objective.teacher=<a run, a folder or a hub name>.")
    try:
        spec, own_recipe = _open(name, student, is_for_a_plan)
    except Refusal as refusal:
        raise Refusal(refusal.code, f"objective.teacher={name}: {refusal}") from None
    except BadInput as error:
        message = str(error).replace("RUN=", "objective.teacher=")
        is_named = message.startswith("objective.teacher=")
        raise BadInput(message if is_named else f"objective.teacher={name}: {message}") from None
    if not spec.adapter:
        spec = spec.frozen(own_recipe)
    head = spec.meta_model().get_output_embeddings()
    return Teacher(
        name=name,
        spec=spec,
        method=own_recipe.method,
        identity=_identity(spec),
        vocabulary=shared_vocabulary(name, spec, student),
        hidden_size=head.in_features,
        has_bias=head.bias is not None,
    )


def _open(name: str, student: ModelSpec, is_for_a_plan: bool) -> tuple[ModelSpec, Recipe]:
    trust = student.source.trust_remote_code
    shape = shipped_shape(name) if is_for_a_plan else None
    if not (shape and student.source.is_shape):
        try:
            place = model_folder(name, trust)
            trained = open_trained(place, recipe_of(place, []), trust)
            return trained.spec, trained.recipe
        except BadInput:
            if not shape:
                raise
    assert shape
    recipe = load_recipe(None, [f"model.name={name}", "method=full"])
    return ModelSpec.of(recipe, shape), recipe


def _identity(spec: ModelSpec) -> str:
    repository = spec.source.repository
    adapter = spec.settings.adapter
    deciding = {
        "weights": content_digest(Path(repository.name)) if repository.is_local else repository.revision,
        "adapter": adapter_digest(Path(adapter)) if adapter and Path(adapter).is_absolute() else adapter,
        "4 bits": spec.is_qlora,
        "rope_scaling": spec.settings.rope_scaling,
    }
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:32]


def teacher_as_trained(trained: TrainedModel) -> Teacher | None:
    """Open the teacher that `trained` learnt from, or the teacher that the user names in its place."""
    recipe = trained.recipe
    recorded = trained.record.teacher
    name = recipe.objective.teacher
    if recipe.objective.needs.teacher and recorded and not recipe.is_overridden("objective.teacher"):
        is_on_the_hub = "@" in recorded and not Path(recorded).is_absolute()
        if is_on_the_hub and not name:
            recipe = with_values(recipe, {"objective.teacher": recorded}, "the trained model")
        elif recorded != identity_of_model(name):
            raise BadInput(
                f"the teacher that this model learnt from {'has changed or moved' if name else 'is not at hand'}. Add "
                "objective.teacher=<where it is now>, or objective=sft to measure the cross-entropy."
            )
    return open_teacher(recipe, trained.spec)


def needed_in_training(corpus: Corpus, eval_corpus: Corpus | None, recipe: Recipe) -> list[SequenceSet]:
    """Return the sequences for which a run needs the teacher's states. A run of under an epoch skips some."""
    training, held_out = make_sequences(corpus, eval_corpus, recipe)
    steps = training.total_steps(recipe.train)
    if steps < training.steps_per_epoch:
        batches = itertools.islice(training.batches(recipe.train.seed if recipe.data.shuffle else None), steps)
        training = replace(training, sequences=list(itertools.chain(*batches)))
    return [training, held_out] if held_out else [training]


def teacher_in_training(
    teacher: Teacher, recipe: Recipe, corpus: Corpus | None = None, eval_corpus: Corpus | None = None
) -> TeacherLoad:
    """Describe a training job's teacher to the planner. `corpus` is None if the data was not measured."""
    if corpus is None:
        return TeacherLoad(teacher, stores_folder(recipe))
    return teacher_load(teacher, stores_folder(recipe), needed_in_training(corpus, eval_corpus, recipe))


def teacher_load(teacher: Teacher, folder: Path, needed: list[SequenceSet]) -> TeacherLoad:
    """Describe to the planner a teacher whose states for the `needed` sequences go into stores in `folder`."""

    def missing(dtype: torch.dtype) -> PassSize:
        sets = [unstored(one, Store.of(folder, teacher, one.corpus, dtype).contents()) for one in needed]
        return PassSize(
            tokens=sum(sum(one.sizes()) for one in sets), targets=sum(one.targets(one.sequences) for one in sets)
        )

    return TeacherLoad(teacher, folder, cache(missing))
