"""A step's modelled time on an H100, from the operators that the stand-in CUDA has listed.

Each operator takes the longer of its arithmetic and its memory traffic, at fixed rates. Gaps between kernels are left
out, so a real step is slower.
"""

from collections import defaultdict
from typing import Any

_MATMUL_FLOPS, _MEMORY_BYTES, _SHORTEST_KERNEL = 700e12, 2.8e12, 2e-6
# The planner's shares of the card's peak.
_ATTENTION_FLOPS = {"cudnn": 0.56 * 990e12, "flash": 0.33 * 990e12}
_WIDEST_LORA_RANK = 64
# How often a kernel reads or writes each of its first tensors, where that is not once.
_PASSES = {
    "triton:_cross_entropy": [3],
    "triton:_swiglu_backward_kernel": [1, 2, 2],
    **{name: [0] for name in ("copy_", "fill_", "zero_")},
}
Operator = dict[str, Any]


def seconds_by_kind(operators: list[Operator], document_tokens: int) -> dict[str, float]:
    """Sum the time of each kind of work. Attention is causal, within documents of so many tokens."""
    seconds: dict[str, float] = defaultdict(float)
    for operator in operators:
        kind, arithmetic = _arithmetic(operator, document_tokens)
        seconds[kind] += max(arithmetic, _bytes_moved(operator) / _MEMORY_BYTES, _SHORTEST_KERNEL)
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))


def _arithmetic(operator: Operator, document_tokens: int) -> tuple[str, float]:
    name, shapes = operator["name"], [tensor["shape"] for tensor in operator["inputs"]]
    if name in ("mm", "addmm", "addmm_"):
        (rows, inner), (_, columns) = shapes[-2:]
        kind = "LoRA's matmuls" if min(rows, inner, columns) <= _WIDEST_LORA_RANK else "frozen matmuls"
        return kind, 2 * rows * inner * columns / _MATMUL_FLOPS
    if "attention" in name:
        query_elements = operator["inputs"][0]["bytes"] / 2
        flops = 2 * query_elements * document_tokens * (2.5 if "backward" in name else 1)
        return "attention", flops / _ATTENTION_FLOPS["cudnn" if "cudnn" in name else "flash"]
    return "fused kernels" if name.startswith("triton:") or "rms_norm" in name else "other operators", 0


def _bytes_moved(operator: Operator) -> float:
    inputs, written = [tensor["bytes"] for tensor in operator["inputs"]], [one["bytes"] for one in operator["outputs"]]
    if operator["name"] in ("embedding", "index_select"):  # They read only the rows that they write.
        return 2 * sum(written)
    passes = _PASSES.get(operator["name"], [])
    return sum(size * (passes[at] if at < len(passes) else 1) for at, size in enumerate(inputs)) + sum(written)
