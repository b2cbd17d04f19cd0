"""shardfit's Triton kernels, registered as custom PyTorch operators.

Each operator returns nothing, and writes its results into the tensors that are passed as its first arguments.

As operators, the kernels show in a profile, and the planner can count their calls when it traces a model on fake
tensors. Triton is imported at the first call on real tensors, so planning does not need Triton.
"""

from collections.abc import Callable
from importlib import import_module

import torch

_library = torch.library.Library("shardfit", "DEF")


def _define(module: str, name: str, arguments: str) -> Callable[..., None]:
    """Register an operator that calls the function `name` in `kernels/triton/<module>.py`."""

    def launch(*args: object) -> None:
        getattr(import_module(f"launcher.kernels.triton.{module}"), name)(*args)

    _library.define(f"{name}({arguments}) -> ()")
    _library.impl(name, launch, "CompositeExplicitAutograd")
    return getattr(torch.ops.shardfit, name).default


rotate = _define(
    "rotary", "rotate", "Tensor(a!) out, Tensor heads, Tensor cos, Tensor sin, int rotary_dim, bool backward"
)
offset_norm = _define(
    "offset_norm", "offset_norm", "Tensor(a!) out, Tensor(b!) inverse_rms, Tensor hidden, Tensor weight, float eps"
)
offset_norm_backward = _define(
    "offset_norm",
    "offset_norm_backward",
    "Tensor(a!) hidden_grad, Tensor(b!)? weight_grads, Tensor grad, Tensor hidden, Tensor weight, Tensor inverse_rms",
)
cross_entropy = _define(
    "cross_entropy",
    "cross_entropy",
    "Tensor(a!) logits, Tensor(b!) losses, Tensor targets, Tensor? factors, float scale, float cap",
)
grouped_matmul = _define(
    "grouped_matmul", "grouped_matmul", "Tensor(a!) out, Tensor rows, Tensor matrices, Tensor ends, int first"
)
grouped_outer = _define("grouped_matmul", "grouped_outer", "Tensor(a!) out, Tensor left, Tensor right, Tensor ends")
dequantize_4bit = _define(
    "dequantize", "dequantize_4bit", "Tensor(a!) out, Tensor[] parts, Tensor levels, Tensor scale_levels"
)
dequantize_mxfp4 = _define("dequantize", "dequantize_mxfp4", "Tensor(a!) out, Tensor packed, Tensor exponents")
dequantize_fp8 = _define("dequantize", "dequantize_fp8", "Tensor(a!) out, Tensor values, Tensor scales, int[] block")

# A placeholder operator that computes nothing. When the planner traces a model on fake tensors, it calls this operator
# in place of a third-party kernel. To estimate that kernel's memory traffic, the planner assumes that each tensor
# argument is read or written once.
_library.define("foreign_kernel(Tensor(a!) out, Tensor[] others) -> ()")
_library.impl("foreign_kernel", lambda out, others: None, "CompositeExplicitAutograd")
foreign_kernel = torch.ops.shardfit.foreign_kernel.default
