"""What DeepSpeed has gathered at each moment of a micro-batch.

DeepSpeed prefetches by parameter, and not by layer: after a module's parameters have arrived, it gathers the next
parameters in one flat buffer, until a budget is spent. Waiting for any parameter of a buffer copies all of them out,
and the buffer lives until the last has been used. So a buffer that reaches from the head into a layer is held twice
for a while. This replays that with the budgets of `engines/zero3_config.py`.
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
    """Bytes of unsharded parameters and flat buffers: while a module's parameters are copied out, and while it runs."""

    arriving: int
    running: int


def replay_gathers(
    modules: Sequence[Sequence[Parameter]], prefetch_elements: int, live_elements: int
) -> list[Gathered]:
    """Return the bytes gathered for each of `modules`, which lists parameters by module, forward and then backward."""
    queue = deque((turn, parameter) for turn, module in enumerate(modules) for parameter in module)
    whole: set[Parameter] = set()
    # The flat buffer in which each parameter arrives, until a module has waited for that parameter.
    buffers: dict[Parameter, frozenset[Parameter]] = {}
    # For each prefetched parameter, the index of the last module that it was prefetched for. It stays until then.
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
