"""Expanding the image placeholders in an example's text, and finding each image among the resulting tokens."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from launcher.data.examples import NO_TARGET, Tokens
from launcher.data.images.files import ImageFile

if TYPE_CHECKING:
    from launcher.data.images.processor import Processor


class Placement(NamedTuple):
    """One image in a tokenized document.

    `start:stop` covers its image tokens and any special tokens around them, such as Gemma 3's <start_of_image>.
    """

    digest: str
    start: int
    stop: int
    image_tokens: int
    width: int
    height: int
    grid: tuple[int, int, int]  # The processor's `image_grid_thw`, or zeros if the processor has no such output.


@dataclass(frozen=True)
class TokensWithImages(Tokens):
    images: tuple[Placement, ...] = ()


def placements_of(tokens: Tokens) -> tuple[Placement, ...]:
    return tokens.images if isinstance(tokens, TokensWithImages) else ()


def cut_outside_images(limit: int, images: Sequence[Placement]) -> int:
    """Return where to truncate a document: at `limit` tokens, or at an image's start if `limit` falls inside it."""
    return next((image.start for image in images if image.start < limit < image.stop), limit)


class ExpandedText:
    """A text in which each image's placeholder, such as <|image_pad|>, is replaced as the model's processor would.

    The constructor decodes every image. It raises ValueError if an image is broken, or if the text has a different
    number of placeholders than there are images.
    """

    def __init__(self, text: str, images: Sequence[ImageFile], processor: "Processor") -> None:
        from launcher.data.images.decoding import decode_image  # Data without images should not import PIL.

        pieces = text.split(processor.placeholder)
        if len(pieces) - 1 > len(images):
            raise ValueError(f"its text has {processor.placeholder} where there is no image; remove that")
        if len(pieces) - 1 < len(images):
            raise ValueError(
                f"the chat template writes {len(pieces) - 1} of its {len(images)} images; put the images in the user's "
                "turns, or set data.chat_template to a template that writes them"
            )
        self._images = images
        self._image_token_id = processor.image_token_id
        self._sizes = [decode_image(image.path).size for image in images]
        self._expansions = [processor.expansion(*size) for size in self._sizes]
        for image, expansion in zip(images, self._expansions, strict=True):
            if processor.budget and expansion.image_tokens > processor.budget:
                raise ValueError(
                    f"the image {image.path} is so narrow that it costs {expansion.image_tokens:,} tokens, which is "
                    f"over data.image_tokens={processor.budget}; raise that, or crop the image"
                )
        texts = [expansion.text for expansion in self._expansions]
        self.text = "".join(itertools.chain(*zip(pieces, [*texts, ""], strict=True)))
        # For each image: where its placeholder ends in the original text, and how many characters have been added by
        # then.
        placeholder = len(processor.placeholder)
        self._ends = list(itertools.accumulate(len(piece) + placeholder for piece in pieces[:-1]))
        self._added = list(itertools.accumulate((len(text) - placeholder for text in texts), initial=0))

    def shifted(self, offset: int) -> int:
        """Convert a character offset in the original text to the offset in the expanded text."""
        return offset + self._added[bisect.bisect(self._ends, offset)]

    def with_placements(self, tokens: Tokens) -> TokensWithImages:
        """Locate the images in `tokens`, the tokenized expanded text, and remove the labels of their tokens."""
        places = np.flatnonzero(np.asarray(tokens.input_ids) == self._image_token_id).tolist()
        if len(places) != sum(expansion.image_tokens for expansion in self._expansions):
            raise ValueError("its text has the model's image token where there is no image; remove that")
        labels = list(tokens.input_ids if tokens.labels is None else tokens.labels)
        placements = []
        done = 0
        for image, size, expansion in zip(self._images, self._sizes, self._expansions, strict=True):
            start = max(0, places[done] - expansion.tags_before)
            done += expansion.image_tokens
            stop = places[done - 1] + 1 + expansion.tags_after
            labels[start:stop] = [NO_TARGET] * (stop - start)
            placements.append(Placement(image.digest, start, stop, expansion.image_tokens, *size, expansion.grid))
        return TokensWithImages(list(tokens.input_ids), labels, tuple(placements))
