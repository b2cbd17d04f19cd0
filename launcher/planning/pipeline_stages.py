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
    stage_boundaries = [0]
    for stage in range(stages):
        start, most = stage_boundaries[-1], layers - (stages - 1 - stage)
        if last_cut is not None and stage < stages - 1:
            most = min(most, last_cut - (stages - 2 - stage))
        stops = range(most if stage == stages - 1 else start + 1, most + 1)
        allowed = bisect.bisect(stops, False, key=lambda stop: not allows(stage, range(start, stop)))
        if not allowed:
            return None
        stage_boundaries.append(stops[allowed - 1])
    return tuple(stage_boundaries)


def balance(
    stage_boundaries: tuple[int, ...], cost: Callable[[int, range], float], last_cut: int | None = None
) -> tuple[int, ...]:
    """Move the boundaries until the costliest stage is as cheap as it can be. `cost` rises with more layers."""
    cost = cache(cost)

    def highest(stage_boundaries: tuple[int, ...]) -> float:
        return max(cost(stage, range(*ends)) for stage, ends in enumerate(itertools.pairwise(stage_boundaries)))

    unreachable = 0.0
    while unreachable < 0.995 * highest(stage_boundaries):
        limit = (unreachable + highest(stage_boundaries)) / 2
        if better := fill(
            stage_boundaries[-1],
            len(stage_boundaries) - 1,
            lambda stage, layers: cost(stage, layers) <= limit,  # noqa: B023
            last_cut,
        ):
            stage_boundaries = better
        else:
            unreachable = limit
    return stage_boundaries
