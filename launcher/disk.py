"""Writing files and folders so that a crash leaves the old or the new, and never half of one."""

import ctypes
import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from launcher.errors import RunFailed

_WORKING_FOLDER, _RENAME_EXCHANGE = -100, 2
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


def replace_file(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(text, encoding="utf-8", errors="surrogateescape")
    sync(draft)
    draft.replace(path)


def replace_json(path: Path, content: Any) -> None:
    replace_file(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` if the block ends well."""
    draft = path.with_name(f".{path.name}.new")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for written in [*draft.rglob("*"), draft]:
            sync(written)
        if not (path.exists() and _exchange(draft, path)):
            with suppress(FileNotFoundError):
                shutil.rmtree(_set_aside(path), ignore_errors=True)
                path.rename(_set_aside(path))
            draft.rename(path)
        sync(path.parent)
    finally:
        recover_folder(path)


def recover_folder(path: Path) -> None:
    """Clear up after `replacing_folder`, wherever it was cut off."""
    if _set_aside(path).exists() and not path.exists():
        _set_aside(path).rename(path)
    for leftover in (_set_aside(path), path.with_name(f".{path.name}.new")):
        shutil.rmtree(leftover, ignore_errors=True)


def _set_aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.old")


def _exchange(one: Path, other: Path) -> bool:
    """Swap two names at once. NFS cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(_WORKING_FOLDER, bytes(one), _WORKING_FOLDER, bytes(other), _RENAME_EXCHANGE) == 0)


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
