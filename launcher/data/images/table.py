"""Recording which token positions each image of a tokenized data set covers, and which file holds the image.

No pixels are stored.
"""

import bisect
import copy
import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from os import fsdecode
from pathlib import Path

import numpy as np

from launcher.data.images.expanding import Placement
from launcher.data.images.files import ImageFile
from launcher.utils.disk import drafted_file

# The file in a cached data set that lists its images, in document order. Each image is one record of dtype `ENTRY`.
TABLE_FILE = "images.bin"
ENTRY = np.dtype(
    [
        ("document", np.int64),
        ("digest", "S64"),
        ("start", np.int32),
        ("stop", np.int32),
        ("image_tokens", np.int32),
        ("width", np.int32),
        ("height", np.int32),
        ("grid", np.int32, 3),
    ]
)


def table_bytes(document: int, images: Sequence[Placement]) -> bytes:
    return np.array([(document, *image) for image in images], ENTRY).tobytes()


def write_paths(folder: Path, files: Mapping[str, Path]) -> Path:
    """Write a file that maps each image's digest to the image's path, and return where it was written.

    Copies of a data set in different places share one cached `folder`, so each copy gets a file of its own there.
    """
    pairs = sorted((digest.encode(), bytes(path)) for digest, path in files.items())
    paths = np.array(pairs, [("digest", "S64"), ("path", f"S{max(len(path) for _, path in pairs)}")])
    file = folder / f"paths-{hashlib.sha256(paths.tobytes()).hexdigest()[:16]}.npy"
    if not file.is_file():
        with drafted_file(file) as draft, draft.open("wb") as stream:
            np.save(stream, paths)
    return file


class ImageTable:
    """Looks up the images of a cached data set in memory-mapped files. `paths` is the file that `write_paths` wrote."""

    def __init__(self, folder: Path, paths: Path, documents: int) -> None:
        self.entries: np.ndarray = np.memmap(folder / TABLE_FILE, ENTRY, mode="r")
        self._paths = np.load(paths, mmap_mode="r")
        self._documents = documents

    def placements(self, document: int) -> list[Placement]:
        first, stop = self._firsts[document : document + 2]
        return [
            Placement(digest.decode(), *numbers, tuple(grid.tolist()))  # type: ignore[call-arg]
            for _, digest, *numbers, grid in self.entries[first:stop].tolist()
        ]

    def of_copies(self, documents: Sequence[int]) -> "ImageTable":
        """Return the table of another corpus, whose document i has the images of this corpus's `documents[i]`."""
        table = copy.copy(self)
        vars(table).pop("_firsts", None)
        parts = [self.entries[self._firsts[document] : self._firsts[document + 1]] for document in documents]
        table.entries = np.concatenate([self.entries[:0], *parts])
        table.entries["document"] = np.repeat(np.arange(len(parts)), np.array([len(part) for part in parts], int))
        table._documents = len(parts)
        return table

    def file(self, digest: str) -> ImageFile:
        index = bisect.bisect_left(self._paths["digest"], digest.encode())
        return ImageFile(digest, Path(fsdecode(self._paths[index]["path"])))

    def image_tokens(self, shared_prefix_lengths: np.ndarray) -> np.ndarray:
        """Count each document's image tokens, except those in a prefix that it shares with the previous document."""
        documents = self.entries["document"]
        is_computed = self.entries["start"] >= shared_prefix_lengths[documents]
        return np.bincount(documents, self.entries["image_tokens"] * is_computed, self._documents).astype(np.int64)

    def outside_images(self, lengths: np.ndarray) -> np.ndarray:
        """Given a prefix length for each document, shorten those that end inside an image to end before that image."""
        entries = self.entries
        ends = lengths[entries["document"]]
        cut = entries[(entries["start"] < ends) & (ends < entries["stop"])]
        shortened = lengths.copy()
        shortened[cut["document"]] = cut["start"]
        return shortened

    def with_documents_twice(self) -> "ImageTable":
        """Return a table in which documents 2i and 2i + 1 both have the images of this table's document i."""
        entries = np.tile(np.array(self.entries), 2)
        entries["document"] = 2 * entries["document"] + np.repeat([0, 1], len(self.entries))
        table = copy.copy(self)
        vars(table).pop("_firsts", None)
        table.entries = entries[np.argsort(entries["document"], kind="stable")]
        table._documents = 2 * self._documents
        return table

    def largest(self) -> tuple[int, int, int]:
        """Return (image tokens, width, height) for the image with the most tokens. A tie goes to the larger area."""
        entries = self.entries
        area = entries["width"].astype(np.int64) * entries["height"]
        entry = entries[np.lexsort((area, entries["image_tokens"]))[-1]]
        return int(entry["image_tokens"]), int(entry["width"]), int(entry["height"])

    @cached_property
    def _firsts(self) -> np.ndarray:
        """The index in `entries` of each document's first image, followed by the number of entries."""
        return np.searchsorted(self.entries["document"], np.arange(self._documents + 1))
