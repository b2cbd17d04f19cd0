"""The only code that changes a module's `forward`. `builder.py` says in which order it is used."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

Forward = Callable[..., Any]


def replace_forward(module: nn.Module, forward: Forward) -> None:
    module.forward = forward


def wrap_forward(module: nn.Module, wrapper: Forward) -> None:
    """Have a module call `wrapper` with its present `forward`, and then its own arguments."""
    inner = module.forward
    # Layers can share compiled code through a closure, which the compiler knows by its code, but not through a partial.
    replace_forward(module, lambda *args, **kwargs: wrapper(inner, *args, **kwargs))


@contextmanager
def restoring_forwards(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Undo, at the end of the block, whatever it does to these modules' `forward`."""
    before = {module: vars(module).get("forward") for module in modules}
    try:
        yield
    finally:
        for module, forward in before.items():
            vars(module).pop("forward", None)
            if forward:
                replace_forward(module, forward)
