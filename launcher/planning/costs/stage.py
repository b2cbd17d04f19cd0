"""What a micro-batch takes on one pipeline stage: the traced memory, corrected for the savings in use."""

from dataclasses import dataclass

from launcher.model.memory import optimizations_of
from launcher.model.memory.base import LayerPass, MemorySpan
from launcher.parallel.plans import Choice
from launcher.planning.costs.profile import ModelProfile
from launcher.planning.costs.tracing.tracer import AFTER, BEFORE

ModelPart = int | str  # A layer's number, BEFORE or AFTER.


@dataclass(frozen=True)
class StageLoad:
    """A rank's work in a step: so many micro-batches, each of at most so many tokens and documents."""

    micro_batches: int
    tokens: int
    documents: int
    longest_document: int
    # How many ranks NVLink joins, this one included.
    nvlink_ranks: int = 1


class Timeline:
    """The bytes in use, and the most there have been."""

    def __init__(self, live: float = 0) -> None:
        self.live = self.peak = live

    def add(self, size: float) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def spike(self, size: float) -> None:
        self.peak = max(self.peak, self.live + size)

    def run(self, span: MemorySpan) -> None:
        self.spike(span.peak)
        self.live += span.end


def parts_of(layers: range, is_first: bool, is_last: bool) -> list[ModelPart]:
    return [*([BEFORE] if is_first else []), *layers, *([AFTER] if is_last else [])]


class StageActivations:
    """The activations of the stage that holds `layers`. Without a pipeline, the one stage is the whole model."""

    def __init__(self, profile: ModelProfile, choice: Choice, layers: range, load: StageLoad, item_bytes: int) -> None:
        """`item_bytes` is the size of an element of a trainable weight, as the engine hands it to a layer."""
        self._profile, self._load, self._savings = profile, load, optimizations_of(choice)
        self._variant = profile.variant(choice, item_bytes, load.longest_document)
        self._checkpointed = range(layers.start, min(layers.stop, choice.recompute))
        self._size = load.tokens, load.documents, load.longest_document, choice.layout.context
        self._spans: dict[tuple[int, ...], MemorySpan] = {}
        self.hidden_bytes = load.tokens * profile.hidden_bytes(item_bytes)
        self.rebuilt = {layer for saving in self._savings for layer in saving.rebuilt_layers(self._checkpointed)}
        self.offloaded = {layer for saving in self._savings for layer in saving.offloaded_layers(self._checkpointed)}

    def span(self, part: ModelPart, is_backward: bool = False, keeps_gradients: bool = True) -> MemorySpan:
        """Give a part's memory in one direction. A gradient that is not kept is added to an earlier one, and freed."""
        if isinstance(part, str):
            return self._profile.span(self._variant, part, is_backward, False, keeps_gradients, self._size)
        # Layers differ only by their kind and by where they lie among the checkpointed ones.
        first, last = self._checkpointed.start, self._checkpointed.stop - 1
        place = (part == first, part == last, part > last, part in self.rebuilt)
        key = (self._profile.counts.kinds[part], is_backward, keeps_gradients, *place)
        if key not in self._spans:
            self._spans[key] = self._layer_span(part, is_backward, keeps_gradients)
        return self._spans[key]

    def _layer_span(self, layer: int, is_backward: bool, keeps_gradients: bool) -> MemorySpan:
        profile, load, kind = self._profile, self._load, self._profile.counts.kinds[layer]
        span = profile.span(self._variant, kind, is_backward, layer in self._checkpointed, keeps_gradients, self._size)
        attention_bytes = load.tokens * profile.attention_output_bytes(layer)
        run = LayerPass(layer, is_backward, self._checkpointed, self.hidden_bytes, attention_bytes, self.span)
        for saving in self._savings:
            span = saving.memory(span, run)
        return span
