"""The training objectives, which compute a loss from the log-probabilities of a micro-batch's target tokens."""

from launcher.objectives.base import Objective
from launcher.objectives.distillation import Distillation
from launcher.objectives.feedback import KahnemanTversky
from launcher.objectives.policy_gradient import PolicyGradient
from launcher.objectives.preference import DirectPreference, OddsRatioPreference, SimplePreference
from launcher.objectives.supervised import SupervisedFineTuning
from launcher.recipe.schema import Recipe

# The class for each value of the recipe's `objective.name`. Under the same names, `recipe/objectives.py` lists what
# each objective needs, such as preference pairs or a reference model.
LOSSES: dict[str, type[Objective]] = {
    "sft": SupervisedFineTuning,
    "dpo": DirectPreference,
    "kto": KahnemanTversky,
    "simpo": SimplePreference,
    "orpo": OddsRatioPreference,
    "distill": Distillation,
    "grpo": PolicyGradient,
}


def objective_of(recipe: Recipe) -> Objective:
    return LOSSES[recipe.objective.name](recipe.objective)
