"""Activation offloading: keeping the inputs of checkpointed layers in CPU memory until the backward pass.

A checkpointed layer saves only its input, [tokens, hidden_size]. That input is copied to pinned CPU memory while the
layer runs forward, and freed on the device. In the backward pass, each layer prefetches the previous layer's input.
The copies run on a side stream, so they overlap with compute.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from launcher.hardware.transfers import host_buffer
from launcher.model.forward.wrapping import Forward, wrap_forward
from launcher.model.memory.base import LayerPass, Layers, MemoryOptimization, MemorySpan
from launcher.model.memory.saved_tensors import saved_as
from launcher.parallel.plans import Choice


class ActivationOffload(MemoryOptimization):
    def is_used(self, choice: Choice) -> bool:
        return choice.offloads_activations

    def apply(self, layers: Layers) -> None:
        offload = HostOffload(layers.device, layers.micro_batch_tokens * layers.model.traits.hidden_size)
        layers.model.after_forward.append(offload.forget)

        def offloaded(forward: Forward, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            with offload.offloading(hidden) if torch.is_grad_enabled() else nullcontext():
                return forward(hidden, *args, **kwargs)

        for layer in layers.checkpointed:
            wrap_forward(layer, offloaded)

    def offloaded_layers(self, checkpointed: range) -> range:
        return checkpointed

    def memory(self, traced: MemorySpan, run: LayerPass) -> MemorySpan:
        if run.layer not in run.checkpointed:
            return traced
        if not run.is_backward:
            return traced.shifted(0, -run.input_bytes)
        # During a layer's backward pass, the previous layer's input is prefetched to the device. The last checkpointed
        # layer also fetches its own input, because no later layer has prefetched it.
        arriving = run.input_bytes * sum([run.layer != run.checkpointed[0], run.layer == run.checkpointed[-1]])
        return traced.shifted(arriving, arriving)


class HostOffload:
    """The side stream and the pool of CPU buffers with which the layers' inputs are offloaded.

    Ranks that train on the CPU run the same code, because PyTorch provides dummy CPU streams that work synchronously.
    """

    def __init__(self, device: torch.device, largest_input: int = 0) -> None:
        """`largest_input` is the number of elements in the largest layer input that will be offloaded.

        Every CPU buffer is allocated with at least that many elements, so that any input can reuse any buffer.
        """
        self.device = device
        self._largest_input = largest_input
        # The CPU buffers that are free for reuse. A buffer joins this list as soon as the copy from it to the device is
        # queued. That is safe because all copies run in order on `self.stream`, so none overwrites the buffer early.
        self.spare_buffers: list[Tensor] = []
        self.backend: Any = torch.get_device_module(device)
        self.stream = self.backend.Stream()
        self._latest: ref[_OffloadedTensor] | None = None

    def forget(self) -> None:
        """Forget the most recently offloaded tensor. Call this at the end of each forward pass.

        Otherwise the next micro-batch's first layer would prefetch that tensor, as if it were the previous layer's
        input.
        """
        self._latest = None

    def take_buffer(self, tensor: Tensor) -> Tensor:
        """Return a flat CPU buffer that can hold `tensor`, from the pool if possible."""
        for index, buffer in enumerate(self.spare_buffers):
            if buffer.dtype == tensor.dtype and len(buffer) >= tensor.numel():
                return self.spare_buffers.pop(index)
        # No spare buffer is suitable, so a new one is needed. Free a spare one first, so that the pool does not grow.
        del self.spare_buffers[:1]
        return host_buffer([max(self._largest_input, tensor.numel())], tensor.dtype, self.device)

    @contextmanager
    def offloading(self, hidden: Tensor) -> Iterator[None]:
        """A context manager around one layer's forward pass. It moves the layer's saved input, `hidden`, to the CPU."""
        offloaded = _OffloadedTensor(self, hidden.detach(), self._latest() if self._latest else None)
        self._latest = ref(offloaded)
        with saved_as(hidden, offloaded):
            yield
        offloaded.release_device_copy()


class _OffloadedTensor:
    """An activation being copied to or from CPU memory.

    The copies run on a side stream, but the tensor's device memory is allocated and freed only on the compute stream.
    Before it is freed, the compute stream waits for the copy, so the memory cannot be reused too early.
    """

    def __init__(self, offload: HostOffload, tensor: Tensor, earlier: "_OffloadedTensor | None") -> None:
        self._offload = offload
        self._earlier = earlier  # The previous layer's input, which the backward pass needs next.
        self._buffer = offload.take_buffer(tensor)
        self._on_host = self._buffer[: tensor.numel()].view(tensor.shape)
        self._on_device: Tensor | None = tensor
        self._copy(self._on_host, tensor)

    def release_device_copy(self) -> None:
        self._compute_stream().wait_event(self._copied)
        self._on_device = None

    def take(self) -> Tensor:
        """Return the tensor on the device, and start prefetching the previous layer's input."""
        tensor = self._fetch()
        self._compute_stream().wait_event(self._copied)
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
        side.wait_stream(self._compute_stream())
        with self._offload.backend.stream(side):
            target.copy_(source, non_blocking=True)
        self._copied = side.record_event()

    def _compute_stream(self) -> Any:
        return self._offload.backend.current_stream(self._offload.device)
