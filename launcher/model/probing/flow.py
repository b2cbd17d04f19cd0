"""Can the model be cut between layers, so that only the hidden states cross?"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from launcher.model.probing.probe_model import SHORT, ProbeModel, agree
from launcher.model.skeleton import hidden_of, parameter_aliases
from launcher.model.stage import Stage
from launcher.model.traits import Flow


def probe_flow(stock: ProbeModel) -> tuple[Flow, str | None]:
    """Find the flow, and why the model cannot be cut if it cannot."""
    phases: list[set[str]] = []  # What was read before each layer, within it, and after the last.
    outputs: list[Any] = []
    has_side_input = False

    def entering(layer: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal has_side_input
        phases.append(stock.weightless.take_reads())
        others = tree_leaves([args[1:], kwargs])
        has_side_input |= not args or any(isinstance(other, Tensor) and other.requires_grad for other in others)

    def leaving(layer: nn.Module, args: Any, output: Any) -> None:
        phases.append(stock.weightless.take_reads())
        outputs.append(output)

    uncalled = {module: name for name, module in stock.model.named_modules() if isinstance(module, nn.Linear)}

    def called(linear: Any, args: Any) -> None:
        uncalled.pop(linear, None)

    with ExitStack() as hooks, torch.enable_grad():
        for linear in uncalled:
            hooks.enter_context(linear.register_forward_pre_hook(called))
        for layer in stock.layers:
            hooks.enter_context(layer.register_forward_pre_hook(entering, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(leaving))
        expected = stock.hidden(SHORT)
    phases.append(stock.weightless.take_reads())

    aliases = parameter_aliases(stock.model)
    phases = [phase & aliases.keys() for phase in phases]
    last = hidden_of(outputs[-1]).detach()
    arity = 0 if isinstance(outputs[-1], Tensor) else len(outputs[-1])
    read_directly = frozenset(name for name in uncalled.values() if any(f"{name}.weight" in phase for phase in phases))
    flow = Flow(frozenset(phases[0]), frozenset(phases[-1]), tuple(last.shape[2:]), arity, read_directly)

    in_own_layer = all(
        alias.startswith(f"{stock.prefix}.{index}.")
        for index, phase in enumerate(phases[1::2])
        for name in phase
        for alias in aliases[name]
    )
    if len(outputs) != len(stock.layers) or not in_own_layer or any(phases[2:-1:2]):
        return flow, "its layers share weights, or do not each run once"
    if has_side_input or last.shape[:2] != (1, len(SHORT)) or not _survives_a_cut(stock, flow, outputs, expected):
        return flow, "its layers pass each other more than the hidden states"
    return flow, None


def _survives_a_cut(stock: ProbeModel, flow: Flow, outputs: list[Any], expected: Tensor) -> bool:
    count = len(stock.layers)
    cut = max(1, count - 1)
    stage = Stage(stock.model, flow, range(cut, count), is_last=True)
    try:
        with stage.receiving(hidden_of(outputs[cut - 1]).detach()) as inputs:
            return agree(stock.hidden(None, **inputs), expected)
    except Exception:  # The model needs something of the layers that were skipped.
        return False
