"""Replacing a transformers model's modules with fused kernels.

A module is replaced only if it gives the same output as the kernel's formula on random inputs.
"""

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from launcher.kernels.selection import FusedKernels
from launcher.model.experts.sites import experts_in
from launcher.model.fusing.base import Fusion
from launcher.model.fusing.gates import as_gate, expert_gates
from launcher.model.fusing.lora import as_lora
from launcher.model.fusing.norms import as_norm
from launcher.model.fusing.rotary import as_rotary
from launcher.model.skeleton import decoder_layers
from launcher.model.weights.formats.modules import QuantizedLinear


def fuse(model: PreTrainedModel, kernels: FusedKernels, compiles: bool = False) -> None:
    """Install the fused kernels in a model that `build_model` returned.

    If `compiles` is true, only experts and quantized linears get fused kernels, because torch.compile fuses the other
    modules itself.
    """
    for experts in experts_in(model):
        experts.kernels = kernels
    for module in model.modules():
        if isinstance(module, QuantizedLinear):
            module.dequantizes_in_one_pass = kernels.dequantizes_in_one_pass
    if not compiles:
        for _, fusion in list(find_fusions(model)):
            fusion.apply(kernels)


def find_fusions(model: PreTrainedModel) -> Iterator[tuple[nn.Module, Fusion]]:
    """Yield each module that a fused kernel can replace, with the `Fusion` that installs the kernel.

    This also works on a model on the meta device.
    """
    in_layers = set(decoder_layers(model)[1].modules())
    for module in model.modules():
        # Outside the decoder layers, fuse only norms. A fused module of another kind, such as a LoRA layer, may read a
        # child module's weights without calling that child. The child's all-gather hook would not run, so the weights
        # would still be sharded. A decoder layer has no such problem, because all its weights are gathered before it
        # runs.
        finders = (as_norm, as_gate, as_rotary, as_lora) if module in in_layers else (as_norm,)
        for find in finders:
            if fusion := find(module):
                yield module, fusion
                break
    yield from expert_gates(model)
