"""Choosing where a pipeline's stages begin.

Stage boundaries are the first layer of each stage, followed by the number of layers. Where a model's last layers have
to stay together, `last_boundary` is the last layer at which a stage may begin.
"""

import bisect
import itertools
from collections.abc import Callable
from functools import cache


def even_boundaries(layers: int, stages: int, last_boundary: int | None) -> tuple[int, ...]:
    """Divide the layers into stages that are as equal in number as `last_boundary` allows."""
    starts = [stage * layers // stages for stage in range(stages)]
    if last_boundary is not None and starts[-1] > last_boundary:
        starts = [stage * last_boundary // (stages - 1) for stage in range(stages)]
    return (*starts, layers)


def fill(
    layers: int, stages: int, allows: Callable[[int, range], bool], last_boundary: int | None = None
) -> tuple[int, ...] | None:
    """Give each stage in turn as many layers as `allows(stage, layers)` accepts, leaving one for each later stage.

    Returns the stage boundaries, or None if the layers cannot all be placed.
    """
    boundaries = [0]
    for stage in range(stages):
        start = boundaries[-1]
        later_stages = stages - 1 - stage
        furthest = layers - later_stages
        if last_boundary is not None and later_stages:
            furthest = min(furthest, last_boundary - (later_stages - 1))
        nearest = start + 1 if later_stages else furthest  # The last stage has to take all remaining layers.
        stops = range(nearest, furthest + 1)
        allowed_count = bisect.bisect(stops, False, key=lambda stop: not allows(stage, range(start, stop)))
        if not allowed_count:
            return None
        boundaries.append(stops[allowed_count - 1])
    return tuple(boundaries)


def balance(
    boundaries: tuple[int, ...], cost: Callable[[int, range], float], last_boundary: int | None = None
) -> tuple[int, ...]:
    """Move stage boundaries to minimise the highest `cost(stage, layers)`, which must rise with more layers.

    This bisects on a limit for every stage's cost, to within 0.5%, and asks `fill` whether the layers fit under it.
    """
    cost = cache(cost)
    layers = boundaries[-1]
    stages = len(boundaries) - 1

    def highest_cost(boundaries: tuple[int, ...]) -> float:
        return max(cost(stage, range(*ends)) for stage, ends in enumerate(itertools.pairwise(boundaries)))

    def within(limit: float) -> tuple[int, ...] | None:
        return fill(layers, stages, lambda stage, held: cost(stage, held) <= limit, last_boundary)

    unreachable = 0.0
    while unreachable < 0.995 * highest_cost(boundaries):
        limit = (unreachable + highest_cost(boundaries)) / 2
        if better := within(limit):
            boundaries = better
        else:
            unreachable = limit
    return boundaries
