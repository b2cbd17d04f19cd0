"""Predicting a micro-batch's activation memory on one pipeline stage.

The prediction starts from a trace: the allocations recorded while the model ran on fake tensors. It is then adjusted
for each memory optimization in use, such as activation offloading.
"""

import math
from dataclasses import dataclass, replace

from launcher.model.memory import optimizations_of
from launcher.model.memory.base import LayerPass, MemorySpan
from launcher.parallel.plans import Choice
from launcher.planning.costs.profile import ModelProfile
from launcher.planning.costs.tracing.tracer import AFTER, BEFORE

# Identifies a part of the model: a decoder layer's index, BEFORE for the modules before the layers (the embedding), or
# AFTER for those after the layers (the final norm, the head and the loss).
ModelPart = int | str


@dataclass(frozen=True)
class StageLoad:
    """How much data one rank processes in a step.

    `tokens` and `documents` are the most tokens and the most documents in any one of the rank's micro-batches.
    """

    micro_batches: int
    tokens: int
    documents: int
    longest_document: int
    # How many ranks are connected by NVLink, including this rank.
    nvlink_ranks: int = 1


class Timeline:
    """Tracks the allocated bytes, and their peak, while the planner simulates a series of allocations and frees."""

    def __init__(self, live: float = 0) -> None:
        self.live = live
        self.peak = live

    def add(self, size: float) -> None:
        """Allocate `size` bytes, or free them if it is negative."""
        self.live += size
        self.peak = max(self.peak, self.live)

    def spike(self, size: float) -> None:
        """Allocate `size` bytes and free them again."""
        self.peak = max(self.peak, self.live + size)

    def run(self, span: MemorySpan) -> None:
        """Simulate running one part of the model, such as a layer's forward pass.

        Memory use rises by `span.peak` bytes while the part runs, and `span.end` bytes stay allocated afterwards.
        """
        self.spike(span.peak)
        self.live += span.end


def parts_of(layers: range, runs_embedding: bool, runs_head: bool) -> list[ModelPart]:
    """List the parts of the model that a pipeline stage runs, in forward order."""
    before = [BEFORE] if runs_embedding else []
    after = [AFTER] if runs_head else []
    return [*before, *layers, *after]


