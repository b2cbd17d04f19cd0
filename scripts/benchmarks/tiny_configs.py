"""A tiny config of any model type: its default one, shrunk by the names of its settings. Nothing here uses shardfit."""

import copy
import re
from typing import Any

from transformers import CONFIG_MAPPING

from scripts.benchmarks.tiny_exceptions import EXCEPTIONS

Settings = dict[str, Any]
VOCABULARY = 101  # Odd, so that no rank count divides it.
PLAIN_TOKENS = range(3, 64)  # Special tokens lie on either side.

_MOST_KINDS = 4  # A list with more values gives each layer a number of its own.
_DEPTH = re.compile(r"(\w+_)?(n_layers?|num_hidden_layers|num_layers)|(num_)?(en|de)coder_layers|depth|num_blocks")
_KEY_HEADS = re.compile(r"(\w+_)?num_(key_value|kv)_heads|kv_n_heads|num_query_groups")
_TOKEN = re.compile(r"\w*token_(ids?|index)|\w+_(patch|start|end|newline|res|loc|mask|subpatch)_id")
_LAYER_NUMBERS = re.compile(
    r"cross_attention_layers|full_attn_idxs|hybrid_layer_ids|(moe|mlp_only|index|rope_scaling)_layers|attn_layer_indices"
)
# The most that a whole number may be. The first pattern that matches its name counts.
_LIMITS = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab": VOCABULARY,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length|model_max_length": 256,
    # Shorter than the documents, so that ignoring them shows.
    r"sliding_window(_size)?|(attention_|keep_)?window_size|local_attention(_window_len)?": 8,
    r"heavily_compressed_attention": 8,
    r"attention_chunk_size|index_topk|indexer_budget|(mamba_)?chunk_size|rel_extent": 16,
    r"index_(block_size|kpool|compression|num_local_tokens)|split_ngram_parts": 4,
    r"index_topk_blocks|first_k_dense_replace|num_dense_layers|n_group|topk_group": 1,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|zero_expert_num|(mamba_)?n_?groups|o_groups": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"mamba_(n|num)_heads": 8,
    r"codebook_size": 8,
    r"linear_num_key_heads": 2,
    r"(\w+_)?(n_heads?|num_heads|attention_heads|num_value_heads)": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim|(\w+_)?(d_state|state_size)|(\w+_)?(dt|time_step)_rank|d_rel": 8,
    r"(\w+_)?(head_?dim|head_size|d_head|dim_head)|d_kv|kv_channels|query_pre_attn_scalar": 16,
    r"\w+_rank|hc_lowrank|hidden_size_per_layer_input|\w*multiple_of": 16,
    r"\w*(moe|expert|shared)\w*_(intermediate_size|hidden_size|dim)": 32,
    r"(\w+_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size)|d_ff|dff|dim_ff|d_inner|mlp_dim|feed_forward_size": 96,
    r"(\w+_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|output_dim|input_dim|channels)": 64,
    r"d_model|n_embd|emb_dim|lru_width|word_embed_proj_dim|projection_dim|adapter_(in|out)_dim|codebook_dim": 64,
    r"image_token_embed_dim|num_embeddings|position_embedding_size|hidden_size_global": 64,
}


def tiny_config(model_type: str) -> Any:
    kind = CONFIG_MAPPING[model_type]
    return kind.from_dict(_shrunk(kind().to_dict(), {}))


def _shrunk(settings: Settings, tokens: dict[int, int]) -> Settings:
    """`tokens` has the new ids of the special tokens, which nested configs must agree on."""
    small = {name: _value(str(name), value, tokens) for name, value in settings.items()}
    heads = next((settings[name] for name in ("num_attention_heads", "num_heads") if settings.get(name)), None)
    for name, value in settings.items():
        if _KEY_HEADS.fullmatch(str(name)) and type(value) is int:
            small[name] = min(value, 4 if value == heads else 2)
    if "qk_rope_head_dim" in settings and settings.get("head_dim") == settings["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    small |= _fewer_layers(settings, small)
    if "is_decoder" in small and not small.get("is_encoder_decoder"):
        small["is_decoder"] = True
    return small | copy.deepcopy(EXCEPTIONS.get(settings.get("model_type", ""), {}))


def _value(name: str, value: Any, tokens: dict[int, int]) -> Any:
    if isinstance(value, dict):
        return _shrunk(value, tokens)
    if isinstance(value, list):
        return [_value(name, each, tokens) for each in value]
    if type(value) in (int, float) and re.search(r"drop(out|_path|_rate)|pdrop|layerdrop|jitter", name):
        return type(value)(0)
    if type(value) is not int:
        return value
    if _TOKEN.fullmatch(name):
        return value if value < PLAIN_TOKENS.start else tokens.setdefault(value, PLAIN_TOKENS.stop + len(tokens))
    if _DEPTH.fullmatch(name):
        return min(value, 2)
    return min(value, next((most for pattern, most in _LIMITS.items() if re.fullmatch(pattern, name)), value))


def _fewer_layers(settings: Settings, small: Settings) -> Settings:
    """Keep the first two layers, and the first of each other kind."""
    counts = [name for name in settings if _DEPTH.fullmatch(str(name)) and type(settings[name]) is int]
    depth = settings.get("num_hidden_layers") or len(settings.get("layers_block_type") or ())
    depth = depth or max((settings[name] for name in counts), default=0)
    lists = {name: value for name, value in small.items() if isinstance(value, list)}
    numbered = {name: value for name, value in lists.items() if _LAYER_NUMBERS.fullmatch(name)}
    per_layer = {name: value for name, value in lists.items() if len(value) == depth > 4 and name not in numbered}
    overrides = {int(layer): own for layer, own in (small.get("per_layer_config") or {}).items()}
    marks = [each for each in per_layer.values() if len(set(map(repr, each))) <= _MOST_KINDS]
    marks += [[at in each for at in range(depth)] for each in numbered.values()]
    kinds = [[each[at] for each in marks] for at in range(depth)]
    kept = [at for at, kind in enumerate(kinds) if at < 2 or kinds.index(kind) == at]
    changes: Settings = {name: len(kept) for name in counts if settings[name] == depth}
    changes |= {name: [each[at] for at in kept] for name, each in per_layer.items()}
    changes |= {name: [kept.index(at) for at in each if at in kept] for name, each in numbered.items()}
    if overrides:
        changes["per_layer_config"] = {kept.index(at): own for at, own in overrides.items() if at in kept}
    return changes
