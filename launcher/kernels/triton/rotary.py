"""The rotary embedding in one kernel, for both the forward and the backward pass.

Each program takes one token and a few heads. It loads the two halves of the rotated channels, `first` and `second`, and
stores `first * cos - second * sin` and `second * cos + first * sin`. The backward pass applies the transposed rotation
to the gradient.

Liger has such a kernel too, but it overwrites its inputs, reads only half of `cos` and `sin`, and is compiled again for
some sequence lengths. shardfit cannot tell from a model's rotary function whether it is safe to overwrite the inputs or
to ignore half of `cos` and `sin`.
"""

import triton
import triton.language as tl
from torch import Tensor

_HEADS_PER_PROGRAM = 8


def rotate(out: Tensor, heads: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int, backward: bool) -> None:
    """Rotate the first `rotary_dim` channels of each head into `out`, and copy the other channels.

    heads: [batch, tokens, num_heads, head_dim], with a last stride of 1; out: the same shape, contiguous.
    cos, sin: [batch, tokens, rotary_dim], contiguous. The last dimension may instead be rotary_dim / 2, and the values
        are then repeated for the second half of the rotated channels.
    """
    batch, tokens, num_heads, head_dim = heads.shape
    _rotate[batch * tokens, triton.cdiv(num_heads, _HEADS_PER_PROGRAM)](
        out,
        heads,
        cos,
        sin,
        tokens,
        heads.stride(0) if batch > 1 else 0,
        heads.stride(1),
        heads.stride(2),
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        HALF=rotary_dim // 2,
        TABLE_WIDTH=cos.shape[-1],
        BACKWARD=backward,
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        BLOCK_HALF=triton.next_power_of_2(rotary_dim // 2),
        BLOCK_REST=triton.next_power_of_2(max(1, head_dim - rotary_dim)),
    )


@triton.jit(do_not_specialize=["tokens"])
def _rotate(
    out,
    heads,
    cos,
    sin,
    tokens,
    batch_stride,
    token_stride,
    head_stride,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_REST: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)).to(tl.int64)[:, None]
    source = heads + row // tokens * batch_stride + row % tokens * token_stride + head * head_stride
    target = out + (row * NUM_HEADS + head) * HEAD_DIM

    channel = tl.arange(0, BLOCK_HALF)[None, :]
    in_table = channel < HALF
    first_angle = row * TABLE_WIDTH + channel
    second_angle = first_angle + (TABLE_WIDTH - HALF)
    first_cos = tl.load(cos + first_angle, in_table).to(tl.float32)
    first_sin = tl.load(sin + first_angle, in_table).to(tl.float32)
    second_cos = tl.load(cos + second_angle, in_table).to(tl.float32)
    second_sin = tl.load(sin + second_angle, in_table).to(tl.float32)
    if BACKWARD:  # The gradient goes through the transpose of the rotation matrix.
        first_sin, second_sin = -second_sin, -first_sin

    inside = (head < NUM_HEADS) & in_table
    first = tl.load(source + channel, inside).to(tl.float32)
    second = tl.load(source + HALF + channel, inside).to(tl.float32)
    tl.store(target + channel, first * first_cos - second * first_sin, inside)
    tl.store(target + HALF + channel, second * second_cos + first * second_sin, inside)

    if 2 * HALF < HEAD_DIM:
        rest = 2 * HALF + tl.arange(0, BLOCK_REST)[None, :]
        in_rest = (head < NUM_HEADS) & (rest < HEAD_DIM)
        tl.store(target + rest, tl.load(source + rest, in_rest), in_rest)
