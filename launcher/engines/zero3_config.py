"""Building DeepSpeed's config from shardfit's settings and the user's own DeepSpeed file, if there is one.

A setting in the user's file that contradicts the recipe is an error.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.parallel.plans import Plan
from launcher.recipe.files import read_mapping
from launcher.recipe.schema import Recipe

# The maximum number of elements in one DeepSpeed gradient bucket (`reduce_bucket_size`), and in one group of parameters
# that its optimizer updates at a time (`sub_group_size`).
BUCKET_ELEMENTS = 10**8
_ZERO = "zero_optimization"
# Sections of a DeepSpeed config that a user may not set, because they would change the training result or take over the
# training loop. Each maps to the recipe keys to use instead.
_REPLACED_SECTIONS = {
    "scheduler": "optimizer.schedule and optimizer.warmup",
    "optimizer": "the recipe's optimizer keys",
    "amp": "train.precision",
    "torch_autocast": "train.precision",
}
# DeepSpeed options that are rejected in a user's config, because they would change the training result.
_INEXACT = ("zero_quantized_weights", "zero_quantized_gradients", "zero_quantized_nontrainable_weights", "zenflow")
_ALIASES = {"bfloat16": "bf16"}


def read_user_config(recipe: Recipe) -> dict[str, Any]:
    """Read the user's DeepSpeed file into a dict with dotted keys, leaving out the settings that are "auto"."""
    if not recipe.strategy.config:
        return {}
    path = Path(recipe.strategy.config)
    content = {_ALIASES.get(key, key): value for key, value in read_mapping(path).items()}
    return {key: value for key, value in _flat(content) if value != "auto"}


def asked_offload(settings: dict[str, Any]) -> str | None:
    """Return the `strategy.offload` that a user's DeepSpeed settings amount to, or None if they do not say."""
    if settings.get(f"{_ZERO}.offload_param.device") == "cpu":
        return "all"
    optimizer_device = settings.get(f"{_ZERO}.offload_optimizer.device")
    if optimizer_device == "cpu":
        return "optimizer"
    return "none" if optimizer_device else None


def deepspeed_config(recipe: Recipe, plan: Plan, user: dict[str, Any], largest_layer: int) -> dict[str, Any]:
    """Make DeepSpeed's config for a plan. `largest_layer` is the parameter count of the largest layer."""
    on_host = {"optimizer": plan.choice.offloads_optimizer, "param": plan.offload == "all"}
    _check_conflicts(recipe, plan, user, on_host)
    is_pure = plan.precision == "bf16-pure"
    on_gpus = plan.device_type == "cuda"
    # Whether to put offloaded tensors in pinned host memory. In full fine-tuning, DeepSpeed copies the loaded weights
    # into its own pinned flat buffer and frees the originals. If the originals were pinned too, torch's allocator would
    # keep their memory cached, and the weights would take twice the space. So they are loaded unpinned.
    pins = {"optimizer": on_gpus, "param": on_gpus and recipe.method.name != "full"}
    tunable = {  # The user's DeepSpeed file may override these defaults.
        "steps_per_print": 2**31,
        f"{_ZERO}.reduce_bucket_size": min(largest_layer, BUCKET_ELEMENTS, plan.trainable_parameters),
        f"{_ZERO}.sub_group_size": BUCKET_ELEMENTS,
        # On a GPU, prefetch one layer's weights ahead, and release every weight right after use. The planner's memory
        # prediction assumes these settings.
        f"{_ZERO}.stage3_prefetch_bucket_size": largest_layer if on_gpus else 0,
        f"{_ZERO}.stage3_max_live_parameters": 2 * largest_layer,
        f"{_ZERO}.stage3_max_reuse_distance": 0,
        f"{_ZERO}.stage3_param_persistence_threshold": 0,
        **{f"{_ZERO}.offload_{what}.pin_memory": pins[what] for what in on_host if on_host[what]},
    }
    fixed: dict[str, Any] = {
        # shardfit's training loop does its own gradient accumulation and loss scaling, so DeepSpeed's batch settings
        # are only placeholders.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": recipe.train.clip or 0.0,
        # DeepSpeed's bf16 mode would round an adapter's fp32 weights to 16 bits, so only full fine-tuning uses it.
        "bf16.enabled": plan.precision.startswith("bf16") and recipe.method.name == "full",
        **dict.fromkeys(["bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states"] if is_pure else [], True),
        "data_types.grad_accum_dtype": "bf16" if is_pure else "fp32",
        "data_types.keep_in_fp32_modules": [],
        "communication_data_type": "fp32",
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        f"{_ZERO}.stage": 3,
        f"{_ZERO}.overlap_comm": False,
        # Keep this option off, because it replaces torch's linear function for the whole process.
        f"{_ZERO}.memory_efficient_linear": False,
        **{f"{_ZERO}.offload_{what}.device": "cpu" for what in on_host if on_host[what]},
    }
    consumed = ("train_batch_size", "fp16", "bf16", *_REPLACED_SECTIONS)
    passed_on = {key: value for key, value in user.items() if key.split(".")[0] not in consumed}
    return _nested(tunable | passed_on | fixed)


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into nested dicts."""
    config: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        place = config
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    return config


def _check_conflicts(recipe: Recipe, plan: Plan, user: dict[str, Any], on_host: dict[str, bool]) -> None:
    """Raise an error that lists each of the user's DeepSpeed settings that contradicts the recipe or the plan."""
    optimizer = recipe.resolved_optimizer
    # Maps a DeepSpeed key to a pair: its required value, and the recipe key that determines that value.
    decided: dict[str, tuple[Any, str]] = {
        "train_batch_size": (plan.batch_size, "train.batch_size"),
        "train_micro_batch_size_per_gpu": (plan.micro_batch_size, "train.micro_batch_size"),
        "gradient_accumulation_steps": (plan.micro_batches, "train.batch_size"),
        "gradient_clipping": (recipe.train.clip or 0, "train.clip"),
        "bf16.enabled": (plan.precision.startswith("bf16"), "train.precision"),
        "fp16.enabled": (plan.precision == "fp16", "train.precision"),
        "optimizer.type": (optimizer.name, "optimizer.name"),
        "optimizer.params.lr": (recipe.learning_rate, "optimizer.lr"),
        "optimizer.params.betas": (list(optimizer.resolved_betas), "optimizer.betas"),
        "optimizer.params.eps": (optimizer.eps, "optimizer.eps"),
        "optimizer.params.weight_decay": (optimizer.weight_decay, "optimizer.weight_decay"),
        **{
            f"{_ZERO}.offload_{what}.device": ("cpu" if on_host[what] else "none", "strategy.offload")
            for what in on_host
        },
    }
    conflicts = []
    for key, value in user.items():
        if key in decided:
            required, source = decided[key]
            if (value.lower() if isinstance(value, str) else value) != required:
                conflicts.append(f"{key} is {value!r}, but {source} makes it {required!r}")
        elif value and key.split(".")[0] in _REPLACED_SECTIONS:
            conflicts.append(f"{key} is set, but this comes from {_REPLACED_SECTIONS[key.split('.')[0]]}")
        elif value and set(key.split(".")) & set(_INEXACT):
            conflicts.append(f"{key} is set, which would change the result")
    if conflicts:
        lines = [f"{recipe.strategy.config} conflicts with the recipe.", *conflicts]
        raise BadInput("\n  ".join([*lines, 'Set these to "auto" there or remove them, or change the recipe.']))


def _flat(content: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
