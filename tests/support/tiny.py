"""Tiny models of real architectures, and data for them. Nothing here uses shardfit."""

import copy
import json
import random
import re
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import reference

SHAPES = Path(__file__).parent.parent.parent / "recipes" / "shapes"
VOCABULARY = 101  # Odd, so that no rank count divides it.
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_LLAMA = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "num_attention_heads": 6, **_TOKENS}
_GROUPED = {**_LLAMA, "num_key_value_heads": 2, "head_dim": 8}
_GPT = {"n_embd": 48, "n_layer": 3, "n_head": 6, "n_positions": 64, "n_inner": 80, **_TOKENS}
_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}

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
    "short-rope": ("qwen2", {**_GROUPED, "max_position_embeddings": 16}),
    "rigged-router": ("mixtral", {**_GROUPED, "num_local_experts": 2, "num_experts_per_tok": 1}),
    "stored-nf4": ("llama", _GROUPED),
    "stored-fp4": ("llama", _GROUPED),
    "opt": ("opt", {**_LLAMA, "ffn_dim": 80, "word_embed_proj_dim": 32, "dropout": 0.0}),
    "bloom": ("bloom", {"hidden_size": 48, "n_layer": 3, "n_head": 6, **_TOKENS}),
    "lfm2": ("lfm2", {**_GROUPED, "layer_types": ["conv", "full_attention", "conv"]}),
    "mamba": ("mamba", {"hidden_size": 48, "num_hidden_layers": 3, "state_size": 4, **_TOKENS}),
    "cohere": ("cohere", {**_GROUPED, "logit_scale": 0.5}),
    "wide": ("llama-2-7b", {**_GROUPED, "intermediate_size": 320}),
    "heavy": ("llama-2-7b", {**_GROUPED, "hidden_size": 528, "intermediate_size": 2048, "num_hidden_layers": 24}),
    "deep": ("llama-2-7b", {**_GROUPED, "hidden_size": 240, "intermediate_size": 1024, "num_hidden_layers": 24}),
    "phi": ("phi", _LLAMA),
}
# With these changes a mixture sends each token to every expert.
EVERY_EXPERT = {name: {"num_experts_per_tok": 4} for name in ("mixtral", "qwen-moe", "gpt-oss", "deepseek")}
EVERY_EXPERT["dbrx"] = {"ffn_config": ARCHITECTURES["dbrx"][1]["ffn_config"] | {"moe_top_k": 4}}


def tiny_config(architecture, **changes):
    base, shrunk = ARCHITECTURES[architecture]
    published = json.loads((SHAPES / base / "config.json").read_text()) if (SHAPES / base).is_dir() else {}
    return AutoConfig.for_model(**{"model_type": base} | published | shrunk | changes)


def save_model(folder, architecture, exact_in=torch.float32, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(architecture, **changes), dtype=torch.float32)
    with torch.no_grad():  # Weights large enough that a wrong mask or position shows in the loss.
        for parameter in model.parameters():
            parameter.copy_((parameter + 0.1 * torch.randn_like(parameter)).to(exact_in))
        if architecture == "rigged-router":
            _rig_router(model)
    model.save_pretrained(folder)
    if architecture.startswith("stored-"):
        kind = architecture.removeprefix("stored-")
        settings = reference.nf4(folder, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=kind == "nf4")
        quantized = copy.deepcopy(reference.load(folder, quantization_config=settings, device_map="cpu"))
        quantized.save_pretrained(folder)
    return folder


def _rig_router(model):
    """The first layer sends the first of `documents(9, 9)` to expert 0, and the second to expert 1."""
    first, second = (set(document["input_ids"]) for document in documents(9, 9))
    layer, embeddings = model.model.layers[0], model.model.embed_tokens.weight
    embeddings[list(first), 0], embeddings[list(second), 0] = 3, -3
    layer.self_attn.o_proj.weight[0] = 0
    layer.mlp.gate.weight[:, 0] = torch.tensor([5, -5])


def save_adapter(folder, model_folder, exact_in=torch.float32, **options):
    """With both matrices non-zero, so that each has a gradient from the first step."""
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    # All linear modules but routers, and the projections that Mamba reads without calling them.
    targets = [name for name in reference.layer_linears(model) if not re.search(r"mixer\.(out|dt)_proj", name)]
    config = LoraConfig(r=4, lora_alpha=8, target_modules=targets, task_type="CAUSAL_LM", **options)
    with reference.taking_targets_as_named():
        model = get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
        if "lora_" in name:
            parameter.data = parameter.data.to(exact_in).to(parameter.dtype)
    model.peft_config["default"].target_modules = targets  # PEFT shortens them, and then takes some for the experts.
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
