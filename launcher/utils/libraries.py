"""bitsandbytes, imported when it is first needed."""

import logging
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch


@cache
def load_bitsandbytes() -> Any:
    """Import it without loading torch's compiler, and without asking the hub for a kernel that training never runs."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    hub_kernels, compile_now = sys.modules.get("kernels"), torch.compile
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
    if function is None:
        return partial(_compile_when_called, compile_now, **options)
    compiled = cache(partial(compile_now, function, **options))
    return lambda *args, **kwargs: compiled()(*args, **kwargs)
