"""One model's parameter counts and traces, from which the planner prices any layout."""

from functools import cache, cached_property

from launcher.errors import first_line
from launcher.hardware.devices import DTYPES, trainable_dtype
from launcher.kernels.attention.backends import tile_size
from launcher.kernels.attention.ulysses import kv_heads_per_rank
from launcher.kernels.recurrent.recurrence import all_to_all_elements
from launcher.kernels.recurrent.segments import segment_tokens
from launcher.model.builder import build_training_model
from launcher.model.memory import optimizations_of
from launcher.model.memory.base import MemorySpan
from launcher.model.spec import ModelSpec
from launcher.objectives.base import Objective
from launcher.objectives.cross_entropy import chunk_rows
from launcher.parallel.plans import Choice, KernelChoice, Precision
from launcher.planning.costs.parameter_counts import ParameterCounts
from launcher.planning.costs.tracing.footprints import footprints_of
from launcher.planning.costs.tracing.recorder import FIXED, GRADIENTS, LINEAR, Extent, TraceSegment
from launcher.planning.costs.tracing.tracer import AFTER, BEFORE, Tracer, TraceVariant

# For a model that cannot be traced: the hidden states' worth that a layer keeps. Llama's keeps about 20.
_ROUGHLY_KEPT = 40


class ModelProfile:
    def __init__(
        self,
        spec: ModelSpec,
        objective: Objective,
        precision: Precision,
        kernels: tuple[KernelChoice, ...],
        on_gpus: bool,
        compiles: bool,
    ) -> None:
        self.traits, self.precision, self.kernels, self.on_gpus = spec.traits, precision, kernels, on_gpus
        self.trains_all = spec.adapter is None
        self.item_bytes = DTYPES[precision].itemsize
        self.trained_item_bytes = trainable_dtype(precision).itemsize
        self.objective = objective
        head_loss = objective.head_loss(spec.traits.logits)
        self._model = build_training_model(spec, precision, head_loss, footprints_of(kernels, on_gpus), compiles)
        self.counts = ParameterCounts(self._model.model, self.traits)
        self._embedding_item_bytes = self._model.model.get_input_embeddings().weight.element_size()
        self._trains_head_on_gpu = on_gpus and self._model.head.weight.requires_grad
        self.trace_failure: str | None = None
        self.span, self.scan_ranks = cache(self._span), cache(self._scan_ranks)

    @property
    def has_host_apart(self) -> bool:
        """Whether offloading frees memory. A CPU rank's memory is the host's already."""
        return self.on_gpus

    @cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self._model, self.objective, self.kernels, self.counts.kinds, self.on_gpus)

    def hidden_bytes(self, weight_item_bytes: int) -> int:
        """Give the size of one token's hidden state, when trainable weights are used in elements of that size."""
        return self.traits.hidden_size * min(self._embedding_item_bytes, weight_item_bytes)

    def variant(self, choice: Choice, weight_item_bytes: int, longest_document: int) -> TraceVariant:
        """Describe the trace for a choice. Layouts whose micro-batches hold the same tensors share one."""
        ranks = min(choice.layout.context, 3)
        if choice.uses_ulysses:
            most = choice.layout.context
            ranks = next(
                n for n in range(2, most + 1) if most % n == 0 and self.num_kv_heads(n) == self.num_kv_heads(most)
            )
        window = min((site.window for site in self.traits.attention.values() if site.window), default=longest_document)
        windows = next((count for count in (1, 2) if longest_document <= count * window), 8)
        optimizations = tuple(traced for saving in optimizations_of(choice) if (traced := saving.in_trace()))
        return TraceVariant(
            weight_item_bytes < 4,
            optimizations,
            ranks,
            choice.uses_ulysses,
            windows,
            self.scan_ranks(choice.layout.context),
            choice.layout.expert,
        )

    def _scan_ranks(self, ranks: int) -> int:
        """Find the fewest ranks whose scans take as much memory per token as those of so many do."""
        sites = self.traits.recurrent_sites

        def traded(count: int) -> list[int]:
            return [all_to_all_elements(site, count) for site in sites]

        return (
            next(count for count in range(min(2, ranks), ranks + 1) if traded(count) == traded(ranks)) if sites else 1
        )

    def attention_output_bytes(self, layer: int) -> int:
        """Give the size of a layer's attention output for one token, with its log-sum-exp."""
        return sum(site.heads * (site.head_dim * self.item_bytes + 4) for site in self.traits.layers[layer].attention)

    def num_kv_heads(self, ranks: int) -> int:
        """Count the key heads on all ranks of a Ulysses group, repeats included."""
        sites = self.traits.attention.values()
        return ranks * max((kv_heads_per_rank(site.heads, site.num_kv_heads, ranks) for site in sites), default=0)

    def segment(self, variant: TraceVariant, part: int | str, is_backward: bool, is_checkpointed: bool) -> TraceSegment:
        if not self.trace_failure:
            try:
                # What lies outside the layers is the same either way, and so never calls for a trace of its own.
                trace = self._tracer.trace(variant, is_checkpointed or isinstance(part, str))
                return trace.get((part, is_backward), TraceSegment())
            except Exception as error:  # The plan says so. A rough plan is better than refusing to train.
                self.trace_failure = first_line(error)
        return self._rough_segment(part, is_backward, is_checkpointed)

    def chunk_rows(self, tokens: int) -> int:
        """Give the rows of logits that the loss makes at once, in a micro-batch whose every token is a target."""
        traits = self.traits
        return min(tokens, chunk_rows(tokens, traits.hidden_size, traits.vocabulary, self._trains_head_on_gpu))

    def _span(
        self,
        variant: TraceVariant,
        part: int | str,
        is_backward: bool,
        is_checkpointed: bool,
        keeps_gradients: bool,
        size: tuple[int, int, int, int],
    ) -> MemorySpan:
        """Scale a part's trace to a micro-batch of that `size`: its tokens, documents, longest document and ranks."""
        tokens, documents, longest, ranks = size
        rows = self.chunk_rows(tokens)
        # A ring's blocks are half of a rank's tokens, and Ulysses attends over all ranks'.
        block = tokens * variant.ranks if variant.uses_ulysses else tokens if variant.ranks == 1 else tokens // 2
        tile = min(block, tile_size("cuda" if self.on_gpus else "cpu"))
        segment = self.segment(variant, part, is_backward, is_checkpointed)
        scan_rows = min(longest, segment_tokens(not self.on_gpus)) / ranks
        return segment.span(Extent(tokens, longest, documents, rows, tile, scan_rows), keeps_gradients)

    def _rough_segment(self, part: int | str, is_backward: bool, is_checkpointed: bool) -> TraceSegment:
        counts, hidden = self.counts, self.traits.hidden_size * 4
        ends = {BEFORE: counts.first_stage, AFTER: counts.last_stage}
        unit = counts.layers[part] if isinstance(part, int) else ends[part]
        working, gradients = hidden * (2 if part == BEFORE else _ROUGHLY_KEPT), 4 * unit.size().trainable
        kept = hidden if is_checkpointed else working
        changes = [(LINEAR, working), (LINEAR, kept - working)]
        if is_backward:
            changes = [(LINEAR, working), (FIXED, gradients), (GRADIENTS, gradients), (LINEAR, -working - kept)]
        products = 1 if not is_backward else 3 if is_checkpointed else 2
        return TraceSegment(list(changes), launches=100, flops_per_token=2.0 * unit.elements * products)
