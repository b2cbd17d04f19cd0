"""shardfit beside TRL's SFTTrainer, on the same model, sequences, adapter and arithmetic."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import launcher
from scripts.benchmarks.harness import Bench, Result, later_seconds, mebibytes

ROUNDS = 2
_CHAT_ROWS = 16
NO_RECOMPUTATION = {"activation_checkpointing": False, "gradient_checkpointing": False}
# As transformers' guide to DeepSpeed has it.
_AUTO = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
_ZERO3 = {
    "zero_optimization": {"stage": 3, "overlap_comm": True, "contiguous_gradients": True}
    | dict.fromkeys(_AUTO, "auto"),
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
    **dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"),
}
_KEEPING = ("stage3_max_live_parameters", "stage3_max_reuse_distance", *_AUTO[1:])
LEAN_ZERO3 = _ZERO3 | {
    "zero_optimization": _ZERO3["zero_optimization"] | dict.fromkeys(_KEEPING, 0) | {"overlap_comm": False}
}
LEAN = ["strategy=ring", "strategy.offload=none", "train.recompute=full", "train.keep_attention=false"]
LEAN += ["train.tile=true", "train.pair_layers=true"]


@dataclass(frozen=True)
class Work:
    """Every step trains on all the sequences."""

    model: str | Path
    data: Path
    rows: int
    length: int
    rank: int = 16
    # How many times smaller than in earnest the vocabulary and the rows are.
    scale: int = 1

    def ours(self, *overrides: str, steps: int = 3) -> list[str]:
        data = [f"data.path={self.data}", f"data.max_length={self.length}", "data.packing=false"]
        train = [f"train.batch_size={self.rows}", f"train.steps={steps}", f"method.rank={self.rank}"]
        # Random ids include tokens that the model never learnt, for which `auto` would train the embeddings too.
        return [f"model.name={self.model}", "method.embeddings=false", *data, *train, *overrides]

    def theirs(self, config: dict[str, Any], steps: int = 3) -> dict[str, Any]:
        config = {"max_steps": steps, "max_length": self.length} | config
        return {
            "model": str(self.model),
            "data": str(self.data),
            "rank": self.rank,
            "scale": self.scale,
            "config": config,
        }


def chat_work(bench: Bench) -> Work:
    chance = random.Random(0)
    lengths = [min(1024, int(chance.lognormvariate(5.0, 0.8)) + 10) for _ in range(_CHAT_ROWS)]
    prompts = [int(length * chance.uniform(0.1, 0.6)) for length in lengths]
    return Work(bench.smol, bench.data(lengths, 49152, prompts), _CHAT_ROWS, 1024)


def _passes(bench: Bench, rows: int) -> dict[str, Any]:
    passes = _CHAT_ROWS // bench.usual_ranks // rows
    return {"per_device_train_batch_size": rows, "gradient_accumulation_steps": passes}


def alternate(bench: Bench, ours: list[str], theirs: list[dict[str, Any]], limit: int | None = None) -> list[float]:
    """The median seconds of a step: ours, then each of theirs."""
    seconds: list[list[float]] = [[] for _ in range(1 + len(theirs))]
    for _ in bench.some(range(ROUNDS)):
        results = bench.run(bench.usual_ranks, "with_cached_memory", ours, memory_limit=limit)
        results += bench.run_peer(bench.usual_ranks, "with_cached_memory", *theirs)
        for job, result in zip(theirs, results[1:], strict=True):
            _check_same_work(results[0], result, "deepspeed" in job["config"] and bench.usual_ranks > 1)
        for some, result in zip(seconds, results, strict=True):
            some += later_seconds(result)
    return list(map(median, seconds))


def _check_same_work(ours: Result, theirs: Result, is_partitioned: bool) -> None:
    first = ours["metrics"][0]["loss"], theirs["losses"][0]
    if not math.isclose(*first, rel_tol=1e-4 if ours["plan"]["precision"] == "fp32" else 1e-2):
        raise SystemExit(f"The two did not do the same work: their first losses are {first}.")
    counts = ours["plan"]["trainable_parameters"], theirs["trainable"]
    if counts[0] != counts[1]:
        raise SystemExit(f"The two did not train the same adapter: they have {counts} parameters.")
    if is_partitioned and theirs["held"] > 0.55:
        raise SystemExit(f"TRL's ZeRO-3 did not partition: a rank holds {theirs['held']:.0%} of the weights.")


def chat(bench: Bench) -> None:
    """TRL's fastest setting is found first, with any memory. shardfit then gets only as much as that one took."""
    work, share = chat_work(bench), _CHAT_ROWS // bench.usual_ranks
    settings = {
        "a sequence at a time": _passes(bench, 1),
        "two sequences, by length": _passes(bench, 2) | {"train_sampling_strategy": "group_by_length"},
        "padding-free": _passes(bench, share) | {"padding_free": True, "max_length": None},
        "packed": _passes(bench, 1) | {"packing": True},
    }
    tuned = {name: NO_RECOMPUTATION | config for name, config in bench.some(settings.items())}
    tried = bench.run_peer(bench.usual_ranks, "with_cached_memory", *(work.theirs(one, 2) for one in tuned.values()))
    seconds = {name: result["seconds"][-1] for name, result in zip(tuned, tried, strict=True)}
    name = min(seconds, key=seconds.__getitem__)
    peak = max(bench.run_peer(bench.usual_ranks, "peak_of_tensors", work.theirs(tuned[name], 1))[0]["peaks"])
    print("    TRL: " + "; ".join(f"{one} {time:.2f} s" for one, time in seconds.items()) + f"; {mebibytes(peak)}")
    limit = None if bench.on_gpus or bench.is_tiny else peak  # A GPU's limit would have to cover its overheads too.
    ours, default, fastest = alternate(
        bench, work.ours(), [work.theirs(_passes(bench, 8), 2), work.theirs(tuned[name])], limit
    )
    bench.judge("speed over TRL's defaults", default / ours, step_times(ours, default), at_least=1.5)
    bench.judge(f"speed over TRL's fastest ({name})", fastest / ours, step_times(ours, fastest), at_least=1.1)


