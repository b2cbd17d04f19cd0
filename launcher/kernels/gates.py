"""The gated activation of a feed-forward block, `activation(gate) * up`, in plain PyTorch and on Liger's kernels.

Liger's kernels save only `gate` and `up` for the backward pass. That pass overwrites each of the two with its gradient.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
}
# The longest last dimension that Liger's kernels take, since they load a whole row as one Triton block.
WIDEST_ROW = 65536


def plain_gate(activation: str, gate: Tensor, up: Tensor) -> Tensor:
    return ACTIVATIONS[activation](gate) * up


def plain_packed_gate(gate_and_up: Tensor) -> Tensor:
    """Apply SwiGLU to a merged projection's output. gate_and_up: [..., 2 * intermediate_size], the gate first."""
    return plain_gate("silu", *gate_and_up.chunk(2, -1))


def liger_gate(activation: str, gate: Tensor, up: Tensor) -> Tensor:
    from liger_kernel.ops import LigerGELUMulFunction, LigerSiLUMulFunction

    return {"silu": LigerSiLUMulFunction, "gelu": LigerGELUMulFunction}[activation].apply(gate, up)


def liger_packed_gate(gate_and_up: Tensor) -> Tensor:
    from liger_kernel.ops import LigerFusedGateUpSiLUMulFunction

    rows = gate_and_up.flatten(0, -2)  # Liger's backward pass returns a 2-D gradient for any input shape.
    return LigerFusedGateUpSiLUMulFunction.apply(rows, True).unflatten(0, gate_and_up.shape[:-1])
