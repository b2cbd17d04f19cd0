"""Probing whether a model only calls its linear modules, or also accesses their weights directly.

LoRA and quantization take effect in a linear module's `forward`. They do not work if the model bypasses `forward` and
computes with `module.weight` itself.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class LinearUse(TorchFunctionMode):
    """A context manager that records how a forward pass uses a model's linear modules. Gradients must be enabled."""

    def __init__(self, model: nn.Module, hooks: ExitStack) -> None:
        super().__init__()
        self._names = {module: name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
        self._asked_for_type: Tensor | None = None  # The parameter whose `dtype` was read most recently.
        # The names of the linear modules that have not been called so far. A call does not count if it runs under
        # `no_grad`, or if its output's last dimension is not `out_features`, because LoRA cannot train through it.
        self.uncalled = set(self._names.values())
        # The names of the linear modules for which the model reads `weight.dtype` just before calling them. The model
        # presumably casts the input to that dtype.
        self.cast_to_weight: set[str] = set()
        for linear in self._names:
            hooks.enter_context(linear.register_forward_pre_hook(self._entering))
            hooks.enter_context(linear.register_forward_hook(self._leaving))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.dtype and isinstance(args[0], nn.Parameter):
            self._asked_for_type = args[0]
        return func(*args, **(kwargs or {}))

    def _entering(self, linear: Any, args: Any) -> None:
        if self._asked_for_type is linear.weight:
            self.cast_to_weight.add(self._names[linear])

    def _leaving(self, linear: Any, args: Any, output: Any) -> None:
        if torch.is_grad_enabled() and (not isinstance(output, Tensor) or output.shape[-1] == linear.out_features):
            self.uncalled.discard(self._names[linear])
