"""Tiny models of real architectures, and data for them. Nothing here uses shardfit."""

import copy
import json
import random
import re
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.support import quantized, reference

SHAPES = Path(__file__).parent.parent.parent / "recipes" / "shapes"
VOCABULARY = 101  # Odd, so that no rank count divides it.
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_LLAMA = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "num_attention_heads": 6, **_TOKENS}
_GROUPED = {**_LLAMA, "num_key_value_heads": 2, "head_dim": 8}
_GPT = {"n_embd": 48, "n_layer": 3, "n_head": 6, "n_positions": 64, "n_inner": 80, **_TOKENS}
_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}

_SIGLIP = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 28, "patch_size": 14}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 48}
_QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True, "mrope_section": [2, 1, 1]}
_WINDOWED = {"sliding_window": 7, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
_DELTA_RULE = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
_DELTA_RULE |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "linear_attention", "full_attention"]}
_DELTA_RULE["rms_norm_eps"] = 0.1  # With less, plain transformers in fp32 is 2% from itself in fp64 after three steps.
_MAMBA_2 = {"mamba_n_heads": 12, "mamba_d_state": 8, "mamba_chunk_size": 16}
_NOT_ADAPTED = r"mixer\.out_proj|(mixer|mamba)\.dt_proj"
BESIDE_THE_TEXT = re.compile(r"visual|vision|projector|^mtp\.")
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# By model type: the language model, and the vision tower.
IMAGE_TEXT = {
    "qwen3_5": (_DELTA_RULE | {"rope_parameters": _MROPE | {"partial_rotary_factor": 1.0}}, _QWEN_VISION),
    "qwen3_vl": ({"rope_parameters": _MROPE}, _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": ({"rope_parameters": _MROPE, **_EXPERTS}, _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "gemma3": (_WINDOWED, _SIGLIP),
    "gemma4": (
        _WINDOWED | {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "pad_token_id": 0},
        {**_SIGLIP, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    ),
    "mistral3": (
        {"model_type": "mistral", "sliding_window": None},
        {**_SIGLIP, "model_type": "pixtral", "head_dim": 8},
    ),
    "llama4": (
        {"intermediate_size_mlp": 80, "num_local_experts": 2, "attention_chunk_size": 64},
        {
            **_SIGLIP,
            "intermediate_size": 64,
            "vision_output_dim": 8,
            "projector_input_dim": 8,
            "projector_output_dim": 8,
        },
    ),
}

# A published shape or a model type, and what to change in it.
ARCHITECTURES = {
    "llama": ("llama-3.1-8b", {**_GROUPED, "tie_word_embeddings": True}),
    "qwen": ("qwen2.5-7b", {**_GROUPED, "layer_types": None}),
    "gpt2": ("gpt2", {**_GPT, **_NO_DROPOUT}),
    "bigcode": ("starcoder", {**_GPT, **_NO_DROPOUT}),
    "gemma2": (
        "gemma-2-9b",
        {**_GROUPED, "layer_types": None, "sliding_window": 7, "query_pre_attn_scalar": 4}
        | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    ),
    **{
        name: (name, _LLAMA | {"num_key_value_heads": 6, "head_dim": 8})
        for name in ("llama-13b", "llama-30b", "llama-2-7b")
    },
    **{name: (name, _GROUPED) for name in ("llama-2-70b", "llama-3.1-70b")},
    "qwen3": ("qwen3-8b", {**_GROUPED, "layer_types": None}),
    "phi3": ("phi3", _LLAMA),
    "mistral": ("mistral-7b-v0.1", {**_GROUPED, "sliding_window": 7}),
    "mixtral": ("mixtral-8x7b", {**_GROUPED, "num_local_experts": 4}),
    "qwen-moe": (
        "qwen2_moe",
        {**_GROUPED, "num_experts": 4, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 40},
    ),
    "dbrx": (
        "dbrx-instruct",
        {"d_model": 48, "n_heads": 6, "n_layers": 3, "num_key_value_heads": 2, **_TOKENS}
        | {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 500000}}
        | {"ffn_config": {"hidden_size": 48, "ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2}},
    ),
    "gpt-oss": ("gpt_oss", {**_GROUPED, "sliding_window": 7, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "deepseek": (
        "deepseek_v3",
        {**_LLAMA, "num_key_value_heads": 6, "q_lora_rank": 16, "kv_lora_rank": 16, "first_k_dense_replace": 1}
        | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6, "moe_intermediate_size": 16}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    ),
    "qwen3_moe": ("qwen3_moe", {**_GROUPED, **_EXPERTS}),
    "qwen3-moe-8": ("qwen3_moe", {**_GROUPED, **_EXPERTS, "num_experts": 8, "moe_intermediate_size": 20}),
    "short-rope": ("qwen2", {**_GROUPED, "max_position_embeddings": 16}),
    "rigged-router": ("mixtral", {**_GROUPED, "num_local_experts": 2, "num_experts_per_tok": 1}),
    "stored-nf4": ("llama", _GROUPED),
    "stored-fp4": ("llama", _GROUPED),
    "opt": ("opt", {**_LLAMA, "ffn_dim": 80, "word_embed_proj_dim": 32, "dropout": 0.0}),
    "bloom": ("bloom", {"hidden_size": 48, "n_layer": 3, "n_head": 6, **_TOKENS}),
    "lfm2": ("lfm2", {**_GROUPED, "layer_types": ["conv", "full_attention", "conv"]}),
    "mamba": ("mamba", {"hidden_size": 48, "num_hidden_layers": 3, "state_size": 4, **_TOKENS}),
    "odd-mamba": ("mamba", {"hidden_size": 40, "num_hidden_layers": 2, "state_size": 4, **_TOKENS}),
    "nemotron_h": (
        "nemotron_h",
        {**_GROUPED, "layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention"]}
        | {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 16}
        | {"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 24}
        | {"num_hidden_layers": 4},
    ),
    "granite4": (
        "granitemoehybrid",
        {**_GROUPED, **_MAMBA_2, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
        | {"num_local_experts": 4, "shared_intermediate_size": 24, "attention_multiplier": 0.125},
    ),
    "falcon_h1": ("falcon_h1", {**_GROUPED, **_MAMBA_2, "mamba_d_ssm": 96, "mamba_n_groups": 2}),
    "jamba": (
        "jamba",
        {**_GROUPED, "attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}
        | {"mamba_d_state": 8, "mamba_dt_rank": 8},
    ),
    "kimi_linear": (
        "kimi_linear",
        {**_LLAMA, "num_key_value_heads": 6, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
        | {"v_head_dim": 8, "linear_head_dim": 8, "linear_num_heads": 4, "rms_norm_eps": 0.1}
        | {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "mlp_layer_types": ["dense"] * 3},
    ),
    "falcon": ("falcon", {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 6, **_TOKENS}),
    "deepseek_v32": (
        "deepseek_v32",
        {**_LLAMA, "num_key_value_heads": 6, "q_lora_rank": 16, "kv_lora_rank": 16, "mlp_layer_types": ["dense"] * 3}
        | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8, "index_head_dim": 8, "index_n_heads": 2},
    ),
    "laguna": ("laguna", {**_GROUPED, **_EXPERTS, "shared_expert_intermediate_size": 24}),
    "zamba": (
        "zamba",
        {**_GROUPED, "attention_head_dim": 16, "n_mamba_heads": 2, "layers_block_type": ["hybrid", "mamba", "hybrid"]},
    ),
    "doge": ("doge", _GROUPED),
    "cohere": ("cohere", {**_GROUPED, "logit_scale": 0.5}),
    "wide": ("llama-2-7b", {**_GROUPED, "intermediate_size": 320}),
    "heavy": ("llama-2-7b", {**_GROUPED, "hidden_size": 528, "intermediate_size": 2048, "num_hidden_layers": 24}),
    "deep": ("llama-2-7b", {**_GROUPED, "hidden_size": 240, "intermediate_size": 1024, "num_hidden_layers": 24}),
    "phi": ("phi", _LLAMA),
    **{
        name: (name, {"text_config": _GROUPED | text, "vision_config": vision})
        for name, (text, vision) in IMAGE_TEXT.items()
    },
}
# Stored in FP8 or MXFP4: the architecture, and the format.
QUANTIZED = {f"{name}-fp8": (name, "fp8") for name in ("qwen3", "deepseek", "qwen3_5", "qwen3_vl_moe")}
QUANTIZED |= {"mistral3-fp8": ("mistral3", "fp8-per-tensor"), "gpt-oss-mxfp4": ("gpt-oss", "mxfp4")}
# As the small Gemma 4 are: each layer has embeddings of its own, and the last take the keys of earlier ones.
_PER_LAYER = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY, "num_kv_shared_layers": 2}
_PER_LAYER |= {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
ARCHITECTURES["gemma4-small"] = ("gemma4_text", _GROUPED | IMAGE_TEXT["gemma4"][0] | _PER_LAYER)
ARCHITECTURES["afmoe"] = ("afmoe", _GROUPED | _WINDOWED | _EXPERTS)
# As published, the tokens that stand for images lie within the vocabulary.
ARCHITECTURES["gemma3"][1].update(image_token_index=0)
ARCHITECTURES["gemma4"][1].update(image_token_id=0, video_token_id=1, audio_token_id=2)
# With these changes a mixture sends each token to every expert.
EVERY_EXPERT = {name: {"num_experts_per_tok": 4} for name in ("mixtral", "qwen-moe", "gpt-oss", "deepseek")}
EVERY_EXPERT |= {"gpt-oss-mxfp4": EVERY_EXPERT["gpt-oss"], "deepseek-fp8": EVERY_EXPERT["deepseek"]}
EVERY_EXPERT |= dict.fromkeys(("nemotron_h", "granite4"), EVERY_EXPERT["mixtral"])
EVERY_EXPERT["llama4"] = {"text_config": ARCHITECTURES["llama4"][1]["text_config"] | {"num_experts_per_tok": 2}}
EVERY_EXPERT["dbrx"] = {"ffn_config": ARCHITECTURES["dbrx"][1]["ffn_config"] | {"moe_top_k": 4}}
EVERY_EXPERT["qwen3-moe-8"] = {"num_experts_per_tok": 8}
# With this after its name, a mixture sends every token to its first expert alone.
ONE_EXPERT = "-one-expert"


def tiny_config(architecture, **changes):
    base, shrunk = ARCHITECTURES[architecture]
    published = json.loads((SHAPES / base / "config.json").read_text()) if (SHAPES / base).is_dir() else {}
    return AutoConfig.for_model(**{"model_type": base} | published | copy.deepcopy(shrunk) | changes)


def save_model(folder, architecture, exact_in=torch.float32, **changes):
    if architecture in QUANTIZED:
        plain, kind = QUANTIZED[architecture]
        whole_blocks = {"hidden_size": 64, "intermediate_size": 32} if kind == "mxfp4" else {}
        block = (20, 20) if plain == "qwen3_vl_moe" else quantized.BLOCK  # Its experts are stored transposed.
        return quantized.store_quantized(save_model(folder, plain, exact_in, **whole_blocks | changes), kind, block)
    if is_rigged := architecture.endswith(ONE_EXPERT):
        architecture = architecture.removesuffix(ONE_EXPERT)
        ffn = ARCHITECTURES[architecture][1].get("ffn_config")
        changes |= {"ffn_config": ffn | {"moe_top_k": 1}} if ffn else {"num_experts_per_tok": 1}
    torch.manual_seed(0)
    config = tiny_config(architecture, **changes)
    model = reference.auto_class(config).from_config(config, dtype=torch.float32)
    with torch.no_grad():  # Weights large enough that a wrong mask or position shows in the loss.
        for parameter in model.parameters():
            parameter.copy_((parameter + 0.1 * torch.randn_like(parameter)).to(exact_in))
        for name, parameter in model.named_parameters():
            if architecture.startswith("gemma4") and name.endswith(
                "q_norm.weight"
            ):  # It has no other scale for its scores.
                parameter.mul_(0.25)
        if architecture == "rigged-router":
            _rig_router(model)
        if is_rigged:
            _favour_the_first_expert(model)
    model.save_pretrained(folder)
    if architecture in IMAGE_TEXT:
        _store_as_published(folder, architecture)
    if architecture.startswith("stored-"):
        kind = architecture.removeprefix("stored-")
        settings = reference.nf4(folder, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=kind == "nf4")
        in_4_bits = copy.deepcopy(reference.load(folder, quantization_config=settings, device_map="cpu"))
        in_4_bits.save_pretrained(folder)
    return folder


def _store_as_published(folder, architecture):
    """What the published files have: a processor's, Qwen3.5's multi-token head, and experts that lie transposed."""
    if architecture == "qwen3_vl_moe":
        stored = load_file(folder / "model.safetensors")
        stored |= {key: tensor.mT.contiguous() for key, tensor in stored.items() if ".experts." in key}
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    if architecture == "qwen3_5":
        head = {"mtp.fc.weight": torch.randn(48, 96).bfloat16()}
        save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors", {"format": "pt"})


def _rig_router(model):
    """The first layer sends the first of `documents(9, 9)` to expert 0, and the second to expert 1."""
    first, second = (set(document["input_ids"]) for document in documents(9, 9))
    layer, embeddings = model.model.layers[0], model.model.embed_tokens.weight
    embeddings[list(first), 0], embeddings[list(second), 0] = 3, -3
    layer.self_attn.o_proj.weight[0] = 0
    layer.mlp.gate.weight[:, 0] = torch.tensor([5, -5])


def _favour_the_first_expert(model):
    model.get_input_embeddings().weight[:, 0] = 10
    for name, router in model.named_parameters():
        if re.search(r"\.(gate|router|router\.layer)\.weight$", name):
            router[:, 0] = -0.5
            router[0, 0] = 0.5


def save_adapter(folder, model_folder, exact_in=torch.float32, on_experts=False, linears=None, **options):
    """With both matrices non-zero, so that each has a gradient from the first step. `linears` replaces the targets."""
    torch.manual_seed(1)
    base, model_folder = str(model_folder), reference.dequantized(model_folder)
    model = reference.auto_class(AutoConfig.from_pretrained(model_folder)).from_pretrained(model_folder)
    # All linear modules but routers, what PEFT refuses in some Mamba models, and what Mamba reads without calling.
    targets = [name for name in linears or reference.layer_linears(model) if not re.search(_NOT_ADAPTED, name)]
    if model.config.model_type == "falcon_h1":
        targets = [name for name in targets if not name.endswith("mamba.out_proj")]
    if on_experts:
        matrices = r"\.experts\.(mlp\.\w\d|\w+_proj)$"
        options["target_parameters"] = [name for name, _ in model.named_parameters() if re.search(matrices, name)]
    config = LoraConfig(r=4, lora_alpha=8, target_modules=targets, task_type="CAUSAL_LM", **options)
    with reference.taking_targets_as_named():
        model = get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
        if "lora_" in name:
            parameter.data = parameter.data.to(exact_in).to(parameter.dtype)
    model.peft_config["default"].target_modules = targets  # PEFT shortens them, and then takes some for the experts.
    model.peft_config["default"].base_model_name_or_path = base
    model.save_pretrained(folder)
    return folder


def documents(*sizes, seed=0):
    """Each size is a length, or a length and the positions that are targets."""
    chance = random.Random(seed)
    made = []
    for size in sizes:
        length, targets = size if isinstance(size, tuple) else (size, range(chance.randrange(size - 1), size))
        ids = [chance.randrange(3, VOCABULARY) for _ in range(length)]
        made.append({"input_ids": ids, "labels": [token if at in targets else -100 for at, token in enumerate(ids)]})
    return made


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
