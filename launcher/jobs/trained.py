"""The model of a checkpoint, as `export`, `generate` and `evaluate` open it."""

from collections.abc import Callable
from pathlib import Path

from launcher.model.source import ModelSource
from launcher.model.spec import ModelSpec
from launcher.recipe.saved import decisive_settings
from launcher.recipe.schema import Recipe
from launcher.runs.checkpoints.store import Checkpoint
from launcher.runs.folder import check_same_settings


def trained_spec(
    run: Path, checkpoint: Checkpoint, recipe: Recipe, trust: bool, must_match: Callable[[str], bool] = bool
) -> ModelSpec:
    """Open the model that `recipe` names. The settings that `must_match` have to be those that it was trained with."""
    manifest, source = checkpoint.manifest, ModelSource.open(recipe.model.name, recipe.model.revision, trust)
    # The data and the reference are no part of the result, and may be gone.
    trained, now = (
        {
            key: value
            for key, value in settings.items()
            if must_match(key) and not key.endswith(" content") and key != "objective.reference"
        }
        for settings in (manifest.settings, decisive_settings(recipe, source.repository.revision))
    )
    check_same_settings(run, trained, now, "Name the model that it was trained from, with model.name=.")
    return ModelSpec.of(recipe, source).with_defaults(manifest.defaults, recipe).as_trained(manifest.shapes, recipe)


def describes_the_model(key: str) -> bool:
    return key.startswith(("model.", "method."))
