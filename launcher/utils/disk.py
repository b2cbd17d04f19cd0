"""Writing files and folders atomically: a crash leaves the old version or the new version, never a partial write.

The content goes to a hidden *draft* beside its destination, and is renamed into place when it is complete.
"""

import errno
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from launcher.errors import RunFailed

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def sync(path: Path) -> None:
    """Call fsync on a file or a folder. Some file systems report an exceeded quota only here, and not on write."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def drafted_file(path: Path, is_durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block raises no error.

    The temporary name is unique, since several jobs may write the same cache entry at once. With `is_durable`, the
    content is synced to disk before the rename.
    """
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.new")
    try:
        yield draft
        if is_durable:
            sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def delete_drafts(path: Path) -> None:
    """Delete the temporary files that `drafted_file(path)` left behind in processes that were killed.

    The last component of `path` may be a glob pattern. Call this only under a lock that keeps out other writers of
    `path`.
    """
    for draft in path.parent.glob(f".{path.name}.{'[0-9a-f]' * 8}.new"):
        with suppress(OSError):
            draft.unlink()


def replace_file(path: Path, text: str) -> None:
    with drafted_file(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="surrogateescape")


def replace_json(path: Path, content: Any) -> None:
    replace_file(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


@contextmanager
def drafted_folder(path: Path, make_way: Callable[[], object], is_shared: bool = False) -> Iterator[Path]:
    """Yield an empty temporary folder, which is renamed to `path` if the block does not raise.

    If `path` already exists, `make_way` is called just before the rename, to move or delete it.

    Set `is_shared` if other processes may write `path` at the same time, so that the temporary folder gets a unique
    name. Otherwise the name is fixed, and any temporary folder that a killed process left under that name is deleted.
    """
    suffix = f".{uuid.uuid4().hex[:8]}.new" if is_shared else ".new"
    draft = path.with_name(f".{path.name}{suffix}")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        yield draft
        for written in [*draft.rglob("*"), draft]:
            sync(written)
        if os.path.lexists(path):
            make_way()
        draft.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def explaining_no_room(path: Path, advice: str) -> Iterator[None]:
    """Turn a full disk or an exceeded quota inside the block into a `RunFailed` that names `path`."""
    try:
        yield
    except Exception as error:
        # An error from a library written in Rust has no `errno` attribute, and gives the error number only in its
        # message. So check the message as well.
        for number in _NO_ROOM:
            if getattr(error, "errno", None) == number or f"(os error {number})" in str(error):
                raise RunFailed(f"cannot write to {path}: {os.strerror(number)}. {advice}") from None
        raise
