"""How task metrics are named in a recipe, on the command line and from Python. Nothing here runs a metric's code."""

import functools
from collections.abc import Callable
from typing import Any

from launcher.errors import BadInput, did_you_mean
from launcher.recipe.values import as_list

BUILT_IN_METRICS = ("exact_match", "contains", "number", "json", "tool_call")
# The name under which the weighted sum of the metrics in `objective.reward` is reported.
REWARD = "reward"

# A built-in metric's name, a function in a file as `file.py:function`, or a Python callable.
MetricSpec = str | Callable[..., Any]


def is_code(spec: MetricSpec) -> bool:
    """Return whether using the metric runs the user's code."""
    return not isinstance(spec, str) or ":" in spec


def file_and_function(spec: str) -> tuple[str, str]:
    """Split `file.py:function` into its two parts."""
    file, _, function = spec.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise BadInput(f"the metric {spec!r} should name a Python file and a function in it, as in rewards.py:score.")
    return file, function


def reward_weights(value: Any) -> Any:
    """Turn `objective.reward` into a mapping from metric to weight. A metric that is given alone has a weight of 1."""
    specs = [] if value is None else as_list(value)
    if isinstance(specs, list) and all(isinstance(spec, str) for spec in specs):
        return {spec: specs.count(spec) for spec in specs}
    return value


def without_folder(spec: str) -> str:
    """Shorten `/home/me/rewards.py:score` to `rewards.py:score`."""
    return spec.rpartition("/")[2]


def metric_name(spec: MetricSpec) -> str:
    """Return the name under which a metric is reported. Raises BadInput if `spec` cannot be a metric."""
    if callable(spec):
        while isinstance(spec, functools.partial):
            spec = spec.func
        return getattr(spec, "__name__", type(spec).__name__)
    if not isinstance(spec, str):
        raise BadInput(f"a metric should be a name or a function, not {spec!r:.40}.")
    if is_code(spec):
        return file_and_function(spec)[1]
    if spec.endswith(".py"):
        raise BadInput(f"the metric {spec} needs the name of a function in that file, as in {spec}:score.")
    if spec not in BUILT_IN_METRICS:
        advice = did_you_mean(spec, BUILT_IN_METRICS)
        raise BadInput(f"there is no metric {spec!r}. {advice} For your own, write file.py:function.")
    return spec
