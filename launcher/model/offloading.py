"""Keeping recomputed layers' inputs in host memory, with the copies on a stream beside the computing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from launcher.hardware.transfers import host_buffer
from launcher.model.standing_in import saved_as


class HostOffload:
    """An input leaves while its layer runs forward, and returns while the next layer runs backward.

    The CPU has streams too, which do everything at once.
    """

    def __init__(self, device: torch.device, largest_input: int = 0) -> None:
        """`largest_input` counts elements. Every buffer has that size, so that any later input can reuse it."""
        self.device = device
        self._largest_input = largest_input
        # One stream does every copy, so a buffer is free again as soon as the copy out of it is queued.
        self.spare_buffers: list[Tensor] = []
        self.backend: Any = torch.get_device_module(device)
        self.stream = self.backend.Stream()
        self._latest: ref[_Parked] | None = None

    def end_pass(self) -> None:
        self._latest = None

    def take_buffer(self, tensor: Tensor) -> Tensor:
        for index, buffer in enumerate(self.spare_buffers):
            if buffer.dtype == tensor.dtype and len(buffer) >= tensor.numel():
                return self.spare_buffers.pop(index)
        del self.spare_buffers[:1]  # Replace one that is of no use.
        return host_buffer([max(self._largest_input, tensor.numel())], tensor.dtype, self.device)

    @contextmanager
    def parking(self, hidden: Tensor) -> Iterator[None]:
        """Around a layer that saves `hidden` for its backward pass."""
        parked = _Parked(self, hidden.detach(), self._latest() if self._latest else None)
        self._latest = ref(parked)
        with saved_as(hidden, parked):
            yield
        parked.leave()


class _Parked:
    """Device memory is taken and given back only on the computing stream, after it has waited for the copy."""

    def __init__(self, offload: HostOffload, tensor: Tensor, earlier: "_Parked | None") -> None:
        self._offload, self._earlier = offload, earlier
        self._buffer = offload.take_buffer(tensor)
        self._on_host = self._buffer[: tensor.numel()].view(tensor.shape)
        self._on_device: Tensor | None = tensor
        self._copy(self._on_host, tensor)

    def leave(self) -> None:
        self._computing().wait_event(self._copied)
        self._on_device = None

    def take(self) -> Tensor:
        tensor = self._fetch()
        self._computing().wait_event(self._copied)
        if self._earlier:
            self._earlier._fetch()
        return tensor

    def _fetch(self) -> Tensor:
        if self._on_device is None:
            self._on_device = torch.empty_like(self._on_host, device=self._offload.device, pin_memory=False)
            self._copy(self._on_device, self._on_host)
            self._offload.spare_buffers.append(self._buffer)
        return self._on_device

    def _copy(self, target: Tensor, source: Tensor) -> None:
        side = self._offload.stream
        side.wait_stream(self._computing())
        with self._offload.backend.stream(side):
            target.copy_(source, non_blocking=True)
        self._copied = side.record_event()

    def _computing(self) -> Any:
        return self._offload.backend.current_stream(self._offload.device)
