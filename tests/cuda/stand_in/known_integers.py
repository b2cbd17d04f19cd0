"""Lets a stock vision tower read back the small integer tensors that it computes, such as an image's size in patches.

No kernel runs on the stand-in, so those values would be zero. Here each integer or boolean tensor on the device gets a
copy on the host, and operators are repeated on the copies. The real operator still runs, for its launches and waits.
"""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
# Maps a storage on the device to a storage on the host that has its true bytes.
_ON_HOST = weakref.WeakKeyDictionary()


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


def _on_host(value):
    if not _is_on_device(value):
        return torch.device("cpu") if isinstance(value, torch.device) else value
    storage = _ON_HOST[value.untyped_storage()]
    return torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())


def _remember(tensor, values):
    if not tensor.is_floating_point():
        _ON_HOST[tensor.untyped_storage()] = torch.UntypedStorage(tensor.untyped_storage().nbytes())
        _on_host(tensor).copy_(values)


def _is_known(value):
    return not _is_on_device(value) or value.untyped_storage() in _ON_HOST


def _uploaded(values, device):
    return values.pin_memory().to(device, non_blocking=True)


class KnownIntegers(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is aten.index.Tensor:
            args = (args[0], [index for given in args[1] for index in _without_mask(given)])
        if operator is aten.repeat_interleave.Tensor and not kwargs and _is_on_device(args[0]):
            args[0].cpu()  # The real operator waits for the size of its output.
            kwargs = {"output_size": int(_on_host(args[0]).sum())}
        result = operator(*args, **kwargs)
        inputs = tree_leaves([args, kwargs])
        outputs = tree_leaves(result)
        is_for_host = not any(map(_is_on_device, [*inputs, *outputs]))
        has_floats = any(isinstance(output, torch.Tensor) and output.is_floating_point() for output in outputs)
        if operator.is_view or is_for_host or has_floats or not all(map(_is_known, inputs)):
            return result
        true_result = operator(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
        if operator._schema.is_mutable:
            return result
        if not any(map(_is_on_device, outputs)):
            return true_result
        if operator is aten.nonzero.default:
            result = result.new_empty(true_result.shape)
        for output, values in zip(tree_leaves(result), tree_leaves(true_result), strict=True):
            _remember(output, values)
        return result


def _without_mask(index):
    """Return the integer indices that are equal to `index`, waiting for the device as a boolean mask does."""
    if not (_is_on_device(index) and index.dtype == torch.bool and _is_known(index)):
        return [index]
    index.nonzero()
    return [_uploaded(places, index.device) for places in _on_host(index).nonzero(as_tuple=True)]


class KnownMask(torch.Tensor):
    """A boolean mask on the device that selects the right elements when it is the first index of a tensor.

    Its backward pass does not wait for the device, though that of a plain mask does.
    """

    @classmethod
    def of(cls, mask, values):
        known = mask.as_subclass(cls)
        known.places = tuple(_uploaded(torch.from_numpy(places.copy()), mask.device) for places in values.nonzero())
        return known

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
                mask, *others = args[1] if isinstance(args[1], tuple) else [args[1]]
                mask.nonzero()
                args = (args[0], (*mask.places, *others), *args[2:])
            return function(*args, **kwargs or {})
