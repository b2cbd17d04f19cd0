"""Simulating DeepSpeed's prefetching, to find which weights are gathered at each moment of a micro-batch.

DeepSpeed prefetches by parameter, and not by layer. After a module's parameters have arrived, it gathers the next
parameters into one flat buffer, up to a limit on the number of elements. `engines/zero3_config.py` sets the limits.

When a module waits for any parameter in a buffer, all of the buffer's parameters are copied out. The buffer is freed
only when its last parameter has been used. So if a buffer spans two modules, such as the head and a layer, its
parameters are in memory twice for a while.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Parameter(NamedTuple):
    key: Hashable
    elements: int
    bytes: int


@dataclass(frozen=True)
class Gathered:
    """The bytes of gathered parameters and all-gather buffers that DeepSpeed holds at two moments for one module.

    `arriving` is the bytes held while the module's parameters are copied out of the all-gather buffers. `running` is
    the bytes held while the module runs.
    """

    arriving: int
    running: int


def replay_gathers(
    modules: Sequence[Sequence[Parameter]], prefetch_elements: int, live_elements: int
) -> list[Gathered]:
    """Simulate DeepSpeed's prefetching, and return the memory that all-gathered parameters occupy as each module runs.

    Each entry of `modules` is one module's parameters. The entries are in execution order: the forward pass, then the
    backward pass.
    """
    queue = deque((turn, parameter) for turn, module in enumerate(modules) for parameter in module)
    whole: set[Parameter] = set()
    # Maps each parameter to the all-gather buffer that carries it, represented as the set of parameters in that buffer.
    # An entry is removed when a module waits for the parameter.
    buffers: dict[Parameter, frozenset[Parameter]] = {}
    # For each prefetched parameter, the index of the last module that it was prefetched for. The parameter stays
    # gathered until that module has run.
    needed_until: dict[Parameter, int] = {}

    def gathered_bytes() -> int:
        return sum(parameter.bytes for group in (whole, *set(buffers.values())) for parameter in group)

    moments = []
    for turn, module in enumerate(modules):
        missing = frozenset(parameter for parameter in module if parameter not in whole and parameter not in buffers)
        buffers |= dict.fromkeys(missing, missing)
        whole.update(*{buffers[parameter] for parameter in module if parameter in buffers})
        arriving = gathered_bytes()
        for parameter in module:
            buffers.pop(parameter, None)
        while queue and queue[0][0] <= turn:
            queue.popleft()

        in_use = sum(parameter.elements for parameter in whole | buffers.keys())
        budget = min(prefetch_elements, live_elements - in_use)
        ahead: set[Parameter] = set()
        while queue and budget > 0:
            later, parameter = queue.popleft()
            needed_until[parameter] = later
            if parameter not in whole and parameter not in buffers and parameter not in ahead:
                ahead.add(parameter)
                budget -= parameter.elements
        buffers |= dict.fromkeys(ahead, frozenset(ahead))

        moments.append(Gathered(arriving, gathered_bytes()))
        whole -= {parameter for parameter in module if needed_until.get(parameter, turn) <= turn}
    return moments
