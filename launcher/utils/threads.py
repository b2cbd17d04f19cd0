"""Limiting torch to one CPU thread while shardfit inspects and traces a model to plan how to train it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Run torch's CPU operators on one thread within the block.

    Inspecting a model and planning a run compute only on tiny tensors. Waking a thread pool for each operator costs
    more than the operator itself. On a busy machine, the pool's busy-waiting threads can double the total time.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
