"""One live run per folder.

The kernel's lock ends with its owner, but some shared file systems lack it or keep it to one host. So the owner also
rewrites a file every few seconds, and a run on another host watches that file before it takes over.
"""

import fcntl
import itertools
import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from launcher.errors import BadInput, Refusal, RunFailed

BEAT_SECONDS = 2.0
_BEATS_TO_MISS = 6
_OWNER = ".owner"


def _kernel() -> str:
    """Identify the running kernel, which is the same for processes that share one table of locks."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def _owner(folder: Path) -> dict[str, Any]:
    """Read who holds a folder. On NFS a read can fail as the file is replaced, which must not pass for no owner."""
    for _ in range(3):
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((folder / _OWNER).read_bytes()))
        time.sleep(0.02)
    return {}


def is_held_by(folder: Path, token: str, patience: float = 0) -> bool:
    deadline = time.monotonic() + patience
    while _owner(folder).get("token") != token:
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.5)
    return True


def is_in_use(folder: Path) -> bool:
    """Say whether a run is alive in a folder, without waiting: by its lock on this machine, or else by its beat."""
    try:
        age = time.time() - (folder / _OWNER).stat().st_mtime
        with (folder / ".lock").open("rb") as lock, suppress(OSError):  # Some file systems have no locks.
            if _owner(folder).get("kernel") == _kernel():
                return not _locks(lock.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False
    return age < _BEATS_TO_MISS * BEAT_SECONDS


def _locks(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def check_still_held(folder: Path, token: str) -> None:
    if not is_held_by(folder, token, patience=BEAT_SECONDS):
        raise RunFailed(f"another run has taken over {folder}, or the folder is gone, so this one wrote nothing more.")


class RunLock:
    """The lock on a run folder. Whatever `acquire` took is let go when the `with` block ends."""

    def __init__(self) -> None:
        self.token = uuid.uuid4().hex
        self.folder: Path | None = None
        self._descriptor: int | None = None
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, name="shardfit-lock", daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._released.set()
        if self._thread.is_alive():
            self._thread.join()
        if self.folder and is_held_by(self.folder, self.token):
            with suppress(OSError):
                (self.folder / _OWNER).unlink()
        if self._descriptor is not None:
            os.close(self._descriptor)

    def acquire(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
            if self._is_taken(folder, self._descriptor):
                owner = _owner(folder)
                who = f" ({owner['who']})" if "who" in owner else ""
                advice = "Wait for it, or give each run its own output.dir."
                raise Refusal("duplicate-job", f"another run is using {folder}{who}.\n  {advice}")
            self.folder = folder
            self._beat(0)
        except OSError as error:
            raise BadInput(
                f"cannot write to {folder}: {error.strerror}. Make room, or choose another output.dir."
            ) from None
        self._thread.start()

    def _is_taken(self, folder: Path, descriptor: int) -> bool:
        last = _owner(folder)
        with suppress(OSError):  # This file system has no locks.
            if not _locks(descriptor, fcntl.LOCK_EX):
                time.sleep(0.2)  # `is_in_use` holds the lock for a moment.
                if not _locks(descriptor, fcntl.LOCK_EX):
                    return True
            if last.get("kernel") == _kernel():
                return False
        for _ in range(2 * _BEATS_TO_MISS if last else 0):
            time.sleep(BEAT_SECONDS / 2)
            if _owner(folder) not in ({}, last):
                return True
        return False

    def _beat(self, count: int) -> None:
        assert self.folder
        job = os.environ.get("SLURM_JOB_ID")
        who = f"process {os.getpid()} on {socket.gethostname()}" + (f", SLURM job {job}" if job else "")
        draft = self.folder / f"{_OWNER}.new"
        draft.write_text(json.dumps({"token": self.token, "kernel": _kernel(), "who": who, "beat": count}))
        draft.replace(self.folder / _OWNER)

    def _keep_beating(self) -> None:
        assert self.folder
        for count in itertools.count(1):
            if self._released.wait(BEAT_SECONDS) or _owner(self.folder).get("token", self.token) != self.token:
                return
            with suppress(OSError):  # The run itself reports a full disk.
                self._beat(count)
