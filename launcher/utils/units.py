"""Formatting sizes, counts and durations for messages."""

import itertools
import math


def format_bytes(count: float) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20)):
        if count >= size:
            return f"{count / size:,.{0 if count >= 100 * size else 1}f} {unit}"
    return f"{count / 1024:.0f} KiB"


def format_seconds(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.{0 if seconds >= 10 * size else 1}f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def format_estimate(value: float) -> str:
    """Format a rough figure with three significant digits and no exponent, as in "17,300", "4.25" or "0.0312"."""
    if value == 0:
        return "0"
    decimals = 2 - math.floor(math.log10(float(f"{value:.3g}")))
    return f"{round(value, decimals):,.{max(0, decimals)}f}"


def format_cost(cost: float) -> str:
    """Format an amount of money, without a currency, as in "1,250", "12.50" or "0.00312"."""
    return f"{cost:,.2f}" if 0.1 <= cost < 100 else format_estimate(cost)


def counted(count: int, noun: str) -> str:
    """Format a count with its noun in the singular or plural, as in "1 step" or "2 batches"."""
    if count == 1:
        return f"{count:,} {noun}"
    ending = "es" if noun.endswith(("ch", "s")) else "s"
    return f"{count:,} {noun}{ending}"


def number_ranges(numbers: list[int]) -> str:
    """Format a list of numbers with consecutive ones shortened: [0, 2, 3, 4] becomes "0, 2 to 4"."""
    parts = []
    # Group the consecutive numbers. Within such a group, a number minus its index in the list is constant.
    for _, group in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        consecutive = [number for _, number in group]
        if len(consecutive) > 2:
            parts.append(f"{consecutive[0]} to {consecutive[-1]}")
        else:
            parts += map(str, consecutive)
    return ", ".join(parts)
