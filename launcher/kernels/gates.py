"""The gated activation of a feed-forward block, `activation(gate) * up`, on Liger's kernels.

They save only their inputs, and the backward pass writes the gradients over those.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
}
# Liger holds a whole row in one block.
WIDEST_ROW = 65536


def plain_gate(activation: str, gate: Tensor, up: Tensor) -> Tensor:
    return ACTIVATIONS[activation](gate) * up


def plain_packed_gate(gate_and_up: Tensor) -> Tensor:
    """SwiGLU, where one projection gives both. gate_and_up: [..., 2 * intermediate_size], the gate first."""
    return plain_gate("silu", *gate_and_up.chunk(2, -1))


def liger_gate(activation: str, gate: Tensor, up: Tensor) -> Tensor:
    from liger_kernel.ops import LigerGELUMulFunction, LigerSiLUMulFunction

    return {"silu": LigerSiLUMulFunction, "gelu": LigerGELUMulFunction}[activation].apply(gate, up)


def liger_packed_gate(gate_and_up: Tensor) -> Tensor:
    from liger_kernel.ops import LigerFusedGateUpSiLUMulFunction

    rows = gate_and_up.flatten(0, -2)  # Its backward pass gives a matrix, whatever came in.
    return LigerFusedGateUpSiLUMulFunction.apply(rows, True).unflatten(0, gate_and_up.shape[:-1])
