"""The recurrent scans and short convolutions of layers such as Mamba and Gated DeltaNet.

Each operation has a plain PyTorch version, and a version that calls a fused kernel from a package such as mamba-ssm.

A scan's per-token inputs come first. Their shape is [tokens, heads, ...], or [tokens, groups, ...] if a group of heads
shares the input. The layer's learnt weights follow, with shape [heads, ...].
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.kernels.recurrent.stream import TokenStream
from launcher.parallel.mesh import divisors

Function = Callable[..., Any]
# Some kernels use 32-bit indices, which silently wrap around at this many elements.
_OFFSET_LIMIT = 2**31


@dataclass(frozen=True)
class RecurrentSite:
    """A place where a model calls a scan or a convolution, with the shapes and settings of that call."""

    # `function` is the name of the transformers function that the model calls. `source` is the name of the Python
    # module that defines that function.
    function: str
    source: str
    # Each input's shape, without the token dimension.
    shapes: tuple[tuple[int, ...], ...]
    # Settings that only a convolution has.
    activation: str | None = None
    dilation: int = 1

    @property
    def operation(self) -> "Operation":
        return OPERATIONS[self.function]

    @property
    def stock(self) -> Function:
        """transformers' plain PyTorch implementation of this call, even if a kernel package is installed."""
        return plain_function(import_module(self.source), self.function)


def plain_function(source: ModuleType, name: str) -> Function:
    """Return the function `name` of a transformers module, without the wrappers that dispatch to a kernel."""
    function = inspect.unwrap(vars(source)[name])
    if isinstance(function, nn.Module):  # The `kernels` package, if installed, wraps the function in a module.
        function = inspect.unwrap(inspect.getclosurevars(type(function).forward).nonlocals["func"])
    return function


@dataclass(frozen=True)
class KernelPackage:
    title: str
    # The name of shardfit's pip extra that installs this package, or None if the package is a required dependency.
    extra: str | None
    how_to_install: str


FLA = KernelPackage("flash-linear-attention", None, "pip install fla-core")
_MAMBA = KernelPackage("mamba-ssm", "mamba", "pip install --no-build-isolation mamba-ssm")
_CONVOLUTION = KernelPackage("causal-conv1d", "conv", "pip install --no-build-isolation causal-conv1d")


class Operation(ABC):
    title: ClassVar[str]
    package: ClassVar[KernelPackage]
    # The Python module that has the fused kernel, and the kernel's name in that module.
    kernel_path: ClassVar[tuple[str, str]]
    # How many of the inputs, counting from the first, have a token dimension. The rest are parameters.
    token_inputs: ClassVar[int]

    def kernel(self) -> Function:
        return getattr(import_module(self.kernel_path[0]), self.kernel_path[1])

    def kernel_obstacle(self, site: RecurrentSite) -> str | None:
        """Return None if the fused kernel supports the call that `site` describes.

        Otherwise return the reason, as a phrase about the kernel such as "has no gelu activation".
        """
        return None

    def example(self, site: RecurrentSite, tokens: int, dtype: torch.dtype) -> list[Tensor]:
        """Draw random inputs with the dtypes and value ranges that a model would pass."""
        by_token = site.shapes[: self.token_inputs]
        parameters = site.shapes[self.token_inputs :]
        return [*(torch.randn(tokens, *shape).to(dtype) for shape in by_token), *map(torch.randn, parameters)]


