"""95% confidence intervals for a mean score, and for the mean difference between two models on the same questions."""

import math
import statistics
from collections.abc import Callable, Sequence

Interval = tuple[float, float]

# The chance that the true value is below an interval, and also the chance that it is above.
_TAIL = 0.025
_Z = statistics.NormalDist().inv_cdf(1 - _TAIL)
# With more degrees of freedom than this, Student's t changes by about 0.1%.
_MOST_DEGREES = 1000
# How many subsets the permutation test draws, if there are more.
_DRAWS = 4000
_DRAWS_AT_ONCE = 250


def interval_of_mean(values: Sequence[float]) -> Interval | None:
    """Return Wilson's interval if every value is 0 or 1, and otherwise Student's, which needs two values."""
    count = len(values)
    if count and _are_binary(values):
        return _wilson(sum(values) / count, count)
    if count < 2:
        return None
    mean = statistics.fmean(values)
    margin = _student_quantile(min(count - 1, _MOST_DEGREES)) * statistics.stdev(values) / math.sqrt(count)
    return mean - margin, mean + margin


def interval_of_difference(values: Sequence[float], baseline: Sequence[float]) -> Interval | None:
    """Return an interval for the mean of `values[i] - baseline[i]`, or None if there are too few values to give one.

    If two models are equally good, the interval is wholly above 0 at most 2.5% of the time, however few the questions.
    """
    differences = [value - other for value, other in zip(values, baseline, strict=True)]
    if not differences:
        return None
    if _are_binary(values) and _are_binary(baseline):
        wins = differences.count(1)
        losses = differences.count(-1)
        return _tango_lower(wins, losses, len(values)), -_tango_lower(losses, wins, len(values))
    return _from_subset_means(differences)


def _are_binary(values: Sequence[float]) -> bool:
    return all(value in (0, 1) for value in values)


def _wilson(share: float, count: int) -> Interval:
    weight = _Z**2 / count
    centre = (share + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return 0.0 if share == 0 else centre - margin, 1.0 if share == 1 else centre + margin


def _student_quantile(degrees: int) -> float:
    """Return the t for which Student's distribution has 95% of its mass between -t and t.

    With t = sqrt(degrees) * tan(angle), the density of the angle is proportional to cos(angle) ** (degrees - 1).
    Integration by parts reduces that power by 2 at a time, down to 0 or 1.
    """

    def mass_within(angle: float) -> float:
        is_odd = degrees % 2
        mass = 2 * angle / math.pi if is_odd else math.sin(angle)
        term = math.sin(angle) * (2 / math.pi * math.cos(angle) if is_odd else math.cos(angle) ** 2 / 2)
        for power in range(2 if is_odd else 3, degrees, 2):
            mass += term
            term *= math.cos(angle) ** 2 * power / (power + 1)
        return mass

    angle = _boundary(lambda angle: mass_within(angle) < 1 - 2 * _TAIL, 0, math.pi / 2)
    return math.sqrt(degrees) * math.tan(angle)


def _tango_lower(wins: int, losses: int, count: int) -> float:
    """Return the lower end of Tango's score interval for paired 0/1 values, with a continuity correction.

    Only the questions that one model gets right and the other wrong tell the two apart. A supposed difference is too
    low if `wins - losses` is more than `_Z` standard deviations above what that difference predicts. The deviation
    comes from the likeliest chance of a loss, given the supposed difference. At a difference of 0 this is McNemar's
    test, and the correction keeps it from claiming more than the exact sign test does.
    """

    def is_too_low(difference: float) -> bool:
        # The likeliest chance of a loss is the positive root of 2 * count * x**2 + linear * x + constant.
        linear = (2 * count - wins + losses) * difference - wins - losses
        constant = -losses * difference * (1 - difference)
        loss_chance = (math.sqrt(max(0, linear**2 - 8 * count * constant)) - linear) / (4 * count)
        variance = count * (2 * loss_chance + difference * (1 - difference))
        return wins - losses - count * difference - 1 > _Z * math.sqrt(max(0, variance))

    return _boundary(is_too_low, -1, (wins - losses) / count)


def _from_subset_means(differences: Sequence[float]) -> Interval | None:
    """Return the differences that a sign-flip permutation test does not reject.

    If two models are equally good, each question's difference is as likely to have the other sign. Flipping the signs
    of a subset lowers the total exactly if the subset's mean is positive. So the test's interval runs between two
    quantiles of the means of random subsets (Hartigan, 1969). Unlike Student's, it does not trust a few differences
    that happen to be alike. It needs six questions, because five all have one sign once in 32 times.
    """
    import numpy as np

    count = len(differences)
    generator = np.random.default_rng(0)
    means: list[float] = []
    draws = min(2**count, _DRAWS)
    # The first draw is the empty subset, which stands for the differences as they are.
    for first in range(1, draws, _DRAWS_AT_ONCE):
        numbers = np.arange(first, min(first + _DRAWS_AT_ONCE, draws))
        if draws == 2**count:
            subsets = (numbers[:, None] >> np.arange(count) & 1).astype(bool)  # [subsets, questions]
        else:
            subsets = generator.integers(0, 2, (len(numbers), count), dtype=bool)
        subsets = subsets[subsets.any(axis=1)]
        means += (subsets @ np.array(differences, dtype=float) / subsets.sum(axis=1)).tolist()
    means.sort()
    # An empty subset has no mean, so it counts as lying beyond both ends.
    outside = int(_TAIL * draws) - (draws - len(means))
    return (means[outside], means[-1 - outside]) if outside >= 0 else None


def _boundary(is_below: Callable[[float], bool], low: float, high: float) -> float:
    """Find by bisection the point between `low` and `high` at which `is_below` turns false."""
    for _ in range(50):
        middle = (low + high) / 2
        if is_below(middle):
            low = middle
        else:
            high = middle
    return float(low)