class StageActivations:
    """Predicts the activation memory of the pipeline stage that holds `layers`.

    Without pipeline parallelism, the whole model counts as one stage.
    """

    def __init__(self, profile: ModelProfile, choice: Choice, layers: range, load: StageLoad, item_bytes: int) -> None:
        """`item_bytes` is the bytes per element of the trainable weights as a layer receives them, e.g. 2 in bf16."""
        self._profile = profile
        self._load = load
        self._optimizations = optimizations_of(choice)
        self._variant = profile.variant(choice, item_bytes, load.longest_document)
        recompute = 0 if profile.is_forward_only else choice.recompute
        self._checkpointed = range(layers.start, min(layers.stop, recompute))
        self._size = (load.tokens, load.documents, load.longest_document, choice.layout.context)
        self._spans: dict[tuple[int, ...], MemorySpan] = {}
        # The bytes of a micro-batch's hidden states between two layers.
        self.hidden_bytes = load.tokens * profile.hidden_bytes(item_bytes)
        # The most image tokens in one micro-batch, and the bytes of the vectors that the tower computes for them.
        self.image_tokens = 0.0
        self._image_bytes = 0.0
        if profile.images and profile.image_traits and profile.uses_images(layers):
            # Context parallelism splits a sequence between ranks. In the worst case, one rank's part holds all of the
            # sequence's image tokens, or as many as fit in it.
            self.image_tokens = load.tokens * min(1, profile.images.most_share * choice.layout.context)
            vectors = self.image_tokens * profile.image_traits.vectors_per_token
            self._image_bytes = vectors * profile.hidden_bytes(item_bytes)
        # `rebuilt` has the layers whose input is recomputed in the backward pass instead of being saved. `offloaded`
        # has the layers whose saved input is moved to host memory.
        self.rebuilt: set[int] = set()
        self.offloaded: set[int] = set()
        for optimization in self._optimizations:
            self.rebuilt.update(optimization.rebuilt_layers(self._checkpointed))
            self.offloaded.update(optimization.offloaded_layers(self._checkpointed))

    def span(self, part: ModelPart, is_backward: bool = False, keeps_gradients: bool = True) -> MemorySpan:
        """Return the memory that one part of the model, such as a layer, takes in its forward or backward pass.

        If not `keeps_gradients`, each new weight gradient is added to an existing gradient, and then freed.
        """
        span = self._span_for_text(part, is_backward, keeps_gradients)
        tower = self._profile.tower
        if not (tower and self._image_bytes) or part == AFTER:
            return span
        if part != BEFORE:
            # The vision tower's outputs stay in memory until the decoder's forward pass ends. So does the embedding
            # layer's original output, from before the tower's outputs were written into a copy of it.
            return span if is_backward else span.shifted(peak=self._image_bytes + self.hidden_bytes, end=0)
        saved_by_tower = self.image_tokens * tower.saved_per_token
        saved = saved_by_tower
        if self.rebuilt and self._profile.image_traits:
            # `train.pair_layers` saves one input for every two checkpointed layers. It cannot pair two layers if the
            # model adds vision features between them, as Qwen3-VL does, so both of their inputs are saved.
            saved += math.ceil(self._profile.image_traits.last_layer_with_images / 2) * self.hidden_bytes
        span = span.shifted(peak=0, end=-saved if is_backward else saved)
        if is_backward:
            return replace(span, peak=max(span.peak, self._tower_backward_peak()))
        # The tower encodes one image at a time. Joining the images' vectors then briefly takes a second copy of them.
        encoding = self.hidden_bytes + saved_by_tower + self._image_bytes + max(tower.forward_peak, self._image_bytes)
        return replace(span, peak=max(span.peak, encoding))

    def _tower_backward_peak(self) -> float:
        """Return the peak bytes of the vision tower's backward pass, which runs one image at a time."""
        tower = self._profile.tower
        images = self._profile.images
        if not (tower and images and tower.backward_peak):
            return 0
        # While one image is backpropagated, the gradients of the tower's outputs for all the images stay in memory.
        waiting = self._image_bytes
        if self.image_tokens > 1.5 * images.mean_tokens:
            # Autograd sums the weight gradients of several images in a new tensor, before it adds them to `.grad`.
            waiting += tower.trainable * self._profile.trained_item_bytes
        return tower.backward_peak + waiting

    def _span_for_text(self, part: ModelPart, is_backward: bool = False, keeps_gradients: bool = True) -> MemorySpan:
        if isinstance(part, str):
            return self._profile.span(self._variant, part, is_backward, False, keeps_gradients, self._size)
        # Cache the result, so that layers with the same structure can share it. A layer's memory also depends on the
        # four flags in `place`, so they are part of the cache key. The flags say whether the layer is the first with
        # activation checkpointing, is the last with it, runs without it, and has its input recomputed.
        first = self._checkpointed.start
        last = self._checkpointed.stop - 1
        place = (part == first, part == last, part > last, part in self.rebuilt)
        key = (self._profile.counts.kinds[part], is_backward, keeps_gradients, *place)
        if key not in self._spans:
            self._spans[key] = self._layer_span(part, is_backward, keeps_gradients)
        return self._spans[key]

    def _layer_span(self, layer: int, is_backward: bool, keeps_gradients: bool) -> MemorySpan:
        profile = self._profile
        kind = profile.counts.kinds[layer]
        span = profile.span(self._variant, kind, is_backward, layer in self._checkpointed, keeps_gradients, self._size)
        attention_bytes = self._load.tokens * profile.attention_output_bytes(layer)
        layer_pass = LayerPass(
            layer, is_backward, self._checkpointed, self.hidden_bytes, attention_bytes, self._span_for_text
        )
        for optimization in self._optimizations:
            span = optimization.memory(span, layer_pass)
        return span
