"""The operations by which a hybrid's layers mix tokens, each in plain PyTorch and on its makers' kernel.

A scan's inputs have a row per token and then a dimension of heads, or of groups that heads share. After those come
its parameters, which have a row per head.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.kernels.recurrent.stream import TokenStream
from launcher.parallel.mesh import divisors

Function = Callable[..., Any]
_OFFSET_LIMIT = 2**31


@dataclass(frozen=True)
class RecurrentSite:
    """One call of an operation in a model."""

    # The name of transformers' function, and the Python module whose copy of it the model calls.
    function: str
    source: str
    # Of each input, without the tokens.
    shapes: tuple[tuple[int, ...], ...]
    # Of a convolution.
    activation: str | None = None
    dilation: int = 1

    @property
    def operation(self) -> "Operation":
        return OPERATIONS[self.function]

    @property
    def stock(self) -> Function:
        """transformers' own PyTorch code, whichever kernels are installed."""
        return plain_function(import_module(self.source), self.function)


def plain_function(source: Any, name: str) -> Function:
    """Take one of transformers' functions out of the wrappers that would send it to a kernel."""
    function = inspect.unwrap(vars(source)[name])
    if isinstance(function, nn.Module):  # As the `kernels` package makes it, if that is installed.
        function = inspect.unwrap(inspect.getclosurevars(type(function).forward).nonlocals["func"])
    return function


@dataclass(frozen=True)
class KernelPackage:
    title: str
    # shardfit's extra that installs it, or None if shardfit itself depends on it.
    extra: str | None
    how_to_install: str


FLA = KernelPackage("flash-linear-attention", None, "pip install fla-core")
_MAMBA = KernelPackage("mamba-ssm", "mamba", "pip install --no-build-isolation mamba-ssm")
_CONVOLUTION = KernelPackage("causal-conv1d", "conv", "pip install --no-build-isolation causal-conv1d")


class Operation(ABC):
    title: ClassVar[str]
    package: ClassVar[KernelPackage]
    # The kernel's Python module, and its name there.
    kernel_path: ClassVar[tuple[str, str]]
    # How many of the inputs have a row per token.
    token_inputs: ClassVar[int]

    def kernel(self) -> Function:
        return getattr(import_module(self.kernel_path[0]), self.kernel_path[1])

    def kernel_obstacle(self, site: RecurrentSite) -> str | None:
        """Say why the kernel cannot take this call, in words that follow its name."""
        return None

    def example(self, site: RecurrentSite, tokens: int, dtype: torch.dtype) -> list[Tensor]:
        """Draw inputs in the types and ranges that a model gives."""
        by_token, parameters = site.shapes[: self.token_inputs], site.shapes[self.token_inputs :]
        return [*(torch.randn(tokens, *shape).to(dtype) for shape in by_token), *map(torch.randn, parameters)]


