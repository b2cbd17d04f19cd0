"""What one traced operator costs on a GPU: its kernel launches, its FLOPs and its memory traffic."""

from dataclasses import dataclass

from torch import Tensor

# The number of kernel launches for each operator that launches more than one, as counted on the CUDA simulator that the
# tests use. The count for `gemm_4bit` includes dequantizing the weight.
_LAUNCHES = {"gemm_4bit": 4, "_grouped_mm": 2, "sort": 8, "topk": 2, "_embedding_bag_forward_only": 2}
# The number of times that each of these operators reads or writes its first input, for estimating memory traffic. Every
# other input and output is assumed to be read or written once.
_PASSES_OVER_FIRST = {"cross_entropy": 3, "embedding": 0}


@dataclass(frozen=True)
class OperatorWork:
    launches: int
    flops: float
    # Each tensor that the operator touches, with how many times it is read or written.
    moved: list[tuple[Tensor, float]]


def work_of(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> OperatorWork:
    if name.startswith(("empty", "new_empty")):
        return OperatorWork(0, 0, [])
    if name == "grouped_matmul":
        # `rows` holds the tokens routed to all of a layer's experts, but `matrices` may hold the weights of only some
        # experts. Count only those experts' share of `rows`, assuming that every expert gets equally many tokens.
        out, rows, matrices, ends = inputs
        share = len(matrices) / len(ends)
        return OperatorWork(1, 2 * share * rows.numel() * out.shape[1], [(out, share), (rows, share), (matrices, 1)])
    moved: list[tuple[Tensor, float]] = [(tensor, 1) for tensor in inputs + outputs]
    if name in _PASSES_OVER_FIRST:
        moved[0] = inputs[0], _PASSES_OVER_FIRST[name]
    return OperatorWork(_LAUNCHES.get(name, 1), _flops(name, inputs, outputs), moved)


def _flops(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> float:
    if name in ("mm", "bmm", "_grouped_mm"):
        return 2 * inputs[0].numel() * inputs[1].shape[-1]
    if name in ("addmm", "addmm_", "grouped_outer"):
        return 2 * inputs[1].numel() * inputs[2].shape[-1]
    return 2 * inputs[0].numel() * outputs[0].shape[-1] if name == "gemm_4bit" else 0
