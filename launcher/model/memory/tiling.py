"""Tiling: running a layer's feed-forward block and norms on one slice of the sequence at a time.

These modules treat each token independently, so their input, [rows, tokens, hidden_size], can be split along the
tokens. Each tile is checkpointed separately. Both passes then hold only one tile's intermediate activations,
[tokens / TILES, intermediate_size], at the cost of another forward pass and more kernel launches.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from launcher.model.experts.sites import experts_in
from launcher.model.forward.training_model import TrainingModel
from launcher.model.forward.wrapping import Forward, wrap_forward
from launcher.model.memory.base import Layers, MemoryOptimization, Slowdown, router_loss_obstacle
from launcher.model.traits import Traits
from launcher.recipe.schema import Recipe

# More tiles would save little: with eight, attention's tensors already make up most of a layer's memory.
TILES = 8
# The fractions of a layer's FLOPs (without the attention kernel) and of its kernel launches that are in tiled modules.
# They were counted on the CUDA stand-in that the tests use.
_TILED_SHARE = 0.75
_TILED_LAUNCHES = 0.4


@dataclass(frozen=True)
class Tiling(MemoryOptimization):
    key = "tile"
    only_end_tiles: bool = False  # For the planner's trace: run only the first and the last tile.

    def apply(self, layers: Layers) -> None:
        # torch.compile could reorder the tiles' work, and so hold all of their activations at once.
        run_tiles = torch.compiler.disable(_in_end_tiles if self.only_end_tiles else _in_tiles)

        def tiled(module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            takes_hidden_states = not kwargs and len(args) == 1 and args[0].ndim == 3
            return run_tiles(forward, module, *args) if takes_hidden_states else forward(*args, **kwargs)

        layers.are_blocks_checkpointed = True
        for module in tokenwise_modules(layers.model, layers.all):
            wrap_forward(module, partial(tiled, module))

    def obstacle(self, recipe: Recipe, traits: Traits) -> str | None:
        return traits.cannot_split or router_loss_obstacle(recipe)

    def in_trace(self) -> MemoryOptimization:
        return Tiling(only_end_tiles=True)

    def slowdown(self, is_checkpointed: bool) -> Slowdown:
        """Account for the extra forward pass of the tiled modules, and for launching their kernels once per tile."""
        return Slowdown(
            forward_work=1 + _TILED_SHARE,
            forward_launches=1 + _TILED_LAUNCHES * (2 * TILES - 1),
            backward_launches=1 + _TILED_LAUNCHES * (TILES - 1),
        )


def tokenwise_modules(model: TrainingModel, layers: Iterable[nn.Module]) -> list[nn.Module]:
    """Return the layers' submodules that treat each token independently, such as feed-forward blocks and norms."""
    if model.traits.cannot_split:
        return []
    mixers = {model.model.get_submodule(name) for name in (*model.traits.attention, *model.traits.recurrent)}
    return [module for layer in layers for module in _modules_without(mixers, layer)]


def _modules_without(mixers: Collection[nn.Module], parent: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost submodules that have parameters and contain no token mixer.

    A lone linear module is skipped, because it saves only its input anyway.
    """
    for child in parent.children():
        if child in mixers:
            continue
        if any(module in mixers for module in child.modules()):
            yield from _modules_without(mixers, child)
        elif any(True for _ in child.parameters()) and not hasattr(child, "in_features"):
            yield child


def _in_tiles(forward: Callable[..., Any], module: nn.Module, hidden: Tensor) -> Any:
    """Run a module one tile at a time. Autograd sums the tiles' weight gradients before an engine's hook sees them."""
    outputs = [_run_tile(forward, tile) for tile in hidden.chunk(TILES, dim=1)]
    if any(experts.group.size > 1 for experts in experts_in(module)):
        # Every rank must issue the same number of all-to-alls, so a rank with few tokens runs dummy tiles.
        outputs += [_emptied(_run_tile(forward, hidden[:, :1])) for _ in range(TILES - len(outputs))]
    return _joined(outputs)


def _emptied(output: Any) -> Any:
    """Cut a tile's output down to zero tokens, but keep it in the autograd graph."""
    if isinstance(output, tuple):
        return tuple(map(_emptied, output))
    return output.narrow(output.ndim - 2, 0, 0) if isinstance(output, Tensor) else output


def _run_tile(forward: Callable[..., Any], tile: Tensor) -> Any:
    """Run one tile, saving only its input."""

    def run(tile: Tensor) -> Any:
        return forward(tile.clone())  # Some routers scale their input in place, which recomputation would repeat.

    return checkpoint(run, tile, use_reentrant=False) if torch.is_grad_enabled() else run(tile)


def _joined(outputs: Sequence[Any]) -> Any:
    """Concatenate the tiles' outputs along the tokens. A tuple may include router scores, [tokens, experts]."""
    if isinstance(outputs[0], tuple):
        return tuple(map(_joined, zip(*outputs, strict=True)))
    return torch.cat(list(outputs), dim=outputs[0].ndim - 2) if isinstance(outputs[0], Tensor) else outputs[0]


def _in_end_tiles(forward: Callable[..., Any], module: nn.Module, hidden: Tensor) -> Any:
    """A quicker `_in_tiles` for the planner's trace, which only allocates outputs for the middle tiles.

    The peak memory is the same, because it occurs in the first or the last tile.
    """
    first, *between, last = hidden.chunk(TILES, dim=1)
    outputs = [_run_tile(forward, first)]
    for tile in between:
        if isinstance(outputs[0], tuple):
            outputs.append(tuple(_Alike.apply(tile, part) if isinstance(part, Tensor) else part for part in outputs[0]))
        else:
            outputs.append(_Alike.apply(tile, outputs[0]))
    return _joined([*outputs, _run_tile(forward, last)])


class _Alike(torch.autograd.Function):
    """Allocates an output like `example`, and in the backward pass a gradient like `tile`, without computing either."""

    @staticmethod
    def forward(ctx: Any, tile: Tensor, example: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = tile.shape, tile.dtype
        return torch.empty_like(example)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_empty(ctx.shape, dtype=ctx.dtype), None
