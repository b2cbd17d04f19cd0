"""One model's parameter counts and traces, from which the planner predicts any layout's memory and time."""

import copy
from functools import cache, cached_property, partial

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
from launcher.model.traits import ImageTraits
from launcher.objectives.base import Objective
from launcher.objectives.cross_entropy import chunk_rows
from launcher.parallel.mesh import divisors
from launcher.parallel.plans import Choice, KernelChoice, Precision
from launcher.planning.costs.parameter_counts import ParameterCounts
from launcher.planning.costs.tower import TowerCost, tower_cost
from launcher.planning.costs.tracing.footprints import footprints_of
from launcher.planning.costs.tracing.recorder import FIXED, GRADIENTS, LINEAR, Extent, TraceSegment
from launcher.planning.costs.tracing.tracer import AFTER, BEFORE, Tracer, TraceVariant
from launcher.planning.workload import ImageLoad

# If a model cannot be traced, a layer's activations are assumed to be this many times the size of the layer's input.
# This is on the safe side: for a Llama layer, the factor is about 20.
_ROUGH_ACTIVATIONS = 40


class ModelProfile:
    """Builds a model on the meta device, counts its parameters, and traces it on fake tensors to measure its costs.

    Settings that change which tensors are allocated, such as the context-parallel size, form a `TraceVariant`. Each
    variant is traced when it is first needed.
    """

    def __init__(
        self,
        spec: ModelSpec,
        objective: Objective,
        precision: Precision,
        kernels: tuple[KernelChoice, ...],
        on_gpus: bool,
        compiles: bool,
        is_forward_only: bool = False,
    ) -> None:
        self.spec = spec
        # These three are None for a job without images. `with_images` sets them.
        self.images: ImageLoad | None = None
        self.image_traits: ImageTraits | None = None
        self.tower: TowerCost | None = None
        self.traits = spec.traits
        self.objective = objective
        self.precision = precision
        self.kernels = kernels
        self.on_gpus = on_gpus
        self.is_forward_only = is_forward_only
        self.trains_all = spec.adapter is None
        # The bytes per element of the compute dtype, and of the dtype in which trainable weights are stored.
        self.item_bytes = DTYPES[precision].itemsize
        self.trained_item_bytes = trainable_dtype(precision).itemsize
        head_loss = objective.head_loss(spec.traits.logits)
        self._model = build_training_model(spec, precision, head_loss, footprints_of(kernels, on_gpus), compiles)
        self.counts = ParameterCounts(self._model.model, self.traits)
        self._embedding_item_bytes = self._model.model.get_input_embeddings().weight.element_size()
        self._trains_head_on_gpu = on_gpus and self._model.head.weight.requires_grad
        # The error message, if tracing the model has failed. Once it is set, activations are only estimated roughly.
        self.trace_failure: str | None = None
        self.span = cache(self._span)
        self._cached_scan_ranks = cache(self._scan_ranks)
        self.with_images = cache(self._with_images)
        self._tower_cost = cache(partial(tower_cost, spec, precision, on_gpus, not is_forward_only))

    def _with_images(self, images: ImageLoad) -> "ModelProfile":
        """Return the profile of this model on data with `images`. The two profiles share their traces."""
        profile = copy.copy(self)
        profile._tracer = self._tracer
        profile.span = cache(profile._span)
        profile.images = images
        profile.image_traits = self.spec.image_traits
        profile.tower = self._tower_cost(images.settings, images.largest_size)
        return profile

    @property
    def has_host_apart(self) -> bool:
        """Whether host memory is separate from device memory, so that offloading helps. This is False for CPU ranks."""
        return self.on_gpus

    @property
    def matmul_passes(self) -> int:
        """A micro-batch's matmul FLOPs, as a multiple of the FLOPs of its forward pass.

        This is 3 for full fine-tuning, 2 for an adapter (frozen weights need no gradient), and 1 for evaluation.
        """
        if self.is_forward_only:
            return 1
        return 3 if self.trains_all else 2

    @cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self._model, self.objective, self.kernels, self.counts.kinds, self.on_gpus, self.is_forward_only)

    def uses_images(self, layers: range) -> bool:
        """Say whether the pipeline stage that holds `layers` runs the vision tower."""
        return bool(self.image_traits and self.image_traits.reaches(layers, self.traits.flow))

    def hidden_bytes(self, weight_item_bytes: int) -> int:
        """Return the size in bytes of one token's hidden state.

        `weight_item_bytes` is the bytes per element of a trainable weight when a layer receives it. For example, it is
        2 if FSDP casts the weights to bf16.
        """
        return self.traits.hidden_size * min(self._embedding_item_bytes, weight_item_bytes)

    def attention_output_bytes(self, layer: int) -> int:
        """Return the bytes of a layer's attention output for one token, with its fp32 log-sum-exp."""
        return sum(site.heads * (site.head_dim * self.item_bytes + 4) for site in self.traits.layers[layer].attention)

    def chunk_rows(self, tokens: int) -> int:
        """Return how many tokens' logits the loss computes at once, in a micro-batch of `tokens` tokens.

        This assumes that every token has a label, so that none is masked out of the loss.
        """
        traits = self.traits
        return min(tokens, chunk_rows(tokens, traits.hidden_size, traits.vocabulary, self._trains_head_on_gpu))

    def variant(self, choice: Choice, weight_item_bytes: int, longest_document: int) -> TraceVariant:
        """Return the settings with which to trace the model, in order to predict the memory that `choice` needs.

        A `Choice` is one candidate way to run the job. If two candidates allocate the same tensors per token, the same
        settings are returned for both, so the model is traced only once.
        """
        window = min((site.window for site in self.traits.attention.values() if site.window), default=longest_document)
        in_trace = (optimization.in_trace() for optimization in optimizations_of(choice))
        return TraceVariant(
            gathers_cast=weight_item_bytes < 4,
            optimizations=tuple(optimization for optimization in in_trace if optimization),
            ranks=self._attention_ranks(choice),
            uses_ulysses=choice.uses_ulysses,
            windows=next((count for count in (1, 2) if longest_document <= count * window), 8),
            scan_ranks=self._cached_scan_ranks(choice.layout.context),
            expert_parallel_size=choice.layout.expert,
            two_way=self.image_traits.two_way if self.image_traits else "nowhere",
            image_share=self.images.most_share if self.images else 0,
        )

    def _attention_ranks(self, choice: Choice) -> int:
        """Return the smallest context-parallel size whose attention takes the same memory per token as in `choice`.

        Attention is traced at that size, so that one trace serves several sizes. For example, ring attention on 8 ranks
        is traced on 3 ranks.
        """
        ranks = choice.layout.context
        if not choice.uses_ulysses:
            return min(ranks, 3)  # A ring of more than 3 ranks allocates the same buffers as a ring of 3.
        kv_heads = self._ulysses_kv_heads(ranks)
        return next(size for size in divisors(ranks) if size > 1 and self._ulysses_kv_heads(size) == kv_heads)

    def _ulysses_kv_heads(self, ranks: int) -> int:
        """Return the total number of KV heads that `ranks` ranks hold under Ulysses attention.

        Ulysses copies KV heads if they cannot be divided evenly among the ranks, and every copy is counted.
        """
        sites = self.traits.attention.values()
        return ranks * max((kv_heads_per_rank(site.heads, site.num_kv_heads, ranks) for site in sites), default=0)

    def _scan_ranks(self, ranks: int) -> int:
        """Return the context-parallel size at which to trace recurrent scans, such as those of Mamba layers.

        `ranks` is the job's context-parallel size. A scan's memory per token depends on that size only through the
        number of elements that its all-to-all sends. Return the smallest size that sends the same number, so that one
        trace serves several sizes.
        """
        sites = self.traits.recurrent_sites
        if not sites or ranks == 1:
            return 1

        def exchanged(size: int) -> list[int]:
            return [all_to_all_elements(site, size) for site in sites]

        return next(size for size in range(2, ranks + 1) if exchanged(size) == exchanged(ranks))

    def segment(self, variant: TraceVariant, part: int | str, is_backward: bool, is_checkpointed: bool) -> TraceSegment:
        """Return the trace of the forward or backward pass of one part of the model, such as a layer.

        The model is traced on first use. If tracing fails, a rough estimate is returned.
        """
        if self.is_forward_only and is_backward:
            return TraceSegment()
        # Activation checkpointing makes no difference in a forward-only job, or outside the decoder layers. In those
        # cases, always use the trace that has checkpointing on. This can save tracing the model a second time with
        # checkpointing off.
        is_checkpointed = is_checkpointed or self.is_forward_only
        if not self.trace_failure:
            try:
                trace = self._tracer.trace(variant, is_checkpointed or isinstance(part, str))
                return trace.get((part, is_backward), TraceSegment())
            except Exception as error:  # A rough plan, with a warning, is better than refusing to train.
                self.trace_failure = first_line(error)
        return self._rough_segment(part, is_backward, is_checkpointed)

    def _span(
        self,
        variant: TraceVariant,
        part: int | str,
        is_backward: bool,
        is_checkpointed: bool,
        keeps_gradients: bool,
        size: tuple[int, int, int, int],
    ) -> MemorySpan:
        """Return the memory that one part of the model takes in one pass, by scaling its trace to a real micro-batch.

        `size` describes the micro-batch: (tokens, documents, length of the longest document, context-parallel size).
        """
        tokens, documents, longest_document, ranks = size
        if variant.uses_ulysses:  # Each rank attends over the tokens of all ranks.
            attention_block = tokens * variant.ranks
        elif variant.ranks > 1:  # In ring attention, each block holds half of a rank's tokens.
            attention_block = tokens // 2
        else:
            attention_block = tokens
        extent = Extent(
            tokens=tokens,
            longest_document=longest_document,
            documents=documents,
            chunk_rows=self.chunk_rows(tokens),
            tile=min(attention_block, tile_size("cuda" if self.on_gpus else "cpu")),
            scan_rows=min(longest_document, segment_tokens(not self.on_gpus)) / ranks,
        )
        span = self.segment(variant, part, is_backward, is_checkpointed).span(extent, keeps_gradients)
        if self.is_forward_only and part == AFTER and extent.chunk_rows < tokens and not self.objective.needs.teacher:
            # The trace computes only one chunk of logits. With several chunks, an evaluation still holds one chunk's
            # fp32 logits while it computes the next chunk, so add those logits to the peak. Distillation does not.
            return span.shifted(peak=4 * extent.chunk_rows * self.traits.vocabulary, end=0)
        return span

    def _rough_segment(self, part: int | str, is_backward: bool, is_checkpointed: bool) -> TraceSegment:
        """Estimate the memory and FLOPs of a part of the model from its parameter count and the hidden size alone."""
        counts = self.counts
        outside_layers = {BEFORE: counts.first_stage, AFTER: counts.last_stage}
        unit = counts.layers[part] if isinstance(part, int) else outside_layers[part]
        hidden = self.traits.hidden_size * 4
        working = hidden * (2 if part == BEFORE else _ROUGH_ACTIVATIONS)
        saved = hidden if is_checkpointed else working
        if self.is_forward_only and isinstance(part, int):
            saved = 0
        changes: list[tuple[int, float]]
        if is_backward:
            gradients = 4 * unit.size().trainable
            changes = [(LINEAR, working), (FIXED, gradients), (GRADIENTS, gradients), (LINEAR, -working - saved)]
            matmuls = 3 if is_checkpointed else 2
        else:
            changes = [(LINEAR, working), (LINEAR, saved - working)]
            matmuls = 1
        return TraceSegment(changes, launches=100, flops_per_token=2.0 * unit.elements * matmuls)
