"""Ranks on the simulated device, and ways to watch and to disturb them. Importing this changes the hardware found."""

import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

from launcher.hardware import inventory
from launcher.hardware.catalogue import CARDS
from launcher.hardware.devices import Device
from launcher.kernels.attention.backends import aten
from launcher.planning import fused_kernels
from launcher.training import run as training_run
from launcher.training.checks import attention_choice, kernel_checks, recurrent_choice
from launcher.training.trainer import Trainer
from tests.support import scan_kernels
from tests.support.faults import changing, warnings_of
from tests.support.simulated import backend, kernels


def _simulated_cards(count, cpu_ranks=inventory._cpu_ranks):
    node, card = cpu_ranks(count), CARDS["H100"]
    described = {"type": "sim", "memory_bytes": 80 * 2**30, "speed": card.speed, "capability": card.capability}
    return replace(node, devices=tuple(replace(one, **described) for one in node.devices), host_bytes=2**40)


inventory._cpu_ranks = _simulated_cards
Device.torch_device = lambda device: backend.DEVICE
# Scaled down with the models, so that cuDNN gets some of their blocks whole, and some cut.
aten._ROUND, aten._CUT = 7, 3
# Triton does not know this device.
fused_kernels._runs_triton = lambda hardware: False
kernel_checks._RANGE_LENGTH_ON_GPU = kernel_checks._RANGE_LENGTH_ON_CPU
recurrent_choice._LENGTHS = (9, 1, 5)


@contextmanager
def _kernel_speeds(**seconds):
    """The simulated kernels' times mean nothing, so each kernel is given one. It still runs."""
    measure = attention_choice.attention_seconds

    def given(kernel, *args):
        measure(kernel, *args)
        return seconds[type(kernel).__name__]

    with patch.object(attention_choice, "attention_seconds", given):
        yield


@contextmanager
def watched(**seconds):
    """Yields the last step's CUDA operators, the warnings, and the size of each pinned buffer ever made."""
    seen = {}

    def train(stock, *args):
        kernels.calls.clear()
        result = stock(*args)
        seen.update(calls=dict(kernels.calls), buffers=list(backend.buffer_sizes))
        return result

    def load(stock, *args):
        backend.buffer_sizes.clear()
        return stock(*args)

    with (
        _kernel_speeds(**seconds or {"CudnnKernel": 1.0, "CudaFlashKernel": 2.0}),
        changing(Trainer, "train", train),
        changing(training_run, "load_trainer", load),
        warnings_of("launcher.training.checks.attention_choice") as seen["warnings"],
    ):
        yield seen


def slow_cudnn():
    """On the last rank alone, which the others would then wait for."""
    is_last = dist.get_rank() == dist.get_world_size() - 1
    return watched(CudnnKernel=3.0 if is_last else 1.0, CudaFlashKernel=2.0)


@contextmanager
def wrong_cudnn():
    def halved(backward, *args):
        dq, dk, dv = backward(*args)
        return dq, dk, dv / 2

    with changing(aten._CudnnBlocks, "backward_one", halved, on_rank=1), watched() as seen:
        yield seen


@contextmanager
def broken_flash_attn():
    """As a wheel that was built for another torch."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "flash_attn").mkdir()
        Path(folder, "flash_attn", "__init__.py").write_text("raise ImportError('undefined symbol: _ZN3c105Error')")
        with patch.object(sys, "path", [folder, *sys.path]), watched() as seen:
            yield seen


@contextmanager
def scan_kernels_installed(**kernels):
    warnings = warnings_of("launcher.training.checks.recurrent_choice")
    with scan_kernels.installed(**kernels), watched() as seen, warnings as seen["warnings"]:
        yield seen


def wrong_delta_rule():
    return scan_kernels_installed(**{"delta_rule": scan_kernels.blind_to_documents} if dist.get_rank() else {})
