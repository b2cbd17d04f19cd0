"""Prints the start-up check's error for flash-linear-attention's real kernel, which Triton interprets on the CPU."""

import builtins
import sys
from contextlib import nullcontext

import numpy as np
import torch
import triton.language as tl
from triton.runtime import autotuner, interpreter

from launcher.kernels.recurrent.operations import RecurrentSite
from launcher.training.checks.recurrent_choice import recurrent_error


class LoopIndex(int):
    """In a compiled kernel, a loop's index is a tensor."""

    def to(self, dtype):
        return tl.tensor(interpreter.TensorHandle(np.array([self], dtype=dtype.name), dtype), dtype)


def with_one_config(tuner, kernel, names, configs, *args, start=autotuner.Autotuner.__init__, **options):
    start(tuner, kernel, names, configs[:1], *args, **options)


autotuner.Autotuner.__init__, torch.cpu.device = with_one_config, lambda index: nullcontext()
shapes = (1, 32), (1, 32), (2, 32), (2,), (2,)
site = RecurrentSite("torch_chunk_gated_delta_rule", "transformers.models.qwen3_5.modeling_qwen3_5", shapes)
site.operation.kernel()
for name in [name for name in sys.modules if name.startswith("fla.ops")]:
    sys.modules[name].range = lambda *bounds: map(LoopIndex, builtins.range(*bounds))
print(recurrent_error(site, torch.float32, torch.device("cpu")))