def long_rows(bench: Bench) -> None:
    """SmolLM2-135M's shape. CPU ranks take a tenth of its layers and of its vocabulary, which keeps their balance."""
    part, ranks = 1 if bench.on_gpus else 10, bench.usual_ranks
    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    size = {"num_hidden_layers": 30 // part, "vocab_size": 49152 // part, "max_position_embeddings": 8192}
    work = Work(bench.model("llama", **shape, **size), bench.data([8192] * ranks, size["vocab_size"]), ranks, 8192)
    ours, theirs = alternate(
        bench, work.ours("train.recompute=full"), [work.theirs({"per_device_train_batch_size": 1})]
    )
    bench.judge("speed over TRL's, both recomputing", theirs / ours, step_times(ours, theirs), at_least=1.15)


def zero3(bench: Bench) -> None:
    work = chat_work(bench)
    # In one pass without padding, TRL gathers the weights least often.
    one_pass = _passes(bench, _CHAT_ROWS // bench.usual_ranks) | {"padding_free": True, "max_length": None}
    config = NO_RECOMPUTATION | one_pass | {"deepspeed": _ZERO3}
    ours, theirs = alternate(bench, work.ours("strategy=zero3"), [work.theirs(config)])
    bench.judge("speed over TRL's on ZeRO-3", theirs / ours, step_times(ours, theirs), at_least=1)


def scaled_llama(bench: Bench) -> tuple[Path, int]:
    """Llama 3.1 8B at a sixteenth of its width has 1/256 of its weights, and so gets that share of an H100."""
    shape = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 8, "num_key_value_heads": 2}
    layers = 2 if bench.is_tiny else 32
    model = bench.model("llama", **shape, num_hidden_layers=layers, vocab_size=8016, max_position_embeddings=2**17)
    return model, 80 * 2**30 // 256


def longest_row(bench: Bench) -> None:
    (model, cap), ranks = scaled_llama(bench), bench.usual_ranks

    def work(length: int, rows: int) -> Work:
        return Work(model, bench.data([length] * rows, 8016), rows, length, rank=4, scale=16)

    def their_peak(config: dict[str, Any], length: int) -> int:
        job = work(length, ranks).theirs({"per_device_train_batch_size": 1} | config, steps=1)
        return max(bench.run_peer(ranks, "peak_of_tensors", job)[0]["peaks"])

    def our_peak(length: int) -> int:
        job = work(length, 1).ours(*LEAN, steps=1)
        return max(peak for (peak,) in bench.run(ranks, "peak_of_tensors", job)[0]["measured"])

    # Each search starts from a guess, since one trial of a long row takes minutes.
    planned = launcher.plan(None, work(1024, 1).ours(*LEAN), cpu_ranks=ranks, memory_limit=cap).max_context
    planned = min(planned, 4096) if bench.is_tiny else planned
    settings = {"DDP": ({}, 3300), "ZeRO-3": ({"deepspeed": LEAN_ZERO3}, 4200)}
    best = max(
        longest(bench, partial(their_peak, config), cap, guess, f"TRL on {name}")
        for name, (config, guess) in bench.some(settings.items())
    )
    ours = longest(bench, our_peak, cap, planned, "shardfit")
    bench.judge(
        f"longest sequence in {mebibytes(cap)} over TRL's", ours / best, f"{ours:,} against {best:,}", at_least=3
    )


def longest(bench: Bench, peak_at: Callable[[int], int], cap: int, length: int, name: str) -> int:
    """A length that was measured to fill from 97% to all of the cap, found by following the line through two."""
    earlier, earlier_peak = 0, 0
    for _ in range(8):
        peak = peak_at(length)
        print(f"    {name}: {length:,} tokens in {mebibytes(peak)}", flush=True)
        if 0.97 * cap <= peak <= cap or bench.is_tiny:
            return length
        slope = max((peak - earlier_peak) / (length - earlier), 1)
        earlier, earlier_peak = length, peak
        # Where start-up sets the peak the line is flat, and would lead to a row that exhausts the machine.
        length += int(max(-length / 2, min(length, (0.985 * cap - peak) / slope)))
    raise SystemExit(f"The peak of {name} does not follow the row's length.")


def step_times(ours: float, theirs: float) -> str:
    return f"{ours:.2f} s against {theirs:.2f} s a step"
