"""Fake tensors, which have a shape and no data, and a dispatch mode that runs real model code on them.

Unlike meta tensors, fake tensors report the CPU as their device, so autocast applies to them. Unlike torch's
FakeTensorMode, this mode keeps real values in integer tensors, so code that routes tokens by index still runs.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_META = torch.device("meta")
_CPU = torch.device("cpu")
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)


class FakeTensor(Tensor):
    """A tensor without data that reports the CPU as its device. The meta tensor `meta` gives its shape and storage."""

    meta: Tensor
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, meta: Tensor) -> "FakeTensor":
        fake: Any = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=_CPU
        )
        fake.meta = meta
        return fake

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return FakeExecution(1, lambda *_: None).__torch_dispatch__(func, types, args, kwargs)


def fake_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return FakeTensor(torch.empty(tensor.shape, dtype=dtype, device=_META))


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    return (tensor.meta if isinstance(tensor, FakeTensor) else tensor).untyped_storage()


class FakeExecution(TorchDispatchMode):
    """Runs operators on fake tensors, and calls `observe(operator, inputs, new outputs)` for every non-view operator.

    A fake tensor has no values, so an MoE router's `topk` returns made-up expert indices. These indices route `block`
    tokens to each expert, and all remaining tokens to the first few experts. That routing is the worst case for memory.
    """

    # Caches each operator's outputs on the meta device, keyed by the shapes of its arguments. All traces share this
    # cache, because meta kernels are by far the slowest part of a trace.
    _shapes: ClassVar[dict[Any, Any]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Tell torch not to wrap each dispatch in a guard that disables Dynamo. Nothing is compiled during a trace."""
        return False

    def __init__(self, block: int, observe: Callable[[Any, list[Tensor], list[Tensor]], None]) -> None:
        super().__init__()
        self._block = block
        self._observe = observe

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_view, is_in_place = _nature(func)
        # Handle a view of a fake tensor first, for speed, because it is the most common operation.
        if is_view and not is_in_place and isinstance(args[0], FakeTensor):
            return _each(FakeTensor, func(args[0].meta, *args[1:], **kwargs))
        leaves = _leaves([*args, *kwargs.values()])
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if inputs:
            is_real = not any(isinstance(tensor, FakeTensor) for tensor in inputs)
        else:
            is_real = not _makes_floats(args, kwargs)
        if is_real:
            result = func(*args, **kwargs)
        elif is_view:
            viewed = func(_meta(args[0]), *args[1:], **kwargs)
            if not is_in_place:
                return _each(FakeTensor, viewed)
            with torch._C._DisableTorchDispatch():
                return args[0].as_strided_(viewed.shape, viewed.stride(), viewed.storage_offset())
        elif func is aten._local_scalar_dense.default:
            # This is `.item()` on a fake tensor, which has no value to return.
            return 1.0
        else:
            result = _written(func, args, kwargs) if is_in_place else self._fresh(func, args, kwargs, leaves)
        if not is_view:
            outputs = [] if is_in_place else [leaf for leaf in _leaves([result]) if isinstance(leaf, Tensor)]
            self._observe(func, inputs, outputs)
        return result

    def _fresh(self, func: Any, args: Any, kwargs: dict[str, Any], leaves: list[Any]) -> Any:
        """Make the outputs of an out-of-place operator.

        Float and uint8 (quantized) outputs are fake tensors. Other integer and boolean outputs are real tensors.
        """
        described = ((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else (type(x), x) for x in leaves)
        key = (func, *kwargs, *described)
        depends_on_values = func in _INDEXING and any(getattr(leaf, "dtype", None) == torch.bool for leaf in leaves)
        if key not in self._shapes or depends_on_values:
            self._shapes[key] = _on_meta(func, args, kwargs)

        def make(like: Tensor) -> Tensor:
            if like.is_floating_point() or like.is_complex() or like.dtype == torch.uint8:
                return FakeTensor(torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=_META))
            if func is aten.topk.default:
                return self._routing(like.shape, args[0].shape[-1])
            return torch.full(like.shape, like.dtype == torch.bool, dtype=like.dtype)

        return _each(make, self._shapes[key])

    def _routing(self, shape: torch.Size, experts: int) -> Tensor:
        """Return made-up router output: the indices of each token's experts, in a tensor of shape [..., top_k]."""
        top_k = shape[-1]
        token_blocks = torch.arange(shape[:-1].numel()) // self._block
        # Tokens are routed in blocks of `self._block` tokens. The first `spread_blocks` blocks are spread over the
        # experts: with `top_k` = 2, block 0 goes to experts 0 and 1, block 1 to experts 2 and 3, and so on. Spreading
        # stops once every expert has a block, or half of the tokens are routed. All later blocks go to the first
        # `top_k` experts.
        spread_blocks = min(-(-experts // top_k), int(token_blocks[-1]) // 2)
        first_expert = torch.where(token_blocks < spread_blocks, token_blocks * top_k, 0)
        return ((first_expert[:, None] + torch.arange(top_k)) % experts).view(shape)


@cache
def _nature(func: Any) -> tuple[bool, bool]:
    """Return whether an operator returns a view, and whether it works in place."""
    is_view = func.is_view or func is aten._unsafe_view.default or torch.Tag.inplace_view in func.tags
    return is_view, func._schema.is_mutable


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the tensor that an in-place operator writes to, or None if the operator has no return value."""
    return kwargs.get("out", args[0]) if func._schema.returns else None


def _makes_floats(args: Any, kwargs: dict[str, Any]) -> bool:
    """Say whether a factory call, such as `torch.zeros((2, 3))`, makes a float tensor with two or more dimensions."""
    has_shape = bool(args) and isinstance(args[0], list | tuple) and len(args[0]) > 1
    return has_shape and (kwargs.get("dtype") or torch.float32).is_floating_point


# Flatten one level of lists and tuples, which is as deep as an operator's arguments and results nest. torch's pytree
# functions do the same, but would take most of a trace's time.
def _leaves(values: list[Any]) -> list[Any]:
    return [leaf for value in values for leaf in (value if isinstance(value, list | tuple) else (value,))]


def _each(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        parts = [_each(function, part) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return function(value) if isinstance(value, Tensor) else value


def _meta(tensor: Tensor) -> Tensor:
    return tensor.meta if isinstance(tensor, FakeTensor) else tensor.to(_META)


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator on the meta device, to find its outputs' shapes and dtypes."""
    # Work out the output's shape by hand, because torch's meta kernel for `_grouped_mm` accepts only bf16.
    if func is aten._grouped_mm.default:
        left, right, offsets = [*args, *kwargs.values()][:3]
        groups = [len(offsets)] if right.ndim == 2 else []
        return torch.empty(*groups, left.shape[-2], right.shape[-1], dtype=left.dtype, device=_META)
    on_meta = _each(_meta, list(args))
    options = {name: _each(_meta, value) for name, value in kwargs.items()}
    if func in _INDEXING:  # Keep the indices off the meta device: a boolean mask's values decide the output's shape.
        on_meta[1] = args[1]
    return func(*on_meta, **options | ({"device": _META} if "device" in options else {}))
