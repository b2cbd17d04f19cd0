"""PyTorch's CUDA allocator, which reads its settings once, when CUDA starts."""

import os
import platform
from collections.abc import Iterable


def is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def prefer_expandable_segments() -> None:
    """Ask for expandable segments, as the plan counts on. Sequences of varying length would else fragment memory."""
    if "PYTORCH_ALLOC_CONF" not in os.environ and not is_wsl():  # Some of its drivers fail on them.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def pinned_bytes(size: float) -> int:
    """Round a size up to the power of two that pinning it takes."""
    return 1 << max(0, int(size) - 1).bit_length()


def pinning_waste(buffers: Iterable[int]) -> int:
    """Sum the bytes that pinned buffers of these sizes lose to rounding."""
    return sum(pinned_bytes(size) - size for size in buffers)
