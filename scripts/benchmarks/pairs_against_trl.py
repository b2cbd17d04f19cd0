"""shardfit's DPO beside TRL's DPOTrainer, on the same model, pairs, adapter and arithmetic."""

import math
import random
import shutil
from functools import partial
from statistics import mean
from typing import Any

import launcher
from scripts.benchmarks.against_trl import LEAN, LEAN_ZERO3, NO_RECOMPUTATION, Work, longest, scaled_llama
from scripts.benchmarks.harness import Bench, Result, later_seconds, mebibytes

_PAIRS = 8
_DPO = "objective=dpo"


def speed_and_length(bench: Bench) -> None:
    chance = random.Random(0)

    def reply() -> int:
        return min(400, int(chance.lognormvariate(4.4, 0.7)) + 8)

    # A prompt is 10% to 60% of a chat, as in the supervised comparison.
    chats = [(reply(), reply(), chance.uniform(0.1, 0.6)) for _ in range(_PAIRS)]
    _speed(bench, "chat pairs", [(int((c + r) / 2 * share / (1 - share)), c, r) for c, r, share in chats], 1.5)
    briefs = [(reply() // 4, reply() // 4) for _ in range(_PAIRS)]
    if not bench.is_tiny:
        _speed(bench, "prompts of ten times the replies", [(5 * (c + r), c, r) for c, r in briefs], 2)
    _longest_pair(bench)


def _speed(bench: Bench, what: str, sizes: list[tuple[int, int, int]], target: float) -> None:
    """One epoch sees each pair once, so its cost is that of a step and of scoring it with the reference."""
    work, ranks = Work(bench.smol, bench.pairs(sizes, 49152), _PAIRS, 2048), bench.usual_ranks
    share = _PAIRS // ranks

    def in_passes(pairs: int) -> dict[str, Any]:
        return NO_RECOMPUTATION | {"per_device_train_batch_size": pairs, "gradient_accumulation_steps": share // pairs}

    # More pairs in a pass only add padding, and with long prompts exhaust the memory.
    settings = {
        "a pair at a time": in_passes(1),
        "a pair at a time, scored ahead": in_passes(1) | {"precompute_ref_log_probs": True},
        "two pairs": in_passes(2),
    }

    def theirs(*names: str) -> list[Result]:
        return bench.run_peer(ranks, "with_cached_memory", *(work.theirs(settings[name], 2) for name in names))

    def their_seconds(result: Result) -> float:
        return mean(later_seconds(result)) + result["scoring"]

    tried = dict(zip(settings, map(their_seconds, theirs(*settings)), strict=True))
    name = min(tried, key=tried.__getitem__)
    print("    TRL: " + "; ".join(f"{one} {seconds:.2f} s" for one, seconds in tried.items()), flush=True)
    shutil.rmtree(bench.folder / "cache" / "references", ignore_errors=True)
    (ours,), (fastest,) = bench.run(ranks, "with_cached_memory", work.ours(_DPO)), theirs(name)
    first = ours["metrics"][0]["chosen_logp"], fastest["chosen"][0]
    if not math.isclose(*first, rel_tol=1e-4 if ours["plan"]["precision"] == "fp32" else 1e-2):
        raise SystemExit(f"The two did not do the same work: their first chosen log-probabilities are {first}.")
    scoring = max(sum(seconds) for seconds in ours["measured"])
    own, best = mean(later_seconds(ours)) + scoring, min(tried[name], their_seconds(fastest))
    figures = f"{_PAIRS / own:.2f} against {_PAIRS / best:.2f}; our reference took {scoring / own:.0%}"
    bench.judge(f"pairs a second over TRL's fastest ({name}), {what}", best / own, figures, at_least=target)


def _longest_pair(bench: Bench) -> None:
    """The length is that of a prompt with one reply, and each is half of it."""
    (model, cap), ranks = scaled_llama(bench), bench.usual_ranks

    def work(length: int, count: int) -> Work:
        sizes = [(length - length // 2, length // 2, length // 2)] * count
        return Work(model, bench.pairs(sizes, 8016), count, length, rank=4, scale=16)

    def their_peak(config: dict[str, Any], length: int) -> int:
        job = work(length, ranks).theirs({"per_device_train_batch_size": 1} | config, steps=1)
        return max(bench.run_peer(ranks, "peak_of_tensors", job)[0]["peaks"])

    def our_peak(length: int) -> int:
        job = work(length, 1).ours(_DPO, *LEAN, steps=1)
        return max(peak for (peak,) in bench.run(ranks, "peak_of_tensors", job)[0]["measured"])

    settings = {"DDP": ({}, 1650), "ZeRO-3": ({"deepspeed": LEAN_ZERO3}, 2100)}
    best = max(
        longest(bench, partial(their_peak, config), cap, guess, f"TRL on {name}")
        for name, (config, guess) in bench.some(settings.items())
    )
    # The plan's length is for two replies with no prompt, which are a third more tokens.
    planned = launcher.plan(None, work(1024, 1).ours(_DPO, *LEAN), cpu_ranks=ranks, memory_limit=cap).max_context
    ours = longest(bench, our_peak, cap, 4096 if bench.is_tiny else planned * 4 // 3, "shardfit")
    bench.judge(f"longest pair in {mebibytes(cap)} over TRL's", ours / best, f"{ours:,} against {best:,}", at_least=4)
