"""Wrapping a transformers model so that it takes a micro-batch and returns the summed loss."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher.hardware.devices import DTYPES
from launcher.kernels.recurrent.interface import recurrent_sources
from launcher.model.configuration import rotary_follows_length
from launcher.model.forward.micro_batch import MicroBatch
from launcher.model.forward.rotary import scale_by_whole_sequence
from launcher.model.forward.wrapping import replace_forward
from launcher.model.skeleton import expert_modules
from launcher.model.traits import Traits
from launcher.model.vision.placing import replaying
from launcher.model.vision.tower import VisionTower
from launcher.parallel.plans import Precision


class Loss(NamedTuple):
    """The loss of one micro-batch, together with the values from which its metrics are computed."""

    total: Tensor  # A scalar: the loss, summed over this rank's part of the micro-batch.
    # Detached values from which the training objective, such as DPO, computes its metrics.
    measured: Tensor | None = None


# A function that computes the loss. Its arguments are the output head's input ([rows, tokens, hidden_size]), the head
# module, and the micro-batch.
HeadLoss = Callable[[Tensor, nn.Linear, MicroBatch], Loss]


class TrainingModel(nn.Module):
    """Wraps a transformers model so that its output head returns the loss, without materializing the full logits.

    The model still calls the head once, as a module, so FSDP or ZeRO-3 all-gathers the head's weights as usual.
    """

    batch: MicroBatch  # The micro-batch of the current or most recent forward pass.

    def __init__(self, model: PreTrainedModel, traits: Traits, precision: Precision, head_loss: HeadLoss) -> None:
        super().__init__()
        self.model = model
        self.traits = traits
        self.compute_dtype = DTYPES[precision]
        self.recurrent_sources = recurrent_sources(model)
        # Callbacks that run after each forward pass. Memory optimizations use them to reset their state.
        self.after_forward: list[Callable[[], None]] = []
        if self.compute_dtype != torch.float32:
            for experts in expert_modules(self.layers):
                experts.register_forward_pre_hook(_with_one_float_type)
        self.layers[0].register_forward_pre_hook(_with_gradient)
        # None if the data has no images, and on a pipeline stage whose layers need no image vectors.
        self.tower: VisionTower | None = None
        # The index of the last decoder layer whose input may have image vectors added to it.
        self.last_layer_with_images = 0
        self._head_loss = head_loss
        self._measured: dict[MicroBatch, Tensor] = {}
        replace_forward(self.head, self._loss_in_place_of_logits)
        if rotary_follows_length(model.config):
            scale_by_whole_sequence(model, lambda: self.batch.longest - 1)

    @property
    def layers(self) -> nn.ModuleList:
        return self.model.get_submodule(self.traits.layers_name)

    @property
    def head(self) -> Any:
        return self.model.get_output_embeddings()

    def take_measured(self) -> dict[MicroBatch, Tensor]:
        """Return and clear the values for training metrics (`Loss.measured`) that each micro-batch has produced.

        The model stores these values because a training engine, such as FSDP or DeepSpeed, returns only the loss. In a
        pipeline, the result is empty on every stage but the last.
        """
        measured, self._measured = self._measured, {}
        return measured

    def _loss_in_place_of_logits(self, hidden: Tensor) -> Tensor:
        loss = self._head_loss(hidden, self.head, self.batch)
        if loss.measured is not None:
            self._measured[self.batch] = loss.measured
        return loss.total

    def forward(self, batch: MicroBatch, embedded: dict[str, Tensor] | None = None) -> Tensor:
        """Return the micro-batch's summed loss.

        On pipeline stages after the first, `embedded` may hold dummy `inputs_embeds` to pass in place of `input_ids`.
        """
        losses: list[Tensor] = []

        def take_loss(head: nn.Linear, inputs: Any, loss: Tensor) -> Tensor:
            losses.append(loss)
            return loss.new_zeros(1, 1, head.out_features)  # Dummy logits, which the model may go on to scale and cap.

        inputs = (embedded or {"input_ids": batch.input_ids}) | batch.model_inputs(self.traits)
        is_mixed = self.compute_dtype != torch.float32
        autocast = torch.autocast(batch.input_ids.device.type, self.compute_dtype, is_mixed, cache_enabled=False)
        self.batch = batch
        # The output head returns the loss, and `take_loss` is the forward hook that captures it. That hook must run
        # after the hooks of a sharding engine such as FSDP, which may replace the head's output. Hooks run in the order
        # of registration, so register it here and not in `__init__`.
        try:
            with (
                autocast,
                batch.token_mixer.running(self.recurrent_sources),
                self.head.register_forward_hook(take_loss),
                self._with_images(batch),
            ):
                self.model(**inputs, use_cache=False)
        finally:
            # Run the `after_forward` callbacks even after an exception, because a pipeline stage stops the model's
            # forward pass early by raising `StageFinished`.
            for forget in self.after_forward:
                forget()
        return losses.pop()

    def _with_images(self, batch: MicroBatch) -> AbstractContextManager[object]:
        """Return a context manager in which the decoder receives the vectors of this rank's image tokens, if any."""
        tower = self.tower
        images = batch.images
        if tower and images and images.pieces:
            return replaying(self.model, tower.traits, images, lambda: tower.features(images, self.training))
        if tower and tower.trains:
            return self.model.get_decoder().register_forward_pre_hook(_embeddings_with_gradient, with_kwargs=True)
        return nullcontext()


def _with_one_float_type(experts: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward pre-hook for a MoE layer's experts. It casts the routing probabilities to the hidden states' dtype.

    Under autocast the two dtypes can differ, and some implementations of the experts reject that.
    """
    return tuple(arg.to(args[0].dtype) if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in args)


def _with_gradient(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A forward pre-hook that makes the first decoder layer's input require a gradient.

    ZeRO-3 frees a layer's gathered weights when the gradient of the layer's input arrives. Without that gradient, the
    first layer's weights would stay gathered.
    """
    if torch.is_grad_enabled() and not args[0].requires_grad:
        return _Tracked.apply(args[0], torch.empty(0, requires_grad=True)), *args[1:]
    return None


def _embeddings_with_gradient(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A forward pre-hook that makes the decoder's `inputs_embeds` require a gradient, in a micro-batch without images.

    On a rank that has an image, a vision tower that trains has the same effect. The backward pass then reaches the same
    modules on every rank, so ZeRO-3 issues the same all-gathers on every rank.
    """
    tracked = _with_gradient(decoder, (kwargs["inputs_embeds"],))
    return args, kwargs | {"inputs_embeds": tracked[0]} if tracked else kwargs


class _Tracked(torch.autograd.Function):
    """Makes a tensor require a gradient without making it a leaf.

    Autograd would keep a leaf tensor in memory until the backward pass ends.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, leaf: Tensor) -> Tensor:
        return hidden.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None
