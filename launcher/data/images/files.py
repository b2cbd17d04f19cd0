"""An image that an example refers to, and the character that stands for it in the example's text."""

from dataclasses import dataclass, field
from pathlib import Path

# Stands for an image in the text of a parsed example. It is a Unicode noncharacter, so no real text contains it.
IMAGE_MARK = "\ufdd1"


@dataclass(frozen=True)
class ImageFile:
    """One image. Two images are equal if their files have the same bytes."""

    digest: str  # The SHA-256 of the file, in hexadecimal.
    # The user's own file. For an image that the data embeds or links to, this is a copy in the cache.
    path: Path = field(compare=False)
