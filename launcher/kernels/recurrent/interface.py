"""Redirects a transformers model's scan and convolution calls to shardfit's versions.

transformers has a registry for attention functions, but none for scans and convolutions. Each model's Python module
defines its own, under the same function names. So those names are monkey-patched while a model runs, and restored
afterwards.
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
# A function that runs one scan or convolution. Its positional arguments are the input tensors. For a convolution, it
# also takes `activation` and `dilation` as keywords.
_Run = Callable[..., Tensor]

# Kernels that run a whole Mamba layer. They read the projections' weights directly, and so would skip a LoRA adapter.
_WHOLE_LAYER_KERNELS = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")
_FLA_FUNCTIONS = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
)
_running: ContextVar[Recurrent | None] = ContextVar("recurrent", default=None)


def recurrent_sources(model: nn.Module) -> list[ModuleType]:
    """List the transformers source files, such as `modeling_mamba2`, that hold `model`'s scans and convolutions.

    Each is returned as a Python module. A module is listed if it defines the class of one of `model`'s layers, and also
    has a scan or convolution function that is named in `OPERATIONS`.
    """
    names = sorted({type(module).__module__ for module in model.modules()})
    sources = [sys.modules[name] for name in names if name.startswith("transformers.models.")]
    return [source for source in sources if vars(source).keys() & OPERATIONS.keys()]


@contextmanager
def running_recurrent(sources: Sequence[ModuleType], recurrent: Recurrent | None) -> Iterator[None]:
    """Within this context, redirect a transformers model's scan and convolution calls to the given function.

    `sources` are the Python modules that make the calls, such as `modeling_mamba2`, and `recurrent` is the function. If
    `recurrent` is None, the scans and convolutions run on transformers' code. In either case, kernels that run a whole
    Mamba layer at once are disabled, because they read the projections' weights directly and so would skip LoRA
    adapters.
    """
    token = _running.set(recurrent)
    try:
        with _binding({source: _replacements(source) for source in sources}):
            yield
    finally:
        _running.reset(token)


def without_fla(sources: Sequence[ModuleType]) -> AbstractContextManager[None]:
    """Make the Python modules `sources` run transformers' PyTorch code instead of flash-linear-attention."""
    return _binding(
        {
            source: {name: plain_function(source, name) for name in _FLA_FUNCTIONS if name in vars(source)}
            for source in sources
        }
    )


@contextmanager
def _binding(functions: dict[ModuleType, dict[str, Function]]) -> Iterator[None]:
    """Rebind global names in some Python modules to the given functions, and restore them on exit."""
    originals = {source: {name: vars(source)[name] for name in by_name} for source, by_name in functions.items()}
    try:
        for source, by_name in functions.items():
            vars(source).update(by_name)
        yield
    finally:
        for source, by_name in originals.items():
            vars(source).update(by_name)


# Cached so that the replacements are always the same function objects. New function objects would make torch.compile
# recompile the layers that call them.
@cache
def _replacements(source: ModuleType) -> dict[str, Function]:
    ours = {name: _replacement(source, name) for name in OPERATIONS if name in vars(source)}
    return ours | {name: _kernel_not_installed for name in _WHOLE_LAYER_KERNELS if name in vars(source)}


def _kernel_not_installed(*args: Any, **kwargs: Any) -> None:
    """Return None. This stub is patched in for each kernel that runs a whole Mamba layer.

    A transformers model takes None to mean that the kernel is not installed, and runs the layer's steps separately.
    """


def _replacement(source: ModuleType, name: str) -> Function:
    stock = vars(source)[name]
    plain = plain_function(source, name)
    token_inputs = OPERATIONS[name].token_inputs

    def run(recurrent: Recurrent, *inputs: Tensor, **settings: Any) -> Tensor:
        shapes = tuple(
            tuple(tensor.shape[1:] if index < token_inputs else tensor.shape) for index, tensor in enumerate(inputs)
        )
        return recurrent(RecurrentSite(name, source.__name__, shapes, **settings), inputs)

    @wraps(plain)
    def replacement(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        if recurrent := _running.get():
            return _SIGNATURES[name](partial(run, recurrent), first, *args, **kwargs)
        # For CPU tensors, call the plain PyTorch implementation directly. In older versions of transformers, the
        # model's own function (`stock`) would run a CUDA kernel even on CPU tensors.
        return (plain if first.is_cpu else stock)(first, *args, **kwargs)

    # Exclude the replacement from torch.compile. Document lengths differ between micro-batches, so it would be
    # recompiled for every micro-batch.
    return torch.compiler.disable(replacement)


# Each function below has the signature of one of transformers' scan or convolution functions. It converts the inputs,
# whose batch size is 1, to the [tokens, ...] layout of `operations.py`. It ignores unknown keyword arguments.
# Ignoring an argument could change the model's output, so before training shardfit compares the model's outputs with
# and without these functions.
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
