"""A rank's whole copy of the vision tower, which turns images into vectors for the language model."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from launcher.hardware.transfers import to_device
from launcher.model.forward.wrapping import Forward, wrap_forward
from launcher.model.skeleton import parameter_aliases, replace_parameter
from launcher.model.towers import is_within
from launcher.model.traits import ImageTraits
from launcher.model.vision.parts import VisionParts
from launcher.model.vision.placing import BatchImages
from launcher.model.vision.recording import Features, image_token_places, record


class VisionTower:
    """Runs the vision tower of `model`, a whole image-text model on the meta device that is used for nothing else.

    The caller loads the parameters in `names`. The language model's parameters are replaced here by zeros that take no
    memory. This class is not an `nn.Module`, so that FSDP and DeepSpeed do not find the tower and shard it.
    """

    def __init__(self, model: PreTrainedModel, parts: VisionParts, traits: ImageTraits, device: torch.device) -> None:
        self.model = model
        self.traits = traits
        self._device = device
        self.names = []
        for name, aliases in parameter_aliases(model).items():
            if is_within(name, parts.towers):
                self.names.append(name)
            else:
                empty = model.get_parameter(name)
                replace_parameter(model, aliases, empty.new_zeros((), device=device).expand(empty.shape), False)
        self._towers = [module for name, module in model.named_modules() if name in parts.towers]
        self.trains = any(model.get_parameter(name).requires_grad for name in self.names)
        self.blocks = list(model.get_submodule(parts.blocks).children()) if parts.blocks else []
        self._trains_blocks = any(parameter.requires_grad for block in self.blocks for parameter in block.parameters())
        if self._trains_blocks:
            for block in self.blocks:
                wrap_forward(block, _checkpointed)
        for module in model.modules():
            if isinstance(module, nn.Conv3d):
                wrap_forward(module, partial(_patches_as_matmul, module))
        model.eval()

    def features(self, images: BatchImages, is_training: bool) -> Features:
        """Return the vectors of a micro-batch's image tokens on this rank."""
        assert images.inputs_of
        # Turn dropout on only if the encoder's blocks are being trained. A frozen encoder then gives the same vectors
        # as in inference.
        for tower in self._towers:
            tower.train(is_training and self._trains_blocks)
        return images.joined({digest: self.encode(images.inputs_of(digest)) for digest in images.digests})

    def encode(self, inputs: Mapping[str, Tensor]) -> Features:
        """Return one image's vectors, given the processor's outputs for that image.

        If the tower trains, it saves no activations here. The backward pass runs it again, on one image at a time, once
        the language model's activations have been freed.
        """
        if not (self.trains and torch.is_grad_enabled()):
            with torch.no_grad():
                return self._record(inputs)
        # `checkpoint` restores the random state of a GPU, for dropout, only if one of its arguments is on that GPU.
        on_device = torch.empty(0, device=self._device)
        return checkpoint(lambda _: self._record(inputs), on_device, use_reentrant=False)

    def _record(self, inputs: Mapping[str, Tensor]) -> Features:
        places = image_token_places(inputs, self.traits.image_token_id)
        on_device = {
            name: to_device(value, self._device) if isinstance(value, Tensor) else value
            for name, value in inputs.items()
        }
        return record(self.model, on_device, to_device(places, self._device))


def _checkpointed(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return (
        checkpoint(forward, *args, use_reentrant=False, **kwargs)
        if torch.is_grad_enabled()
        else forward(*args, **kwargs)
    )


def _patches_as_matmul(convolution: nn.Conv3d, forward: Forward, patches: Tensor) -> Tensor:
    """Run a patch embedding as one matmul. Some versions of cuDNN take over ten times as long for the convolution.

    patches: [patches, channels, frames, height, width]. The matmul equals the convolution if each patch has the size of
    the convolution's kernel.
    """
    if patches.shape[2:] != convolution.kernel_size or convolution.groups > 1 or convolution.padding != (0, 0, 0):
        return forward(patches)
    embedded = functional.linear(patches.flatten(1), convolution.weight.flatten(1), convolution.bias)
    return embedded[..., None, None, None]
