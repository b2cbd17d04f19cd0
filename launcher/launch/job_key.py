"""Sharing a secret key among the processes that the user's srun or torchrun started.

The processes send each other pickles, and sign them with this key. They have no common parent to inherit a key from. So
the first process writes the key to files that only this user can read, and puts the paths of those files in the job's
key-value store. Anyone can write to that store, so the other processes accept a file only if this user owns it and
nobody else can read it."""

import json
import os
import re
import secrets
import socket
import stat
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.parallel.signing import KEY_VARIABLE, job_key, use_job_key
from launcher.preparation.request import Request
from launcher.utils.places import runs_folder

_NAME = re.compile(r"\.shardfit-key-[0-9a-f]{32}")
_FILES = "key/files"
_ALL_HAVE_READ = "key/all have read"
# The longest that we wait for a file written on one node to appear on another, on a network file system.
VISIBLE_SECONDS = 15


def share_job_key(store: Any, request: Request, is_first: bool, count: int, wait_for: Callable[[str], None]) -> None:
    """Give all `count` processes of the job the same key for signing pickles.

    `wait_for(name)` must block until `store` has an entry called `name`.
    """
    if count == 1 or os.environ.get(KEY_VARIABLE):
        return
    with ExitStack() as written:
        if is_first:
            store.set(_FILES, json.dumps(_write_key(_shared_folders(request), written)))
        else:
            wait_for(_FILES)
            if key := _read_key(json.loads(store.get(_FILES))):
                use_job_key(key)
            else:
                store.set("key/unseen", socket.gethostname())
        if store.add("key/readers", 1) == count:
            store.set(_ALL_HAVE_READ, "")
        wait_for(_ALL_HAVE_READ)
    if store.check(["key/unseen"]):
        raise BadInput(
            f"{store.get('key/unseen').decode()} does not see the private file that the first node put in "
            f"{_shared_folders(request)[0]}. Put output.dir, or SHARDFIT_RUNS, on a file system that all nodes share "
            f"and that keeps files private. Or export {KEY_VARIABLE}, as one long random text on all nodes."
        )


def _shared_folders(request: Request) -> list[Path]:
    """List the folders to write the signing key to, in the hope that other nodes share at least one of them.

    The first is the run folder or, if that does not exist yet, its nearest existing parent. The home and temporary
    folders follow.
    """
    named = request.recipe.output.dir
    run = runs_folder() if named == "auto" else Path(named)
    existing = next(folder for folder in (run, *run.parents) if folder.is_dir())
    return list(dict.fromkeys([existing, Path.home(), Path(tempfile.gettempdir())]))


def _write_key(folders: list[Path], written: ExitStack) -> list[str]:
    """Write the signing key to a file in each of `folders`, and return the files' paths.

    Only this user can read the files. A folder that cannot be written to is skipped. The files are deleted when the
    ExitStack `written` closes.
    """
    files = []
    for folder in folders:
        file = folder / f".shardfit-key-{secrets.token_hex(16)}"
        with suppress(OSError), open(file, "x", opener=_private) as stream:
            written.callback(file.unlink, missing_ok=True)
            if _is_private(os.fstat(stream.fileno())):
                stream.write(job_key())
                files.append(str(file))
    return files


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _is_private(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _read_key(files: list[str]) -> str | None:
    """Return the signing key from the first of `files` that appears on this node and is private to this user.

    Returns None if no such file appears within `VISIBLE_SECONDS`.
    """
    deadline = time.monotonic() + VISIBLE_SECONDS
    while time.monotonic() < deadline:
        for file in files:
            if not _NAME.fullmatch(Path(file).name):
                continue
            with suppress(OSError), open(file, opener=_private) as stream:
                if _is_private(os.fstat(stream.fileno())) and (key := stream.read()):
                    return key
        time.sleep(0.2)
    return None
