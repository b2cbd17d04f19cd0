"""Making a resumed run keep the default values that it began with, even if shardfit's defaults have changed since."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from launcher.data.readers import readers_of
from launcher.data.survey import Survey
from launcher.model.result_record import read_result_record
from launcher.model.source import ModelSource
from launcher.preparation.prompts import survey_of
from launcher.preparation.request import Request
from launcher.recipe.compose import with_values
from launcher.recipe.saved import decisive_settings
from launcher.recipe.schema import Recipe
from launcher.results.bases import recorded_base
from launcher.runs.folder import RunFolder
from launcher.runs.settings import differences, values_to_keep
from launcher.runs.upgrade import images_as_trained, rope_scaling_as_trained
from launcher.utils.terminal import silenced

log = logging.getLogger(__name__)

_ANY_VOCABULARY = 2**31
# A recipe whose `model.revision` has been resolved to a commit, and the files of that model.
Opened = tuple[Recipe, ModelSource]


def as_it_began(request: Request, open_source: Callable[[Recipe], Opened]) -> Opened:
    """Return the request's recipe, with its omitted keys filled in, and the model's files.

    If the run has already begun, each key that the user left out keeps the value that it had when the run began.
    `open_source` is called to find the model's files.
    """
    asked = request.recipe
    recipe, source = open_source(_with_moved_base(asked))
    for folder, record in RunFolder.begun(recipe, request.attempt.array_task):
        kept = values_to_keep(record, asked, recipe)
        if record["version"] == 1:
            kept |= rope_scaling_as_trained(recipe, source)
        if request.restarts(record) or not _agrees_with_the_user(record["settings"], asked, recipe):
            continue
        without_images = images_as_trained(record, recipe)
        kept |= without_images
        if not kept:
            continue
        begun_recipe, begun_source = open_source(
            with_values(_with_moved_base(asked), kept, f"the run in {folder.path}")
        )
        if recipe.output.dir != "auto" or _has_same_data(record["settings"], begun_recipe):
            if without_images:
                log.warning("%s began without the data's images. To train on them, add --restart.", folder.path)
            return begun_recipe, begun_source
    return recipe, source


def data_settings(surveys: Iterable[Survey]) -> dict[str, str]:
    """Return the hashes of the training data and the evaluation data, as entries for the settings in run.json."""
    fingerprints = (survey.fingerprint for survey in surveys)
    return dict(zip(("data content", "evaluation content"), fingerprints, strict=False))


def _with_moved_base(recipe: Recipe) -> Recipe:
    """Return the recipe with `model.name` updated, in case a local base model has been moved since the run began.

    `model.name` is updated only if it was read from the recipe saved in the run folder, as in `shardfit train RUN`.
    """
    setting = recipe.written.get("model.name")
    if not setting or str(setting.folder) != recipe.output.dir:
        return recipe
    record = read_result_record(RunFolder(setting.folder).start.result)
    if not record or not record.base.is_local:
        return recipe
    return with_values(recipe, recorded_base(record.base, setting.folder / "model", "this run"), "the run")


def _agrees_with_the_user(stored: dict[str, Any], asked: Recipe, recipe: Recipe) -> bool:
    """Return whether an existing run matches the user's recipe in its model and in every key that the user set.

    `stored` holds the existing run's settings. `asked` is the recipe as the user wrote it, and `recipe` is that recipe
    with its omitted settings filled in.
    """
    differing = differences(stored, decisive_settings(recipe), recipe).keys() - {"model.adapter", "model.rope_scaling"}
    if str(stored.get("objective.teacher")).startswith(f"{asked.objective.teacher}@"):
        differing.discard("objective.teacher")  # It is the same teacher, which has a newer commit on the Hub.
    return not differing & {"model.name", *asked.written}


def _has_same_data(stored: dict[str, Any], recipe: Recipe) -> bool:
    """Return whether `recipe`'s data has the same examples that an existing run was trained on.

    `stored` holds that run's settings, including hashes of its data. Comparing recipes is not enough, because the
    content of a data file can change between two runs of the same recipe.
    """
    with silenced():  # Hide the warnings about the data. The job reads the data again later, and prints them then.
        surveys = [survey_of(reader, _ANY_VOCABULARY) for reader in readers_of(recipe)]
    now = decisive_settings(recipe) | data_settings(surveys)
    return not differences(stored, now, recipe).keys() & now.keys()
