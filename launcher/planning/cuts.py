"""Choosing where a pipeline is cut into stages."""

import bisect
import itertools
from collections.abc import Callable
from functools import cache


def even_cuts(layers: int, stages: int, last_cut: int | None) -> tuple[int, ...]:
    """Cut into equal stages, or if none may begin after `last_cut`, as nearly so as that allows."""
    starts = [stage * layers // stages for stage in range(stages)]
    if last_cut is not None and starts[-1] > last_cut:
        starts = [stage * last_cut // (stages - 1) for stage in range(stages)]
    return (*starts, layers)


def fill(
    layers: int, stages: int, allows: Callable[[int, range], bool], last_cut: int | None = None
) -> tuple[int, ...] | None:
    """Find cuts that give each stage at least a layer and no more than it `allows`, if there are any."""
    cuts = [0]
    for stage in range(stages):
        start, most = cuts[-1], layers - (stages - 1 - stage)
        if last_cut is not None and stage < stages - 1:
            most = min(most, last_cut - (stages - 2 - stage))
        stops = range(most if stage == stages - 1 else start + 1, most + 1)
        allowed = bisect.bisect(stops, False, key=lambda stop: not allows(stage, range(start, stop)))
        if not allowed:
            return None
        cuts.append(stops[allowed - 1])
    return tuple(cuts)


def balance(cuts: tuple[int, ...], cost: Callable[[int, range], float], last_cut: int | None = None) -> tuple[int, ...]:
    """Improve on `cuts` until the costliest stage is as cheap as it can be. `cost` rises with more layers."""
    cost = cache(cost)

    def highest(cuts: tuple[int, ...]) -> float:
        return max(cost(stage, range(*ends)) for stage, ends in enumerate(itertools.pairwise(cuts)))

    unreachable = 0.0
    while unreachable < 0.995 * highest(cuts):
        limit = (unreachable + highest(cuts)) / 2
        if better := fill(cuts[-1], len(cuts) - 1, lambda stage, layers: cost(stage, layers) <= limit, last_cut):  # noqa: B023
            cuts = better
        else:
            unreachable = limit
    return cuts
