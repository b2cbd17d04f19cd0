"""Ways to disturb a real run on each rank."""

import logging
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist

import launcher
from launcher.engines.ddp import DdpEngine
from launcher.kernels import operators
from launcher.kernels.attention.backends.aten import CpuKernel
from launcher.model.forward.micro_batch import MicroBatchMaker
from launcher.model.memory import offloading
from launcher.model.weights.files import TensorFiles
from launcher.model.weights.formats import four_bit
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.mesh import Layout
from launcher.runs.checkpoints.tensor_writer import TensorWriter
from launcher.training import micro_batching
from launcher.training import run as training_run
from launcher.training.checks import kernel_checks, links
from tests.support.probes import after_loading


@contextmanager
def _spoiling(spoil):
    """Call `spoil` with the last rank's first layer's output, in that rank's second pass."""

    def watch(engine):
        passes = []

        def hook(module, inputs, output):
            passes.append(None)
            if len(passes) == 2 and dist.get_rank() == dist.get_world_size() - 1:
                return spoil(output)
            return None

        engine.training_model.layers[0].register_forward_hook(hook)

    with after_loading(watch):
        yield


def overflow_on_one_rank():
    def spoil(output):
        output.register_hook(lambda gradient: gradient * torch.inf)

    return _spoiling(spoil)


def nan_on_one_rank():
    return _spoiling(lambda output: output * torch.nan)


@contextmanager
def slow_files():
    """Reading and writing each take longer than the stall timeout in all, while the other rank waits."""

    def slowly(function):
        def wrapped(*args):
            time.sleep(0.12 * (dist.get_rank() == 0))
            return function(*args)

        return wrapped

    with (
        patch.object(TensorFiles, "read", slowly(TensorFiles.read)),
        patch.object(TensorWriter, "add", slowly(TensorWriter.add)),
        patch.object(launcher, "train", partial(_with_stall_timeout, launcher.train, 2.5)),
    ):
        yield


def _with_stall_timeout(train, seconds, *args, **options):
    return train(*args, **options | {"stall_timeout": seconds})


@contextmanager
def changing(owner, name, change, on_rank=None):
    """`change` takes the original function and its arguments."""
    original = getattr(owner, name)
    is_here = on_rank in (None, dist.get_rank())
    with patch.object(owner, name, lambda *args: change(original, *args)) if is_here else nullcontext():
        yield


def idle_rank():
    return changing(MicroBatchMaker, "make", lambda make, maker, corpus, documents: make(maker, corpus, []), on_rank=1)


def same_rows():
    return changing(Layout, "data_index", lambda *_: 0)


def unsplit_rows():
    return changing(micro_batching, "ContextGroup", lambda *_: ContextGroup())


def unsharded():
    return changing(training_run, "engine_for", lambda *_: DdpEngine)


def zeroed_copies():
    return changing(
        links,
        "exchange",
        lambda exchange, sent, to, source, group: exchange(sent, to, source, group) * (source != 1),
        on_rank=2,
    )


def wrong_attention_gradient():
    def halved(backward, *args):
        dq, dk, dv = backward(*args)
        return dq, dk / 2, dv

    return changing(CpuKernel, "backward_one", halved, on_rank=1)


def heavy_rank():
    """The last rank's gradients count for a tenth too much, as if its share of the targets were miscounted."""

    def weigh(engine):
        def heavier(layer, inputs, output):
            output.register_hook(lambda gradient: gradient * 1.1)

        if dist.get_rank() == dist.get_world_size() - 1:
            engine.training_model.layers[-1].register_forward_hook(heavier)

    return after_loading(weigh)


def wrong_loss():
    return changing(kernel_checks, "summed_loss", lambda loss, *args: loss(*args) * 1.02, on_rank=1)


def wrong_rotary_kernel():
    """Its backward pass rotates the same way as its forward pass."""
    return changing(operators, "rotate", lambda rotate, *args: rotate(*args[:-1], False), on_rank=1)


def wrong_4_bit_scales():
    return changing(four_bit, "dequantized", lambda dequantize, *args: dequantize(*args).roll(1, 0), on_rank=1)


def optimizer_that_ignores_clipping():
    def undivided(step, optimizer, divisor):
        return step(optimizer, divisor if divisor.isinf() else divisor / divisor)

    return changing(kernel_checks, "step_if_finite", undivided, on_rank=1)


def stale_offload():
    """As if a copy to the host were read before it had ended."""
    return changing(
        offloading._OffloadedTensor,
        "_copy",
        lambda copy, offloaded, target, source: copy(offloaded, target, source * 0),
        on_rank=1,
    )


def shared_device():
    return changing(links, "identity", lambda *_: "GPU-1234")


def out_of_memory():
    def ask_too_much(engine):
        engine.training_model.layers[1].register_forward_pre_hook(lambda *_: torch.empty(2**55))

    return after_loading(ask_too_much)


@contextmanager
def warnings_of(logger):
    warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    with patch.object(logging.getLogger(logger), "handlers", [handler]):
        yield warnings


@contextmanager
def slow_rank():
    """Yields the warnings."""

    def slow_down(engine):
        engine.training_model.layers[0].mlp.register_forward_hook(lambda *_: time.sleep(2.2 * dist.get_rank()))

    with after_loading(slow_down), warnings_of("launcher.training.checks.audit") as warnings:
        yield warnings
