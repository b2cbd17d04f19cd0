"""PyTorch's CUDA and pinned-memory allocators. The CUDA allocator reads its settings once, when CUDA starts."""

import os
import platform
from collections.abc import Iterable


def is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def prefer_expandable_segments() -> None:
    """Turn on the CUDA allocator's expandable segments, which the planner's memory predictions assume.

    Without expandable segments, varying sequence lengths fragment GPU memory.
    """
    if "PYTORCH_ALLOC_CONF" not in os.environ and not is_wsl():  # Some WSL drivers fail with expandable segments.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def pinned_bytes(size: float) -> int:
    """Return the bytes that a pinned buffer really takes: PyTorch rounds its size up to a power of two."""
    return 1 << max(0, int(size) - 1).bit_length()


def pinning_waste(buffers: Iterable[int]) -> int:
    """Sum the bytes that pinned buffers of these sizes lose to rounding."""
    return sum(pinned_bytes(size) - size for size in buffers)
