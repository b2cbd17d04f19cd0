"""Advice for the user on serving an adapter so that it behaves as it did in training.

The advice describes vLLM 0.36 and SGLang 1.0.
"""

import copy
import math
from typing import TYPE_CHECKING

from launcher.model.adapters.config import holds_embeddings
from launcher.model.adapters.peft_limits import peft_can_only_merge
from launcher.model.adapters.targets import expert_matrices
from launcher.model.result_record import ResultRecord
from launcher.model.spec import ModelSpec
from launcher.model.towers import is_within
from launcher.model.weights.checkpoint_keys import other_spellings

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import PreTrainedModel

# The values that vLLM's --max-lora-rank accepts. Values below 16, which is the flag's default, are left out.
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)
# Model types for which vLLM cannot load an adapter.
_NO_LORA_IN_VLLM = ("gpt2", "falcon", "bloom")
# Model types that vLLM stopped supporting after 0.34.
_DROPPED_BY_VLLM = ("dbrx", "jamba", "mamba")


def config_for_servers(config: "LoraConfig") -> "LoraConfig":
    """Convert an rsLoRA config to an equivalent plain LoRA config, by multiplying alpha by sqrt(rank).

    rsLoRA scales the update by alpha / sqrt(rank), but SGLang ignores that option and always uses alpha / rank.
    """
    config = copy.deepcopy(config)
    if config.use_rslora and not config.rank_pattern and not config.alpha_pattern:
        alpha = config.lora_alpha * math.sqrt(config.r)
        config.lora_alpha = int(alpha) if alpha.is_integer() else alpha
        config.use_rslora = False
    return config


def vllm_rank(rank: int) -> int:
    """Return the value of vLLM's --max-lora-rank for an adapter of this rank."""
    return min(accepted for accepted in _VLLM_RANKS if accepted >= rank)


def has_whole_embeddings(spec: ModelSpec) -> bool:
    """Return whether the adapter's weight file holds a full copy of the input embeddings or of the LM head."""
    is_inherited = spec.adapter and holds_embeddings(spec.adapter)
    return bool(spec.trains_embeddings or spec.grown_vocabulary or is_inherited)


def changes_a_tower(spec: ModelSpec) -> bool:
    """Return whether the adapter changes a vision or audio tower, by LoRA or by a fully trained image projector."""
    if not spec.adapter:
        return False
    modules = (*spec.adapter.modules, *spec.adapter.whole_modules)
    return spec.trained_vision != "frozen" or any(is_within(name, spec.traits.towers) for name in modules)


def adapter_notes(spec: ModelSpec, record: ResultRecord, folder: str) -> list[str]:
    """Return notes that tell the user which inference server flags this adapter needs, or why it must be merged."""
    if not spec.adapter:
        return []
    model_type = spec.meta_model().config.model_type
    if model_type in _DROPPED_BY_VLLM:
        return [
            f"vLLM has no {model_type} after 0.34. To serve this result, merge it first, with `shardfit export "
            "--merge`, and use that version or `transformers serve`."
        ]
    if reason := why_it_must_be_merged(spec):
        return [f"To serve this result, merge it first, with `shardfit export --merge`: {reason}."]
    notes = []
    rank = spec.adapter.config.r
    if record.changes_template:
        notes.append(
            "vLLM and SGLang use the base model's chat template with an adapter, and this one was trained with "
            f"another. Start them with --chat-template {folder}/chat_template.jinja, or use `shardfit export --merge`."
        )
    if record.images and record.images.base_settings:
        notes.append(
            "vLLM and SGLang use the base model's processor with an adapter, and this one was trained with "
            f"data.image_tokens={record.images.tokens}. To serve images at that size, use `shardfit export --merge`."
        )
    if rank > _VLLM_RANKS[0]:
        notes.append(f"vLLM loads this adapter with --max-lora-rank {vllm_rank(rank)}.")
    if spec.adapter.config.target_parameters:
        notes.append(
            "vLLM loads an adapter on fused experts only for some families. For the others, start it with "
            "--enable-mixed-moe-lora-format and load this with is_3d_lora_weight, or use `shardfit export --merge`."
        )
    if record.added_stops:
        notes.append(
            f"Replies end with {', '.join(record.added_stops)}, where the base model does not stop, and an adapter's "
            f"generation_config.json is not loaded with it. Pass that to `generate`, give vLLM "
            f"stop_token_ids={record.stop_tokens}, or merge with `shardfit export --merge`."
        )
    return notes


def why_it_must_be_merged(spec: ModelSpec) -> str | None:
    """Return why vLLM would not run an adapter as it was trained, or None if it would."""
    assert spec.adapter
    model = spec.meta_model()
    config = spec.adapter.config
    if has_whole_embeddings(spec):
        return "vLLM rejects an adapter that holds the embeddings or the head"
    if spec.adapter.whole_modules:
        return "vLLM rejects an adapter that holds the projector or another whole module of the vision tower"
    if changes_a_tower(spec):
        return "vLLM ignores LoRA on the vision tower by default, and can apply it only for some models"
    if spec.changes_config():
        return "it was trained with other rotary settings than the base model's, which a server would use"
    if peft_can_only_merge(model, spec.adapter):
        return "PEFT runs an adapter on this model's experts only once it is merged"
    if config.target_parameters and _renames_its_experts(model):
        return "vLLM has another name for this model's experts, and would skip their adapter without a word"
    if model.config.model_type in _NO_LORA_IN_VLLM:
        return f"vLLM takes no adapter for {model.config.model_type}"
    if config.use_dora:
        return "vLLM has no DoRA"
    if spec.quantizes_its_base:
        return "it was trained on its base in 4 bits, and a server would put it on the base as published"
    if config.lora_bias:
        return "vLLM rejects an adapter with biases"
    if config.rank_pattern or config.alpha_pattern:
        return "its modules have different scales, and a server would give them all one"
    if config.r > _VLLM_RANKS[-1]:
        return f"vLLM takes a rank of at most {_VLLM_RANKS[-1]}"
    return None


def _renames_its_experts(model: "PreTrainedModel") -> bool:
    """Return whether the MoE block has a different module name in transformers than in the model's weight files.

    vLLM uses the name in the weight files. If the names differ, vLLM silently ignores the experts' LoRA weights.
    """
    matrix = expert_matrices(model)[0]
    block = matrix.rpartition(".experts.")[0].rpartition(".")[2]
    return any(f".{block}.experts." not in spelling for spelling in other_spellings(model, [matrix]))
