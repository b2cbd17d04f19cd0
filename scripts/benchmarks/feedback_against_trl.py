"""shardfit's KTO beside TRL's KTOTrainer, on the same model, rows, adapter and arithmetic."""

import math
import random
import shutil
from statistics import mean
from typing import Any

from scripts.benchmarks.against_trl import NO_RECOMPUTATION, Work
from scripts.benchmarks.harness import Bench, Result, later_seconds

_ROWS = 8
_STEPS = 2


def speed(bench: Bench) -> None:
    """One epoch sees each row once, so its cost is that of a step and of scoring it with the reference."""
    chance = random.Random(0)
    sizes = []
    for number in range(_ROWS):
        # The replies and the prompts' share are drawn as for the chat pairs.
        reply = min(400, int(chance.lognormvariate(4.4, 0.7)) + 8)
        share = chance.uniform(0.1, 0.6)
        sizes.append((int(reply * share / (1 - share)), reply, number % 2 == 0))
    work = Work(bench.smol, bench.rated(sizes, 49152), _ROWS, 2048)
    ranks = bench.usual_ranks

    def in_passes(rows: int) -> dict[str, Any]:
        passes = _ROWS // ranks // rows
        return NO_RECOMPUTATION | {"per_device_train_batch_size": rows, "gradient_accumulation_steps": passes}

    # TRL takes its mismatches from the micro-batch, so it refuses one row at a time. More rows add padding.
    settings = {
        "two rows": in_passes(2),
        "two rows, scored ahead": in_passes(2) | {"precompute_ref_log_probs": True},
        "four rows": in_passes(4),
    }

    def their_seconds(result: Result) -> float:
        return mean(later_seconds(result)) + result["scoring"]

    jobs = [work.theirs(config, _STEPS) for config in settings.values()]
    theirs = dict(zip(settings, bench.run_peer(ranks, "with_cached_memory", *jobs), strict=True))
    print("    TRL: " + "; ".join(f"{name} {their_seconds(one):.2f} s" for name, one in theirs.items()), flush=True)
    name = min(theirs, key=lambda name: their_seconds(theirs[name]))
    shutil.rmtree(bench.folder / "cache" / "references", ignore_errors=True)
    (ours,) = bench.run(ranks, "with_cached_memory", work.ours("objective=kto", steps=_STEPS))
    first = ours["metrics"][0]["desirable_logp"], theirs[name]["chosen"][0]
    if not math.isclose(*first, rel_tol=1e-4 if ours["plan"]["precision"] == "fp32" else 1e-2):
        raise SystemExit(f"The two did not do the same work: their first desirable log-probabilities are {first}.")
    scoring = max(sum(seconds) for seconds in ours["measured"])
    own = mean(later_seconds(ours)) + scoring
    best = their_seconds(theirs[name])
    figures = f"{_ROWS / own:.2f} against {_ROWS / best:.2f}; our reference took {scoring / own:.0%}"
    bench.judge(f"rows a second over TRL's fastest ({name})", best / own, figures, at_least=1.5)
