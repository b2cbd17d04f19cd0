"""Building the recipe for `shardfit evaluate` from the recipe of the run that is evaluated.

The training data is replaced by the evaluation data, and settings that only training needs are reset.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from launcher.data.first_rows import check_first_rows
from launcher.data.readers import Reader
from launcher.errors import BadInput
from launcher.recipe.compose import amended
from launcher.recipe.layers import Override, listed_overrides, override_key
from launcher.recipe.schema import SOURCE_KEYS, DataSection, Recipe

log = logging.getLogger(__name__)

# Overrides that reset the settings which matter only during training. A leading ~ resets a key to its default.
_NOT_TRAINING = (
    "~train.router_loss",
    "~train.compile",
    "~train.metrics",
    "~train.best_by",
    "~train.patience",
    "~output.keep_best",
)
# Overrides that reset the settings which describe the run's original data. They are applied when the user names other
# data to evaluate on.
_OF_THE_RUNS_DATA = (
    "~data.eval_path",
    "~data.eval_fraction",
    "~data.limit",
    "~data.split",
    "~data.subset",
    "~data.image_dir",
)
_OF_ITS_COLUMNS = ("~data.columns", "~data.format")
# The keys of `data` that say which examples are evaluated. Models that are compared share them.
_WHICH_EXAMPLES = (
    *("path", "eval_path", "eval_fraction", "hold_out", "limit", "split", "subset"),
    *("format", "columns", "drop_rows", "ignore_columns", "image_dir", "fetch_images"),
)
# The keys of `data` that say how an example is put to a model. A trained model keeps its own. A published model has
# none, so it takes those of the run that it is compared with.
_HOW_ASKED = ("system_prompt", "template_args", "date", "train_on", "max_length", "image_tokens")


@dataclass(frozen=True)
class Candidate:
    """A model to evaluate, with the recipe that says on what."""

    place: str
    recipe: Recipe
    # Whether the other models are evaluated on this model's data.
    chose_the_data: bool


def candidates_for(places: list[str], overrides: list[Override], must_exist: bool) -> list[Candidate]:
    """Return a recipe for each model, all with the same examples.

    Those are the examples that `overrides` name, or else the held-out examples of the first run that has some.
    """
    from launcher.results.opening import recipe_of, was_trained_here

    own_recipes = [recipe_of(place, []) for place in places] if len(places) > 1 else []
    own_data = [recipe.data for recipe in own_recipes]
    holding_out = [number for number, data in enumerate(own_data) if data.eval_path or data.eval_fraction]
    with_data = [number for number, data in enumerate(own_data) if data.path]
    trained_here = [number for number in range(len(own_data)) if was_trained_here(places[number])]
    leader = next(iter(holding_out + with_data + trained_here), 0)
    chosen = evaluation_recipe(partial(recipe_of, places[leader]), overrides, must_exist)

    candidates = []
    for number, place in enumerate(places):
        if number == leader:
            candidates.append(Candidate(place, chosen, chose_the_data=True))
            continue
        if number in trained_here and not _names_data(overrides):
            _check_held_out_by_both(place, own_data[number], places[leader], chosen.data)
        keys = _WHICH_EXAMPLES if number in trained_here else (*_WHICH_EXAMPLES, *_HOW_ASKED)
        values = chosen.data.model_dump(include=set(keys), exclude_unset=True)
        shared: dict[str, Any] = {f"data.{key}": value for key, value in values.items()}
        if chosen.data.eval_fraction and chosen.data.hold_out == "by_seed":
            shared["train.seed"] = chosen.train.seed
        needs = own_recipes[number].objective.needs
        if needs.examples != chosen.objective.needs.examples or needs.teacher or chosen.objective.teacher:
            shared["objective"] = chosen.objective.name
        if chosen.objective.teacher:  # Every model is measured against the same teacher.
            settings = chosen.objective.model_dump(exclude={"name"}, exclude_unset=True)
            shared |= {f"objective.{key}": value for key, value in settings.items()}
        recipe = recipe_of(place, [*_NOT_TRAINING, *_OF_ITS_COLUMNS, *overrides, *listed_overrides(shared)])
        candidates.append(Candidate(place, _without_deepspeed_file(recipe), chose_the_data=False))
    return candidates


def _names_data(overrides: list[Override]) -> bool:
    return any(override_key(override) in SOURCE_KEYS for override in overrides)


def _check_held_out_by_both(place: str, own: DataSection, leader: str, chosen: DataSection) -> None:
    """Refuse to score a model on another run's held-out rows if it was trained on some of them.

    `own` is the model's training data, and `chosen` is that of the run at `leader`. Warn if it cannot be known.
    """
    from launcher.results.opening import run_identity

    identity = run_identity(place)
    if identity and identity == run_identity(leader):
        return
    if chosen.eval_path and chosen.eval_path == own.eval_path:
        return
    trained_on = {source.path for source in own.sources(own.path)}
    if trained_on.isdisjoint(source.path for source in chosen.sources(chosen.eval_path or chosen.path)):
        log.warning("it is not known whether %s was trained on the examples that %s held out.", place, leader)
    elif chosen.eval_path or own.hold_out != chosen.hold_out or own.eval_fraction < chosen.eval_fraction:
        raise BadInput(
            f"{place} was trained on examples that {leader} held out, which would flatter it. Add "
            "data.path=<examples that neither was trained on>, or name first the run that held out the fewest."
        )


def evaluation_recipe(load: Callable[[list[Override]], Recipe], overrides: list[Override], must_exist: bool) -> Recipe:
    """Load a run's recipe, and adjust it for evaluation.

    `load` returns the run's recipe with a list of overrides applied. If the user's `overrides` name a data set, all of
    that data is evaluated. Otherwise the run's held-out examples are evaluated.
    """
    names_data = _names_data(overrides)
    common = [*_NOT_TRAINING, *(_OF_THE_RUNS_DATA if names_data else ())]
    recipe = load([*common, *overrides])
    if not (names_data or recipe.data.eval_path or recipe.data.eval_fraction):
        raise BadInput("no held-out data is known for this model. Add data.path=<examples that it was not trained on>.")
    if names_data and obstacle_to_a_loss(recipe, must_exist):
        # The run's recipe may name columns that the user's data does not have. Use the default names instead, unless
        # the data has the run's column of prompts and only lacks replies.
        plain = load([*common, *_OF_ITS_COLUMNS, *overrides])
        if not obstacle_to_a_loss(plain, must_exist) or not _has_its_prompt_column(recipe):
            recipe = plain
    return _without_deepspeed_file(recipe)


def obstacle_to_a_loss(recipe: Recipe, must_exist: bool, downloads: bool = False) -> BadInput | None:
    """Return the error with which training would refuse the first rows to evaluate, as for lacking a reply."""
    try:
        check_first_rows(without_training_data(recipe), must_exist, downloads)
    except BadInput as error:
        return error
    return None


def _has_its_prompt_column(recipe: Recipe) -> bool:
    data = without_training_data(recipe).data
    with suppress(BadInput):
        for source, record in Reader(data.sources(data.path)):
            return any(source.columns.get(part) in record.fields for part in ("prompt", "instruction", "messages"))
    return False


def _without_deepspeed_file(recipe: Recipe) -> Recipe:
    """That file's optimizer and batch sizes are for training, and would conflict with the evaluation's settings."""
    return amended(recipe, ["~strategy.config"]) if recipe.strategy.config else recipe


def without_training_data(recipe: Recipe) -> Recipe:
    """Return the recipe with `data.path` replaced by `data.eval_path`, if `data.eval_path` is set.

    This avoids reading the training data, which may be large or may no longer exist.
    """
    if not recipe.data.eval_path:
        return recipe
    data = recipe.data.model_copy(update={"path": recipe.data.eval_path, "eval_path": None, "limit": None})
    return recipe.model_copy(update={"data": data})
