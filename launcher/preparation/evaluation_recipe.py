"""The recipe of `shardfit evaluate`: the run's own, with other data and without what only training needs."""

from collections.abc import Callable

from launcher.data.first_rows import check_first_rows
from launcher.errors import BadInput
from launcher.recipe.compose import amended
from launcher.recipe.schema import SOURCE_KEYS, Recipe

# A leading ~ resets a key to its default. These keys matter only while training.
_NOT_TRAINING = ("~train.router_loss", "~train.compile", "~train.patience", "~output.keep_best")
# These describe the run's data, and so do not apply to data that the user names now.
_OF_THE_RUNS_DATA = ("~data.eval_path", "~data.eval_fraction", "~data.limit", "~data.split", "~data.subset")
_OF_ITS_COLUMNS = ("~data.columns", "~data.format")


def evaluation_recipe(load: Callable[[list[str]], Recipe], overrides: list[str], must_exist: bool) -> Recipe:
    """Load a run's recipe, set to evaluate the run's held-out examples, or all of the data that `overrides` name."""
    names_data = any(override.partition("=")[0].lstrip("+") in SOURCE_KEYS for override in overrides)
    common = [*_NOT_TRAINING, *(_OF_THE_RUNS_DATA if names_data else ())]
    recipe = load([*common, *overrides])
    if not (names_data or recipe.data.eval_path or recipe.data.eval_fraction):
        raise BadInput("no held-out data is known for this model. Add data.path=<examples that it was not trained on>.")
    try:
        check_first_rows(without_training_data(recipe), must_exist)
    except BadInput:
        if not names_data:
            raise
        # The new file lacks the columns that the run's recipe names, so look for the usual names.
        recipe = load([*common, *_OF_ITS_COLUMNS, *overrides])
        check_first_rows(without_training_data(recipe), must_exist)
    # A DeepSpeed file's optimizer and batch sizes are training's, and would be taken for conflicts.
    return amended(recipe, ["~strategy.config"]) if recipe.strategy.config else recipe


def without_training_data(recipe: Recipe) -> Recipe:
    """Put `data.eval_path` in place of `data.path`, so that the training data is not read. It may be large, or gone."""
    if not recipe.data.eval_path:
        return recipe
    data = recipe.data.model_copy(update={"path": recipe.data.eval_path, "eval_path": None, "limit": None})
    return recipe.model_copy(update={"data": data})
