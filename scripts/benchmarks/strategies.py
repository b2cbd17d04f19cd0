"""Does a pipeline keep both stages busy, and does a rank load only its share?"""

from statistics import median

from scripts.benchmarks.harness import Bench, later_seconds, mebibytes

# SmolLM2's embedding, and one of its layers.
_EMBEDDING, _LAYER = 49152 * 576, 3_540_096


def pipeline(bench: Bench) -> None:
    shape = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6, "num_hidden_layers": 8}
    model, data = bench.model("llama", **shape, vocab_size=256), bench.data([256] * 8, 256)
    job = [f"model.name={model}", f"data.path={data}", "data.packing=false", "strategy=pipeline", "train.steps=4"]
    job += ["train.batch_size=8", "train.micro_batch_size=1", "train.recompute=none"]
    seconds: dict[str, list[float]] = {"nothing": [], "one_in_flight": []}
    for schedule in [*seconds] * len(bench.some(range(2))):
        (result,) = bench.run(2, schedule, job)
        seconds[schedule] += later_seconds(result)
    ours, naive = map(median, seconds.values())
    bench.judge(
        "1F1B over one micro-batch in flight", naive / ours, f"{ours:.2f} s against {naive:.2f} s", at_least=1.6
    )


def loading(bench: Bench) -> None:
    common = [
        f"model.name={bench.smol}",
        f"data.path={bench.data([8, 8], 1000)}",
        "data.packing=false",
        "optimizer.name=sgd",
    ]
    # The model's nine heads allow Ulysses three ranks and not two.
    for ranks, strategies in bench.some([(2, ("pipeline", "fsdp", "zero3", "ring")), (3, ("ulysses",))]):
        choices = [
            [f"strategy={name}", f"method={method}"]
            for name in strategies
            for method in bench.some(("full", "lora", "qlora"))
        ]
        results = bench.run(ranks, "loading_memory", *([*common, *choice] for choice in choices))
        for choice, result in zip(choices, results, strict=True):
            item_bytes = 4 if result["plan"]["precision"] == "fp32" or "method=full" in choice else 2
            pairs = [
                (peak, rank["weights_bytes"] + item_bytes * (2 * _LAYER + _EMBEDDING))
                for (peak,), rank in zip(result["measured"], result["audit"]["ranks"], strict=True)
            ]
            peak, limit = max(pairs, key=lambda pair: pair[0] / pair[1])
            bench.judge(f"{' '.join(choice)}, peak over its limit", peak / limit, mebibytes(peak, limit), at_most=1)