class Convolution(Operation):
    """A short depthwise causal convolution.

    Its inputs are hidden: [tokens, channels]; weight: [channels, kernel_size]; and optionally bias: [channels].
    """

    title = "short convolution"
    package = _CONVOLUTION
    token_inputs = 1
    kernel_path = "causal_conv1d", "causal_conv1d_fn"

    def kernel_obstacle(self, site: RecurrentSite) -> str | None:
        channels, kernel_size = site.shapes[1]
        if channels % 8 or not 2 <= kernel_size <= 4 or site.dilation > 1:
            return "takes 2 to 4 neighbouring tokens, in a multiple of 8 channels"
        return None if site.activation in (None, "silu", "swish") else f"has no {site.activation} activation"

    def plain(self, site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
        hidden, *parameters = inputs
        dilation = {"dilation": site.dilation} if site.dilation > 1 else {}
        return site.stock(hidden[None].mT, *parameters, activation=site.activation, **dilation)[0].T

    def fused(self, site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
        hidden, *parameters = inputs
        # The kernel uses 32-bit indices. Channels are independent, so a large input is split by channel.
        channels = max(8, _OFFSET_LIMIT // max(1, len(hidden)) // 8 * 8)
        if channels < hidden.shape[1]:
            parts = zip(
                hidden.split(channels, 1), *(parameter.split(channels) for parameter in parameters), strict=True
            )
            return torch.cat([self.fused(site, part) for part in parts], 1)
        return self.kernel()(hidden.contiguous()[None].mT, *parameters, activation=site.activation)[0].T


@dataclass(frozen=True)
class KernelMemory:
    """How much memory a fused scan kernel allocates. The source of the figures is given in docs/planning.md."""

    # The number of tokens in each of the kernel's chunks.
    chunk: int
    # The temporary memory of the forward pass and of the backward pass. A pair (a, b) stands for a × output_bytes + b ×
    # state_bytes. Here output_bytes is the size of the scan's output, and state_bytes is the size of one fp32 recurrent
    # state times the number of chunks.
    forward: tuple[float, float]
    backward: tuple[float, float]
    # What the kernel saves for the backward pass besides its inputs, in multiples of the output's size.
    saved: float


class Scan(Operation):
    """A recurrence along the tokens, with one matrix of state per head.

    The output has the same shape as the value tensor, which is `v` in the gated delta rule and `x` in Mamba.
    """

    # The indices of the value tensor and of the key tensor in the scan's list of inputs.
    value: ClassVar[int]
    key: ClassVar[int]
    kernel_memory: ClassVar[KernelMemory]

    def state_elements(self, inputs: Sequence[Tensor]) -> int:
        return inputs[self.value].shape[1:].numel() * inputs[self.key].shape[-1]

    @abstractmethod
    def plain(self, site: RecurrentSite, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Scan part of one document in plain PyTorch, and return the output and the final state.

        The scan starts from `state`, or from zeros if `state` is None.
        """

    @abstractmethod
    def fused(self, inputs: Sequence[Tensor], stream: TokenStream) -> Tensor:
        """Run the fused scan kernel over all the packed documents in `stream`. Each starts from a zero state."""


class GatedDeltaRule(Scan):
    """The gated delta rule. Its inputs are queries, keys, values, the log of the decay, and the write rate beta."""

    title = "gated delta rule"
    package = FLA
    token_inputs = 5
    key = 1
    value = 2
    kernel_path = "fla.ops.gated_delta_rule", "chunk_gated_delta_rule"
    kernel_memory = KernelMemory(64, forward=(3, 0.5), backward=(6.5, 1), saved=1.5)
    takes_chunk_indices = True

    def kernel_obstacle(self, site: RecurrentSite) -> str | None:
        return "takes keys of up to 256 numbers" if site.shapes[self.key][-1] > 256 else None

    def example(self, site: RecurrentSite, tokens: int, dtype: torch.dtype) -> list[Tensor]:
        *vectors, decay, rate = super().example(site, tokens, dtype)
        return [*vectors, -functional.softplus(decay.float()) / 16, rate.sigmoid()]

    def plain(self, site: RecurrentSite, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        q, k, *others = (tensor[None] for tensor in inputs)
        repeats = others[0].shape[2] // k.shape[2]
        q, k = (tensor.repeat_interleave(repeats, 2) if repeats > 1 else tensor for tensor in (q, k))
        out, last = site.stock(
            q, k, *others, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
        )
        return out[0], last

    def fused(self, inputs: Sequence[Tensor], stream: TokenStream) -> Tensor:
        q, k, v, decay, rate = (tensor[None] for tensor in inputs)
        # Pass cu_seqlens even for a single document. Without cu_seqlens, flash-linear-attention uses different kernels,
        # which would have to be compiled and autotuned in the middle of the run.
        on_host, on_device = stream.boundaries
        options = {"use_qk_l2norm_in_kernel": True, "cu_seqlens": on_device, "cu_seqlens_cpu": on_host}
        # Pass the chunk indices if the kernel accepts them. Otherwise flash-linear-attention builds them and copies
        # them to the GPU itself, which is a host-device sync.
        if self.takes_chunk_indices:
            options["chunk_indices"] = stream.chunk_indices(self.kernel_memory.chunk)
        return self.kernel()(q.to(v.dtype), k.to(v.dtype), v, g=decay, beta=rate, **options)[0][0]


class KimiDeltaRule(GatedDeltaRule):
    """The gated delta rule with a separate decay for each channel of a key."""

    title = "delta rule with a decay per channel"
    kernel_path = "fla.ops.kda", "chunk_kda"
    kernel_memory = KernelMemory(64, forward=(4, 0.5), backward=(11, 1), saved=5)
    takes_chunk_indices = False


class Mamba2(Scan):
    """The Mamba-2 scan. Its inputs are the per-token x, time steps, B and C, and then the per-head A and D."""

    title = "Mamba-2 scan"
    package = _MAMBA
    token_inputs = 4
    key = 2
    value = 0
    kernel_path = "mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined"
    kernel_memory = KernelMemory(128, forward=(0, 1.3), backward=(1.1, 2.8), saved=0)
    # The number of tokens per chunk in the plain PyTorch scan. The size does not change the result. It is small because
    # each short document is padded to a whole chunk.
    _PLAIN_CHUNK = 64

    def example(self, site: RecurrentSite, tokens: int, dtype: torch.dtype) -> list[Tensor]:
        x, step, b, c, a, d = super().example(site, tokens, dtype)
        return [x, functional.softplus(step.float()) / 16, b, c, -a.exp(), d]

    def plain(self, site: RecurrentSite, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        x, step, b, c, a, d = inputs
        options = {"D": d, "initial_states": state, "return_final_states": True}
        out, last = site.stock(x[None], step[None], a, b[None], c[None], self._PLAIN_CHUNK, **options)
        return out[0], last

    def fused(self, inputs: Sequence[Tensor], stream: TokenStream) -> Tensor:
        x, step, b, c, a, d = inputs
        documents = stream.document_numbers[None] if len(stream.lengths) > 1 else None

        def scan(x: Tensor, step: Tensor, b: Tensor, c: Tensor, a: Tensor, d: Tensor) -> Tensor:
            chunk = self.kernel_memory.chunk
            return self.kernel()(x[None], step[None], a, b[None], c[None], chunk, D=d, seq_idx=documents)[0]

        # The kernel's 32-bit indices would silently overflow on a large input, so a large input is scanned a few heads
        # at a time. The kernel's largest tensor is either `x` or the recurrent states that it stores for each chunk.
        # `per_head` is the number of elements per token and per head in the larger of the two.
        per_head = x.shape[2] * max(1, b.shape[2] // self.kernel_memory.chunk)
        if len(x) * max(x.stride(0), b.stride(0), x.shape[1] * per_head) < _OFFSET_LIMIT:
            return scan(x, step, b, c, a, d)
        per_group = x.shape[1] // b.shape[1]
        count = max(n for n in divisors(per_group) if n == 1 or len(x) * n * per_head < _OFFSET_LIMIT)
        outputs = []
        for first in range(0, x.shape[1], count):
            heads = slice(first, first + count)
            group = slice(first // per_group, first // per_group + 1)
            by_token = [tensor.contiguous() for tensor in (x[:, heads], step[:, heads], b[:, group], c[:, group])]
            outputs.append(scan(*by_token, a[heads], d[heads]))  # type: ignore[call-arg]
        return torch.cat(outputs, 1)


class Mamba(Scan):
    """The original Mamba scan, in which each channel is a head.

    Its inputs are the per-token x, time steps before softplus, B and C, and then A, D and the time steps' bias.
    """

    title = "Mamba scan"
    package = _MAMBA
    token_inputs = 4
    key = 2
    value = 0
    kernel_path = "mamba_ssm.ops.selective_scan_interface", "selective_scan_fn"
    kernel_memory = KernelMemory(2048, forward=(1, 0), backward=(4, 2), saved=2)

    def kernel(self) -> Function:
        if getattr(import_module(self.kernel_path[0]), "selective_scan_cuda", True) is None:
            raise ImportError("it was built without MAMBA_KEEP_CUDA_BUILD=TRUE, which this scan needs")
        return super().kernel()

    def example(self, site: RecurrentSite, tokens: int, dtype: torch.dtype) -> list[Tensor]:
        x, step, b, c, a, d, bias = super().example(site, tokens, dtype)
        return [x, step, b, c, -a.exp(), d, bias - 3]

    def plain(self, site: RecurrentSite, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        # The scan is written out here, because transformers' version takes no initial state.
        x, step, b, c, a, d, bias = (tensor.float() for tensor in inputs)
        step = functional.softplus(step + bias)[..., None]
        states = [torch.zeros_like(a) if state is None else state]
        for decay, written in zip((step * a).exp().unbind(), (step * x[..., None] * b).unbind(), strict=True):
            states.append(torch.addcmul(written, decay, states[-1]))
        return (torch.stack(states[1:]) @ c.mT)[..., 0] + x * d, states[-1]

    def fused(self, inputs: Sequence[Tensor], stream: TokenStream) -> Tensor:
        *by_token, a, d, bias = inputs
        outputs = []
        # This kernel takes no document boundaries, so it is called once per document.
        for document in zip(*(tensor.to(inputs[0].dtype).split(stream.lengths) for tensor in by_token), strict=True):
            x, step, b, c = (tensor.movedim(0, -1)[None] for tensor in document)
            outputs.append(self.kernel()(x, step, a, b, c, d, delta_bias=bias, delta_softplus=True)[0].T)
        return torch.cat(outputs)


# Each operation, keyed by the name of the function that transformers' models call for it.
OPERATIONS: dict[str, Operation] = {
    "causal_conv1d_fn": Convolution(),
    "torch_chunk_gated_delta_rule": GatedDeltaRule(),
    "chunk_kimi_delta_attention": KimiDeltaRule(),
    "mamba2_chunk_scan": Mamba2(),
    "mamba_selective_scan": Mamba(),
}
