"""Giving a run that has begun the defaults that it began with, even if a later release has changed them."""

from collections.abc import Callable, Iterable
from typing import Any

from launcher.data.readers import readers_of
from launcher.data.survey import Survey
from launcher.model.result_record import read_result_record
from launcher.model.source import ModelSource
from launcher.preparation.request import Request
from launcher.recipe.compose import with_values
from launcher.recipe.saved import decisive_settings
from launcher.recipe.schema import Recipe
from launcher.results.bases import recorded_base
from launcher.runs.folder import RunFolder
from launcher.runs.settings import differences, values_to_keep
from launcher.runs.upgrade import rope_scaling_as_trained
from launcher.utils.terminal import silenced

_ANY_VOCABULARY = 2**31
# A recipe with its model's commit filled in, and that model's files.
Opened = tuple[Recipe, ModelSource]


def as_it_began(request: Request, open_source: Callable[[Recipe], Opened]) -> Opened:
    """Open a recipe's model. If its run has begun, each key that the user left out keeps the value it had then."""
    asked = request.recipe
    recipe, source = open_source(_with_moved_base(asked))
    for folder, record in RunFolder.begun(recipe, request.attempt.array_task):
        kept = values_to_keep(record, asked, recipe)
        if record["version"] == 1:
            kept |= rope_scaling_as_trained(recipe, source)
        if not kept or request.restarts(record) or not _agrees_with_the_user(record["settings"], asked, recipe):
            continue
        begun_recipe, begun_source = open_source(
            with_values(_with_moved_base(asked), kept, f"the run in {folder.path}")
        )
        if recipe.output.dir != "auto" or _has_same_data(record["settings"], begun_recipe):
            return begun_recipe, begun_source
    return recipe, source


def data_settings(surveys: Iterable[Survey]) -> dict[str, str]:
    """Return the fingerprints of the training and evaluation data, under the names that run.json has for them."""
    fingerprints = (survey.fingerprint for survey in surveys)
    return dict(zip(("data content", "evaluation content"), fingerprints, strict=False))


def _with_moved_base(recipe: Recipe) -> Recipe:
    """For `shardfit train RUN`, find the run's local base model again if it was moved since."""
    setting = recipe.written.get("model.name")
    if not setting or str(setting.folder) != recipe.output.dir:
        return recipe
    record = read_result_record(RunFolder(setting.folder).start.result)
    if not record or not record.base.is_local:
        return recipe
    return with_values(recipe, recorded_base(record.base, setting.folder / "model", "this run"), "the run")


def _agrees_with_the_user(stored: dict[str, Any], asked: Recipe, recipe: Recipe) -> bool:
    """Return whether a stored run has the model and every other setting that the user wrote."""
    differing = differences(stored, decisive_settings(recipe), recipe).keys() - {"model.adapter", "model.rope_scaling"}
    return not differing & {"model.name", *asked.written}


def _has_same_data(stored: dict[str, Any], recipe: Recipe) -> bool:
    """Return whether a stored run has the recipe's examples. Two runs of one recipe may differ only in their data."""
    with silenced():  # The job surveys its data again, and prints the warnings then.
        surveys = [Survey.of(reader, _ANY_VOCABULARY) for reader in readers_of(recipe)]
    now = decisive_settings(recipe) | data_settings(surveys)
    return not differences(stored, now, recipe).keys() & now.keys()
