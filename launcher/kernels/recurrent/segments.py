"""A plain scan, a segment of a document at a time. Only the states between segments are saved.

Run whole, it would save some thirty fp32 copies of its output, and its backward pass would take quadratic time.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from launcher.kernels.recurrent.operations import RecurrentSite

# Each segment's rows, and whether it goes on from the one before.
_Segments = list[tuple[slice, bool]]


def segment_tokens(on_cpu: bool) -> int:
    return 256 if on_cpu else 1024


def scan_in_segments(site: RecurrentSite, inputs: Sequence[Tensor], lengths: Sequence[int]) -> Tensor:
    """Scan documents of these lengths, each from no state."""
    size = segment_tokens(inputs[0].is_cpu)
    segments = [
        (slice(first, min(first + size, stop)), first > start)
        for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths)])
        for first in range(start, stop, size)
    ]
    return _SegmentedScan.apply(site, segments, *inputs)


def _rows_of(tensors: Sequence[Tensor], token_inputs: int, rows: slice) -> list[Tensor]:
    return [*(tensor[rows] for tensor in tensors[:token_inputs]), *tensors[token_inputs:]]


class _SegmentedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, site: RecurrentSite, segments: _Segments, *inputs: Tensor) -> Tensor:
        scan: Any = site.operation
        out, state = inputs[scan.value].new_empty(inputs[scan.value].shape), None
        states: list[Tensor | None] = []
        with torch.autocast(out.device.type, enabled=False):
            for rows, goes_on in segments:
                # A copy, since a state may be a view of all the segment's.
                states.append(state.clone() if goes_on and state is not None else None)
                out[rows], state = scan.plain(site, _rows_of(inputs, scan.token_inputs, rows), states[-1])
        ctx.site, ctx.segments = site, segments
        ctx.save_for_backward(*inputs, *states)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scan, saved, count = ctx.site.operation, ctx.saved_tensors, len(ctx.segments)
        inputs, states = saved[:-count], saved[-count:]
        by_token, parameters = inputs[: scan.token_inputs], inputs[scan.token_inputs :]
        gradients = [tensor.new_zeros(tensor.shape) for tensor in by_token]
        gradients += [torch.zeros_like(tensor, dtype=torch.float32) for tensor in parameters]  # Sums over segments.
        state_grad = None
        for (rows, _), state in zip(reversed(ctx.segments), reversed(states), strict=True):
            own = _rows_of(inputs, scan.token_inputs, rows)
            parts, state_grad = segment_gradients(ctx.site, own, state, grad[rows], state_grad)
            for target, part in zip(_rows_of(gradients, scan.token_inputs, rows), parts, strict=True):
                target += part
            del parts
        return None, None, *gradients


def segment_gradients(
    site: RecurrentSite, inputs: Sequence[Tensor], state: Tensor | None, grad: Tensor, next_state_grad: Tensor | None
) -> tuple[Sequence[Tensor], Tensor | None]:
    """Run a segment again. Returns the gradients of its inputs, and that of the state that it went on from."""
    scan: Any = site.operation
    leaves = [tensor.detach().requires_grad_() for tensor in (*inputs, *([] if state is None else [state]))]
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        out, next_state = scan.plain(site, leaves[: len(inputs)], None if state is None else leaves[-1])
        outputs, grads = ([out], [grad]) if next_state_grad is None else ([out, next_state], [grad, next_state_grad])
        found = torch.autograd.grad(outputs, leaves, grads)
    return found[: len(inputs)], None if state is None else found[-1]
