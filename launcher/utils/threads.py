"""Keeping torch on one thread while a model is probed and traced."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Run torch's CPU operators on one thread within the block.

    Probing and planning compute only on tiny tensors. Waking a thread pool for each costs more than the work itself,
    and on a busy machine the threads' spinning can double the time.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
