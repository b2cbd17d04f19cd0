"""Writing files and folders so that a crash leaves the old or the new, and never half of one."""

import errno
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher.errors import RunFailed

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk. A full quota may show only now."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot do it for a folder.
            raise
    finally:
        os.close(descriptor)


def _draft_of(path: Path) -> Path:
    """Name a hidden draft that no other process has, since several jobs may write one cache entry at once."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.new")


@contextmanager
def drafted_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` if the block ends well."""
    draft = _draft_of(path)
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def replace_file(path: Path, text: str) -> None:
    with drafted_file(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="surrogateescape")


def replace_json(path: Path, content: Any) -> None:
    replace_file(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


@contextmanager
def drafted_folder(path: Path, make_way: Callable[[], object]) -> Iterator[Path]:
    """Yield an empty folder, which becomes `path` if the block ends well. `make_way` removes one that is there."""
    draft = path.with_name(f".{path.name}.new")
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
    try:
        yield
    except Exception as error:
        # Libraries written in Rust give the number only in their text.
        for number in _NO_ROOM:
            if getattr(error, "errno", None) == number or f"(os error {number})" in str(error):
                raise RunFailed(f"cannot write to {path}: {os.strerror(number)}. {advice}") from None
        raise
