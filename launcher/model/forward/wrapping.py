"""The only code that replaces a module's `forward`. `builder.py` lists the order in which the wrappers are applied."""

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
    # A closure, not a `partial`: Dynamo identifies a closure by its code, so the layers can share one compilation.
    replace_forward(module, lambda *args, **kwargs: wrapper(inner, *args, **kwargs))


@contextmanager
def restoring_forwards(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Restore each of these modules' `forward` at the end of the block."""
    before = {module: vars(module).get("forward") for module in modules}
    try:
        yield
    finally:
        for module, forward in before.items():
            vars(module).pop("forward", None)
            if forward:
                replace_forward(module, forward)
