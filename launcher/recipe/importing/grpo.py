"""Importing GRPO from TRL and from Axolotl, which passes its `trl` section on to TRL's trainer.

A reward function's name is only rewritten as a path. Its module is never imported.
"""

import math
from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.recipe.importing import jobs
from launcher.recipe.importing.conversion import Conversion
from launcher.recipe.importing.preference import listed

_PLAIN_SAMPLING = "replies are sampled from the whole distribution, at objective.temperature"
_NO_ENTROPY = "the loss has no entropy term"
# Maps a setting to the values with which TRL does as shardfit does, and to what shardfit does in place of the others.
_FIXED: dict[str, tuple[tuple[Any, ...], str]] = {
    # With one update for each batch of replies, CISPO has DAPO's gradient.
    "loss_type": (("dapo", "cispo"), "the loss is a mean over all reply tokens of a step, as under dapo"),
    "scale_rewards": (("group", True), "an advantage is divided by its group's standard deviation"),
    "multi_objective_aggregation": (("sum_then_normalize",), "the rewards are summed, and then normalized"),
    "importance_sampling_level": (("token",), "each token has its own weight"),
    "num_iterations": ((1,), "each batch of replies serves one update"),
    "mask_truncated_completions": ((False,), "a reply that was cut off is trained on too"),
    "top_entropy_quantile": ((1,), "every reply token is trained on"),
    "entropy_coef": ((0,), _NO_ENTROPY),
    "use_adaptive_entropy": ((False,), _NO_ENTROPY),
    "top_p": ((1,), _PLAIN_SAMPLING),
    "top_k": ((0, -1), _PLAIN_SAMPLING),
    "min_p": ((0,), _PLAIN_SAMPLING),
    "repetition_penalty": ((1,), _PLAIN_SAMPLING),
    "generation_kwargs": (({},), _PLAIN_SAMPLING),
    "vllm_structured_outputs_regex": ((), _PLAIN_SAMPLING),
    "vllm_guided_decoding_regex": ((), _PLAIN_SAMPLING),
    "max_prompt_length": ((), "a prompt is not shortened"),
    "async_prefetch": ((False,), "replies always come from the current weights"),
    "vllm_sync_interval": ((1,), "replies always come from the current weights"),
    "replay_buffer_size": ((0,), "a group whose rewards are equal is skipped, and not replaced"),
    "reroll_start_fraction": ((1,), "a group whose rewards are equal is skipped, and not sampled again"),
}
_CLIPPING = r"epsilon(_high)?|delta|sapo_\w+|vespo_\w+|off_policy_mask_threshold"
_OF_THE_KL_TERM = r"use_bias_correction_kl|sync_ref_model|ref_model_\w+"
_HARMLESS = (
    r"ds3_gather_for_generation|cache_implementation|use_transformers_\w+|transformers_continuous_batching_config\..+|"
    r"num_generations_eval|num_completions_to_print|log_\w+|use_data_producer|prefetch_depth|streaming_\w+|"
    r"reward_num_workers|skip_zero_advantage_batches|replay_recompute_logps|reroll_max_groups|cast_lm_head_to_fp32|"
    r"entropy_(coef_\w+|target)"
)
# The rewards that `trl grpo` knows by name, each with the line that defines it in a file.
_TRLS_REWARDS = {
    name: f"from trl.rewards import {name}"
    for name in ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
} | {
    "get_soft_overlong_punishment": (
        "import trl.rewards; get_soft_overlong_punishment = trl.rewards.get_soft_overlong_punishment(1280, 256)"
    )
}


def carry_trls(made: Conversion) -> None:
    _carry(made, "", kl_names=("beta",))
    if made.take("shuffle_dataset") is False:
        made.set("data.shuffle", False)


def carry_axolotls(made: Conversion) -> None:
    if made.is_on("trl.rollout_func"):
        raise jobs.refusal(jobs.OTHER_ONLINE_RL, "trl.rollout_func is set")
    if made.peek("trl.max_completion_length") is None:
        made.notes.append("Axolotl has no default for max_completion_length. objective.max_new_tokens has TRL's, 512.")
    _carry(made, "trl.", kl_names=("trl.beta", "rl_beta"))
    made.ignore_matching(r"vllm\..+", "no server is started")


