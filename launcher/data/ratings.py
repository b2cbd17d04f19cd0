"""What a tokenized data set of rated replies stores beside its tokens: a record for each document."""

import hashlib

import numpy as np

from launcher.data.encoding import Document
from launcher.data.examples import NO_TARGET

RATINGS_FILE = "ratings.bin"
# A document's *prompt* is the tokens before its first target, and its *reply* is the rest. `prompt` and `reply` are
# their hashes. The prompt's hash includes its images.
RATING = np.dtype([("desirable", bool), ("prompt_length", np.int64), ("prompt", np.uint64), ("reply", np.uint64)])


def rating_bytes(document: Document, is_desirable: bool) -> bytes:
    """Return a document's record of dtype `RATING`. Raises ValueError if its reply has an image."""
    ids = np.array(document.ids, np.int32)
    # The first token is never a target, because no earlier token predicts it.
    prompt_length = 1 + int(np.argmax(np.array(document.labels[1:]) != NO_TARGET))
    if any(image.stop > prompt_length for image in document.images):
        raise ValueError("it has an image in its reply, and only the prompt of a rated reply may have images")
    prompt = ids[:prompt_length].tobytes() + "".join(image.digest for image in document.images).encode()
    reply = ids[prompt_length:].tobytes()
    return np.array((is_desirable, prompt_length, _hash(prompt), _hash(reply)), RATING).tobytes()


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")
