"""Keeping the attention output of a checkpointed layer, so that recomputation skips attention.

The memory for the attention output ([tokens, heads, head_dim]) and its log-sum-exp grows linearly with the sequence
length. The time to recompute them grows quadratically. So this optimization spends a little memory to gain speed, and
the planner tries it only if the job already fits in memory.
"""

from launcher.kernels.attention.keeping import keeping_contexts
from launcher.model.memory.base import LayerPass, Layers, MemoryOptimization, MemorySpan, Slowdown
from launcher.model.traits import Traits
from launcher.recipe.schema import Recipe


class KeptAttention(MemoryOptimization):
    key = "keep_attention"
    tried = "for speed"

    def apply(self, layers: Layers) -> None:
        layers.checkpoint_contexts = keeping_contexts

    def obstacle(self, recipe: Recipe, traits: Traits) -> str | None:
        has_dropout = any(site.dropout for site in traits.attention.values())
        if not traits.attention:
            return traits.cannot_pack or "it has no attention"
        return "its attention has dropout" if has_dropout else None

    def memory(self, traced: MemorySpan, run: LayerPass) -> MemorySpan:
        # `traced` is the memory that one pass of the layer uses if the attention output is not kept. If the output is
        # kept, the forward pass holds on to it, and the backward pass no longer allocates it. So add the output's size
        # for a forward pass, and subtract it for a backward pass.
        kept = -run.attention_output_bytes if run.is_backward else run.attention_output_bytes
        return traced.shifted(kept, kept) if run.layer in run.checkpointed else traced

    def slowdown(self, is_checkpointed: bool) -> Slowdown:
        return Slowdown(attention_forwards=-1 if is_checkpointed else 0)
