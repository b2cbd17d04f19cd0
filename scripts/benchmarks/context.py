"""Does a second rank halve the memory and the time of a long sequence, and the weights that each holds?"""

from collections import defaultdict
from statistics import median

from scripts.benchmarks.harness import Bench, later_seconds, mebibytes

LENGTH = 8192
VOCABULARY = 16384
SHAPE = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "num_key_value_heads": 2}


def _ring_job(bench: Bench, documents: tuple[int, ...] = (LENGTH,)) -> list[str]:
    length = sum(documents)
    model = bench.model("llama", **SHAPE, num_hidden_layers=4, vocab_size=VOCABULARY, max_position_embeddings=length)
    data = [f"data.path={bench.data(list(documents), VOCABULARY)}", f"data.max_length={length}"]
    return [f"model.name={model}", *data, "strategy=ring", "train.batch_size=1"]


def memory(bench: Bench) -> None:
    ring = _ring_job(bench)
    jobs = [[*ring, "train.steps=2", f"train.recompute={recompute}"] for recompute in ("none", "full")]
    fsdp = [*ring, f"data.path={bench.data([64, 64], VOCABULARY)}", "strategy=fsdp", "train.batch_size=2"]
    on_one, on_two = (bench.run(ranks, "step_memory", *jobs, [*fsdp, "data.packing=false"]) for ranks in (1, 2))
    for job, *results in zip(jobs, on_one, on_two, strict=False):
        one, two = (max(growths[-1] for growths in result["measured"]) for result in results)
        bench.judge(f"ring, step memory on two ranks over one, {job[-1]}", two / one, mebibytes(two, one), at_most=0.55)
    one, two = (max(rank["weights_bytes"] for rank in results[-1]["audit"]["ranks"]) for results in (on_one, on_two))
    bench.judge("fsdp, weights per rank on two over one", two / one, mebibytes(two, one), at_most=0.55)


def speed(bench: Bench) -> None:
    packed = (6011, 3803, 2420, 1531, 1009, 640, 411, 263, 170, 126)
    targets = {"8,192 tokens": ((LENGTH,), 1.75), "16,384": ((2 * LENGTH,), 1.85), "16,384 packed": (packed, 1.6)}
    jobs = [[*_ring_job(bench, row), "train.steps=3", "train.recompute=none"] for row, _ in targets.values()]
    seconds: dict[tuple[str, int], list[float]] = defaultdict(list)
    for ranks in (2, 1) * 2:
        for name, result in zip(targets, bench.run(ranks, "nothing", *jobs), strict=True):
            seconds[name, ranks] += later_seconds(result)
    for name, (_, target) in targets.items():
        one, two = median(seconds[name, 1]), median(seconds[name, 2])
        times = f"{two:.2f} s against {one:.2f} s"
        bench.judge(f"ring, speed on two ranks over one at {name}", one / two, times, at_least=target)
