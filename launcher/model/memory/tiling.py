"""Running a layer's feed-forward block and norms on part of the tokens at a time, forward and backward."""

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

# With this many, attention's own tensors are the larger part of a layer's.
TILES = 8
# Of a layer's work outside attention itself, and of its launches, as counted on the stand-in CUDA.
_TILED_SHARE, _TILED_LAUNCHES = 0.75, 0.4


@dataclass(frozen=True)
class Tiling(MemoryOptimization):
    key = "tile"
    only_end_tiles: bool = False

    def apply(self, layers: Layers) -> None:
        # The compiler would run the tiles in any order, and so hold them all.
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
        """Count each tile's own launches, and that it runs forward once more."""
        return Slowdown(1 + _TILED_SHARE, 1 + _TILED_LAUNCHES * (2 * TILES - 1), 1 + _TILED_LAUNCHES * (TILES - 1))


def tokenwise_modules(model: TrainingModel, layers: Iterable[nn.Module]) -> list[nn.Module]:
    """List the layers' modules that save tensors of their own, beside those in which tokens meet."""
    mixers = {model.model.get_submodule(name) for name in (*model.traits.attention, *model.traits.recurrent)}
    return [] if model.traits.cannot_split else [one for layer in layers for one in _beside(mixers, layer)]


def _beside(mixers: Collection[nn.Module], parent: nn.Module) -> Iterator[nn.Module]:
    for child in parent.children():
        if any(module in mixers for module in child.modules()):
            yield from () if child in mixers else _beside(mixers, child)
        elif any(True for _ in child.parameters()) and not hasattr(child, "in_features"):
            yield child


def _in_tiles(forward: Callable[..., Any], module: nn.Module, hidden: Tensor) -> Any:
    """Run a module a tile at a time. Autograd adds up the tiles' gradients before any engine's hook sees them."""
    outputs = [_run_tile(forward, tile) for tile in hidden.chunk(TILES, dim=1)]
    if any(experts.group.size > 1 for experts in experts_in(module)):  # Each rank has to trade tokens as often.
        outputs += [_emptied(_run_tile(forward, hidden[:, :1])) for _ in range(TILES - len(outputs))]
    return _joined(outputs)


def _emptied(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(map(_emptied, output))
    return output.narrow(output.ndim - 2, 0, 0) if isinstance(output, Tensor) else output


def _run_tile(forward: Callable[..., Any], tile: Tensor) -> Any:
    """Run one tile, saving only its input."""

    def run(tile: Tensor) -> Any:
        return forward(tile.clone())  # Some routers scale their input in place, and would then do so twice.

    return checkpoint(run, tile, use_reentrant=False) if torch.is_grad_enabled() else run(tile)


def _joined(outputs: Sequence[Any]) -> Any:
    """Join the tiles' outputs. A mixture may also return its router's scores, with no batch dimension."""
    if isinstance(outputs[0], tuple):
        return tuple(map(_joined, zip(*outputs, strict=True)))
    return torch.cat(list(outputs), dim=outputs[0].ndim - 2) if isinstance(outputs[0], Tensor) else outputs[0]


def _in_end_tiles(forward: Callable[..., Any], module: nn.Module, hidden: Tensor) -> Any:
    """Stand in for `_in_tiles` in a trace. Memory peaks in an end tile, so the others only make room for a result."""
    first, *between, last = hidden.chunk(TILES, dim=1)
    outputs = [_run_tile(forward, first)]
    for tile in between:
        if isinstance(outputs[0], tuple):
            outputs.append(tuple(_Alike.apply(tile, one) if isinstance(one, Tensor) else one for one in outputs[0]))
        else:
            outputs.append(_Alike.apply(tile, outputs[0]))
    return _joined([*outputs, _run_tile(forward, last)])


class _Alike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tile: Tensor, example: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = tile.shape, tile.dtype
        return torch.empty_like(example)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_empty(ctx.shape, dtype=ctx.dtype), None
