"""By model type, nested ones too: what to set after shrinking, where the generic rule does not give a fair model."""

from typing import Any

_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _layers(*kinds: str, under: str = "layer_types") -> dict[str, Any]:
    return {"num_hidden_layers": len(kinds), under: list(kinds)}


def _rotary(**settings: Any) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": 1e4, **settings}


_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_SHARED_KEYS = _layers(_SLIDING, _FULL, _SLIDING, _FULL) | {"num_kv_shared_layers": 2}
_GEMMA_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_IMAGE_TOKENS = {"<image>": 90, "<|extra_200|>": 91}

# The default config leaves something out, or its sizes have to agree.
_TO_RUN: dict[str, dict[str, Any]] = {
    "apertus1p5": {"image_token_offset": 80, "audio_token_offset": 88},
    "bailing_hybrid": {"num_expert_group": 1, "topk_group": 1},
    "chameleon": {"vocabulary_map": _IMAGE_TOKENS},
    "cohere_compass_text": {"rope_parameters": {_FULL: _rotary(mrope_section=[3, 3, 2])}},
    "cosmos3_edge_text": {"rope_parameters": _rotary(mrope_section=[3, 3, 2])},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 1e4}},
    "deepseek_ocr2_text": _EXPERTS | _layers("dense", "sparse", under="mlp_layer_types"),
    "deepseek_v2": _EXPERTS | {"first_k_dense_replace": 1},
    "diffusion_gemma_text": _GEMMA_EXPERTS,
    "dory": _layers(_SLIDING, _SLIDING, _FULL) | {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
    "dots1": _EXPERTS,
    "dots3_note_audio_encoder": {"adapter_input_size": 64},
    "emu3": {"vocabulary_map": _IMAGE_TOKENS},
    "ernie4_5_vl_moe_text": {"rope_parameters": _rotary(mrope_section=[3, 3, 2])},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 16},
    "gemma3n_text": _SHARED_KEYS | {"intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8", "spatial_target_layers": [1]},
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "hunyuan_vl_text": {"head_dim": 16, "rope_parameters": _rotary(mrope_section=[2, 2, 2, 2])},
    "hy_v4_vl_text": {"rope_parameters": _rotary(mrope_section=[2, 1, 1])},
    "kolibri1_1": {"kv_source_layers": None, "index_num_heads": 2, "index_num_sink_tokens": 2},
    "lfm2_moe": _layers("conv", _FULL, "conv"),
    "longcat_flash": {"num_layers": 2},
    "mamba2": {"num_heads": 8},
    "mistral_large4_text": {"kv_source_layers": None},
    **{f"molmo{version}_adapter": {"vision_feature_layer": [1, 0]} for version in (2, 3)},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [16, 16, 32, 64]},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 16, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "num_hidden_layers": 2}
    | {"local_attn_chunk_length": 64},
    "step3p5": {"sliding_window": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": _layers(_LINEAR, _LINEAR, "hybrid", "hybrid", under="layers_block_type")
    | {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "n_mamba_heads": 8},
}
# It would run, but without a kind of layer that the published models have.
_AS_PUBLISHED: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "gemma4_text": _SHARED_KEYS
    | _GEMMA_EXPERTS
    | {"enable_moe_block": True, "per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}}},
    "gemma4_unified_text": {"attention_k_eq_v": True, "per_layer_config": {2: {"head_dim": 32}}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _layers(_LINEAR, _FULL),
    "jamba": {"num_hidden_layers": 3, "attn_layer_period": 3, "attn_layer_offset": 2},
    "lfm2": _layers("conv", _FULL, "conv") | {"full_attn_idxs": [1]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "xlm": {"causal": True},
}
EXCEPTIONS = _TO_RUN | _AS_PUBLISHED

# The rest is only for the models that are trained on images.
# The type whose processor a type uses, if transformers does not say.
PROCESSOR_OF = {"cosmos3_omni": "qwen3_vl", "glm4v_moe": "glm4v", "glm_ocr": "glm46v", "qwen3_vl_moe": "qwen3_vl"}
PROCESSOR_OF |= {"diffusion_gemma": "gemma4"}
_ENCODER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_GEMMA_PATCHES = {"patch_size": 4, "pooling_kernel_size": 3}
_MUSE = {"out_hidden_size": 256}
# Changes to the tiny config.
IMAGE_CONFIGS: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {900: 16}, "max_value_projector_patch_to_query_dict": 16},
    "gemma3n": {"vision_soft_tokens_per_image": 4, "vision_config": {"architecture": "test_convnext"}},
    **{f"molmo{version}": {"vision_config": {"num_position_embeddings": 16}} for version in (2, 3)},
    "gemma4": {"vision_config": _ENCODER | _GEMMA_PATCHES | {"num_key_value_heads": 4, "head_dim": 16}},
    "gemma4_unified": {"vision_config": _GEMMA_PATCHES | {"mm_embed_dim": 64, "output_proj_dims": 64}}
    | {"text_config": {"sliding_window": 72}},  # Its images must fit in its window.
    "granite4_vision": {"downsample_rate": "2/4"},
    "idefics2": {"perceiver_config": {"resampler_n_latents": 16}},
    "llama4": {"vision_config": {"intermediate_size": 256, "projector_input_dim": 64, "projector_output_dim": 64}},
    "mllama": {"vision_config": {"intermediate_layers_indices": [0], "vision_output_dim": 128}},
    "muse_glimmer": _MUSE,
    "muse_spark": _MUSE,
    "ovis2_5": {"vision_config": {"window_size": 64}},
    "vipllava": {"vision_feature_layers": [-2, -1]},
}
# Changes to the image processor's settings, and to those of the processor itself.
IMAGE_SETTINGS: dict[str, dict[str, Any]] = {
    "aria": {"max_image_size": 980},
    "cohere2_vision": {"patch_size": 2},
    "dots3_note": {"temporal_patch_size": 1},
    "emu3": {"min_pixels": 32**2, "max_pixels": 64**2},
    "llava_onevision1_5": {"temporal_patch_size": 1},
    **{f"molmo{version}": {"overlap_margins": [1, 1]} for version in (2, 3)},
    **{name: {"scale_resolution": 128} for name in ("minicpm_ocr", "minicpmv4_6", "minicpmv4_7")},
    "paligemma": {"image_seq_length": 16},
}
PROCESSOR_SETTINGS: dict[str, dict[str, Any]] = {"aya_vision": {"img_size": 56}, "aria": {"size_conversion": {980: 16}}}
PROCESSOR_SETTINGS |= {"vipllava": {"vision_feature_select_strategy": "default"}}
# What the chat template writes for an image, if that is not the processor's `image_token`.
PLACEHOLDERS = {"hunyuan_vl": "<image_start_token><image_token><image_end_token>", "qianfan_ocr": "<image>"}
