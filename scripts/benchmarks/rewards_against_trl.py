"""shardfit's GRPO beside TRL's GRPOTrainer, on the same model, prompts, adapter and arithmetic."""

import math
from statistics import mean
from typing import Any

from scripts.benchmarks import rewards
from scripts.benchmarks.against_trl import NO_RECOMPUTATION, Work
from scripts.benchmarks.harness import Bench, later_seconds

# About the lengths of a word problem with its system prompt.
_PROMPT_TOKENS = (88, 104)
_GROUP_SIZE = 8
_NEW_TOKENS = 32
_STEPS = 2


def speed(bench: Bench) -> None:
    """A step's time counts sampling, scoring and the update. Neither side has a vLLM server."""
    lengths = list(_PROMPT_TOKENS)
    work = Work(bench.smol, bench.data(lengths, 49152, prompts=lengths), len(lengths), 2048)
    ranks = bench.usual_ranks
    replies = len(lengths) * _GROUP_SIZE
    new_tokens = bench.scaled(_NEW_TOKENS)

    def in_passes(rows: int) -> dict[str, Any]:
        passes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": replies // ranks // rows}
        return NO_RECOMPUTATION | passes | {"num_generations": _GROUP_SIZE, "max_completion_length": new_tokens}

    settings = {
        "generate, eight replies a pass": in_passes(8),
        "generate, two replies a pass": in_passes(2),
        "continuous batching": in_passes(8) | {"use_transformers_continuous_batching": True},
    }
    if not bench.on_gpus:  # It would otherwise size its cache by all the host's memory.
        settings["continuous batching"]["transformers_continuous_batching_config"] = {
            "num_blocks": 32,
            "max_batch_tokens": 1024,
        }
    jobs = [work.theirs(config, _STEPS) for config in settings.values()]
    theirs = dict(zip(settings, bench.run_peer(ranks, "with_cached_memory", *jobs), strict=True))
    seconds = {name: mean(later_seconds(result)) for name, result in theirs.items()}
    print("    TRL: " + "; ".join(f"{name} {figure:.2f} s" for name, figure in seconds.items()), flush=True)
    name = min(seconds, key=seconds.__getitem__)

    grpo = ["objective=grpo", f"objective.reward={rewards.__file__}:varied", f"objective.group_size={_GROUP_SIZE}"]
    job = work.ours(*grpo, f"objective.max_new_tokens={new_tokens}", steps=_STEPS)
    (ours,) = bench.run(ranks, "with_cached_memory", job)
    last = ours["metrics"][-1]
    reply_lengths = last["reply_length"], theirs[name]["reply_lengths"][-1]
    if last["no_signal_share"] or not math.isclose(*reply_lengths, rel_tol=0.15):
        raise SystemExit(f"The two did not do the same work: their replies' mean lengths are {reply_lengths}.")
    own = mean(later_seconds(ours))
    sampling = last["sampling_seconds"] / last["seconds"]
    figures = f"{replies / own:.2f} against {replies / seconds[name]:.2f}; our sampling took {sampling:.0%}"
    bench.judge(f"replies a second over TRL's fastest ({name})", seconds[name] / own, figures, at_least=1.5)
