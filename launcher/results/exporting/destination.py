"""Locking and filling the folder that `export --to` names.

That folder may be the working folder or a mount point, so it cannot be replaced by renaming a temporary folder. The
export is written to a hidden subfolder instead, and the files are moved up one level when the export is complete.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.errors import BadInput, Refusal
from launcher.runs.lock import RunLock
from launcher.utils.disk import sync
from launcher.utils.model_files import ADAPTER_CONFIG, CONFIG

_SCRATCH = ".shardfit-export"
# A destination folder with only these entries counts as empty. lost+found is here because every new ext4 volume has it.
_NOT_CONTENT = (_SCRATCH, "lost+found")


def check_is_empty(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(entry.name not in _NOT_CONTENT for entry in folder.iterdir())):
        raise BadInput(f"--to {folder} is not empty. Name a new folder.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the empty `folder` for the duration of the `with` block, so that no other export writes to it.

    A missing folder is created, and is removed again if it is still empty when the block ends.
    """
    is_new = not folder.exists()
    scratch = folder / _SCRATCH
    with RunLock() as lock:
        try:
            lock.acquire(scratch)
        except Refusal:
            raise BadInput(f"another export is writing to {folder}. Name another folder with --to.") from None
        except BadInput:
            raise BadInput(f"cannot write to {folder}. Name another folder with --to.") from None
        try:
            check_is_empty(folder)
            yield
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            with suppress(OSError):
                if is_new:
                    folder.rmdir()


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yield an empty temporary subfolder of `folder`. If the block raises no error, move its files up into `folder`.

    The caller must have locked `folder` with `locked`.
    """
    draft = folder / _SCRATCH / "draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    yield draft
    # Move the config files last, because loaders assume that a folder with a config file holds a complete model.
    entries = sorted(draft.iterdir(), key=lambda entry: entry.name in (CONFIG, ADAPTER_CONFIG))
    for written in draft.rglob("*"):
        sync(written)
    if taken := [entry.name for entry in entries if os.path.lexists(folder / entry.name)]:
        raise BadInput(f"{folder / taken[0]} appeared during the export, and is kept. Name a new folder with --to.")
    for entry in entries:
        entry.rename(folder / entry.name)
    sync(folder)
