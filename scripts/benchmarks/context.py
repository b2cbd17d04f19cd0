"""Does a second rank halve the memory and the time of a long sequence, and the weights that each holds?"""

import itertools
from collections import defaultdict
from statistics import median

from scripts.benchmarks.harness import Bench, later_seconds, mebibytes

LENGTH = 8192
VOCABULARY = 16384
SHAPE = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "num_key_value_heads": 2}
_THREE_TO_ONE = ["linear_attention"] * 3 + ["full_attention"]
HYBRIDS = {
    "qwen3_5_text": {"num_hidden_layers": 4, "layer_types": _THREE_TO_ONE, "head_dim": 64}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "granitemoehybrid": {"num_hidden_layers": 4, "layer_types": _THREE_TO_ONE, "num_local_experts": 0}
    | {"shared_intermediate_size": 688, "mamba_n_heads": 8, "mamba_d_state": 32},
}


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


def hybrid_memory(bench: Bench) -> None:
    data = [f"data.path={bench.data([LENGTH], VOCABULARY)}", f"data.max_length={LENGTH}"]
    settings = bench.some(itertools.product(HYBRIDS, ("none", "full")))
    models = {name: bench.model(name, **SHAPE, **shape, vocab_size=VOCABULARY) for name, shape in HYBRIDS.items()}
    common = [*data, "strategy=ring", "train.batch_size=1", "train.steps=2"]
    jobs = [[f"model.name={models[name]}", *common, f"train.recompute={recompute}"] for name, recompute in settings]
    on_one, on_two = (bench.run(ranks, "step_memory", *jobs) for ranks in (1, 2))
    for (name, recompute), *results in zip(settings, on_one, on_two, strict=True):
        one, two = (max(growths[-1] for growths in result["measured"]) for result in results)
        what = f"{name}, step memory on two ranks over one, train.recompute={recompute}"
        bench.judge(what, two / one, mebibytes(two, one), at_most=0.6)


def speed(bench: Bench) -> None:
    packed = (6011, 3803, 2420, 1531, 1009, 640, 411, 263, 170, 126)
    targets = {"8,192 tokens": ((LENGTH,), 1.75), "16,384": ((2 * LENGTH,), 1.85), "16,384 packed": (packed, 1.6)}
    targets = dict(bench.some(targets.items()))
    jobs = [[*_ring_job(bench, row), "train.steps=3", "train.recompute=none"] for row, _ in targets.values()]
    seconds: dict[tuple[str, int], list[float]] = defaultdict(list)
    for ranks in (2, 1) * len(bench.some(range(2))):
        for name, result in zip(targets, bench.run(ranks, "nothing", *jobs), strict=True):
            seconds[name, ranks] += later_seconds(result)
    for name, (_, target) in targets.items():
        one, two = median(seconds[name, 1]), median(seconds[name, 2])
        times = f"{two:.2f} s against {one:.2f} s"
        bench.judge(f"ring, speed on two ranks over one at {name}", one / two, times, at_least=target)
