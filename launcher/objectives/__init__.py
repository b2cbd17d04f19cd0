"""What is minimised: the log-probabilities of a micro-batch's targets go in, and a loss comes out."""

from launcher.objectives.base import Objective
from launcher.objectives.preference import DirectPreference, OddsRatioPreference, SimplePreference
from launcher.objectives.supervised import SupervisedFineTuning
from launcher.recipe.schema import Recipe

# By the same names as the table of their needs, in `recipe/objectives.py`.
LOSSES: dict[str, type[Objective]] = {
    "sft": SupervisedFineTuning,
    "dpo": DirectPreference,
    "simpo": SimplePreference,
    "orpo": OddsRatioPreference,
}


def objective_of(recipe: Recipe) -> Objective:
    return LOSSES[recipe.objective.name](recipe.objective)
