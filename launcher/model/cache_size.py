"""The memory that generating needs besides the weights: each row's cache, and the activations of a forward pass."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel
from transformers.integrations import sdpa_attention

from launcher.kernels.recurrent.operations import Convolution, RecurrentSite
from launcher.model.traits import LayerTraits, Traits

# The most replies that one copy of the model decodes at a time.
MAX_ROWS = 256
# The most tokens in a prefill, which is the forward pass over some prompts. A longer prompt is prefilled by itself.
PREFILL_TOKENS = 4096
# A layer's temporary activations during a prefill, as a multiple of the size of the hidden states.
_WORKING_STATES = 16
# The copies of the hidden states that live through a whole layer, such as the residual and the embeddings.
_LASTING_STATES = 4
# The fp32 copies of a row's logits that exist while its token is chosen. Top-p sampling needs the most.
_LOGIT_COPIES = 8
# The fp32 copies of one layer's recurrent state that exist while that layer runs.
_STATE_COPIES = 4
# The fp32 copies of the attention scores that exist in transformers' eager attention.
_SCORE_COPIES = 3


@dataclass(frozen=True)
class LayerCache:
    """The size of one decoder layer's cache for one row."""

    token_bytes: int
    # The most tokens that the layer keeps, or None if it keeps them all.
    window: int | None
    state_bytes: int

    def row_bytes(self, tokens: int) -> int:
        return self.token_bytes * min(tokens, self.window or tokens) + self.state_bytes


@dataclass(frozen=True)
class CacheSize:
    """Models the memory that a `Decoder` allocates. `tokens` is always the length of a prompt plus its reply."""

    layers: tuple[LayerCache, ...]
    vocabulary: int
    # The bytes of one layer's temporary activations, for each token of a prefill.
    activation_bytes: int
    # The bytes of a prefill's attention mask and scores, for each pair of tokens.
    pair_bytes: int
    # Whether transformers builds those even for a single prompt, which has no padding to mask.
    always_masks: bool
    # The temporary copies of one layer's cache. There are two when the batch changes. There is one for each query head
    # of a group if attention repeats the keys and values.
    layer_copies: int

    @classmethod
    def of(cls, model: PreTrainedModel, traits: Traits, dtype: torch.dtype) -> Self:
        """`model` is the stock model, and needs no weights."""
        heads = getattr(model.config.get_text_config(), "num_attention_heads", 0)
        is_eager = model.config.get_text_config()._attn_implementation == "eager"
        repeats_kv = is_eager or not hasattr(sdpa_attention, "pack_gqa")
        groups = [site.heads // site.num_kv_heads for site in traits.attention.values()] if repeats_kv else []
        return cls(
            layers=tuple(_layer_cache(layer, traits, dtype) for layer in traits.layers),
            vocabulary=traits.vocabulary,
            activation_bytes=_activation_bytes(model, traits, dtype),
            pair_bytes=1 + dtype.itemsize + (_SCORE_COPIES * 4 * heads if is_eager else 0),
            always_masks=is_eager or any(site.window for site in traits.attention.values()),
            layer_copies=max([2, *groups]),
        )

    def row_bytes(self, tokens: int) -> int:
        """Return the memory for each reply in the batch: its cache in all layers, and its temporary tensors."""
        return sum(layer.row_bytes(tokens) for layer in self.layers) + self.working_row_bytes(tokens)

    def working_row_bytes(self, tokens: int) -> int:
        """Return the memory for one row's temporary tensors."""
        of_a_layer = max(
            self.layer_copies * layer.row_bytes(tokens) + _STATE_COPIES * layer.state_bytes for layer in self.layers
        )
        return of_a_layer + _LOGIT_COPIES * 4 * self.vocabulary

    def prefill_bytes(self, longest_prompt: int, prompts: int) -> int:
        """Return the memory for the activations of the largest prefill, when answering `prompts` prompts."""
        tokens = max(longest_prompt, min(PREFILL_TOKENS, longest_prompt * prompts))
        # transformers keeps the whole prompt in a sliding layer's cache until the first new token.
        past_windows = sum(layer.token_bytes for layer in self.layers if longest_prompt > (layer.window or math.inf))
        pairs = tokens * longest_prompt if self.always_masks else min(tokens * longest_prompt, PREFILL_TOKENS**2 // 2)
        return tokens * (self.activation_bytes + past_windows) + pairs * self.pair_bytes


def _activation_bytes(model: PreTrainedModel, traits: Traits, dtype: torch.dtype) -> int:
    """Return the most bytes of a layer's temporary activations for one token. Adapters and experts may need more."""
    hidden_bytes = traits.hidden_size * dtype.itemsize
    # An adapted projection has the gate's output, the frozen output and the result in `dtype`, and two tensors in fp32.
    widths = [module.out_features for module in model.modules() if isinstance(module, LoraLayer)]
    in_an_adapter = max(widths, default=0) * (3 * dtype.itemsize + 2 * 4)
    # Each chosen expert has a copy of the token, its inner activations and its output.
    in_experts = 3 * hidden_bytes * (getattr(model.config.get_text_config(), "num_experts_per_tok", 0) or 0)
    return max(_WORKING_STATES * hidden_bytes, _LASTING_STATES * hidden_bytes + max(in_an_adapter, in_experts))


def _layer_cache(layer: LayerTraits, traits: Traits, dtype: torch.dtype) -> LayerCache:
    if traits.cannot_pack:
        # Probing could not see inside this model's layers. Assume keys and values as wide as the hidden states.
        return LayerCache(token_bytes=2 * traits.hidden_size * dtype.itemsize, window=None, state_bytes=0)
    windows = [site.window for site in layer.attention]
    return LayerCache(
        token_bytes=sum(2 * site.num_kv_heads * site.head_dim * dtype.itemsize for site in layer.attention),
        window=max(filter(None, windows)) if windows and all(windows) else None,
        state_bytes=sum(4 * _state_elements(site) for site in layer.recurrent),
    )


def _state_elements(site: RecurrentSite) -> int:
    """Return the size of one row's state. A convolution keeps its last inputs, and a scan a matrix for each head."""
    if isinstance(site.operation, Convolution):
        return max(map(math.prod, site.shapes))
    vectors = [shape for shape in site.shapes[: site.operation.token_inputs] if len(shape) > 1]
    return max(map(math.prod, vectors)) * max(shape[-1] for shape in vectors)
