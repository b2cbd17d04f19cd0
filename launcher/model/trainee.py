"""A stock model turned into a function from a micro-batch to its summed loss."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from launcher.attention.interface import KEYWORD
from launcher.attention.keeping import keeping_contexts
from launcher.hardware.devices import DTYPES
from launcher.hardware.meters import Activity
from launcher.layout import Precision
from launcher.model.configuration import rotary_follows_length
from launcher.model.loss import chunk_rows, summed_loss
from launcher.model.micro_batch import MicroBatch
from launcher.model.offloading import HostOffload
from launcher.model.pairing import Pairing
from launcher.model.quantization import has_quantized_experts, quantized_parts
from launcher.model.rotary import scale_by_whole_row
from launcher.model.skeleton import decoder_layers, expert_modules, hidden_of
from launcher.model.tiling import tokenwise_modules
from launcher.model.traits import Traits


class Trainee(nn.Module):
    """The model's own forward pass runs to its head, and the head gives the loss in place of logits.

    The head is still called as a module, once, so whatever shards it gathers its weights as usual.
    """

    batch: MicroBatch  # The one that last went forward.

    def __init__(
        self, model: Any, traits: Traits, precision: Precision, activity: Activity, compiles: bool = False
    ) -> None:
        super().__init__()
        self.model = model
        self.traits = traits
        self.compute_dtype = DTYPES[precision]
        # How many layers are recomputed: the first ones, since what they save is held longest.
        self.recomputed = 0
        self.keeps_attention = False
        self.offload: HostOffload | None = None
        self.pairing: Pairing | None = None
        self.tiling: Callable[[Callable[..., Any], Tensor], Any] | None = None
        self._layers = list(self.layers)
        attention = {model.get_submodule(name) for name in traits.attention}
        for index, layer in enumerate(self.layers):
            forward = _compiled(layer) if compiles else layer.forward
            layer.forward = partial(_timed, activity, partial(self._run_layer, index, forward))
            for experts in expert_modules(layer) if self.compute_dtype != torch.float32 else []:
                experts.register_forward_pre_hook(_with_one_float_type)
            for experts in expert_modules(layer) if has_quantized_experts(layer) else []:
                experts.forward = partial(self._run_experts, index, experts.forward)
            for module in [] if traits.cannot_split else tokenwise_modules(layer, attention):
                module.forward = self._tokenwise(module.forward)
        self.layers[0].register_forward_pre_hook(_with_gradient)
        self.head.forward = partial(_timed, activity, self._head_loss)
        if rotary_follows_length(model.config):
            scale_by_whole_row(model, lambda: self.batch.longest - 1)

    @property
    def layers(self) -> nn.ModuleList:
        return decoder_layers(self.model)[1]

    @property
    def head(self) -> Any:
        return self.model.get_output_embeddings()

    def forward(self, batch: MicroBatch, embedded: dict[str, Tensor] | None = None) -> Tensor:
        """`embedded` stands in for the token ids on a later stage of a pipeline."""
        losses: list[Tensor] = []

        def take_loss(head: nn.Linear, inputs: Any, loss: Tensor) -> Tensor:
            losses.append(loss)
            return loss.new_zeros(1, 1, head.out_features)  # For the model to scale and cap to no effect.

        inputs: dict[str, Any] = dict(embedded or {"input_ids": batch.input_ids})
        if batch.attention:
            inputs |= {"position_ids": batch.position_ids, KEYWORD: batch.attention}
        is_mixed = self.compute_dtype != torch.float32
        autocast = torch.autocast(batch.input_ids.device.type, self.compute_dtype, is_mixed, cache_enabled=False)
        self.batch = batch
        # Registered last, so that the loss has passed through the hooks of whatever shards the head.
        try:
            with autocast, self.head.register_forward_hook(take_loss):
                self.model(**inputs, use_cache=False)
        finally:  # A stage of a pipeline ends by an exception.
            for keeper in (self.offload, self.pairing):
                if keeper:
                    keeper.end_pass()
        return losses.pop()

    def _run_layer(self, index: int, forward: Callable[..., Any], hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        def plain(hidden: Tensor) -> Any:
            return forward(hidden, *args, **kwargs)

        if index >= self.recomputed or not torch.is_grad_enabled():
            return plain(hidden)
        # All that a recomputed layer saves is its input.
        recomputed = partial(_recomputed, forward, self.keeps_attention, hidden, *args, **kwargs)
        if self.pairing:
            return self.pairing.run(self._layers[index], plain, recomputed, hidden)
        with self.offload.parking(hidden) if self.offload else nullcontext():
            return recomputed()

    def _tokenwise(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if self.tiling is None or kwargs or len(args) != 1 or args[0].ndim != 3:
                return forward(*args, **kwargs)
            return self._run_tiles(forward, args[0])

        return run

    @torch.compiler.disable  # It would run the tiles in any order, and so hold them all.
    def _run_tiles(self, forward: Callable[..., Any], hidden: Tensor) -> Any:
        assert self.tiling
        return self.tiling(forward, hidden)

    def _run_experts(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Always recomputed, alone or with their layer, or they would all stay dequantized until the backward pass."""
        if index < self.recomputed or self.tiling:
            return forward(*args, **kwargs)
        return _recomputed(forward, False, *args, **kwargs)

    def _head_loss(self, hidden: Tensor) -> Tensor:
        hidden, head, batch = hidden.flatten(0, -2), self.head, self.batch
        trains_head_on_gpu = head.weight.requires_grad and not hidden.is_cpu
        rows = chunk_rows(len(hidden), head.in_features, head.out_features, trains_head_on_gpu)
        return summed_loss(
            hidden.index_select(0, batch.target_positions), head, batch.targets, self.traits.logits, rows
        )


def _compiled(layer: nn.Module) -> Callable[..., Any]:
    """For rows of any length. Layers must share their compiled code, since the compiler gives up at the ninth version.

    So a forward that we put inside a layer is a closure, which it knows by its code, and never a partial.
    """
    for module in quantized_parts(layer):  # Each shape, and each layer's experts, would be another version.
        module.forward = torch.compiler.disable(module.forward)
    return torch.compile(layer.forward, dynamic=True)


def _with_one_float_type(experts: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Give the router's weights the hidden states' type. Autocast leaves them in another, which some experts refuse."""
    return tuple(arg.to(args[0].dtype) if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in args)


def _with_gradient(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A layer's backward pass is known to have ended when its input has a gradient. ZeRO-3 frees its weights then."""
    if torch.is_grad_enabled() and not args[0].requires_grad:
        return _Tracked.apply(args[0], torch.empty(0, requires_grad=True)), *args[1:]
    return None


class _Tracked(torch.autograd.Function):
    """Makes a tensor need a gradient without making it a leaf, which autograd would keep to the end of the pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, leaf: Tensor) -> Tensor:
        return hidden.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None


def _recomputed(forward: Callable[..., Any], keeps_attention: bool, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    contexts = keeping_contexts if keeps_attention else noop_context_fn
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, context_fn=contexts)


def _timed(activity: Activity, forward: Callable[..., Any], hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Time both passes of a module from inside its hooks, where sharding's waits are already over."""
    if hidden.requires_grad:
        hidden.register_hook(lambda _: activity.stop())
    activity.start()
    output = forward(hidden, *args, **kwargs)
    activity.stop()
    if node := hidden_of(output).grad_fn:
        node.register_prehook(lambda _: activity.start())
    return output
