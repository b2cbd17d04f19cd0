"""Can the model be cut between layers, so that only the hidden states cross?"""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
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
    side_inputs: list[Tensor] = []
    takes_hidden_first = True

    def entering(layer: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal takes_hidden_first
        phases.append(stock.weightless.take_reads())
        others = tree_leaves([args[1:], kwargs])
        takes_hidden_first &= bool(args)
        side_inputs.extend(other for other in others if isinstance(other, Tensor) and other.requires_grad)

    def leaving(layer: nn.Module, args: Any, output: Any) -> None:
        phases.append(stock.weightless.take_reads())
        outputs.append(output)

    uncalled = {module: name for name, module in stock.model.named_modules() if isinstance(module, nn.Linear)}

    def called(linear: Any, args: Any, output: Any) -> None:
        if not isinstance(output, Tensor) or output.shape[-1] == linear.out_features:
            uncalled.pop(linear, None)

    with ExitStack() as hooks, torch.enable_grad():
        for linear in uncalled:
            hooks.enter_context(linear.register_forward_hook(called))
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
    flow = Flow(
        frozenset(phases[0]), frozenset(phases[-1]), tuple(last.shape[2:]), arity, read_directly, bool(side_inputs)
    )

    in_own_layer = all(
        alias.startswith(f"{stock.prefix}.{index}.")
        for index, phase in enumerate(phases[1::2])
        for name in phase
        for alias in aliases[name]
    )
    if len(outputs) != len(stock.layers) or not in_own_layer or any(phases[2:-1:2]):
        return flow, "its layers share weights, or do not each run once"
    obstacle, count = "its layers pass each other more than the hidden states", len(stock.layers)
    if not takes_hidden_first or last.shape[:2] != (1, len(SHORT)) or _depend_on(side_inputs, stock.layers):
        return flow, obstacle
    survives = partial(_survives_a_cut, stock, flow, outputs, expected)
    if survives(max(1, count - 1)):
        return flow, None
    last_cut = next(cut for cut in range(1, count + 1) if cut >= count - 1 or not survives(cut)) - 1
    return (replace(flow, last_cut=last_cut), None) if last_cut else (flow, obstacle)


def _depend_on(tensors: list[Tensor], layers: nn.Module) -> bool:
    """Say whether a gradient of these tensors would reach a parameter of the layers."""
    own, seen, nodes = {id(p) for p in layers.parameters()}, set(), [tensor.grad_fn for tensor in tensors]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return any(id(getattr(node, "variable", None)) in own for node in seen)


def _survives_a_cut(stock: ProbeModel, flow: Flow, outputs: list[Any], expected: Tensor, cut: int) -> bool:
    count = len(stock.layers)
    stage = Stage(stock.model, flow, range(cut, count), is_last=True)
    try:
        with stage.receiving(hidden_of(outputs[cut - 1]).detach()) as inputs:
            return agree(stock.hidden(None if inputs else SHORT, **inputs), expected)
    except Exception:  # The model needs something of the layers that were skipped.
        return False
