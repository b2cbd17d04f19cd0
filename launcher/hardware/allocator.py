"""PyTorch's CUDA allocator, which reads its settings once, when CUDA starts."""

import os
import platform


def prefer_expandable_segments() -> None:
    """Rows of varying length would otherwise leave memory in pieces that nothing fits. The plan counts on this."""
    is_wsl = "microsoft" in platform.release().lower()  # Some of its drivers fail on them.
    if "PYTORCH_ALLOC_CONF" not in os.environ and not is_wsl:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def pinned_bytes(size: float) -> int:
    """Pinned host memory comes in powers of two."""
    return 1 << max(0, int(size) - 1).bit_length()
