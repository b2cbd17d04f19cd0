"""Stops PyTorch's built-in operators from compiling kernels in the middle of a run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@contextmanager
def without_hidden_compiles() -> Iterator[None]:
    """Turn off the PyTorch code paths that build a kernel for each new shape, or that need a compiler.

    On recent GPUs `scaled_dot_product_attention` prefers cuDNN, which builds an execution plan for every new sequence
    length. The length changes with almost every document if a model runs its own attention code on one document at a
    time. During generation, it changes with every token. From 2.13 on, torch also sends some matmuls to a Triton
    kernel, which crashes without a C compiler and writes out of bounds past 2**31 elements.
    """
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(_WITHOUT_CUDNN))
        if python_native := getattr(torch.backends, "python_native", None):
            stack.enter_context(python_native.triton.disabled())
        yield
