"""What DeepSpeed has gathered at each moment of a micro-batch, for the planner.

DeepSpeed prefetches by parameter, and not by layer: after each module's own parameters have arrived, it gathers the
next ones in one flat buffer, until a budget is spent. Waiting for any parameter of a buffer copies all of them out,
and the buffer lives until the last has been used. So a buffer that reaches from the head into a layer is held twice
for a while. This replays that with the budgets of `zero3_config.py`.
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
    """Bytes of whole parameters and flat buffers: while a module's parameters are copied out, and while it runs."""

    arriving: int
    running: int


def replay_gathers(
    modules: Sequence[Sequence[Parameter]], prefetch_elements: int, live_elements: int
) -> list[Gathered]:
    """`modules` lists the parameters of each module that runs, forward and then backward."""
    queue = deque((turn, parameter) for turn, module in enumerate(modules) for parameter in module)
    whole: set[Parameter] = set()
    # The flat buffer in which each parameter arrives, until a module has waited for that parameter.
    buffers: dict[Parameter, frozenset[Parameter]] = {}
    # The last turn for which each parameter has been prefetched. It is not freed before that.
    needed_until: dict[Parameter, int] = {}

    def held() -> int:
        return sum(parameter.bytes for group in (whole, *set(buffers.values())) for parameter in group)

    moments = []
    for turn, module in enumerate(modules):
        missing = frozenset(one for one in module if one not in whole and one not in buffers)
        buffers |= dict.fromkeys(missing, missing)
        whole.update(*{buffers[parameter] for parameter in module if parameter in buffers})
        arriving = held()
        for parameter in module:
            buffers.pop(parameter, None)
        while queue and queue[0][0] <= turn:
            queue.popleft()

        budget = min(prefetch_elements, live_elements - sum(one.elements for one in whole | buffers.keys()))
        ahead: set[Parameter] = set()
        while queue and budget > 0:
            later, parameter = queue.popleft()
            needed_until[parameter] = later
            if parameter not in whole and parameter not in buffers and parameter not in ahead:
                ahead.add(parameter)
                budget -= parameter.elements
        buffers |= dict.fromkeys(ahead, frozenset(ahead))

        moments.append(Gathered(arriving, held()))
        whole -= {parameter for parameter in module if needed_until.get(parameter, turn) <= turn}
    return moments
