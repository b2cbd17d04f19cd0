"""Keeping attention's output under activation checkpointing, so that recomputing a layer skips its attention."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from launcher.kernels.attention.backends.base import Result

# State for the checkpointed layer that is now running: the attention outputs stored in its forward pass, and whether
# the layer is now being recomputed for the backward pass.
_kept: ContextVar[tuple[deque[Result], bool] | None] = ContextVar("kept", default=None)


def keeping_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Return two context managers: one for a layer's forward pass, and one for the layer's recomputation.

    The first stores attention's results, and the second reuses them. Pass this function as the `context_fn` of
    PyTorch's activation `checkpoint`.
    """
    results: deque[Result] = deque()
    return _running(results, is_recomputing=False), _running(results, is_recomputing=True)


@contextmanager
def _running(results: deque[Result], is_recomputing: bool) -> Iterator[None]:
    token = _kept.set((results, is_recomputing))
    try:
        yield
    finally:
        _kept.reset(token)


def attend_or_reuse(attend: Callable[[], Result]) -> Result:
    """Call `attend`. If a checkpointed layer is being recomputed, return the forward pass's stored result instead.

    Results are stored only inside `keeping_contexts`, which must not be used with attention dropout. The recomputation
    would skip attention's random draws, so any later dropout in the layer would get different masks than in the forward
    pass.
    """
    if (state := _kept.get()) is None:
        return attend()
    results, is_recomputing = state
    if is_recomputing:
        return results.popleft()
    out, lse, random_states = attend()
    results.append((out.detach(), lse, random_states))
    return out, lse, random_states