class Convolution(Operation):
    """A causal convolution of a few tokens, each channel by itself. It takes the tokens, the weight and any bias."""

    title, package, token_inputs = "short convolution", _CONVOLUTION, 1
    kernel_path = "causal_conv1d", "causal_conv1d_fn"

    def kernel_obstacle(self, site: RecurrentSite) -> str | None:
        channels, width = site.shapes[1]
        if channels % 8 or not 2 <= width <= 4 or site.dilation > 1:
            return "takes 2 to 4 neighbouring tokens, in a multiple of 8 channels"
        return None if site.activation in (None, "silu", "swish") else f"has no {site.activation} activation"

    def plain(self, site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
        hidden, *parameters = inputs
        dilation = {"dilation": site.dilation} if site.dilation > 1 else {}
        return site.stock(hidden[None].mT, *parameters, activation=site.activation, **dilation)[0].T

    def fused(self, site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
        hidden, *parameters = inputs
        # This kernel's offsets are 32-bit too. Channels are independent, so a longer input goes some at a time.
        channels = max(8, _OFFSET_LIMIT // max(1, len(hidden)) // 8 * 8)
        if channels < hidden.shape[1]:
            parts = zip(hidden.split(channels, 1), *(one.split(channels) for one in parameters), strict=True)
            return torch.cat([self.fused(site, part) for part in parts], 1)
        return self.kernel()(hidden.contiguous()[None].mT, *parameters, activation=site.activation)[0].T


@dataclass(frozen=True)
class KernelMemory:
    """A scan kernel's workspace, in outputs and in sets of an fp32 state per chunk. docs/planning.md has its basis."""

    chunk: int
    forward: tuple[float, float]
    backward: tuple[float, float]
    # What it saves beside its inputs, in outputs.
    saved: float


class Scan(Operation):
    """A recurrence whose state is a matrix per head. Its output has the shape of the input `value`."""

    value: ClassVar[int]
    key: ClassVar[int]
    kernel_memory: ClassVar[KernelMemory]

    def state_elements(self, inputs: Sequence[Tensor]) -> int:
        return inputs[self.value].shape[1:].numel() * inputs[self.key].shape[-1]

    @abstractmethod
    def plain(self, site: RecurrentSite, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Go on from a state, or from none, through part of one document. Returns the output and the next state."""

    @abstractmethod
    def fused(self, inputs: Sequence[Tensor], stream: TokenStream) -> Tensor:
        """Scan each document of the stream from no state."""


class GatedDeltaRule(Scan):
    """Takes queries, keys, values, the logarithm of the decay, and the rate of writing."""

    title, package, token_inputs, key, value = "gated delta rule", FLA, 5, 1, 2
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
        # Even for one document. Without them the kernels are other ones, compiled and tuned in the middle of a run.
        on_host, on_device = stream.boundaries
        options = {"use_qk_l2norm_in_kernel": True, "cu_seqlens": on_device, "cu_seqlens_cpu": on_host}
        if self.takes_chunk_indices:  # Or fla would copy them to the device itself, and wait.
            options["chunk_indices"] = stream.chunk_indices(self.kernel_memory.chunk)
        return self.kernel()(q.to(v.dtype), k.to(v.dtype), v, g=decay, beta=rate, **options)[0][0]


class KimiDeltaRule(GatedDeltaRule):
    """The gated delta rule with a decay for each number of a key."""

    title = "delta rule with a decay per channel"
    kernel_path = "fla.ops.kda", "chunk_kda"
    kernel_memory = KernelMemory(64, forward=(4, 0.5), backward=(11, 1), saved=5)
    takes_chunk_indices = False


class Mamba2(Scan):
    """Takes values, time steps, B and C; and for each head A and D."""

    title, package, token_inputs, key, value = "Mamba-2 scan", _MAMBA, 4, 2, 0
    kernel_path = "mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined"
    kernel_memory = KernelMemory(128, forward=(0, 1.3), backward=(1.1, 2.8), saved=0)
    # The result does not depend on it, and short documents are padded to it.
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

        # The kernel's offsets are 32-bit, and would silently wrap. Heads are independent, so a few can go at a time.
        per_head = x.shape[2] * max(1, b.shape[2] // self.kernel_memory.chunk)  # A token's values, or its states.
        if len(x) * max(x.stride(0), b.stride(0), x.shape[1] * per_head) < _OFFSET_LIMIT:
            return scan(x, step, b, c, a, d)
        per_group = x.shape[1] // b.shape[1]
        count = max(n for n in divisors(per_group) if n == 1 or len(x) * n * per_head < _OFFSET_LIMIT)
        outputs = []
        for first in range(0, x.shape[1], count):
            heads, group = slice(first, first + count), slice(first // per_group, first // per_group + 1)
            by_token = [tensor.contiguous() for tensor in (x[:, heads], step[:, heads], b[:, group], c[:, group])]
            outputs.append(scan(*by_token, a[heads], d[heads]))  # type: ignore[call-arg]
        return torch.cat(outputs, 1)


class Mamba(Scan):
    """The first Mamba, in which each channel is a head. Takes values, raw time steps, B and C; and A, D and a bias."""

    title, package, token_inputs, key, value = "Mamba scan", _MAMBA, 4, 2, 0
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
        # transformers' own cannot go on from a state.
        x, step, b, c, a, d, bias = (tensor.float() for tensor in inputs)
        step = functional.softplus(step + bias)[..., None]
        states = [torch.zeros_like(a) if state is None else state]
        for decay, written in zip((step * a).exp().unbind(), (step * x[..., None] * b).unbind(), strict=True):
            states.append(torch.addcmul(written, decay, states[-1]))
        return (torch.stack(states[1:]) @ c.mT)[..., 0] + x * d, states[-1]

    def fused(self, inputs: Sequence[Tensor], stream: TokenStream) -> Tensor:
        *by_token, a, d, bias = inputs
        outputs = []
        # This kernel knows nothing of documents.
        for document in zip(*(tensor.to(inputs[0].dtype).split(stream.lengths) for tensor in by_token), strict=True):
            x, step, b, c = (tensor.movedim(0, -1)[None] for tensor in document)
            outputs.append(self.kernel()(x, step, a, b, c, d, delta_bias=bias, delta_softplus=True)[0].T)
        return torch.cat(outputs)


# By the name of the function that transformers' models call.
OPERATIONS: dict[str, Operation] = {
    "causal_conv1d_fn": Convolution(),
    "torch_chunk_gated_delta_rule": GatedDeltaRule(),
    "chunk_kimi_delta_attention": KimiDeltaRule(),
    "mamba2_chunk_scan": Mamba2(),
    "mamba_selective_scan": Mamba(),
}
