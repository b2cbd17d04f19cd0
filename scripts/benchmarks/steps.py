"""How much of a step goes to the audit, and how much of the device's arithmetic to the model?"""

import time
from statistics import median

import torch

from launcher.hardware.devices import DTYPES
from launcher.training.checks.audit import INTERVAL
from scripts.benchmarks.against_trl import chat_work
from scripts.benchmarks.harness import Bench, later_seconds


def audit(bench: Bench) -> None:
    """Timed call by call: a difference between two runs would be lost in their noise."""
    (result,) = bench.run(bench.usual_ranks, "audit_seconds", chat_work(bench).ours())
    steps, step = len(result["metrics"]), median(later_seconds(result))
    cost = max(sum(rank["every step"]) / steps + max(rank["check"]) / INTERVAL for rank in result["measured"])
    bench.judge("the audit's share of a step", cost / step, f"{cost * 1000:.1f} ms of {step:.2f} s", at_most=0.01)


def utilisation(bench: Bench) -> None:
    """Model FLOPs, which leave recomputation out, over what one large matrix product reaches on the same device."""
    hidden, layers, length, vocabulary = (2048, 8, 4096, 32768) if bench.on_gpus else (512, 4, 1024, 4096)
    shape = {"intermediate_size": hidden * 7 // 2, "num_attention_heads": hidden // 128, "num_hidden_layers": layers}
    model = bench.model("llama", hidden_size=hidden, vocab_size=vocabulary, max_position_embeddings=length, **shape)
    ranks = bench.most_ranks if bench.on_gpus else 2
    job = [f"model.name={model}", f"data.path={bench.data([length] * 4 * ranks, vocabulary)}", "method=full"]
    job += [f"data.max_length={length}", f"train.batch_size={4 * ranks}", "train.steps=5"]
    (result,) = bench.run(ranks, "nothing", job)
    length = bench.scaled(length)
    per_token = 6 * (result["plan"]["parameters"] - vocabulary * hidden) + 6 * layers * hidden * length
    reached = 4 * length * per_token / median(later_seconds(result))
    peak = _product_flops(
        bench.scaled(4 * hidden), DTYPES[result["plan"]["precision"]], "cuda" if bench.on_gpus else "cpu"
    )
    print(f"  model FLOPs utilisation: {reached / peak:.0%} ({reached / 1e9:,.0f} of {peak / 1e9:,.0f} GFLOP/s a rank)")


def _product_flops(size: int, dtype: torch.dtype, device: str) -> float:
    torch.set_num_threads(1)
    matrix, seconds = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(9):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / median(seconds)
