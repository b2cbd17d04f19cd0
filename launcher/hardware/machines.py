"""The machines that `shardfit plan` is asked about, read from its `--gpus` flags.

A value of `--gpus` has one of these forms:

    8xH100            the GPUs of each node; `--nodes` gives the number of nodes
    1xRTX3090,1xT4    the same, for a node with several kinds of card
    4x8xH100          4 nodes of 8 GPUs
    fewest:H100       the fewest that fit: one node of up to 8 GPUs, or else several nodes of 8
    fewest:4xH100     the same, for nodes of up to 4

A list with commas is one node, unless it cannot be a node of mixed cards. `_split` has that rule.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from launcher.errors import BadInput, Fix
from launcher.hardware.inventory import MAX_DEVICES, MOST_NODES_TRIED, USUAL_PER_NODE, HardwareFlags, parse_gpus

MAX_MACHINES = 32
_FEWEST = re.compile(r"\s*fewest\b\s*:?\s*(.*)", re.IGNORECASE | re.DOTALL)
_COUNT = re.compile(r"\s*\d+\s*[x×*]", re.IGNORECASE)
_WITH_NODES = re.compile(r"\s*(\d{1,6})\s*[x×*]\s*(\d+\s*[x×*].*)", re.IGNORECASE)


@dataclass(frozen=True)
class Machine:
    """One kind of machine to plan for."""

    # If `is_fewest`, these flags describe one full node.
    flags: HardwareFlags
    # Whether the planner is to find the smallest number of GPUs that fits.
    is_fewest: bool = False
    # Whether the number of nodes was written in `--gpus`, as in 4x8xH100.
    has_own_nodes: bool = False

    @property
    def cards(self) -> list[str]:
        """The name of each card in a node. The list is empty unless `--gpus` describes the machine."""
        groups = parse_gpus(self.flags.gpus) if self.flags.gpus else []
        return [name for count, name, _ in groups for _ in range(count)]

    @property
    def name(self) -> str:
        """The machine as one value of `--gpus`, such as "4x8xH100"."""
        flags = self.flags
        if not flags.gpus:
            return "this machine"
        if self.is_fewest:
            return f"fewest:{flags.gpus.removeprefix(f'{USUAL_PER_NODE}x')}"
        if flags.nodes == 1:
            return flags.gpus
        return f"{flags.nodes} nodes of {flags.gpus}" if "," in flags.gpus else f"{flags.nodes}x{flags.gpus}"

    def sizes(self) -> Iterator["Machine"]:
        """Yield the machines that `fewest:` chooses among, smallest first."""
        per_node = len(self.cards)
        card = (self.flags.gpus or "").partition("x")[2]
        for count in range(1, per_node + 1):
            yield Machine(replace(self.flags, gpus=f"{count}x{card}"))
        for nodes in range(2, min(MOST_NODES_TRIED, MAX_DEVICES // per_node) + 1):
            yield Machine(replace(self.flags, nodes=nodes))

    def notes(self) -> Iterator[str]:
        """Yield a note for each way in which `--gpus` may have been read otherwise than the user meant."""
        cards = self.cards
        if len(set(cards)) > 1:
            yield "Assumed: the cards of the list are in one node. To compare machines, give --gpus once for each."
        elif len(cards) > USUAL_PER_NODE and len(cards) % USUAL_PER_NODE == 0 and self.flags.nodes == 1:
            in_nodes = f"--gpus {USUAL_PER_NODE}x{cards[0]} --nodes {len(cards) // USUAL_PER_NODE}"
            yield f"Assumed: all {len(cards)} cards are in one node. For nodes of {USUAL_PER_NODE}, use {in_nodes}."

    def respelled(self, fix: Fix) -> Fix:
        """Return `fix`, with its `--nodes` written into `--gpus` if this machine's `--gpus` rules that flag out."""
        flags = dict(zip(fix.flags[::2], fix.flags[1::2], strict=True))
        if (self.is_fewest or self.has_own_nodes) and "--nodes" in flags:
            return replace(fix, flags=("--gpus", f"{flags['--nodes']}x{flags.get('--gpus', self.flags.gpus)}"))
        return fix


def parse_machines(gpus: str | Sequence[str] | None, shared: HardwareFlags) -> list[Machine]:
    """Return a machine for each that `gpus` names, or this machine if it is None. `shared` has the other flags."""
    if gpus is None or gpus == "":
        return [Machine(shared)]
    values = [gpus] if isinstance(gpus, str) else gpus
    if not (isinstance(values, Sequence) and values and all(isinstance(value, str) for value in values)):
        raise BadInput(f"gpus={gpus!r} should be a text such as '8xH100', or a list of such texts.")
    written = [part for value in values for part in _split(value)]
    if len(written) > MAX_MACHINES:
        raise BadInput(f"--gpus names {len(written):,} machines, and at most {MAX_MACHINES} can be compared at once.")
    return [_machine(value, shared) for value in written]


def _split(value: str) -> list[str]:
    """Split one value of `--gpus` into machines.

    Commas separate the cards of one node. They separate machines only in a list that cannot mean a node of mixed
    cards: one that has `fewest:` or a number of nodes, or one that has different counts of a single card, such as
    2xH100,4xH100. After `fewest:`, a card without a count is also a `fewest:`, as in fewest:H100,H200.
    """
    parts = value.split(",")
    if not any(_FEWEST.match(part) or _WITH_NODES.match(part) for part in parts):
        groups = parse_gpus(value)
        is_one_card = len({card for _, _, card in groups}) == 1
        counts_differ = len({count for count, _, _ in groups}) == len(groups)
        return parts if is_one_card and counts_differ else [value]
    machines: list[str] = []
    for part in parts:
        follows_fewest = bool(machines and _FEWEST.match(machines[-1]))
        is_bare = not (_COUNT.match(part) or _FEWEST.match(part))
        machines.append(f"fewest:{part}" if follows_fewest and is_bare else part)
    return machines


def _machine(value: str, shared: HardwareFlags) -> Machine:
    value = value.strip()
    if fewest := _FEWEST.match(value):
        node = fewest[1]
        if not node or _WITH_NODES.match(node):
            raise BadInput(f"--gpus {value} should be like fewest:H100, or fewest:4xH100 for nodes of up to 4.")
        if shared.nodes != 1:
            raise BadInput(f"--gpus {value} finds the number of nodes by itself. Leave out --nodes.")
        if "," in str(shared.memory_limit):
            raise BadInput(f"--gpus {value} tries several numbers of GPUs. Give --memory-limit one size for all.")
        node = node if _COUNT.match(node) else f"{USUAL_PER_NODE}x{node}"
        return Machine(replace(shared, gpus=_tidied(node)), is_fewest=True)
    if with_nodes := _WITH_NODES.match(value):
        if shared.nodes != 1:
            raise BadInput(f"--gpus {value} already gives the number of nodes. Leave out --nodes.")
        return Machine(replace(shared, gpus=_tidied(with_nodes[2]), nodes=int(with_nodes[1])), has_own_nodes=True)
    return Machine(replace(shared, gpus=_tidied(value)))


def _tidied(node: str) -> str:
    """Write a node's cards with their counts and the catalogue's names: "NVIDIA H100" becomes "1xH100"."""
    groups = []
    for count, name, card in parse_gpus(node):
        # A card that was asked for as PCIe has no NVLink, even if the catalogue lists only its other form.
        lost_nvlink = parse_gpus(name)[0][2] != card
        groups.append(f"{count}x{name}-PCIe" if lost_nvlink else f"{count}x{name}")
    return ",".join(groups)
