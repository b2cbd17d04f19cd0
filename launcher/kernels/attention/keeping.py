"""How attention gives a checkpointed layer's second run the result of its first."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from launcher.kernels.attention.backends.base import Result

# The results of the layer that is running, and whether this is its second run.
_kept: ContextVar[tuple[deque[Result], bool] | None] = ContextVar("kept", default=None)


def keeping_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Make the contexts of a checkpointed layer's first run and of its second, as torch's `checkpoint` takes them."""
    results: deque[Result] = deque()
    return _running(results, False), _running(results, True)


@contextmanager
def _running(results: deque[Result], is_second: bool) -> Iterator[None]:
    token = _kept.set((results, is_second))
    try:
        yield
    finally:
        _kept.reset(token)


def once(attend: Callable[[], Result]) -> Result:
    """Attend, unless a layer's first run has. Not for dropout, where that would change the layer's later masks."""
    if (state := _kept.get()) is None:
        return attend()
    results, is_second = state
    if is_second:
        return results.popleft()
    out, lse, random_states = attend()
    results.append((out.detach(), lse, random_states))
    return out, lse, random_states
