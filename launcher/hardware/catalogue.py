"""Known cards, for planning without them."""

import re
from dataclasses import dataclass

from launcher.hardware.devices import Speed


@dataclass(frozen=True)
class Card:
    """A known card. Memory is the least that PyTorch has been seen to report; speeds are dense peaks, rounded."""

    capability: tuple[int, int]
    gibibytes: float
    half_teraflops: float
    single_teraflops: float
    gigabytes_per_second: float
    has_nvlink: bool = False

    @property
    def speed(self) -> Speed:
        return Speed(self.half_teraflops * 1e12, self.single_teraflops * 1e12, self.gigabytes_per_second * 1e9)


CARDS = {
    "T4": Card((7, 5), 14.56, 65, 8, 320),
    "V100-16GB": Card((7, 0), 15.75, 125, 16, 900, True),
    "V100-32GB": Card((7, 0), 31.74, 125, 16, 900, True),
    "RTX3090": Card((8, 6), 23.68, 71, 36, 940),
    "RTX4090": Card((8, 9), 23.51, 165, 83, 1010),
    "RTX5090": Card((12, 0), 31.34, 210, 105, 1790),
    "A10G": Card((8, 6), 22.05, 70, 35, 600),
    "L4": Card((8, 9), 22.03, 120, 30, 300),
    "L40S": Card((8, 9), 44.39, 360, 92, 860),
    "A6000": Card((8, 6), 47.53, 155, 39, 770),
    "A100-40GB": Card((8, 0), 39.49, 312, 20, 1560, True),
    "A100-80GB": Card((8, 0), 79.15, 312, 20, 2040, True),
    "H100": Card((9, 0), 79.17, 990, 67, 3350, True),
    "H200": Card((9, 0), 139.80, 990, 67, 4800, True),
    "B200": Card((10, 0), 178.35, 2250, 75, 8000, True),
}
# For a card that is given only by its size.
UNNAMED = Card((8, 0), 0, 150, 30, 900)
CPU_RANK = Speed(1.2e11, 1.2e11, 1e10)


def squeezed(name: str) -> str:
    return re.sub(r"[\s_-]|NVIDIA|GEFORCE|TESLA|SXM\d?|PCIE", "", name.upper())


def speed_of(name: str, capability: tuple[int, int]) -> Speed:
    """Give a live card's speed: by its name, or else that of the slowest known card of the nearest generation."""
    words = set(re.split(r"[\s-]+", name.upper().replace("RTX ", "RTX").replace("RTXA", "A")))
    named = [card for known, card in CARDS.items() if known.partition("-")[0] in words]

    def distance(card: Card) -> tuple[int, int, float]:
        return abs(card.capability[0] - capability[0]), abs(card.capability[1] - capability[1]), card.half_teraflops

    return min(named or CARDS.values(), key=distance).speed
