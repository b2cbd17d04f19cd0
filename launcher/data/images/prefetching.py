"""Decoding and preprocessing images in background threads, a few images ahead of the model."""

import hashlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from launcher.data.images.decoding import decode_image
from launcher.data.images.files import ImageFile
from launcher.data.images.processor import Processor
from launcher.errors import RunFailed
from launcher.hardware.host import usable_cores

if TYPE_CHECKING:
    from torch import Tensor

ImageInputs = dict[str, "Tensor"]

_MOST_THREADS = 4
# The most images of one step that wait in memory, decoded, for the model to take them.
IMAGES_AHEAD = 8


def image_inputs(image: ImageFile, processor: Processor) -> ImageInputs:
    """Return the model's arguments for a text that consists of this image alone."""
    try:
        is_same = hashlib.sha256(image.path.read_bytes()).hexdigest() == image.digest
    except OSError as error:
        raise RunFailed(f"cannot read the image {image.path}: {error.strerror}. Run the command again.") from None
    if not is_same:
        raise RunFailed(f"the image {image.path} changed during the run. Put it back, and run the command again.")
    return processor.model_inputs([decode_image(image.path)], processor.placeholder)


class ImageLoader:
    """Owns the threads that decode and preprocess images. `queue` creates the `ImageQueue` for one training step."""

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self._threads = ThreadPoolExecutor(min(_MOST_THREADS, len(usable_cores())), "shardfit-images")

    def queue(self) -> "ImageQueue":
        return ImageQueue(self)

    def start(self, image: ImageFile) -> Future[ImageInputs]:
        return self._threads.submit(image_inputs, image, self._processor)


class ImageQueue:
    """The images that a rank will need in one step, in order. Only the next few are decoded at any time."""

    def __init__(self, loader: ImageLoader) -> None:
        self._loader = loader
        self._waiting: deque[ImageFile] = deque()
        self._started: deque[tuple[ImageFile, Future[ImageInputs]]] = deque()

    def expect(self, images: list[ImageFile]) -> None:
        self._waiting += images
        self._start_more()

    def take(self, image: ImageFile) -> ImageInputs:
        """Return the model's arguments for an image. An image that is not the next one expected is decoded now."""
        is_next = self._started and self._started[0][0] == image
        pending = self._started.popleft()[1] if is_next else self._loader.start(image)
        self._start_more()
        return pending.result()

    def _start_more(self) -> None:
        while self._waiting and len(self._started) < IMAGES_AHEAD:
            image = self._waiting.popleft()
            self._started.append((image, self._loader.start(image)))
