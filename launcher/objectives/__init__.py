"""What is minimised: the log-probabilities of a micro-batch's targets go in, and a loss comes out."""

from launcher.objectives.base import Objective
from launcher.objectives.supervised import SupervisedFineTuning
from launcher.recipe.schema import Recipe


def objective_of(recipe: Recipe) -> Objective:
    return SupervisedFineTuning()
