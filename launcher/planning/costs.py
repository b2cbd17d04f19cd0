"""One model, as the memory and time models see it, and one way to run it."""

from dataclasses import replace
from functools import cache, cached_property

from launcher.attention.kernels import tile_size
from launcher.attention.ulysses import key_heads_per_rank
from launcher.errors import first_line
from launcher.hardware.devices import DTYPES, trainable_dtype
from launcher.layout import Choice, Engine, Precision
from launcher.model.blueprint import Blueprint
from launcher.model.fusing import fuse
from launcher.model.loss import chunk_rows
from launcher.planning.census import Census
from launcher.planning.tracing.ledger import FIXED, GRADIENTS, LINEAR, Segment, Span
from launcher.planning.tracing.stand_ins import FUSED_FOOTPRINTS
from launcher.planning.tracing.tracer import AFTER, BEFORE, Tracer, Variant

# For a model that cannot be traced: the hidden states' worth that a layer keeps. Llama's keeps about 20.
_ROUGHLY_KEPT = 40


class Costs:
    def __init__(self, blueprint: Blueprint, precision: Precision, kernel: str, on_gpus: bool, liger: bool) -> None:
        self.traits = blueprint.traits
        self.precision = precision
        self.kernel = kernel
        self.on_gpus = on_gpus
        self.trains_all = blueprint.adapter is None
        self.item_bytes = DTYPES[precision].itemsize
        self.trained_item_bytes = trainable_dtype(precision).itemsize
        self._model = blueprint.build(DTYPES[precision], trainable_dtype(precision))
        if liger:
            fuse(self._model, FUSED_FOOTPRINTS)
        self.census = Census(self._model, self.traits)
        self.embedding_item_bytes = self._model.get_input_embeddings().weight.element_size()
        self._trains_head_on_gpu = on_gpus and self._model.get_output_embeddings().weight.requires_grad
        self.trace_failure: str | None = None
        self.span = cache(self._span)

    @property
    def has_host_apart(self) -> bool:
        """A CPU rank's memory is the host's, so there offloading frees nothing."""
        return self.on_gpus

    @cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self._model, self.traits, self.precision, self.kernel, self.census.kinds, self.on_gpus)

    def gathered_item_bytes(self, engine: Engine) -> int:
        """Of a trainable weight as a pass uses it."""
        is_cast = engine == "fsdp" or (engine == "zero3" and self.precision == "bf16" and self.trains_all)
        return self.item_bytes if is_cast else self.trained_item_bytes

    def hidden_bytes(self, engine: Engine) -> int:
        """Of one token between layers."""
        return self.traits.hidden_size * min(self.embedding_item_bytes, self.gathered_item_bytes(engine))

    def variant(self, choice: Choice, longest_document: int) -> Variant:
        """Layouts whose passes hold the same tensors share a variant, and so a trace."""
        ranks, trades_heads = choice.layout.context, choice.strategy == "ulysses" and choice.layout.context > 1
        if trades_heads:
            ranks = next(
                fewer
                for fewer in range(2, ranks + 1)
                if ranks % fewer == 0 and self.key_heads(fewer) == self.key_heads(ranks)
            )
        window = min((site.window for site in self.traits.attention.values() if site.window), default=longest_document)
        return Variant(
            self.gathered_item_bytes(choice.engine) < 4,
            False,
            ranks if trades_heads else min(ranks, 3),
            trades_heads,
            choice.tile,
            next((count for count in (1, 2) if longest_document <= count * window), 8),
        )

    def attention_output_bytes(self, layer: int) -> int:
        """Per token, with its log-sum-exp."""
        return sum(site.heads * (site.width * self.item_bytes + 4) for site in self.census.attention[layer])

    def key_heads(self, ranks: int) -> int:
        """Over all ranks of a Ulysses group, repeats included."""
        return (
            max(key_heads_per_rank(site.heads, site.key_heads, ranks) for site in self.traits.attention.values())
            * ranks
        )

    def segment(self, variant: Variant, part: int | str, is_backward: bool, is_recomputed: bool) -> Segment:
        if not self.trace_failure:
            try:
                # The ends of a pass do not depend on recomputation, so they never call for a trace of their own.
                recomputes = is_recomputed or isinstance(part, str)
                return self._tracer.trace(replace(variant, recomputes=recomputes)).get((part, is_backward), Segment())
            except Exception as error:  # The plan says so. A rough plan is better than refusing to train.
                self.trace_failure = first_line(error)
        return self._rough_segment(part, is_backward, is_recomputed)

    def _span(
        self,
        variant: Variant,
        part: int | str,
        is_backward: bool,
        is_recomputed: bool,
        tokens: int,
        documents: int,
        keeps_gradients: bool,
    ) -> Span:
        rows = min(
            tokens, chunk_rows(tokens, self.traits.hidden_size, self.traits.vocabulary, self._trains_head_on_gpu)
        )
        # A ring's blocks are half of a rank's tokens, and Ulysses attends over all ranks'.
        block = tokens * variant.ranks if variant.trades_heads else tokens if variant.ranks == 1 else tokens // 2
        tile = min(block, tile_size("cuda" if self.on_gpus else "cpu"))
        return self.segment(variant, part, is_backward, is_recomputed).span(
            tokens, rows, tile, documents, keeps_gradients
        )

    def _rough_segment(self, part: int | str, is_backward: bool, is_recomputed: bool) -> Segment:
        census, hidden = self.census, self.traits.hidden_size * 4
        unit = (
            census.layers[part]
            if isinstance(part, int)
            else {BEFORE: census.first_stage, AFTER: census.last_stage}[part]
        )
        working, gradients = hidden * (2 if part == BEFORE else _ROUGHLY_KEPT), 4 * unit.size().trainable
        kept = hidden if is_recomputed else working
        changes = [(LINEAR, working), (LINEAR, kept - working)]
        if is_backward:
            changes = [(LINEAR, working), (FIXED, gradients), (GRADIENTS, gradients), (LINEAR, -working - kept)]
        return Segment(
            list(changes), 100, 2.0 * sum(unit.elements) * (1 + is_backward + (is_backward and is_recomputed))
        )
