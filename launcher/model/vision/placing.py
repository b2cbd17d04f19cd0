"""Finding a rank's image tokens in a micro-batch, and giving the decoder their position ids and image embeddings."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher.data.images.expanding import Placement
from launcher.data.images.processor import GRID
from launcher.hardware.transfers import to_device
from launcher.kernels.attention.blocks import TwoWayRuns
from launcher.model.traits import ImageTraits
from launcher.model.vision.recording import Features
from launcher.parallel.sequence_shards import SequenceShard


@dataclass(frozen=True)
class ImageDocument:
    """A document's token ids, [length], and its images."""

    ids: np.ndarray
    images: Sequence[Placement]


class BatchImages:
    """The images of one rank's micro-batch. This is not a dataclass, because FSDP would copy a dataclass argument."""

    def __init__(
        self,
        pieces: list[tuple[str, slice]],
        is_image_token: np.ndarray,
        positions: np.ndarray | None,
        device: torch.device,
    ) -> None:
        # This rank's image tokens, in order, as pairs of an image's digest and a slice of that image's tokens. Under
        # context parallelism, a rank may hold only some of an image's tokens.
        self.pieces = pieces
        self.is_image_token = to_device(torch.from_numpy(is_image_token), device)  # [rows, width]
        self.places = to_device(torch.from_numpy(np.flatnonzero(is_image_token)), device)  # [image tokens]
        # [axes, rows, width]. None unless the model's positions have several axes, such as time, height and width.
        self.position_ids = None if positions is None else to_device(torch.from_numpy(positions), device)
        # Returns the model's arguments, such as the pixels, for the image with a given digest. It is set on the ranks
        # that hold the vision tower.
        self.inputs_of: Callable[[str], dict[str, Tensor]] | None = None

    @property
    def digests(self) -> list[str]:
        """The distinct images that this rank needs, in order."""
        return list(dict.fromkeys(digest for digest, _ in self.pieces))

    def joined(self, features: dict[str, Features]) -> Features:
        """Return the vectors of this rank's image tokens, given those of each whole image, keyed by its digest."""

        def join(tensor_of: Callable[[Features], Tensor]) -> Tensor:
            return torch.cat([tensor_of(features[digest])[part] for digest, part in self.pieces])

        extras = {
            name: [join(lambda image: image.extras[name][level]) for level in range(len(levels))]  # noqa: B023
            for name, levels in features[self.pieces[0][0]].extras.items()
        }
        return Features(join(lambda image: image.embeddings), extras)


class ImagePlacer:
    """Works out, from token ids alone, where a micro-batch's images are. It reads no pixels and no weights."""

    def __init__(self, model: PreTrainedModel, traits: ImageTraits) -> None:
        self._traits = traits
        self._rope_index = getattr(model.base_model, "get_rope_index", None)

    def place(
        self, documents: Sequence[ImageDocument], rows: Sequence[SequenceShard], width: int, device: torch.device
    ) -> tuple[BatchImages, int]:
        """Locate the image tokens in `rows`, which are this rank's part of a micro-batch.

        The second value returned is the highest position id in any of the whole `documents`, plus one.
        """
        places = [self._image_token_places(document) for document in documents]
        positions = [self._positions(*pair) for pair in zip(documents, places, strict=True)]
        pieces = []
        is_image_token = np.zeros((len(rows), width), dtype=bool)
        position_ids = np.zeros((3 if self._rope_index else 1, len(rows), width), dtype=np.int64)
        for row, shard in enumerate(rows):
            for span in shard:
                in_row = slice(span.offset, span.offset + span.stop - span.start)
                position_ids[:, row, in_row] = positions[span.document][:, span.start : span.stop]
                for image, image_places in zip(documents[span.document].images, places[span.document], strict=True):
                    first, stop = image_places.searchsorted([span.start, span.stop]).tolist()
                    if first < stop:
                        pieces.append((image.digest, slice(first, stop)))
                        is_image_token[row, image_places[first:stop] - span.start + span.offset] = True
        images = BatchImages(pieces, is_image_token, position_ids if self._rope_index else None, device)
        return images, 1 + max(int(of_document.max()) for of_document in positions)

    def two_way_runs(self, documents: Sequence[ImageDocument]) -> TwoWayRuns | None:
        """Return the runs of consecutive image tokens, if this model lets such tokens attend to later ones."""
        if self._traits.two_way == "nowhere":
            return None
        runs = {}
        for number, document in enumerate(documents):
            if document.images:
                places = np.concatenate(self._image_token_places(document))
                consecutive = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
                runs[number] = [range(int(run[0]), int(run[-1]) + 1) for run in consecutive]
        return TwoWayRuns(runs, needs_window=self._traits.two_way == "sliding layers")

    def _image_token_places(self, document: ImageDocument) -> list[np.ndarray]:
        """For each of a document's images, return the positions of the image's image tokens."""
        return [
            image.start + np.flatnonzero(document.ids[image.start : image.stop] == self._traits.image_token_id)
            for image in document.images
        ]

    def _positions(self, document: ImageDocument, places: list[np.ndarray]) -> np.ndarray:
        """Return a whole document's position ids, [axes, length], as the stock model would compute them."""
        if not (self._rope_index and document.images):
            return np.arange(len(document.ids))[None]
        ids = torch.from_numpy(document.ids.astype(np.int64))[None]
        token_types = torch.zeros_like(ids)
        token_types[0, np.concatenate(places)] = 1
        grids = torch.tensor([image.grid for image in document.images])
        arguments = {"input_ids": ids, "mm_token_type_ids": token_types, GRID: grids}
        accepted = inspect.signature(self._rope_index).parameters
        position_ids, _ = self._rope_index(**{name: value for name, value in arguments.items() if name in accepted})
        return position_ids[:, 0].numpy()


@contextmanager
def replaying(
    model: PreTrainedModel, traits: ImageTraits, images: BatchImages, features_of: Callable[[], Features]
) -> Iterator[None]:
    """Within this block, the decoder's input embeddings at image tokens are replaced by the images' embeddings.

    `features_of()` computes the images' embeddings. It is called just before the decoder's forward pass, so that its
    result is freed when that pass returns.
    """

    def with_images(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        features = features_of()
        embedded = kwargs["inputs_embeds"]  # [rows, width, hidden_size]
        replaced = embedded.flatten(0, 1).index_copy(0, images.places, features.embeddings.to(embedded.dtype))
        masks = dict.fromkeys(traits.mask_arguments, images.is_image_token)
        return args, kwargs | {"inputs_embeds": replaced.view_as(embedded)} | features.extras | masks

    with model.get_decoder().register_forward_pre_hook(with_images, with_kwargs=True):
        yield
