"""Remembering the digests of image files, so that a command hashes only the files that have changed.

A file counts as unchanged while it has the same *stamp*: its inode, size and timestamps. The cache keeps all of a data
set's digests in one file, because reading a separate cache file for each image would be as slow as hashing a small
image.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.utils.digests import SETTLED_SECONDS
from launcher.utils.disk import drafted_file
from launcher.utils.places import cache_folder

# Maps each image's path to "<inode> <size> <mtime> <ctime> <digest>". The tokenizing processes are forked, so they
# inherit this dict.
_known: dict[str, str] = {}


def known_digest(path: Path, status: os.stat_result) -> str | None:
    stamp, _, digest = _known.get(str(path), "").rpartition(" ")
    return digest if stamp == _stamp(status) else None


def remember_digest(path: Path, status: os.stat_result, digest: str) -> None:
    """Remember a file's digest. `status` must have been taken before the file was read."""
    if abs(time.time() - status.st_ctime) > SETTLED_SECONDS:
        _known[str(path)] = f"{_stamp(status)} {digest}"


@contextmanager
def remembered_digests(data_name: str) -> Iterator[set[str]]:
    """Load the digests that were saved for a data set, and save them again after the block if any is new.

    This yields an empty set, to which the caller adds the path of each image that the data set uses. A cache that is
    damaged or cannot be written is no error, because the files are then hashed again.
    """
    file = cache_folder() / "images" / "digests" / hashlib.sha256(os.fsencode(data_name)).hexdigest()[:32]
    saved: dict[str, str] = {}
    with suppress(OSError, ValueError, AttributeError):
        saved = {path: str(entry) for path, entry in json.loads(file.read_bytes()).items()}
    _known.update(saved)
    paths: set[str] = set()
    try:
        yield paths
    finally:  # Also save after an error, so that mending one row does not mean hashing all the earlier images again.
        new = {path: _known[path] for path in paths if _known.get(path, saved.get(path)) != saved.get(path)}
        if new:
            with suppress(OSError):
                file.parent.mkdir(parents=True, exist_ok=True)
                with drafted_file(file, is_durable=False) as draft:
                    draft.write_text(json.dumps(saved | new))


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
