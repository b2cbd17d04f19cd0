"""shardfit's distillation beside TRL's GKDTrainer on fixed data, with the same models, rows, adapter and arithmetic."""

import math
import random
import shutil
from pathlib import Path
from statistics import mean
from typing import Any

from transformers import AutoConfig

from scripts.benchmarks.against_trl import NO_RECOMPUTATION, Work
from scripts.benchmarks.harness import Bench, Result, later_seconds, mebibytes

_STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEACHERS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
_ROWS = 8
_EPOCHS = 3
_VOCABULARY = 49152
# The forward KL at temperature 1, on the data's own replies. TRL's DistillationTrainer trains only on samples.
_ON_FIXED_DATA = {"lmbda": 0.0, "beta": 0.0, "temperature": 1.0}


def speed_and_memory(bench: Bench) -> None:
    """The gain comes from running the teacher once, so it is measured with a small teacher and a large one."""
    if bench.is_tiny:
        shape = {"intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": _VOCABULARY}
        student, teacher = (bench.model("llama", hidden_size=width, **shape) for width in (32, 64))
        _compare(bench, student, teacher)
        return
    for name in _TEACHERS:
        print(f"  Taught by {name}", flush=True)
        _compare(bench, _STUDENT, name)


def _compare(bench: Bench, student: str | Path, teacher: str | Path) -> None:
    """A step has all the rows, so it is an epoch. Our teacher's time includes loading it, and TRL's does not."""
    chance = random.Random(0)
    lengths = [min(1024, int(chance.lognormvariate(5.0, 0.8)) + 10) for _ in range(_ROWS)]
    prompts = [int(length * chance.uniform(0.1, 0.6)) for length in lengths]
    work = Work(student, bench.data(lengths, _VOCABULARY, prompts), _ROWS, 1024)
    ranks = bench.usual_ranks

    def in_passes(rows: int) -> dict[str, Any]:
        passes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": _ROWS // ranks // rows}
        return NO_RECOMPUTATION | _ON_FIXED_DATA | passes

    # GKDTrainer passes no positions to its models, so it cannot pack rows.
    settings = {
        "a row at a time": in_passes(1),
        "two rows, by length": in_passes(2) | {"train_sampling_strategy": "group_by_length"},
    }

    def three_epochs(result: Result) -> float:
        return _EPOCHS * mean(later_seconds(result))

    jobs = [work.theirs(config, steps=2) | {"teacher": str(teacher)} for config in settings.values()]
    theirs = dict(zip(settings, bench.run_peer(ranks, "with_cached_memory", *jobs), strict=True))
    print("    TRL: " + "; ".join(f"{name} {three_epochs(one):.1f} s" for name, one in theirs.items()), flush=True)
    name = min(theirs, key=lambda name: three_epochs(theirs[name]))

    store = bench.folder / "distillation-store"
    shutil.rmtree(store, ignore_errors=True)
    distilling = ["objective=distill", f"objective.teacher={teacher}", f"objective.store={store}"]
    (ours,) = bench.run(ranks, "with_cached_memory", work.ours(*distilling, steps=_EPOCHS))
    # Each of TRL's ranks divides by the targets of all ranks, and it logs the mean over the ranks.
    first = ours["metrics"][0]["loss"], ranks * theirs[name]["losses"][0]
    if not math.isclose(*first, rel_tol=1e-4 if ours["plan"]["precision"] == "fp32" else 1e-2):
        raise SystemExit(f"The two did not do the same work: their first losses are {first}.")
    teaching = max(sum(seconds) for seconds in ours["measured"])
    own = teaching + three_epochs(ours)
    best = three_epochs(theirs[name])
    figures = f"{own:.1f} s against {best:.1f} s; our teacher took {teaching:.1f} s"
    bench.judge(f"speed of three epochs over TRL's fastest ({name})", best / own, figures, at_least=2)

    plan = ours["plan"]
    layout = [f"strategy={plan['strategy']}", f"train.recompute={plan['recompute']}"]
    layout.append(f"train.micro_batch_size={plan['micro_batch_size']}")
    results = bench.run(ranks, "peak_of_tensors", work.ours(*distilling, *layout, steps=1), work.ours(*layout, steps=1))
    distilled, supervised = (max(peak for (peak,) in result["measured"]) for result in results)
    teacher_width = AutoConfig.from_pretrained(teacher).hidden_size
    head = _VOCABULARY * teacher_width * (4 if plan["precision"] == "fp32" else 2)
    figures = mebibytes(distilled, supervised + head)
    what = "the student's peak over supervised tuning's plus the teacher's head"
    bench.judge(what, distilled / (supervised + head), figures, at_most=1.1)
