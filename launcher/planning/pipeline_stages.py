"""Choosing where a pipeline's stages begin.

A tuple of stage boundaries has the index of each stage's first layer, followed by the total number of layers. In some
models, the final layers reuse results of earlier layers, such as their keys and values. The layers that produce those
results must be on the same stage as the layers that reuse them. For such a model, `last_boundary` is the index of the
last layer at which a stage may begin.
"""

import bisect
import itertools
from collections.abc import Callable
from functools import cache


def even_boundaries(layers: int, stages: int, last_boundary: int | None) -> tuple[int, ...]:
    """Return stage boundaries that give each stage nearly the same number of layers.

    No stage begins after layer `last_boundary`, if that is given.
    """
    starts = [stage * layers // stages for stage in range(stages)]
    if last_boundary is not None and starts[-1] > last_boundary:
        starts = [stage * last_boundary // (stages - 1) for stage in range(stages)]
    return (*starts, layers)


def fill(
    layers: int, stages: int, allows: Callable[[int, range], bool], last_boundary: int | None = None
) -> tuple[int, ...] | None:
    """Assign layers to pipeline stages greedily: each stage in turn takes as many layers as it is allowed.

    `allows(stage, layer_range)` says whether a stage may hold that range of layers. At least one layer is left for each
    later stage. Returns the stage boundaries, or None if some layers do not fit.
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
    """Move the pipeline's stage boundaries to minimise the highest `cost(stage, layers)` of any stage.

    `cost` must increase when a stage gets more layers. This function bisects, to within 0.5%, for the lowest cost limit
    under which `fill` can still place all layers.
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
