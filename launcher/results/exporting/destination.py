"""The folder that `--to` names. It may be the working folder or a mount point, so it is filled, and never replaced."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.errors import BadInput, Refusal
from launcher.runs.lock import RunLock
from launcher.utils.disk import sync

_SCRATCH = ".shardfit-export"
# An empty ext4 volume has this.
_NOT_CONTENT = (_SCRATCH, "lost+found")


def check_is_empty(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(entry.name not in _NOT_CONTENT for entry in folder.iterdir())):
        raise BadInput(f"--to {folder} is not empty. Name a new folder.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other exports out of an empty folder. One that is made here is removed again if it stays empty."""
    is_new, scratch = not folder.exists(), folder / _SCRATCH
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
    """Yield a draft within a `locked` folder. If the block ends well, its files move up."""
    draft = folder / _SCRATCH / "draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    yield draft
    # The configs go last, since a loader takes a folder with one for a model.
    entries = sorted(draft.iterdir(), key=lambda entry: entry.name in ("config.json", "adapter_config.json"))
    for written in draft.rglob("*"):
        sync(written)
    if taken := [entry.name for entry in entries if os.path.lexists(folder / entry.name)]:
        raise BadInput(f"{folder / taken[0]} appeared during the export, and is kept. Name a new folder with --to.")
    for entry in entries:
        entry.rename(folder / entry.name)
    sync(folder)
