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
    """Import and return bitsandbytes, while avoiding two slow side effects of that import.

    A plain import would load torch's compiler, and would download a kernel from the Hub that training never uses.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    hub_kernels = sys.modules.get("kernels")
    compile_now = torch.compile
    # With None in `sys.modules`, `import kernels` fails. bitsandbytes then does not try to download a kernel from the
    # Hub.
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
    """A lazy replacement for `torch.compile`, which compiles `function` only when `function` is first called.

    `compile_now` is the real `torch.compile`.
    """
    if function is None:
        return partial(_compile_when_called, compile_now, **options)
    compiled = cache(partial(compile_now, function, **options))
    return lambda *args, **kwargs: compiled()(*args, **kwargs)
