"""Building the recipe for `shardfit evaluate` from the recipe of the run that is evaluated.

The training data is replaced by the evaluation data, and settings that only training needs are reset.
"""

from collections.abc import Callable

from launcher.data.first_rows import check_first_rows
from launcher.errors import BadInput
from launcher.recipe.compose import amended
from launcher.recipe.layers import Override, override_key
from launcher.recipe.schema import SOURCE_KEYS, Recipe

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


def evaluation_recipe(load: Callable[[list[Override]], Recipe], overrides: list[Override], must_exist: bool) -> Recipe:
    """Load a run's recipe, and adjust it for evaluation.

    `load` returns the run's recipe with a list of overrides applied. If the user's `overrides` name a data set, all of
    that data is evaluated. Otherwise the run's held-out examples are evaluated.
    """
    names_data = any(override_key(override) in SOURCE_KEYS for override in overrides)
    common = [*_NOT_TRAINING, *(_OF_THE_RUNS_DATA if names_data else ())]
    recipe = load([*common, *overrides])
    if not (names_data or recipe.data.eval_path or recipe.data.eval_fraction):
        raise BadInput("no held-out data is known for this model. Add data.path=<examples that it was not trained on>.")
    try:
        check_first_rows(without_training_data(recipe), must_exist)
    except BadInput:
        if not names_data:
            raise
        # The run's recipe may name columns that the user's evaluation data does not have. Try again with the default
        # column names.
        recipe = load([*common, *_OF_ITS_COLUMNS, *overrides])
        check_first_rows(without_training_data(recipe), must_exist)
    # Drop the DeepSpeed config file. Its optimizer and batch sizes are meant for training, and would be reported as
    # conflicting with the evaluation's settings.
    return amended(recipe, ["~strategy.config"]) if recipe.strategy.config else recipe


def without_training_data(recipe: Recipe) -> Recipe:
    """Return the recipe with `data.path` replaced by `data.eval_path`, if `data.eval_path` is set.

    This avoids reading the training data, which may be large or may no longer exist.
    """
    if not recipe.data.eval_path:
        return recipe
    data = recipe.data.model_copy(update={"path": recipe.data.eval_path, "eval_path": None, "limit": None})
    return recipe.model_copy(update={"data": data})
