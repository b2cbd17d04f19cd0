"""Fake recurrent scans that the planner runs in place of real ones, such as Mamba's, while it traces memory use.

The real scans' loops are slow to trace, and their memory does not grow linearly with the number of tokens.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from launcher.kernels.recurrent.operations import RecurrentSite, Scan
from launcher.kernels.recurrent.recurrence import Recurrence
from launcher.kernels.recurrent.segments import segment_gradients, segment_tokens
from launcher.kernels.recurrent.stream import TokenStream
from launcher.planning.costs.tracing.fake_tensors import FakeExecution, fake_like
from launcher.planning.costs.tracing.recorder import LINEAR, SCAN_ROW, Extent, MemoryRecorder

# The number of tokens on which a plain PyTorch scan is traced to measure its cost. A scan works through its tokens in
# chunks, and this length covers four chunks.
_MEASURED_TOKENS = 256
# To estimate memory traffic, assume that a fused scan kernel reads or writes its temporary buffers and its output this
# many times.
_KERNEL_PASSES = 4
# The number of kernel launches in a fused scan's (forward, backward) pass. They were counted for
# flash-linear-attention's delta rule, on the CUDA simulator that the tests use.
_KERNEL_LAUNCHES = (10, 18)


@dataclass(frozen=True)
class ScanPass:
    """The cost per token, over all heads, of a scan's forward or backward pass."""

    workspace_bytes: float
    traffic_bytes: float
    fp32_flops: float = 0
    launches: float = 0
    # The number of kernel launches in one call of a fused scan. This cost is per call, not per token.
    launches_per_call: int = 0


@cache
def scan_passes(site: RecurrentSite, is_fused: bool, dtype: torch.dtype) -> tuple[ScanPass, ScanPass]:
    """Return the costs of a recurrent scan's forward pass and backward pass.

    A fused kernel's costs come from a formula. A plain PyTorch scan is traced to measure them.
    """
    scan = site.operation
    assert isinstance(scan, Scan)
    with torch.random.fork_rng(devices=[]):
        example = scan.example(site, 1, dtype)
    if is_fused:
        memory = scan.kernel_memory
        output = example[scan.value].nbytes
        states = 4 * scan.state_elements(example) / memory.chunk
        sizes = [outputs * output + copies * states for outputs, copies in (memory.forward, memory.backward)]
        forward, backward = (
            ScanPass(size, _KERNEL_PASSES * (size + output), launches_per_call=launches)
            for size, launches in zip(sizes, _KERNEL_LAUNCHES, strict=True)
        )
        return forward, backward
    by_token = [tensor.expand(_MEASURED_TOKENS, *tensor.shape[1:]) for tensor in example[: scan.token_inputs]]
    inputs = [fake_like(tensor, tensor.dtype) for tensor in (*by_token, *example[scan.token_inputs :])]
    recorder = MemoryRecorder(prime=1, tokens=_MEASURED_TOKENS, vocabulary=0)
    # With this flag, `MemoryRecorder` assumes that every tensor's size is proportional to the number of tokens.
    recorder.in_token_mixer = True
    with FakeExecution(1, recorder.observe), torch.no_grad():
        recorder.begin(False)
        state = scan.plain(site, inputs, None)[1].clone()
        recorder.begin(True)
        segment_gradients(site, inputs, state, inputs[scan.value], state)
    recorder.close()
    forward, backward = (
        ScanPass(
            workspace_bytes=segment.span(Extent(tokens=1), keeps_gradients=True).peak,
            traffic_bytes=segment.traffic_per_token,
            fp32_flops=segment.flops_per_token,
            launches=segment.launches / _MEASURED_TOKENS,
        )
        for segment in recorder.segments.values()
    )
    return forward, backward


class RecurrenceFootprint(Recurrence):
    """Replaces `Recurrence`, which runs a model's scans and convolutions, while the planner traces the model.

    Tokens are still reordered and exchanged between ranks by the real code. But scans and fused convolutions only
    imitate their memory use, and compute nothing.
    """

    def __init__(
        self, stream: TokenStream, fused: Collection[str], recorder: MemoryRecorder, dtype: torch.dtype, on_gpus: bool
    ) -> None:
        super().__init__(stream, fused)
        self._recorder = recorder
        self._dtype = dtype
        self._segment = segment_tokens(not on_gpus)

    def convolve(self, site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
        if site.operation.title not in self.fused:
            return super().convolve(site, inputs)
        return _Footprint.apply(0, 0, lambda is_backward: None, inputs[0].contiguous(), *inputs[1:])

    def scan(self, operation: Scan, site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
        is_fused = operation.title in self.fused
        value = inputs[operation.value]
        passes = scan_passes(site, is_fused, self._dtype)
        share_of_heads = value.shape[1] / site.shapes[operation.value][0]

        def work(is_backward: bool) -> None:
            size = passes[is_backward].workspace_bytes * share_of_heads * self.stream.group.size
            self._recorder.note_workspace({LINEAR if is_fused else SCAN_ROW: size})

        states = 4 * operation.state_elements(inputs) / self._segment
        saved = operation.kernel_memory.saved * value[0].numel() * value.element_size() if is_fused else states
        return _Footprint.apply(operation.value, math.ceil(saved), work, *inputs)


class _Footprint(torch.autograd.Function):
    """Imitates the memory use of a scan or convolution kernel, without computing anything.

    The forward pass saves the inputs and a further `saved_bytes` per token for the backward pass. `value` is the index
    of the input that has the same shape as the output. Both passes call `work(is_backward)`, which records the kernel's
    temporary memory.
    """

    @staticmethod
    def forward(ctx: Any, value: int, saved_bytes: int, work: Any, *inputs: Tensor) -> Tensor:
        out = inputs[value].new_empty(inputs[value].shape)
        ctx.save_for_backward(*inputs, out.new_empty(len(out), saved_bytes, dtype=torch.uint8))
        ctx.work = work
        work(False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [tensor.new_empty(tensor.shape) for tensor in ctx.saved_tensors[:-1]]
        ctx.work(True)
        return None, None, None, *gradients
