"""Helpers that replace or wrap a module's `forward`. All shardfit code that changes a `forward` uses them.

`model/builder.py` lists the order in which the wrappers are applied.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

Forward = Callable[..., Any]


def replace_forward(module: nn.Module, forward: Forward) -> None:
    module.forward = forward


def wrap_forward(module: nn.Module, wrapper: Forward) -> None:
    """Make calls to `module` run `wrapper(previous_forward, *args, **kwargs)`."""
    inner = module.forward
    # Use a closure rather than a `partial`. Dynamo caches compiled code by a function's code object, which is the same
    # for every layer's closure. All layers can therefore share one compilation.
    replace_forward(module, lambda *args, **kwargs: wrapper(inner, *args, **kwargs))


@contextmanager
def restoring_forwards(modules: Iterable[nn.Module]) -> Iterator[None]:
    """A context manager that, on exit, gives each module back the `forward` that it had on entry."""
    before = {module: vars(module).get("forward") for module in modules}
    try:
        yield
    finally:
        for module, forward in before.items():
            vars(module).pop("forward", None)
            if forward:
                replace_forward(module, forward)
