"""Finding the modules of an image-text model that handle images, and deciding which of their parameters train."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from launcher.model.towers import is_within


@dataclass(frozen=True)
class VisionParts:
    """The names of the modules that turn an image into vectors for the language model."""

    # The outermost modules, such as `model.vision_tower` and `model.multi_modal_projector`.
    towers: tuple[str, ...] = ()
    # The vision encoder's list of transformer blocks, and the linear modules in those blocks.
    blocks: str | None = None
    block_linears: tuple[str, ...] = ()
    # The modules between the vision encoder and the language model, such as `model.visual.merger`.
    projector: tuple[str, ...] = ()

    def trained_by(self, vision: str) -> tuple[str, ...]:
        """Return the modules that train under this value of `method.vision`."""
        return {"frozen": (), "projector": self.projector, "all": self.towers}[vision]


def find_vision_parts(model: PreTrainedModel, towers: Collection[str]) -> VisionParts:
    """Find a model's vision encoder and projector.

    `towers` names the modules and parameters that do not run on text, as `find_towers` returns them.
    """
    if not towers:
        return VisionParts()
    modules = dict(model.named_modules())
    for_images = [name for name in towers if "audio" not in name]
    encoder = model.get_encoder(modality="image")
    encoder_name = next((name for name in for_images if modules.get(name) is encoder), None)
    lists = {
        name: module
        for name, module in modules.items()
        if encoder_name and isinstance(module, nn.ModuleList) and is_within(name, [encoder_name])
    }
    blocks = max(lists, key=lambda name: len(lists[name]), default=None)

    projector = [name for name in for_images if name != encoder_name and name in modules]
    if not projector and blocks:
        # The projector is inside the vision encoder, as in Qwen's models. The projector is then the encoder's child
        # modules that come after the transformer blocks.
        children = [f"{encoder_name}.{name}" for name, child in encoder.named_children() if _size(child)]
        with_blocks = next(index for index, child in enumerate(children) if is_within(blocks, [child]))
        projector = children[with_blocks + 1 :]
    linears = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
    return VisionParts(
        towers=tuple(for_images),
        blocks=blocks,
        block_linears=tuple(name for name in linears if blocks and is_within(name, [blocks])),
        projector=tuple(part for name in projector for part in _callable_parts(name, modules[name])),
    )


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _callable_parts(name: str, module: nn.Module) -> list[str]:
    """Return `[name]`, or the names of the items if the module is a list. PEFT cannot store a list as one module."""
    return [f"{name}.{index}" for index in range(len(module))] if isinstance(module, nn.ModuleList) else [name]
