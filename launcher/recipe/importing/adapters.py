"""Importing LoRA settings. Every tool passes these to PEFT's LoraConfig, but each tool has its own names for them."""

import re
from typing import Any

from launcher.recipe import peers
from launcher.recipe.importing.conversion import Conversion
from launcher.recipe.values import is_regex

EMBEDDINGS = {"embed_tokens", "lm_head"}
# Matches a list of module names that is written as one flag's value, such as '[q_proj,v_proj]'.
_BRACKETED_NAMES = re.compile(r"""\[[\w.,'"\s]+\]""")
_ADAPTER_ONLY = r"(lora|peft|loraplus)_\w+|use_(dora|rslora)|additional_target|create_new_adapter"
_QUANTIZATION_ONLY = r"bnb_\w+(\.\w+)?|use_bnb_nested_quant|double_quant(ization)?|quant(ization)?_(type|method)"


def carry_targets(made: Conversion, name: str, targets: Any) -> None:
    """Convert PEFT's `target_modules` to `method.targets`.

    PEFT reads a list as module names, and a single string as a regular expression.
    """
    if not targets:
        made.notes.append(
            "It names no modules to adapt, so PEFT chose some, usually q_proj and v_proj. Here all-linear is "
            "used; method.targets takes others."
        )
    elif targets in ("all-linear", ["all-linear"]):
        made.set("method.targets", "all-linear", name)
    elif not isinstance(targets, str) or (is_regex(targets) and not _BRACKETED_NAMES.fullmatch(targets)):
        made.set("method.targets", targets, name)
    elif "." in targets and re.fullmatch(r"[\w.]+", targets):
        # Add parentheses, so that shardfit reads the string as a regular expression, as PEFT does, and not as a module
        # name.
        made.set("method.targets", f"({targets})", name)
    else:
        made.set("method.targets", names_in(targets), name)


def carry_variants(made: Conversion, section: str = "") -> None:
    for key, names in peers.OPTIMIZATIONS_BY_KEY.items():
        made.carry(key, *(section + name for name in names))


def carry_experts(made: Conversion, name: str) -> None:
    """Convert PEFT's `target_parameters` to `method.experts=true`, if it lists exactly the two MoE expert matrices."""
    names = sorted(target.removeprefix("mlp.") for target in names_in(made.peek(name)))
    if names == ["experts.down_proj", "experts.gate_up_proj"]:
        made.take(name)
        made.set("method.experts", True, name)


def carry_saved_modules(made: Conversion, name: str) -> None:
    """Convert PEFT's `modules_to_save` to `method.embeddings=true`, if it lists the embeddings or the output head."""
    saved = names_in(made.peek(name))
    if EMBEDDINGS.isdisjoint(saved):
        return
    made.take(name)
    made.set("method.embeddings", True, name)
    if set(saved) != EMBEDDINGS:
        made.lose(name, saved, "the embeddings and the head are both trained, and nothing else")


def settle_unused(made: Conversion) -> None:
    """Handle the LoRA and quantization settings in another tool's config that need no key in the shardfit recipe.

    If the fine-tuning method does not use a setting, as full fine-tuning does not use a LoRA rank, the user is told
    that the setting was dropped and that this does not affect the model. If a setting asks for what shardfit always
    does, such as NF4 quantization, it is dropped silently.
    """
    if made.get("method.name") == "full":
        made.ignore_matching(_ADAPTER_ONLY, "no adapter is trained")
    if made.get("method.name") != "qlora":
        made.ignore_matching(_QUANTIZATION_ONLY, "the base is not in 4 bits")
    for name in ("double_quant", "double_quantization", "use_bnb_nested_quant"):
        made.take_if(name, True)
    for name in ("quant_type", "quantization_type", "bnb_4bit_quant_type", "bnb_config_kwargs.bnb_4bit_quant_type"):
        made.take_if(name, "nf4")
    made.take_if("bnb_config_kwargs.bnb_4bit_use_double_quant", True)
    made.take_if("quantization_method", "bnb", "bitsandbytes")


def names_in(written: Any) -> list[str]:
    return [str(name) for name in written] if isinstance(written, list) else re.findall(r"[\w.-]+", str(written or ""))
