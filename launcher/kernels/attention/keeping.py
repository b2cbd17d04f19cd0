"""Keeping attention's output under activation checkpointing, so that recomputing a layer skips its attention."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from launcher.kernels.attention.backends.base import Result

# The running layer's kept attention results, and whether the layer is being recomputed.
_kept: ContextVar[tuple[deque[Result], bool] | None] = ContextVar("kept", default=None)


def keeping_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Return the contexts for a layer's forward pass and its recomputation, as `checkpoint`'s `context_fn` does."""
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
    """Call `attend`, or during a recomputation return the result that the forward pass kept.

    Results must not be kept with attention dropout: skipping its random draws would change the layer's later masks.
    """
    if (state := _kept.get()) is None:
        return attend()
    results, is_recomputing = state
    if is_recomputing:
        return results.popleft()
    out, lse, random_states = attend()
    results.append((out.detach(), lse, random_states))
    return out, lse, random_states
