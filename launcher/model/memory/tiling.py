"""Tiling: running a layer's feed-forward block and norms on one slice of the sequence at a time.

These modules treat each token independently, so their input, [rows, tokens, hidden_size], can be split along the tokens
into slices, called tiles. Each tile is checkpointed separately. The forward and backward passes then hold only one
tile's intermediate activations, [tokens / TILES, intermediate_size]. The cost is another forward pass and more kernel
launches.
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

# The number of slices that a sequence is cut into. With eight, most of a layer's remaining memory belongs to attention,
# which is not sliced. More slices would therefore save little.
TILES = 8
# The cost of the modules that run on one slice of the sequence at a time: the feed-forward block and the norms.
# `_TILED_SHARE` is their fraction of a layer's FLOPs, not counting the attention kernel's FLOPs. `_TILED_LAUNCHES` is
# their fraction of the layer's kernel launches. Both were measured on the simulated CUDA device that the tests use.
_TILED_SHARE = 0.75
_TILED_LAUNCHES = 0.4


@dataclass(frozen=True)
class Tiling(MemoryOptimization):
    key = "tile"
    # Whether to run only the first and the last slice of the sequence. That is enough to estimate peak memory.
    only_end_tiles: bool = False

    def apply(self, layers: Layers) -> None:
        # Do not compile the loop over the slices of the sequence. torch.compile could reorder the operations so that
        # the activations of all slices are in memory at once.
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
        """Return the time cost of tiling: the tiled modules run forward twice, and launch kernels for every tile."""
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
    """Yield the outermost submodules of `parent` that have parameters and contain no attention or SSM module.

    `mixers` lists the attention and SSM modules. A linear module is never yielded on its own: it saves only its input
    for the backward pass, so tiling it would free no memory.
    """
    for child in parent.children():
        if child in mixers:
            continue
        if any(module in mixers for module in child.modules()):
            yield from _modules_without(mixers, child)
        elif any(True for _ in child.parameters()) and not hasattr(child, "in_features"):
            yield child


def _in_tiles(forward: Callable[..., Any], module: nn.Module, hidden: Tensor) -> Any:
    """Run a module on one tile (a slice of the sequence) at a time, and concatenate the outputs.

    Autograd sums a weight's gradients over all tiles before the gradient hooks of FSDP or DeepSpeed see the result.
    """
    outputs = [_run_tile(forward, tile) for tile in hidden.chunk(TILES, dim=1)]
    if any(experts.group.size > 1 for experts in experts_in(module)):
        # Under expert parallelism each tile (slice of the sequence) runs all-to-alls, and every rank must run the same
        # number of all-to-alls. So a rank with too few tokens for `TILES` tiles runs dummy tiles until it has run
        # `TILES` in all.
        outputs += [_emptied(_run_tile(forward, hidden[:, :1])) for _ in range(TILES - len(outputs))]
    return _joined(outputs)


def _emptied(output: Any) -> Any:
    """Slice a module's output down to zero tokens, while keeping the output in the autograd graph."""
    if isinstance(output, tuple):
        return tuple(map(_emptied, output))
    return output.narrow(output.ndim - 2, 0, 0) if isinstance(output, Tensor) else output


def _run_tile(forward: Callable[..., Any], tile: Tensor) -> Any:
    """Run `forward` on one slice of the sequence under activation checkpointing, so that only the input is saved."""

    def run(tile: Tensor) -> Any:
        # Clone the input because some routers scale it in place. The recomputation would scale it a second time.
        return forward(tile.clone())

    return checkpoint(run, tile, use_reentrant=False) if torch.is_grad_enabled() else run(tile)


def _joined(outputs: Sequence[Any]) -> Any:
    """Concatenate a module's outputs for consecutive slices of the sequence, along the token dimension.

    Tuples are concatenated element by element. They may include router scores of shape [tokens, experts].
    """
    if isinstance(outputs[0], tuple):
        return tuple(map(_joined, zip(*outputs, strict=True)))
    return torch.cat(list(outputs), dim=outputs[0].ndim - 2) if isinstance(outputs[0], Tensor) else outputs[0]


def _in_end_tiles(forward: Callable[..., Any], module: nn.Module, hidden: Tensor) -> Any:
    """A quicker version of `_in_tiles` that runs only the first and the last tile (slice of the sequence).

    It is used when the planner traces the model to estimate its memory use. The other tiles get uninitialised outputs.
    The peak memory is the same as with `_in_tiles`, because the peak occurs in the first or the last tile.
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
    """Imitates the memory use of running a module on `tile`, a slice of the sequence, without computing anything.

    `example` is the module's real output for another slice. The forward pass allocates an output of the same shape. The
    backward pass allocates a gradient for `tile`.
    """

    @staticmethod
    def forward(ctx: Any, tile: Tensor, example: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = tile.shape, tile.dtype
        return torch.empty_like(example)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_empty(ctx.shape, dtype=ctx.dtype), None
