"""Putting fused kernels into a stock model, in place of the code that is found to compute the same."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from launcher.kernels.selection import FusedKernels
from launcher.model.experts.sites import experts_in
from launcher.model.fusing.base import Fusion
from launcher.model.fusing.gates import as_gate, expert_gates
from launcher.model.fusing.lora import as_lora
from launcher.model.fusing.norms import as_norm
from launcher.model.fusing.rotary import as_rotary
from launcher.model.skeleton import decoder_layers
from launcher.model.weights.formats.modules import QuantizedLinear


def fuse(model: Any, kernels: FusedKernels, compiles: bool = False) -> None:
    """Give a built model its kernels. A compiler fuses the dense modules itself, and is not given the others."""
    for experts in experts_in(model):
        experts.kernels = kernels
    for module in model.modules():
        if isinstance(module, QuantizedLinear):
            module.dequantizes_in_one_pass = kernels.dequantizes_in_one_pass
    if not compiles:
        for _, fusion in list(find_fusions(model)):
            fusion.apply(kernels)


def find_fusions(model: Any) -> Iterator[tuple[nn.Module, Fusion]]:
    """Yield each module that a kernel could serve. The model needs no weights."""
    in_layers = set(decoder_layers(model)[1].modules())
    for module in model.modules():
        # A fused module reads its children's weights without calling them. Engines gather a layer's all at once.
        finders = (as_norm, as_gate, as_rotary, as_lora) if module in in_layers else (as_norm,)
        if fusion := next(filter(None, (find(module) for find in finders)), None):
            yield module, fusion
    yield from expert_gates(model)
