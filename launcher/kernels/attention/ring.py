"""Ring attention: queries stay, keys and values go round. A ring of one rank is ordinary attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from launcher.kernels.attention.backends.base import Kernel, Result, Scoring
from launcher.kernels.attention.blocks import Blocks, find_blocks
from launcher.kernels.attention.keeping import once
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.sequence_shards import SequenceShard


class RingAttention:
    """Attention for one micro-batch. Tokens past the end of a rank's share are padding, and get zeros."""

    def __init__(self, shares: list[SequenceShard], group: ContextGroup, kernel: Kernel) -> None:
        self._shares = shares
        self._group = group
        self._kernel = kernel
        self._rounds: dict[tuple[int | None, bool], list[list[Blocks]]] = {}

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scoring: Scoring,
        window: int | None = None,
        sinks: Tensor | None = None,
        kernel: Kernel | None = None,
    ) -> Tensor:
        """Attend, on `kernel` if the layer has its own. `sinks` holds a logit per head that has no value."""
        kernel = kernel or self._kernel
        if (key := (window, kernel.has_window)) not in self._rounds:
            rank, shares = self._group.rank, self._shares
            self._rounds[key] = [
                find_blocks(shares[rank], shares[rank - turn], window, q.device, kernel.has_window)
                for turn in range(len(shares))
            ]
        return _Ring.apply(q, k, v, sinks, _Task(self._rounds[key], self._group, kernel, scoring))


@dataclass(frozen=True)
class _Task:
    rounds: list[list[Blocks]]
    group: ContextGroup
    kernel: Kernel
    scoring: Scoring

    def only_call(self, tokens: int) -> Blocks | None:
        """Return the blocks, if one kernel call gives the whole result and there is nothing to merge."""
        if len(self.rounds) == 1 and len(self.rounds[0]) == 1 and self.rounds[0][0].queries.is_all_of(tokens):
            return self.rounds[0][0]
        return None

    def circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[list[Blocks], Tensor, Tensor]]:
        """Yield each rank's keys and values in turn, with the next on their way. Unneeded ones are still passed on.

        Two pairs of buffers take turns. What NCCL has used is freed only when the device gets there, and the host
        runs far ahead of it.
        """
        spare: list[Tensor] = []
        for turn, calls in enumerate(self.rounds[:-1]):
            transfer = self.group.send_to_next(k.contiguous(), v.contiguous(), into=spare)
            yield calls, k, v
            spare = [k, v] if 0 < turn < len(self.rounds) - 2 else []
            k, v = transfer.wait()
        yield self.rounds[-1], k, v


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, task: _Task) -> Tensor:
        with torch.autocast(q.device.type, enabled=False):
            out, lse, ctx.random_states = once(lambda: _forward(q, k, v, sinks, task))
        ctx.task = task
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        task: _Task = ctx.task
        grad = grad.contiguous()
        with torch.autocast(q.device.type, enabled=False):
            if blocks := task.only_call(len(q)):
                result = (out, lse, ctx.random_states[0])
                dq, dk, dv = task.kernel.backward(grad, q, k, v, result, blocks.sequences, task.scoring)
            else:
                dq, dk, dv = _summed_backward(grad, q, k, v, (out, lse, ctx.random_states), task)
        sink_grad = None
        if ctx.needs_input_grad[3]:
            sink_grad = -((sinks - lse).exp() * (grad * out).sum(-1, dtype=torch.float32)).sum(0)
        return dq, dk, dv, sink_grad, None


def _forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, task: _Task) -> Result:
    if sinks is None and (only := task.only_call(len(q))):
        out, lse, state = task.kernel.forward(q, k, v, only.sequences, task.scoring)
        return out, lse, [state]
    out = q.new_zeros(q.shape, dtype=torch.float32)
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
    if sinks is not None:
        lse[:] = sinks
    random_states = []
    for calls, keys, values in task.circulate(k, v):
        for blocks in calls:
            inputs = blocks.queries.take(q), blocks.keys.take(keys), blocks.keys.take(values)
            random_states.append(_merge(out, lse, blocks, task.kernel.forward(*inputs, blocks.sequences, task.scoring)))
    return out.to(q.dtype), lse, random_states


def _merge(out: Tensor, lse: Tensor, blocks: Blocks, result: Result) -> Any:
    block_out, block_lse, random_state = result
    some_out, some_lse = blocks.queries.take(out), blocks.queries.take(lse)
    merged = torch.logaddexp(some_lse, block_lse)
    some_out.mul_((some_lse - merged).exp_()[..., None]).addcmul_(block_out, (block_lse - merged).exp_()[..., None])
    blocks.queries.put_back(out, some_out)
    blocks.queries.put_back(lse, some_lse.copy_(merged))
    return random_state


def _summed_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, task: _Task) -> list[Tensor]:
    out, lse, random_states = result
    states = iter(random_states)
    dq = q.new_zeros(q.shape, dtype=torch.float32)
    earlier = None  # The gradients of keys and values follow them round the ring, one round behind.
    spare: list[Tensor] = []  # Three buffers take turns: one is summed into, one sent and one received.
    for calls, keys, values in task.circulate(k, v):
        dkv = spare.pop().zero_() if spare else k.new_zeros((2, *k.shape), dtype=torch.float32)
        for blocks in calls:
            rows, columns = blocks.queries, blocks.keys
            inputs = rows.take(grad), rows.take(q), columns.take(keys), columns.take(values)
            whole = rows.take(out), rows.take(lse), next(states)
            parts = task.kernel.backward(*inputs, whole, blocks.sequences, task.scoring)
            rows.add_to(dq, parts[0])
            columns.add_to(dkv[0], parts[1])
            columns.add_to(dkv[1], parts[2])
            del inputs, whole, parts
        if earlier:
            spare = [*earlier.sent, *earlier.wait()]
            dkv += spare[-1]
        if task.group.size > 1:
            earlier = task.group.send_to_next(dkv, into=[spare.pop()] if spare else [])
    spare.clear()
    if earlier:
        (dkv,) = earlier.wait()
    return [gradient.to(q.dtype) for gradient in (dq, dkv[0], dkv[1])]
