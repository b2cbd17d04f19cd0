"""Our scans and convolutions, as transformers' models call them.

transformers has no registry for these, as it has for attention: each model's file defines them under common names.
So those names are bound to ours while a model runs, and to transformers' own again afterwards.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.kernels.recurrent.operations import OPERATIONS, Function, RecurrentSite, plain_function

Recurrent = Callable[[RecurrentSite, Sequence[Tensor]], Tensor]
# Takes a call's inputs, and a convolution's settings.
_Run = Callable[..., Tensor]

# Kernels for a whole layer. They read its projections' weights themselves, and so would skip an adapter.
_SHORTCUTS = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")
_ON_FLA = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
)
_running: ContextVar[Recurrent | None] = ContextVar("recurrent", default=None)


def recurrent_sources(model: nn.Module) -> list[ModuleType]:
    """List transformers' files that define a part of this model, and a scan or a convolution."""
    names = sorted({type(module).__module__ for module in model.modules()})
    sources = [sys.modules[name] for name in names if name.startswith("transformers.models.")]
    return [source for source in sources if vars(source).keys() & OPERATIONS.keys()]


@contextmanager
def running_recurrent(sources: Sequence[ModuleType], recurrent: Recurrent | None) -> Iterator[None]:
    """Send the scans and convolutions of these files to `recurrent`. Without one, only the shortcuts are closed."""
    token = _running.set(recurrent)
    try:
        with _binding({source: _replacements(source) for source in sources}):
            yield
    finally:
        _running.reset(token)


def without_fla(sources: Sequence[ModuleType]) -> AbstractContextManager[None]:
    """Have these files run their own PyTorch code where they would call flash-linear-attention."""
    return _binding(
        {source: {name: plain_function(source, name) for name in _ON_FLA if name in vars(source)} for source in sources}
    )


@contextmanager
def _binding(functions: dict[ModuleType, dict[str, Function]]) -> Iterator[None]:
    before = {source: {name: vars(source)[name] for name in named} for source, named in functions.items()}
    try:
        for source, named in functions.items():
            vars(source).update(named)
        yield
    finally:
        for source, named in before.items():
            vars(source).update(named)


@cache  # Always the same functions, or a compiled layer would be compiled again.
def _replacements(source: ModuleType) -> dict[str, Function]:
    ours = {name: _replacement(source, name) for name in OPERATIONS if name in vars(source)}
    return ours | {name: _no_shortcut for name in _SHORTCUTS if name in vars(source)}


def _no_shortcut(*args: Any, **kwargs: Any) -> None:
    """Answer as transformers does when the kernel is not installed."""


def _replacement(source: ModuleType, name: str) -> Function:
    stock, plain, token_inputs = vars(source)[name], plain_function(source, name), OPERATIONS[name].token_inputs

    def run(recurrent: Recurrent, *inputs: Tensor, **settings: Any) -> Tensor:
        shapes = tuple(tuple(one.shape[1:] if at < token_inputs else one.shape) for at, one in enumerate(inputs))
        return recurrent(RecurrentSite(name, source.__name__, shapes, **settings), inputs)

    @wraps(plain)
    def replacement(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        if recurrent := _running.get():
            return _SIGNATURES[name](partial(run, recurrent), first, *args, **kwargs)
        # Earlier versions of transformers would give a CUDA kernel the tensors of the CPU.
        return (plain if first.is_cpu else stock)(first, *args, **kwargs)

    return torch.compiler.disable(replacement)  # Documents differ from one micro-batch to the next.


# Each takes the arguments of transformers' function, for a batch of one. The probe notices any that it should not
# have passed over, since the model's result is then another.
def _convolution(
    run: _Run,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    parameters = [weight] if bias is None else [weight, bias]
    return run(hidden.squeeze(0).T, *parameters, activation=activation, dilation=dilation).T[None]


def _delta_rule(run: _Run, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **_: Any) -> tuple[Tensor, None]:
    return run(*(tensor.squeeze(0) for tensor in (q, k, v, g, beta)))[None], None


def _mamba_2(
    run: _Run,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    dt_limit: Sequence[float] = (0.0, math.inf),
    **_: Any,
) -> Tensor:
    step = functional.softplus(dt.float() + dt_bias).clamp(*dt_limit)
    return run(*(tensor.squeeze(0) for tensor in (x, step, b, c)), a, D)[None]


def _mamba(
    run: _Run,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    D: Tensor,
    z: Tensor,
    delta_bias: Tensor,
    **_: Any,
) -> Tensor:
    x, dt, b, c = (tensor.squeeze(0).T for tensor in (x, dt, b, c))
    return run(x, dt, b[:, None], c[:, None], a, D, delta_bias).T[None] * functional.silu(z)


_SIGNATURES: dict[str, Function] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba_2,
    "mamba_selective_scan": _mamba,
}
