"""The geometry of a line chart, for report.html to draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

WIDTH, HEIGHT = 520, 250
LEFT, RIGHT, TOP, BOTTOM = 56, 506, 12, 214
_MOST_POINTS = 300
Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    """One line of a chart. `run` is the index of the training run that the line belongs to.

    `style` holds CSS classes: line, dots or dashes, and `marked` to draw a ring at each point of a line.
    """

    run: int
    label: str
    style: str
    points: Sequence[Point]


@dataclass(frozen=True)
class Mark:
    """A point or an axis tick in the chart's pixel coordinates, with its label."""

    x: float
    y: float
    text: str


class Chart:
    def __init__(self, title: str, caption: str, series: list[Series], from_zero: bool) -> None:
        self.title = title
        self.caption = caption
        self.series = [line for line in series if line.points]
        self._thinned = {id(line): _thinned(line.points) for line in self.series}
        points = [point for thinned in self._thinned.values() for point in thinned]
        xs = [x for x, _ in points] or [0]
        ys = [y for _, y in points] or [0]
        self._x_ticks = _ticks(0, max(xs), least_gap=1)
        self._y_ticks = _ticks(0 if from_zero else min(ys), max(ys))

    def marks(self, series: Series) -> list[Mark]:
        points = self._thinned[id(series)]
        return [Mark(self._x(x), self._y(y), f"{series.label}, step {x:,.0f}: {y:,.5g}") for x, y in points]

    def x_ticks(self) -> list[Mark]:
        return [Mark(self._x(tick), BOTTOM, _short(tick)) for tick in self._x_ticks]

    def y_ticks(self) -> list[Mark]:
        return [Mark(LEFT, self._y(tick), _short(tick)) for tick in self._y_ticks]

    def _x(self, value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * _share(value, self._x_ticks), 1)

    def _y(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * _share(value, self._y_ticks), 1)


def _share(value: float, ticks: list[float]) -> float:
    return (value - ticks[0]) / (ticks[-1] - ticks[0])


def _thinned(points: Sequence[Point]) -> list[Point]:
    """Reduce a series to at most `_MOST_POINTS` points by averaging neighbours.

    Otherwise a long run would make the HTML page large, and its noisy curve would be drawn as a solid band.
    """
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def _ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Return evenly spaced round numbers that enclose the range, for an axis's ticks."""
    span = max(high - low, abs(high) * 1e-3) or 1
    power = 10.0 ** math.floor(math.log10(span / 5))
    gap = max(least_gap, next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= span))
    first = math.floor(low / gap + 1e-9)
    return [number * gap for number in range(first, max(first + 1, math.ceil(high / gap - 1e-9)) + 1)]


def _short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= 10 * size or (suffix == "M" and abs(value) >= size):
            return f"{value / size:.4g}{suffix}"
    return f"{value:.1e}".replace(".0e", "e").replace("e-0", "e-") if 0 < abs(value) < 0.01 else f"{value:,.5g}"
