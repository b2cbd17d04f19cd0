"""Ring attention: each rank keeps its queries, while keys and values travel round the ranks.

Forward. There are as many rounds as ranks. In round t, rank r holds the keys and values of rank r - t and attends to
them, while it sends them on to rank r + 1. Each kernel call gives a softmax over only some of a query's keys, together
with the log-sum-exp (lse) of those scores. Two such results merge exactly:

    lse = log(exp(lse_1) + exp(lse_2))
    out = exp(lse_1 - lse) * out_1 + exp(lse_2 - lse) * out_2

Backward. The keys and values go round again. Given the final `out` and `lse`, each kernel call computes the exact
gradient contribution of the queries and keys that it covers, so the contributions only need adding up. `dq` stays on
its rank. The running sums of `dk` and `dv` follow their keys round the ring, and a last transfer brings them to the
rank that the keys came from.

A ring of one rank is ordinary attention over packed documents. The shapes are, for a rank with `tokens` tokens:

    q, out: [tokens, heads, head_dim]
    k, v:   [tokens, num_kv_heads, head_dim]
    lse:    [tokens, heads], in fp32
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from launcher.kernels.attention.backends.base import Kernel, Result, Scoring
from launcher.kernels.attention.blocks import Blocks, TwoWayRuns, find_blocks
from launcher.kernels.attention.keeping import attend_or_reuse
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.sequence_shards import SequenceShard


class RingAttention:
    """Ring attention for one micro-batch. `shards` says which of the micro-batch's tokens each rank holds.

    If q, k and v have more rows than this rank has tokens, the extra rows are padding, and their output is zero.
    """

    def __init__(
        self, shards: list[SequenceShard], group: ContextGroup, kernel: Kernel, two_way: TwoWayRuns | None = None
    ) -> None:
        self._two_way = two_way
        self._shards = shards
        self._group = group
        self._kernel = kernel
        # The blocks of queries and keys to run the kernel on in each round of the ring, worked out once for all layers.
        # The dict's key is the sliding window's size and whether the kernel has built-in support for sliding windows.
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
        """Attend to the keys of all ranks. `kernel` overrides the micro-batch's kernel for this layer.

        sinks: [heads], an extra logit per head that takes part in the softmax but has no value vector.
        """
        kernel = kernel or self._kernel
        cache_key = (window, kernel.has_window)
        if cache_key not in self._rounds:
            rank = self._group.rank
            queries = self._shards[rank]
            self._rounds[cache_key] = [
                find_blocks(queries, self._shards[rank - turn], window, q.device, kernel.has_window, self._two_way)
                for turn in range(len(self._shards))
            ]
        return _Ring.apply(q, k, v, sinks, _Task(self._rounds[cache_key], self._group, kernel, scoring))


@dataclass(frozen=True)
class _Task:
    """The arguments of one layer's ring attention that are not tensors.

    `rounds[t]` lists the kernel calls to run after the keys and values have moved t ranks along the ring.
    """

    rounds: list[list[Blocks]]
    group: ContextGroup
    kernel: Kernel
    scoring: Scoring

    def single_call(self, tokens: int) -> Blocks | None:
        """If the attention needs only one kernel call, return the query and key ranges of that call. Else return None.

        The call must cover every query, and `tokens` is the number of queries. The caller then has no partial results
        to merge.
        """
        if len(self.rounds) == 1 and len(self.rounds[0]) == 1 and self.rounds[0][0].queries.is_all_of(tokens):
            return self.rounds[0][0]
        return None

    def circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[list[Blocks], Tensor, Tensor]]:
        """Pass the keys and values round the ring. At each step, yield the kernel calls to run and the current k and v.

        The next k and v are received while the caller computes. Keys that this rank does not need are still passed on.

        Two pairs of receive buffers are reused in turn. If each step allocated new buffers, many would be alive at
        once: the CPU runs far ahead of the GPU, and a buffer is not freed until the GPU has finished NCCL's transfer.
        """
        spare: list[Tensor] = []
        for turn, calls in enumerate(self.rounds[:-1]):
            transfer = self.group.send_to_next(k.contiguous(), v.contiguous(), into=spare)
            yield calls, k, v
            # Once k and v have been sent on, reuse them as the receive buffers of the next transfer. In the first
            # iteration they are the caller's tensors, which must not be overwritten. In the last, no transfer follows.
            spare = [k, v] if 0 < turn < len(self.rounds) - 2 else []
            k, v = transfer.wait()
        yield self.rounds[-1], k, v


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, task: _Task) -> Tensor:
        with torch.autocast(q.device.type, enabled=False):
            out, lse, ctx.random_states = attend_or_reuse(lambda: _forward(q, k, v, sinks, task))
        ctx.task = task
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        task: _Task = ctx.task
        grad = grad.contiguous()
        with torch.autocast(q.device.type, enabled=False):
            if blocks := task.single_call(len(q)):
                result = (out, lse, ctx.random_states[0])
                dq, dk, dv = task.kernel.backward(grad, q, k, v, result, blocks.sequences, task.scoring)
            else:
                dq, dk, dv = _backward(grad, q, k, v, (out, lse, ctx.random_states), task)
        sink_grad = None
        if ctx.needs_input_grad[3]:
            # An attention sink takes the share exp(sink - lse) of the softmax but has no value vector. Raising the
            # sink's logit therefore shrinks the output, which is why the gradient has a minus sign.
            sink_grad = -((sinks - lse).exp() * (grad * out).sum(-1, dtype=torch.float32)).sum(0)
        return dq, dk, dv, sink_grad, None


def _forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, task: _Task) -> Result:
    """Attend to each rank's keys and values as they come round the ring, and merge the partial results in fp32."""
    single_call = task.single_call(len(q))
    if single_call and sinks is None:
        out, lse, state = task.kernel.forward(q, k, v, single_call.sequences, task.scoring)
        return out, lse, [state]
    out = q.new_zeros(q.shape, dtype=torch.float32)
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
    if sinks is not None:
        # Start the running log-sum-exp from the attention sinks' logits. A sink adds nothing to the output.
        lse[:] = sinks
    random_states = []
    for calls, keys, values in task.circulate(k, v):
        for blocks in calls:
            inputs = blocks.queries.take(q), blocks.keys.take(keys), blocks.keys.take(values)
            random_states.append(_merge(out, lse, blocks, task.kernel.forward(*inputs, blocks.sequences, task.scoring)))
    return out.to(q.dtype), lse, random_states


