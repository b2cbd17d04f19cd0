"""Applying `data.image_tokens`, the most image tokens that one image may cost, to any model's processor.

Each family limits an image by a setting of its own: an area, a longest side, a number of tiles or a number of tokens.
We lower whichever of these the image processor has, and measure the effect by running the processor on large images.
The limit then lives in the processor's own settings, so a trained model applies it wherever it is served.
"""

import bisect
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from launcher.data.images.processor import Processor
from launcher.errors import BadInput

Settings = dict[str, Any]

# The widths and heights of the images that the cost is measured on. A square image usually costs the most, but a
# processor that cuts images into tiles may use more tiles for an oblong image. Rounding differs by size too.
_LARGE_IMAGES = ((2048, 2048), (1800, 1800), (2400, 1600), (1920, 1080), (3072, 768), (400, 2400), (2000, 300))
# A small budget, used to measure how many tokens a processor makes of a given area.
_TRIAL_BUDGET = 16
# The settings that limit the number of tiles or patches of an image, in the order in which they are lowered.
_COUNTS = ("max_patches", "max_tiles", "max_num_patches", "max_image_tokens")
# No processor accepts a `max_soft_tokens` above this.
_MOST_SOFT_TOKENS = 4096


def limit_image_tokens(processor: Processor, budget: int) -> None:
    """Set the processor's limit on tokens per image as close to `budget` as possible, without exceeding it."""
    settings = processor.settings
    cost = _cost(processor, _limited(processor, settings, budget))
    if cost > budget and settings.get("do_image_splitting"):  # Even the fewest tiles cost too much.
        cost = _cost(processor, _limited(processor, settings | {"do_image_splitting": False}, budget))
    if cost > budget:
        least = f"An image costs it at least {cost:,}. Use that, or" if math.isfinite(cost) else "Use a larger one, or"
        raise BadInput(
            f"data.image_tokens={budget} is too low for this model's processor. {least} data.image_tokens=auto."
        )
    processor.budget = budget


def _limited(processor: Processor, settings: Settings, budget: int) -> Settings:
    """Return `settings`, changed so that an image takes at most `budget` tokens, or else as few as possible."""
    size = settings.get("size") or {}
    if "max_soft_tokens" in settings:
        return _with_soft_tokens(processor, settings, budget)
    if {"shortest_edge", "longest_edge"} <= size.keys() and {"patch_size", "merge_size"} <= settings.keys():
        # GLM-4V's processor counts an image as two frames of video, so a given area buys half as many tokens.
        trial = _with_area(settings, _TRIAL_BUDGET)
        frames = 1 if trial is settings else round(_TRIAL_BUDGET / _cost(processor, trial)) or 1
        return _lowered(processor, partial(_with_area, settings), budget * frames, budget)
    for name in _COUNTS:
        if isinstance(settings.get(name), int):
            settings = _lowered(processor, partial(_with, settings, name), settings[name], budget)
    if size.keys() == {"longest_edge"}:
        settings = _lowered(processor, partial(_with_longest_side, settings), size["longest_edge"], budget)
    return settings


def _cost(processor: Processor, settings: Settings) -> float:
    """Give the processor these settings, and return the most image tokens that it then makes of a large image."""
    try:
        processor.use_settings(settings)
        return max(processor.expansion(*size).image_tokens for size in _LARGE_IMAGES)
    except ValueError:
        return math.inf


def _lowered(processor: Processor, with_value: Callable[[int], Settings], value: int, budget: int) -> Settings:
    """Lower one setting from `value` until an image fits in `budget`, or to 1 if no value is low enough.

    `with_value(number)` returns the processor's settings with that one setting changed to `number`.
    """

    def is_over(candidate: int) -> bool:
        # `_cost` returns infinity if `candidate` is so low that the processor fails. Return False for such a value, so
        # that the binary search goes on to higher values.
        return budget < _cost(processor, with_value(candidate)) < math.inf

    if not is_over(value):
        return with_value(value)
    return with_value(max(1, bisect.bisect(range(1, value), False, key=is_over)))


def _with(settings: Settings, name: str, value: Any) -> Settings:
    return settings | {name: value}


def _with_longest_side(settings: Settings, pixels: int) -> Settings:
    return settings | {"size": {"longest_edge": pixels}}


def _with_area(settings: Settings, budget: int) -> Settings:
    """Limit a processor, such as Qwen's, in which `shortest_edge` and `longest_edge` are really areas in pixels."""
    size = settings["size"]
    largest = budget * (settings["patch_size"] * settings["merge_size"]) ** 2
    if largest >= size["longest_edge"]:
        return settings
    # The processor enlarges a small image to the minimum area, and rounds its sides up. Keep the minimum at or below a
    # quarter of the maximum, so that the rounded image does not exceed the maximum.
    smallest = min(size["shortest_edge"], max(1, largest // 4))
    older_names = {"min_pixels": smallest, "max_pixels": largest}
    older_names = {name: area for name, area in older_names.items() if name in settings}
    return settings | {"size": {"shortest_edge": smallest, "longest_edge": largest}} | older_names


def _with_soft_tokens(processor: Processor, settings: Settings, budget: int) -> Settings:
    """Set `max_soft_tokens`, as in Gemma 4, to the largest value within `budget` that the processor accepts.

    That setting is itself a number of image tokens, so it may be raised as well as lowered. If the processor accepts no
    value within `budget`, the smallest value that it does accept is used.
    """
    within = range(min(budget, _MOST_SOFT_TOKENS), 0, -1)
    for tokens in (*within, *range(budget + 1, settings["max_soft_tokens"])):
        with suppress(ValueError):
            processor.use_settings(settings | {"max_soft_tokens": tokens})
            processor.expansion(64, 64)
            return settings | {"max_soft_tokens": tokens}
    return settings
