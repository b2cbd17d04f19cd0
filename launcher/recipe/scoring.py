"""How a run scores its steps. run.json and each checkpoint record this, so that only like scores are compared."""

import hashlib
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from launcher.recipe.metrics import REWARD, file_and_function, is_code, metric_name
from launcher.recipe.schema import Recipe
from launcher.utils.digests import file_digest


class Scoring(BaseModel):
    """The defaults describe a run that measures only its loss."""

    model_config = ConfigDict(frozen=True)

    # The name of the task metric that picks the best step, or None if the evaluation loss picks it.
    best_metric: str | None = None
    # Maps each task metric's name to a digest of its function's file, or to None for a built-in metric.
    metrics: dict[str, str | None] = {}
    max_new_tokens: int | None = None
    # Whether `best_metric` is the objective's own measure, which `train.best_by` did not have to name.
    is_implied: bool = False
    # A digest of GRPO's `objective.reward`, with the code of its functions.
    reward: str | None = None

    @classmethod
    def of(cls, recipe: Recipe) -> "Scoring":
        train = recipe.train
        reward = _reward_digest(recipe.objective.reward) if recipe.objective.reward else None
        metrics = {REWARD: reward} if recipe.measures_reward else {}
        metrics |= {metric_name(spec): _code_digest(spec) for spec in train.measured_metrics}
        max_new_tokens = train.max_new_tokens if metrics else None
        is_implied = recipe.measures_reward and not train.best_metric
        best_metric = REWARD if is_implied else train.best_metric
        return cls(
            best_metric=best_metric,
            metrics=metrics,
            max_new_tokens=max_new_tokens,
            is_implied=is_implied,
            reward=reward,
        )

    @property
    def best_by(self) -> str:
        return self.best_metric or "loss"


def _reward_digest(weights: dict[str, float]) -> str | None:
    parts = sorted((metric_name(spec), _code_digest(spec) or "", weight) for spec, weight in weights.items())
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _code_digest(spec: str) -> str | None:
    if is_code(spec):
        with suppress(OSError):  # An unreadable file is reported when the metric is loaded.
            return file_digest(Path(file_and_function(spec)[0]))[:16]
    return None
