"""What is minimised: the log-probabilities of a micro-batch's targets go in, and a loss comes out."""

from launcher.objectives.base import Objective
from launcher.objectives.preference import DirectPreference, OddsRatioPreference, SimplePreference
from launcher.objectives.supervised import SupervisedFineTuning
from launcher.recipe.schema import Recipe


def objective_of(recipe: Recipe) -> Objective:
    settings = recipe.objective
    if settings.name == "dpo":
        return DirectPreference(settings.beta, settings.loss, settings.label_smoothing, settings.sft_weight)
    if settings.name == "simpo":
        return SimplePreference(settings.beta, settings.margin)
    return OddsRatioPreference(settings.beta) if settings.name == "orpo" else SupervisedFineTuning()
