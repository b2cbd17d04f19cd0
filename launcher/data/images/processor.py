"""A model's own processor, which turns an image into pixel tensors and into the tokens that stand for the image.

A chat template writes one *placeholder* for each image, such as <|image_pad|>. The processor replaces the placeholder
with the image's *expansion*: a run of *image tokens*, sometimes with tags between them. The model later overwrites each
image token's embedding with one output vector of its vision tower.
"""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from PIL import Image

from launcher.errors import first_line

if TYPE_CHECKING:
    from torch import Tensor

_REMEMBERED_SIZES = 4096
# The name of the processor's output that holds an image's size in patches, as (frames, height, width). Models whose
# positions have several axes (M-RoPE) compute the positions from it.
GRID = "image_grid_thw"


@dataclass(frozen=True)
class Expansion:
    """The text that replaces an image's placeholder. It depends only on the image's width and height."""

    text: str
    image_tokens: int
    # The number of other tokens in `text` before the first image token and after the last. Gemma 3's <start_of_image>
    # is such a token.
    tags_before: int
    tags_after: int
    grid: tuple[int, int, int]  # The processor's `image_grid_thw`, or zeros if the processor has no such output.


class Processor:
    """Wraps the transformers processor `stock`. `budget` is `data.image_tokens`, or None for `auto`."""

    def __init__(self, stock: Any, image_token_id: int, budget: int | None = None) -> None:
        self.stock = stock
        self.tokenizer = stock.tokenizer
        self.placeholder = str(stock.image_token)
        self.image_token_id = image_token_id
        self.budget = budget
        self.expansion = lru_cache(_REMEMBERED_SIZES)(self._expansion)

    @property
    def settings(self) -> dict[str, Any]:
        """All settings of the image processor, as they would be written to preprocessor_config.json."""
        return json.loads(self.stock.image_processor.to_json_string())

    @property
    def backend(self) -> str:
        """The library that resizes the images: "pil" or "torchvision". Their pixels differ slightly."""
        return str(getattr(self.stock.image_processor, "backend", "pil"))  # Older classes, which use PIL, do not say.

    def use_settings(self, settings: dict[str, Any]) -> None:
        self.stock.image_processor = type(self.stock.image_processor).from_dict(dict(settings))
        self.expansion.cache_clear()

    def model_inputs(self, images: list[Image.Image], text: str) -> dict[str, "Tensor"]:
        """Return the model's arguments, with a batch size of 1, for a text that has one placeholder for each image."""
        import torch  # Checking a recipe's data must not wait for torch.

        inputs = self.stock(images=[images], text=[text], add_special_tokens=False, return_tensors="pt")
        # Llama 4's processor returns pixels in bf16, which a vision tower in fp32 would reject.
        return {name: value for name, value in inputs.to(torch.float32).items() if name != "attention_mask"}

    def _expansion(self, width: int, height: int) -> Expansion:
        """Run the processor on a blank image of this size. Raise ValueError if the processor rejects the size."""
        try:
            outputs = self.stock(
                images=[[Image.new("RGB", (width, height))]],
                text=[self.placeholder],
                add_special_tokens=False,
                return_text_replacement_offsets=True,
            )
        except (ValueError, ZeroDivisionError, RuntimeError) as error:
            problem = first_line(error).removesuffix(".")
            raise ValueError(
                f"the model's processor rejects an image of {width} × {height} pixels: {problem}"
            ) from None
        if "text_replacement_offsets" not in outputs:
            raise ValueError("the model's processor does not replace an image's placeholder with image tokens")
        text = outputs["text_replacement_offsets"][0][0]["replacement"]
        ids = self.tokenizer(text.strip(), add_special_tokens=False, verbose=False)["input_ids"]
        places = [place for place, token in enumerate(ids) if token == self.image_token_id]
        if not places:
            raise ValueError(f"the model's processor makes no token of an image of {width} × {height} pixels")
        frames, rows, columns = map(int, outputs[GRID][0]) if GRID in outputs else (0, 0, 0)
        return Expansion(text, len(places), places[0], len(ids) - 1 - places[-1], (frames, rows, columns))
