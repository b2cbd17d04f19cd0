"""Expanding a `--multirun` sweep, written in Hydra's syntax, into one recipe for each combination of values."""

import itertools
from collections.abc import Sequence
from contextlib import suppress

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from launcher.errors import BadInput
from launcher.recipe.compose import compose_recipe
from launcher.recipe.finding import group_options
from launcher.recipe.layers import GROUPS, Setting
from launcher.recipe.schema import STRING_KEYS, Recipe

MAX_RUNS = 1000


def sweep(name: str, settings: Sequence[Setting], overrides: Sequence[str]) -> list[Recipe]:
    """Return one recipe for each combination of the values that `overrides` sweep over. The last key varies fastest.

    Each recipe's `variant` holds the overrides that distinguish it from the others.
    """
    choices = [_choices(override) for override in overrides]
    combinations = list(itertools.islice(itertools.product(*choices), MAX_RUNS + 1))
    if len(combinations) > MAX_RUNS:
        raise BadInput(f"the sweep has more than the limit of {MAX_RUNS:,} runs.")
    swept = [at for at, values in enumerate(choices) if len(values) > 1]
    variants = [tuple(combination[at] for at in swept) for combination in combinations]
    return [
        compose_recipe(name, settings, combination).model_copy(update={"variant": variant})
        for combination, variant in zip(combinations, variants, strict=True)
    ]


def _choices(text: str) -> list[str]:
    """Expand an override such as `optimizer.lr=1e-4,2e-4` into one override for each value."""
    key, _, raw = text.partition("=")
    if key.lstrip("+") == "data.system_prompt" and not raw.startswith(("choice(", "'", '"')):
        return [text]  # Commas in a system prompt are punctuation, and do not separate the values of a sweep.
    if key.lstrip("+") in STRING_KEYS and not any(mark in raw for mark in "[{'\"") and not raw.startswith("choice("):
        return [f"{key}={part}" for part in dict.fromkeys(raw.split(","))]
    try:
        override = OverridesParser.create().parse_override(f"key={raw}")
    except HydraException:
        # Hydra cannot parse the value, so it is not a sweep. Return the override unchanged. When the recipe is
        # composed, the value is either accepted as plain text or reported as an error.
        return [text]
    if not override.is_sweep_override():
        return [text]
    if override.is_interval_sweep() or (hasattr(override.value(), "filter") and key not in GROUPS):
        raise BadInput(f"{text!r} has no list of values. Write them out, or use range(start,stop,step).")
    if hasattr(override.value(), "filter"):
        values = override.value().filter([option for option in group_options(key) if option != "auto"])  # type: ignore[union-attr]
    else:
        values = []
        # An invalid sweep, such as a range with a step of 0, leaves `values` empty, which is reported below.
        with suppress(ValueError, TypeError):
            values = list(itertools.islice(override.sweep_string_iterator(), MAX_RUNS + 1))
    if not values:
        raise BadInput(f"{text!r} gives no value.")
    return [f"{key}={value}" for value in dict.fromkeys(values)]