def _merge(out: Tensor, lse: Tensor, blocks: Blocks, result: Result) -> Any:
    """Merge a kernel call's result into the running `out` and `lse`, in place. Returns the call's dropout state."""
    block_out, block_lse, random_state = result
    running_out = blocks.queries.take(out)
    running_lse = blocks.queries.take(lse)
    merged_lse = torch.logaddexp(running_lse, block_lse)
    running_out.mul_((running_lse - merged_lse).exp_()[..., None])
    running_out.addcmul_(block_out, (block_lse - merged_lse).exp_()[..., None])
    blocks.queries.put_back(out, running_out)
    blocks.queries.put_back(lse, running_lse.copy_(merged_lse))
    return random_state


def _backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, task: _Task) -> list[Tensor]:
    """Pass the keys and values round the ring again, and return dq, dk and dv, summed in fp32 over all kernel calls."""
    out, lse, random_states = result
    states = iter(random_states)
    dq = q.new_zeros(q.shape, dtype=torch.float32)
    # The transfer in progress that carries the running sum of dk and dv to the next rank. The sum arrives one round
    # later than the keys and values that it belongs to.
    transfer = None
    # The free buffers for the stacked dk and dv. Three buffers are reused in turn: one accumulates this round's
    # gradients, while one is being sent and one is being received.
    spare: list[Tensor] = []
    for calls, keys, values in task.circulate(k, v):
        dkv = spare.pop().zero_() if spare else k.new_zeros((2, *k.shape), dtype=torch.float32)
        for blocks in calls:
            rows, columns = blocks.queries, blocks.keys
            inputs = rows.take(grad), rows.take(q), columns.take(keys), columns.take(values)
            final_result = rows.take(out), rows.take(lse), next(states)
            gradients = task.kernel.backward(*inputs, final_result, blocks.sequences, task.scoring)
            rows.add_to(dq, gradients[0])
            columns.add_to(dkv[0], gradients[1])
            columns.add_to(dkv[1], gradients[2])
            del inputs, final_result, gradients
        if transfer:
            spare = [*transfer.sent, *transfer.wait()]
            dkv += spare[-1]  # Add the dk and dv that earlier ranks in the ring computed for these same keys.
        if task.group.size > 1:
            transfer = task.group.send_to_next(dkv, into=[spare.pop()] if spare else [])
    spare.clear()
    if transfer:
        (dkv,) = transfer.wait()
    return [gradient.to(q.dtype) for gradient in (dq, dkv[0], dkv[1])]
