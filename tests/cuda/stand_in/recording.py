"""Measurements inside a process on the stand-in. Importing this installs them."""

import ctypes
import json
import math
import os
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import JITFunction

from launcher.results.generation.responder import Responder
from launcher.training.trainer import Trainer

_library = ctypes.CDLL("libcuda.so.1")
_host_seconds = []


def _mark(line):
    _library.stand_in_note(line.encode())


@contextmanager
def marked(what):
    _mark(f"begin {what}")
    try:
        yield
    finally:
        _mark(f"end {what}")


def _write(name, value):
    (Path(os.environ["STAND_IN_LOGS"]) / f"{name}{os.environ['RANK']}.json").write_text(json.dumps(value))


def _described(values):
    """Give each CUDA tensor's shape and bytes. An expanded dimension is read once."""
    tensors = [one for one in tree_leaves(values) if isinstance(one, torch.Tensor) and one.is_cuda]
    elements = [math.prod(size for size, step in zip(one.shape, one.stride(), strict=True) if step) for one in tensors]
    return [{"shape": one.shape, "bytes": n * one.itemsize} for one, n in zip(tensors, elements, strict=True)]


class _Operators(TorchDispatchMode):
    def __init__(self, rows):
        super().__init__()
        self._rows = rows

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        inputs = _described([args, {key: value for key, value in (kwargs or {}).items() if key != "out"}])
        is_work = not operator.is_view and "empty" not in name and name not in ("_unsafe_view", "record_stream")
        # shardfit's own operators are listed as the Triton kernels that they launch.
        if is_work and operator.namespace not in ("shardfit", "c10d") and (inputs or _described(result)):
            self._rows.append({"name": name, "inputs": inputs, "outputs": _described(result)})
        return result


@contextmanager
def _listing_operators():
    """Write down PyTorch's operators, after autocast, and Triton's kernels, with the tensors that each is given."""
    rows, run = [], JITFunction.run

    def run_and_list(kernel, *args, **kwargs):
        rows.append({"name": f"triton:{kernel.__name__}", "inputs": _described([args, kwargs]), "outputs": []})
        return run(kernel, *args, **kwargs)

    with _Operators(rows), patch.object(JITFunction, "run", run_and_list):
        yield
    _write("operators", rows)


def _train(trainer, step, *others, train=Trainer.train):
    is_listed = step == int(os.environ["STAND_IN_OPERATORS_OF_STEP"])
    _mark("begin step")
    started = time.process_time()
    with _listing_operators() if is_listed else nullcontext():
        result = train(trainer, step, *others)
    _host_seconds.append(time.process_time() - started)
    _mark("end step")
    _write("seconds", _host_seconds)
    _write("memory", {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()})
    return result


def _answer(responder, *args, answer=Responder.answer, **kwargs):
    model = responder._model
    with (
        model.register_forward_pre_hook(lambda *_: _mark("begin token")),
        model.register_forward_hook(lambda *_: _mark("end token")),
    ):
        return answer(responder, *args, **kwargs)


Trainer.train, Responder.answer = _train, _answer