def _carry(made: Conversion, section: str, kl_names: tuple[str, ...]) -> None:
    """Import the settings of TRL's `GRPOConfig`, whose names start with `section`."""
    made.set("objective.name", "grpo")
    _carry_rewards(made, section)
    made.carry_number("objective.group_size", f"{section}num_generations", default=8)
    made.carry_number("objective.temperature", f"{section}temperature", default=1)
    made.carry_number("objective.max_new_tokens", f"{section}max_completion_length", default=512)

    kl_name = next((name for name in kl_names if made.peek(name) is not None), kl_names[0])
    if weight := made.number(kl_name, default=0):
        made.lose(kl_name, weight, "the loss has no KL term, and so no reference model")
    for name, (same, instead) in _FIXED.items():
        value = made.take(section + name)
        if value is not None and _as_number(value) not in same:
            made.lose(section + name, value, instead)

    if made.take(f"{section}use_vllm"):
        # The address is not carried over. It may be of TRL's own server, and it would be sent the user's prompts.
        made.notes.append(
            f"{made.tool} samples with vLLM. Here the job's own devices sample, which is slower. With method=lora, "
            "start `vllm serve` and add objective.server=<its address> to the command."
        )
    made.ignore_matching(rf"{section}vllm_\w+", "the job's own devices sample, unless objective.server is set")
    made.ignore_matching(f"{section}({_CLIPPING})", "with one update for each batch of replies, nothing is clipped")
    made.ignore_matching(f"{section}({_OF_THE_KL_TERM})", "it affects only the KL term")
    made.ignore_matching(f"{section}({_HARMLESS})", "")


def suit_to_prompts(made: Conversion, section: str, accumulation: int) -> None:
    """Adjust an imported recipe for GRPO, once its data, method and batch size are set.

    `accumulation` is the imported job's number of micro-batches in an optimizer step.
    """
    _count_prompts(made, section, accumulation)
    if not made.take("disable_dropout") and (dropout := made.get("method.dropout")):
        made.lose("lora_dropout", dropout, "dropout is off, so that the model which trains is the one that sampled")
    if made.get("method.dropout"):
        made.set("method.dropout", 0)
    made.carry("data.template_args", f"{section}chat_template_kwargs")
    made.unset("data.train_on")
    made.unset("data.packing")


def _count_prompts(made: Conversion, section: str, accumulation: int) -> None:
    """Turn the batch size, which counts replies in TRL, into a number of prompts."""
    replies = made.get("train.batch_size")
    group_size = made.get("objective.group_size")
    if group_size < 2:
        raise BadInput(f"num_generations is {group_size} in the {made.tool} settings, and GRPO needs 2 or more.")
    prompts = math.ceil(replies / group_size)
    made.set("train.batch_size", prompts, "per_device_train_batch_size")
    made.notes.append(
        f"{made.tool}'s batch size counts replies, {replies} to a step. train.batch_size counts prompts, each with "
        f"{group_size} replies."
    )
    if prompts * group_size != replies:
        made.lose("replies in a step", replies, f"a step has whole groups, and so {prompts * group_size} replies")
    for name, in_one_step in (("generation_batch_size", replies), ("steps_per_generation", accumulation)):
        value = made.number(section + name, default=0)
        if value > in_one_step:
            made.lose(section + name, value, "each step samples its own replies, from the current weights")


def _carry_rewards(made: Conversion, section: str) -> None:
    names = [str(name) for name in listed(made.take(f"{section}reward_funcs", default=[]))]
    written = listed(made.take(f"{section}reward_weights", default=[]))
    if not names:
        if written:
            made.lose(f"{section}reward_weights", written, "the rewards are in the program; objective.reward has both")
        return
    weights = [_as_number(weight) for weight in written] or [1] * len(names)
    if len(weights) != len(names) or not all(type(weight) in (int, float) for weight in weights):
        raise BadInput(f"reward_weights in the {made.tool} settings should have one number for each of reward_funcs.")
    rewards: dict[str, float] = {}
    for name, weight in zip(names, weights, strict=True):
        spec = _reward_spec(made, name)
        rewards[spec] = rewards.get(spec, 0) + weight
    made.set("objective.reward", rewards, "reward_funcs")
    made.notes.append("objective.reward names Python code, so `shardfit train` needs --trust-recipe-code.")


def _reward_spec(made: Conversion, name: str) -> str:
    """Turn a reward's name, such as `team.rewards.score`, into `team/rewards.py:score`."""
    *modules, function = name.split(".")
    # Axolotl takes whatever is not a function in a module for the name or the folder of a reward model.
    if not all(map(str.isidentifier, [*modules, function])) or (made.tool == "Axolotl" and not modules):
        raise jobs.refusal(jobs.LEARNED_REWARD, f"reward_funcs has {name}, which is no function in a module")
    if function in _TRLS_REWARDS and modules[:2] in ([], ["trl", "rewards"]):
        made.notes.append(f"For the reward {name}, put this line in ./trl_rewards.py: {_TRLS_REWARDS[function]}")
        return f"trl_rewards.py:{function}"
    if not modules:
        made.notes.append(f"The program defines the reward {name}. Put that function in ./rewards.py.")
        return f"rewards.py:{function}"
    module = "/".join(modules)
    file = next((file for file in (f"{module}.py", f"{module}/__init__.py") if _is_file(file)), None)
    if not file:
        made.notes.append(f"There is no {module}.py here for the reward {name}. Correct its path in objective.reward.")
    return f"{file or f'{module}.py'}:{function}"


def _is_file(path: str) -> bool:
    try:
        return Path(path).is_file()
    except OSError:  # The name is too long.
        return False


def _as_number(value: Any) -> Any:
    """Return a flag's text as a number if it is one. Return any other value unchanged."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value
