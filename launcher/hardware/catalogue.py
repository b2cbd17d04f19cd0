"""A catalogue of known GPUs, so that a job can be planned for hardware that is not present."""

import re
from dataclasses import dataclass, replace

from launcher.hardware.devices import Speed


@dataclass(frozen=True)
class Card:
    """A known GPU model's specifications.

    `gibibytes` is the GPU's total memory as PyTorch reports it. If GPUs of the same model report different totals, the
    smallest total is used. The teraflops are the peak rates without sparsity, rounded.
    """

    capability: tuple[int, int]
    gibibytes: float
    half_teraflops: float
    single_teraflops: float
    gigabytes_per_second: float
    # Whether NVLink joins all the GPUs of a node. False for a GPU whose NVLink bridges join only pairs of GPUs.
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
    "RTX6000Ada": Card((8, 9), 44.43, 364, 91, 960),
    "RTXPRO6000": Card((12, 0), 94.97, 500, 120, 1600),
    "A10": Card((8, 6), 21.98, 125, 31, 600),
    "A10G": Card((8, 6), 22.05, 70, 35, 600),
    "L4": Card((8, 9), 22.03, 120, 30, 300),
    "L40": Card((8, 9), 44.32, 181, 90, 860),
    "L40S": Card((8, 9), 44.39, 360, 92, 860),
    "A40": Card((8, 6), 44.34, 150, 37, 700),
    "A5000": Card((8, 6), 23.55, 111, 28, 770),
    "A6000": Card((8, 6), 47.53, 155, 39, 770),
    "A100-40GB": Card((8, 0), 39.49, 312, 20, 1560, True),
    "A100-80GB": Card((8, 0), 79.15, 312, 20, 2040, True),
    "A100-40GB-PCIe": Card((8, 0), 39.39, 312, 20, 1555),
    "A100-80GB-PCIe": Card((8, 0), 79.14, 312, 20, 1935),
    "H100-PCIe": Card((9, 0), 79.10, 756, 51, 2000),
    "H100-NVL": Card((9, 0), 93.00, 835, 60, 3900),
    "H200-NVL": Card((9, 0), 139.72, 835, 60, 4800),
    "GH200": Card((9, 0), 94.50, 990, 67, 4000, True),
    "H100": Card((9, 0), 79.11, 990, 67, 3350, True),
    "H200": Card((9, 0), 139.72, 990, 67, 4800, True),
    "B200": Card((10, 0), 178.35, 2250, 75, 8000, True),
}
# The compute capability and speed assumed for a GPU that is given only by its memory size, as in `--gpus 4x24GiB`.
UNNAMED = Card((8, 0), 0, 150, 30, 900)
CPU_RANK = Speed(1.2e11, 1.2e11, 1e10)


def _key(name: str) -> str:
    """Normalize a GPU's name, so that the driver's spelling and a user's spelling compare equal."""
    plain = re.sub(r"NVIDIA|GEFORCE|TESLA|SXM\d?|HBM\dE?|GENERATION|BLACKWELL.*|PCI-?E|[\s_-]", "", name.upper())
    plain = re.sub(r"^RTX(?=A\d|PRO|\d)|(?<=H[12]00)(80|9[46]|141|480|120)GB", "", plain)
    return plain + ("PCIE" if re.search("PCI-?E", name.upper()) else "")


def card_named(name: str) -> tuple[str, Card] | None:
    """Look up a GPU by name, and return its catalogue name and entry, or None if the GPU is unknown.

    If `name` contains "PCIe", the returned entry always has `has_nvlink` off.
    """
    names_by_key = {_key(known): known for known in CARDS}
    key = _key(name)
    if known := names_by_key.get(key):
        return known, CARDS[known]
    if known := names_by_key.get(key.removesuffix("PCIE")):
        return known, replace(CARDS[known], has_nvlink=False)
    return None


def sizes_of(name: str) -> list[str]:
    """List the catalogue's name for each memory size of a GPU model: "A100" gives "A100-40GB" and "A100-80GB"."""
    model = _key(name).removesuffix("PCIE")
    is_pcie = _key(name).endswith("PCIE")
    sized = [known for known in CARDS if re.match(rf"{re.escape(model)}-\d+GB", known)]
    return [known for known in sized if known.endswith("PCIe") == is_pcie] or sized


def speed_of(name: str, capability: tuple[int, int]) -> Speed:
    """Return a GPU's speed from the catalogue.

    An unknown GPU is given the speed of the catalogue's GPU with the nearest compute capability. If several are equally
    near, the slowest is used.
    """
    if entry := card_named(name):
        return entry[1].speed
    words = set(re.split(r"[\s-]+", name.upper().replace("RTX ", "RTX").replace("RTXA", "A")))
    named = [card for known, card in CARDS.items() if known.partition("-")[0] in words]

    def distance(card: Card) -> tuple[int, int, float]:
        return abs(card.capability[0] - capability[0]), abs(card.capability[1] - capability[1]), card.half_teraflops

    return min(named or CARDS.values(), key=distance).speed
