"""The machine's GPUs as NVML reports them, whatever CUDA_VISIBLE_DEVICES says. Nothing here initializes CUDA."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pynvml

T = TypeVar("T")


class NoDriver(Exception):
    pass


@dataclass(frozen=True)
class Gpu:
    """A GPU, or a MIG slice of a GPU. `index` is the GPU's number in nvidia-smi."""

    index: int
    uuid: str
    name: str
    capability: tuple[int, int]
    # The GPU's memory, not counting what the driver reserves. 0 if the GPU shares the host's memory.
    total_bytes: int
    used_bytes: int
    has_display: bool
    has_nvlink: bool
    slices: tuple["Gpu", ...] = ()


@contextmanager
def session() -> Iterator[None]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NoDriver(str(error)) from None
    try:
        yield
    except pynvml.NVMLError as error:
        raise NoDriver(str(error)) from None
    finally:
        pynvml.nvmlShutdown()


def list_gpus() -> list[Gpu]:
    with session():
        return [_describe(index) for index in range(pynvml.nvmlDeviceGetCount())]


def driver_version() -> str:
    with session():
        return pynvml.nvmlSystemGetDriverVersion()


def all_joined_by_nvlink(gpus: list[Gpu]) -> bool | None:
    """Say whether NVLink joins every pair of `gpus`, or return None if the driver cannot tell.

    Having NVLink on every GPU is not enough, because NVLink bridges may join only some of the pairs.
    """
    with suppress(NoDriver), session():
        pairs = itertools.combinations([pynvml.nvmlDeviceGetHandleByIndex(gpu.index) for gpu in gpus], 2)
        statuses = [pynvml.nvmlDeviceGetP2PStatus(*pair, pynvml.NVML_P2P_CAPS_INDEX_NVLINK) for pair in pairs]
        return all(status == pynvml.NVML_P2P_STATUS_OK for status in statuses)
    return None


def sample(uuid: str) -> tuple[int, int | None]:
    """Return the bytes of memory in use on a GPU, and the GPU's utilization in percent.

    The utilization is None for a MIG slice. Call this inside `with session()`, which initializes NVML.
    """
    handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    return _memory(handle)[1], _optional(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu, None)


def _optional(ask: Callable[[], T], otherwise: T) -> T:
    """Run an NVML query that some GPUs or older drivers do not support, and return `otherwise` if it fails."""
    try:
        return ask()
    except pynvml.NVMLError:
        return otherwise


def _memory(handle: Any) -> tuple[int, int]:
    """Return a GPU's total bytes and its bytes in use."""
    memory = _optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2), None)
    try:
        memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError_NotSupported:
        return 0, 0
    return memory.free + memory.used, memory.used


def _describe(index: int) -> Gpu:
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    has_display = bool(_optional(lambda: pynvml.nvmlDeviceGetDisplayActive(card), 0))
    has_nvlink = any(_optional(partial(pynvml.nvmlDeviceGetNvLinkState, card, link), 0) for link in range(4))

    def describe(handle: Any, slices: tuple[Gpu, ...] = ()) -> Gpu:
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        name = pynvml.nvmlDeviceGetName(handle)
        return Gpu(index, uuid, name, (major, minor), *_memory(handle), has_display, has_nvlink, slices)

    uses_mig = _optional(lambda: pynvml.nvmlDeviceGetMigMode(card)[0], 0)
    slots = pynvml.nvmlDeviceGetMaxMigDeviceCount(card) if uses_mig else 0
    handles = [
        _optional(partial(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, slot), None) for slot in range(slots)
    ]
    return describe(card, tuple(describe(handle) for handle in handles if handle))
