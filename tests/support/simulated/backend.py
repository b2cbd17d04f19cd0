"""The device itself, as a PyTorch backend written in Python. Each operator runs on the CPU, on the same memory."""

import warnings
from contextlib import nullcontext
from functools import partial

import torch
from torch.distributed.fsdp._fully_shard import _fsdp_init, _fsdp_param
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from tests.support.simulated.kernels import CUDA_ONLY

aten = torch.ops.aten
# The size of each pinned buffer.
buffer_sizes = []


class _Stream:
    """A stream or an event, on a device that has finished each operation by the time it is queued."""

    def __init__(self, *args, **kwargs):
        pass

    def record_event(self, event=None):
        return self

    wait_stream = wait_event = record = wait = synchronize = record_event


class _Module(_DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    Stream = Event = _Stream
    current_stream = _Stream
    stream = device = nullcontext
    _initialized = True

    def synchronize(self, device=None):
        pass

    def set_device(self, device):
        pass

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


_setup_privateuseone_for_python_backend("sim", _Module())
DEVICE = torch.device("sim", 0)
_AS_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def _pointed(tensor, storage, like):
    aten.set_.source_Storage_storage_offset.redispatch(
        _AS_ON_CPU, tensor, storage, like.storage_offset(), like.shape, like.stride()
    )
    return tensor


def _as_device_tensor(host, into=None):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.backing = memory
    return _pointed(torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into, storage, host)


def _as_host_tensor(tensor):
    return _pointed(torch.empty(0, dtype=tensor.dtype), tensor.untyped_storage().backing, tensor)


_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to", "set_"}
_INDEXING = {"index", "_index_put_impl_", "index_put_", "index_put"}


def _run(operator, /, *args, **kwargs):
    name = operator.overloadpacket.__name__
    if name in _VIEWS:
        return operator.redispatch(_AS_ON_CPU, *args, **kwargs)
    if name == "record_stream":
        return None
    if name == "_copy_from":
        return _copy(*args, **kwargs)
    args = tuple(map(_as_declared, args, operator._schema.arguments))
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    indices = [index for index in args[1] if index is not None] if name in _INDEXING else []
    _check_one_device(operator, tensors, indices)

    twins = {id(tensor): _as_host_tensor(tensor) for tensor in tensors if _is_on_device(tensor)}
    host_args, host_kwargs = tree_map(
        lambda leaf: torch.device("cpu") if isinstance(leaf, torch.device) else twins.get(id(leaf), leaf),
        (args, kwargs),
    )
    with torch.no_grad():
        result = CUDA_ONLY.get(operator, operator)(*host_args, **host_kwargs)
    originals = {id(twins[id(tensor)]): tensor for tensor in tensors if id(tensor) in twins}
    for tensor in originals.values():
        if tensor.shape != twins[id(tensor)].shape:  # It was an `out`, and has been resized.
            _as_device_tensor(twins[id(tensor)], into=tensor)

    def on_device(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return originals[id(leaf)] if id(leaf) in originals else _as_device_tensor(leaf)

    return tree_map(on_device, result)


def _as_declared(value, argument):
    """A number that torch had wrapped as a tensor arrives here unwrapped."""
    if isinstance(value, int | float) and str(argument.type) == "Tensor":
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return value


def _check_one_device(operator, tensors, indices):
    """CUDA takes a host tensor only as a single number that it reads, or as an index into a tensor of its own."""
    strays = [one for one in tensors if one.is_cpu and one.ndim and not any(one is index for index in indices)]
    if strays or (operator.overloadpacket.__name__.endswith("_") and tensors and tensors[0].is_cpu):
        found = ", ".join(f"{tuple(tensor.shape)} on {tensor.device}" for tensor in tensors)
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {found}")


def _copy(source, target, non_blocking=False):
    if source.data_ptr() == target.data_ptr():  # gloo gives DDP its result as a host tensor on the same memory.
        return target
    into, values = (tensor if tensor.is_cpu else _as_host_tensor(tensor) for tensor in (target, source))
    into.copy_(values)
    return target


def _to_copy(tensor, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    """PyTorch's own would ask this backend for an allocator of pinned memory."""
    layout = memory_format or torch.preserve_format
    copy = torch.empty_like(tensor, dtype=dtype, device=device, memory_format=layout)
    return copy if copy.is_meta else _copy(tensor, _pin(copy) if non_blocking and copy.is_cpu else copy, non_blocking)


def _pin(tensor):
    tensor.untyped_storage().is_locked = True
    return tensor


def _empty(*args, pin_memory=False, stock=torch.empty, **kwargs):
    tensor = stock(*args, **kwargs)
    if pin_memory:
        buffer_sizes.append(_pin(tensor).nbytes)
    return tensor


def _autocast(operator, dtype, /, *args, **kwargs):
    def cast(value):
        is_cast = _is_on_device(value) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype or torch.get_autocast_dtype("sim")) if is_cast else value

    asks_for_a_type = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        return operator(*(args if asks_for_a_type else tree_map(cast, args)), **kwargs)


def _operators(names, namespace=aten):
    split = (name.partition(".") for name in names.split())
    return [getattr(getattr(namespace, name), overload or "default") for name, _, overload in split]


def _move_states(parameters, buffers, device):
    for tensor in (*parameters, *buffers):
        if tensor.device != device and not tensor.is_meta:
            torch.utils.swap_tensors(tensor, tensor.to(device))


_any, _aten, _c10d = (torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten", "c10d"))
_any.fallback(_run, "PrivateUse1")
_any.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_aten.impl(aten._to_copy.default, _to_copy, "PrivateUse1")
# The parts of CUDA's autocast lists that language models meet. They differ from the CPU's.
for _operator in _operators("linear mm bmm matmul addmm baddbmm einsum conv1d scaled_dot_product_attention"):
    _aten.impl(_operator, partial(_autocast, _operator, None), "AutocastPrivateUse1")
for _operator in _operators(
    "layer_norm pow.Tensor_Scalar exp rsqrt softplus log reciprocal softmax.int log_softmax.int sum sum.dim_IntList "
    "cumsum linalg_vector_norm"
):
    _aten.impl(_operator, partial(_autocast, _operator, torch.float32), "AutocastPrivateUse1")
# These have kernels for any backend, which would come before the fallback.
for _operator in _operators("convolution convolution_backward native_layer_norm _grouped_mm"):
    _aten.impl(_operator, partial(_run, _operator), "PrivateUse1")
with warnings.catch_warnings(action="ignore"):  # That their kernels are replaced.
    for _operator in _operators(
        "allreduce_ broadcast_ allgather_ _allgather_base_ allgather_into_tensor_coalesced_ _reduce_scatter_base_ "
        "alltoall_base_ send recv_",
        torch.ops.c10d,
    ):
        _c10d.impl(_operator, partial(_run, _operator), "PrivateUse1")

# A backend in Python has no streams, no pinned memory and no storage that can be resized.
torch.accelerator.current_stream = _Stream
torch.empty = _empty
torch.Tensor.pin_memory = lambda tensor: _pin(tensor.clone())
torch.Tensor.is_pinned = lambda tensor: hasattr(tensor.untyped_storage(), "is_locked")
_fsdp_param.alloc_storage = _fsdp_param.free_storage = lambda tensor: None
_fsdp_init._move_states_to_device = _move_states
