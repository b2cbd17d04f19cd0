"""The scan of a recurrent layer, such as Mamba-2, in plain PyTorch, run on one segment of tokens at a time.

Under autograd, a whole scan would store activations about thirty times the size of its output in fp32, and its backward
pass would take quadratic time. So this module applies activation checkpointing to each segment of tokens. The forward
pass saves only the inputs and the state at the start of each segment. The backward pass goes through the segments in
reverse: it recomputes each from its saved state, differentiates it, and hands the state's gradient on to the segment
before.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from launcher.kernels.recurrent.operations import RecurrentSite

# Each segment's slice of the tokens, and whether it continues the previous segment's document.
_Segments = list[tuple[slice, bool]]


def segment_tokens(on_cpu: bool) -> int:
    return 256 if on_cpu else 1024


def scan_in_segments(site: RecurrentSite, inputs: Sequence[Tensor], lengths: Sequence[int]) -> Tensor:
    """Run a recurrent layer's scan, such as Mamba-2's, over packed documents of the given `lengths`.

    The recurrent state is reset to zero at the start of each document.
    """
    size = segment_tokens(inputs[0].is_cpu)
    segments = [
        (slice(first, min(first + size, stop)), first > start)
        for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths)])
        for first in range(start, stop, size)
    ]
    return _SegmentedScan.apply(site, segments, *inputs)


def _rows_of(tensors: Sequence[Tensor], token_inputs: int, rows: slice) -> list[Tensor]:
    """Slice the first `token_inputs` tensors, which have one row per token, to `rows`.

    The remaining tensors are the layer's parameters, and are returned whole.
    """
    return [*(tensor[rows] for tensor in tensors[:token_inputs]), *tensors[token_inputs:]]


class _SegmentedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, site: RecurrentSite, segments: _Segments, *inputs: Tensor) -> Tensor:
        scan: Any = site.operation
        out = inputs[scan.value].new_empty(inputs[scan.value].shape)
        state = None
        states: list[Tensor | None] = []
        with torch.autocast(out.device.type, enabled=False):
            for rows, continues in segments:
                # `state` is the previous segment's final state. It may be a view into a larger tensor that also holds
                # that segment's intermediate states. Save a clone, so that the larger tensor can be freed.
                states.append(state.clone() if continues and state is not None else None)
                out[rows], state = scan.plain(site, _rows_of(inputs, scan.token_inputs, rows), states[-1])
        ctx.site = site
        ctx.segments = segments
        ctx.save_for_backward(*inputs, *states)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scan = ctx.site.operation
        saved = ctx.saved_tensors
        count = len(ctx.segments)
        inputs, states = saved[:-count], saved[-count:]
        by_token, parameters = inputs[: scan.token_inputs], inputs[scan.token_inputs :]
        gradients = [tensor.new_zeros(tensor.shape) for tensor in by_token]
        # The parameters' gradients are summed over the segments, so they are kept in fp32.
        gradients += [torch.zeros_like(tensor, dtype=torch.float32) for tensor in parameters]
        state_grad = None
        for (rows, _), state in zip(reversed(ctx.segments), reversed(states), strict=True):
            segment_inputs = _rows_of(inputs, scan.token_inputs, rows)
            parts, state_grad = segment_gradients(ctx.site, segment_inputs, state, grad[rows], state_grad)
            for target, part in zip(_rows_of(gradients, scan.token_inputs, rows), parts, strict=True):
                target += part
            del parts
        return None, None, *gradients


def segment_gradients(
    site: RecurrentSite, inputs: Sequence[Tensor], state: Tensor | None, grad: Tensor, next_state_grad: Tensor | None
) -> tuple[Sequence[Tensor], Tensor | None]:
    """Rerun a recurrent layer's scan on one segment of tokens, and backpropagate through it.

    Returns the gradients of `inputs`, and the gradient of `state`, the recurrent state at the start of the segment.
    """
    scan: Any = site.operation
    leaves = [tensor.detach().requires_grad_() for tensor in (*inputs, *([] if state is None else [state]))]
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        out, next_state = scan.plain(site, leaves[: len(inputs)], None if state is None else leaves[-1])
        outputs = [out]
        grads = [grad]
        if next_state_grad is not None:
            outputs.append(next_state)
            grads.append(next_state_grad)
        gradients = torch.autograd.grad(outputs, leaves, grads)
    return gradients[: len(inputs)], None if state is None else gradients[-1]
