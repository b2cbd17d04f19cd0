"""Probing whether a model can be split into pipeline stages, with only the hidden states passing between them.

One forward pass, with hooks on every decoder layer, records which parameters are read before, in and after each layer,
and which other tensors the layers receive. The split is then tried: the later layers are run from the recorded hidden
states alone, and must give the same result. If they do not, as when layers reuse earlier layers' keys and values, a
search finds the last layer at which a stage can begin.
"""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from launcher.errors import Refusal
from launcher.model.forward.stage import Stage
from launcher.model.probing.linear_use import LinearUse
from launcher.model.probing.probe_model import SHORT, ProbeModel, agree
from launcher.model.skeleton import hidden_of, parameter_aliases
from launcher.model.traits import Flow


def probe_flow(stock: ProbeModel) -> tuple[Flow, str | None]:
    """Trace how data flows through the layers, and test whether the model can be split into pipeline stages.

    Returns the `Flow` and a reason why the model cannot be split. The reason is None if the model can be split.
    """
    # The names of the parameters read in each phase of the forward pass. The phases are: before layer 0, in layer 0,
    # between layers 0 and 1, ..., after the last layer.
    phases: list[set[str]] = []
    outputs: list[Any] = []  # What each layer returned.
    # The layers' tensor arguments, other than the hidden states, that were computed from the model's parameters.
    side_inputs: list[Tensor] = []

    def entering(layer: nn.Module, args: Any, kwargs: Any) -> None:
        if not args:
            raise Refusal(
                "unsupported", f"{stock.name}'s layers do not take the hidden states first, so none can be wrapped."
            )
        phases.append(stock.weightless.take_reads())
        others = tree_leaves([args[1:], kwargs])
        side_inputs.extend(other for other in others if isinstance(other, Tensor) and other.requires_grad)

    def leaving(layer: nn.Module, args: Any, output: Any) -> None:
        phases.append(stock.weightless.take_reads())
        outputs.append(output)

    with ExitStack() as hooks, torch.enable_grad():
        linears = hooks.enter_context(LinearUse(stock.model, hooks))
        for layer in stock.layers:
            hooks.enter_context(layer.register_forward_pre_hook(entering, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(leaving))
        expected = stock.hidden(SHORT)
    phases.append(stock.weightless.take_reads())

    aliases = parameter_aliases(stock.model)
    phases = [phase & aliases.keys() for phase in phases]
    last = hidden_of(outputs[-1]).detach()  # The last layer's hidden states, [1, tokens, ...].
    arity = 0 if isinstance(outputs[-1], Tensor) else len(outputs[-1])
    read_in_layers = set().union(*phases[1::2])
    reached = _reached([hidden_of(outputs[-1])])
    parameters_with_repeats = sum(len(list(layer.parameters())) for layer in stock.layers)
    flow = Flow(
        before=frozenset(phases[0]),
        after=frozenset(phases[-1]),
        hidden_shape=tuple(last.shape[2:]),
        layer_outputs=arity,
        uncalled=frozenset(name for name in linears.uncalled if any(f"{name}.weight" in phase for phase in phases)),
        cast_to_weight=frozenset(linears.cast_to_weight),
        gradientless=frozenset(name for name in read_in_layers if id(stock.model.get_parameter(name)) not in reached),
        shares_weights=parameters_with_repeats > len(list(stock.layers.parameters())),
        feeds_layers=bool(side_inputs),
    )

    in_own_layer = all(
        alias.startswith(f"{stock.prefix}.{index}.")
        for index, phase in enumerate(phases[1::2])
        for name in phase
        for alias in aliases[name]
    )
    if len(outputs) != len(stock.layers) or not in_own_layer or any(phases[2:-1:2]):
        return flow, "its layers share weights, or do not each run once"
    obstacle = "its layers pass each other more than the hidden states"
    count = len(stock.layers)
    if last.shape[:2] != (1, len(SHORT)) or _reached(side_inputs) & set(map(id, stock.layers.parameters())):
        return flow, obstacle
    survives = partial(_survives_a_cut, stock, flow, outputs, expected)
    if survives(max(1, count - 1)):
        return flow, None
    last_cut = next(cut for cut in range(1, count + 1) if cut >= count - 1 or not survives(cut)) - 1
    return (replace(flow, last_cut=last_cut), None) if last_cut else (flow, obstacle)


def _reached(tensors: list[Tensor]) -> set[int]:
    """Return the `id` of every parameter that these tensors depend on in the autograd graph."""
    seen = set()
    nodes = [tensor.grad_fn for tensor in tensors]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _survives_a_cut(stock: ProbeModel, flow: Flow, outputs: list[Any], expected: Tensor, cut: int) -> bool:
    """Return whether a pipeline stage can begin at a given layer.

    `cut` is that layer's index. `outputs` holds each layer's output in a full forward pass, and `expected` holds that
    pass's final hidden states. The earlier layers are skipped, and layer `cut` is given `outputs[cut - 1]`. The result
    must match `expected`.
    """
    count = len(stock.layers)
    stage = Stage(stock.model, flow, range(cut, count), is_last=True)
    try:
        with stage.receiving(hidden_of(outputs[cut - 1]).detach()) as inputs:
            return agree(stock.hidden(None if inputs else SHORT, **inputs), expected)
    except Exception:  # The layers from `cut` on need more than hidden states from the skipped layers.
        return False
