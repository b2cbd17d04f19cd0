"""Importing bitsandbytes lazily, and without its slow side effects."""

import logging
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch


@cache
def load_bitsandbytes() -> Any:
    """Import bitsandbytes without loading torch's compiler or fetching a Hub kernel that training never runs."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    hub_kernels = sys.modules.get("kernels")
    compile_now = torch.compile
    # None in `sys.modules` makes `import kernels` fail, so bitsandbytes skips the Hub.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    torch.compile = partial(_compile_when_called, compile_now)
    try:
        return import_module("bitsandbytes")
    finally:
        torch.compile = compile_now
        del sys.modules["kernels"]
        if hub_kernels:
            sys.modules["kernels"] = hub_kernels


def _compile_when_called(compile_now: Any, function: Any = None, /, **options: Any) -> Callable[..., Any]:
    """Stand in for `torch.compile`, and call the real `compile_now` only when the function is first used."""
    if function is None:
        return partial(_compile_when_called, compile_now, **options)
    compiled = cache(partial(compile_now, function, **options))
    return lambda *args, **kwargs: compiled()(*args, **kwargs)
