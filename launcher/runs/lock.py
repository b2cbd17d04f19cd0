"""The lock that allows only one live run in a folder.

There are two mechanisms. The first is an `flock` on the file `.lock`. It is released when its process dies, so a killed
run can be replaced at once. But some shared file systems have no `flock`, or enforce it only within a host. So the run
that holds the lock also rewrites the file `.owner` every few seconds, as a heartbeat. A run on another host takes the
lock only after it has seen `.owner` stay unchanged for several heartbeats.

`.owner` also holds a random token. Any rank on any node can read the token, to check that its job still owns the
folder. Every version of shardfit must use these two files in this way, or runs of different versions would not exclude
each other.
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
from launcher.utils.disk import delete_drafts, drafted_file

BEAT_SECONDS = 2.0
# The process that holds the lock counts as dead after missing this many heartbeats.
_BEATS_TO_MISS = 6
_LOCK_FILE = ".lock"
_OWNER_FILE = ".owner"


class RunLock:
    """The lock on a run folder. Call `acquire` inside the `with` block; the end of the block releases the lock."""

    def __init__(self) -> None:
        self.token = uuid.uuid4().hex
        self.folder: Path | None = None
        self._descriptor: int | None = None
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._keep_beating, name="shardfit-lock", daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._release()

    def abandon(self) -> None:
        """Release the lock on a folder in which no run has begun, and delete the lock's files."""
        if self.folder and is_held_by(self.folder, self.token):
            (self.folder / _LOCK_FILE).unlink()
        self._release()

    def _release(self) -> None:
        self._released.set()
        if self._heartbeat.is_alive():
            self._heartbeat.join()
        if self.folder and is_held_by(self.folder, self.token):
            with suppress(OSError):
                (self.folder / _OWNER_FILE).unlink()
        if self._descriptor is not None:
            os.close(self._descriptor)
        self.folder = None
        self._descriptor = None

    def acquire(self, folder: Path) -> None:
        """Create and lock a folder. Raises `Refusal` if a live run holds it."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
            if not _take_over(folder, self._descriptor):
                owner = _read_owner(folder)
                who = f" ({owner['who']})" if "who" in owner else ""
                advice = "Wait for it, or give each run its own output.dir."
                raise Refusal("duplicate-job", f"another run is using {folder}{who}.\n  {advice}")
            self.folder = folder
            self._beat(0)
            delete_drafts(folder / _OWNER_FILE)
        except OSError as error:
            raise BadInput(
                f"cannot write to {folder}: {error.strerror}. Make room, or choose another output.dir."
            ) from None
        self._heartbeat.start()

    def _beat(self, count: int) -> None:
        assert self.folder
        who = f"process {os.getpid()} on {socket.gethostname()}"
        if job := os.environ.get("SLURM_JOB_ID"):
            who += f", SLURM job {job}"
        owner = {"token": self.token, "kernel": _kernel(), "who": who, "beat": count}
        # Write the heartbeat without fsync. An fsync could wait behind a checkpoint's writes for so long that other
        # hosts would think this run had died.
        with drafted_file(self.folder / _OWNER_FILE, is_durable=False) as draft:
            draft.write_text(json.dumps(owner))

    def _keep_beating(self) -> None:
        assert self.folder
        for count in itertools.count(1):
            if self._released.wait(BEAT_SECONDS):
                return
            was_taken_over = _read_owner(self.folder).get("token", self.token) != self.token
            if was_taken_over:
                return
            # Ignore a failed heartbeat. If the disk is full, training reports that when it next writes a file.
            with suppress(OSError):
                self._beat(count)


def is_held_by(folder: Path, token: str, patience: float = 0) -> bool:
    """Return whether the `RunLock` whose id is `token` holds the lock on `folder`.

    If the folder's heartbeat file does not hold `token`, keep rereading the file for up to `patience` seconds.
    """
    deadline = time.monotonic() + patience
    while _read_owner(folder).get("token") != token:
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.5)
    return True


def check_still_held(folder: Path, token: str) -> None:
    """Raise `RunFailed` if the `RunLock` whose id is `token` no longer holds the lock on `folder`.

    Another run can take the lock if this job's process is suspended for long enough to miss its heartbeats.
    """
    if not is_held_by(folder, token, patience=BEAT_SECONDS):
        raise RunFailed(f"another run has taken over {folder}, or the folder is gone, so this one wrote nothing more.")


def is_in_use(folder: Path) -> bool:
    """Return whether a live run holds the lock on a folder, without waiting.

    If the lock's owner is on this host, test whether its `flock` is still held. Otherwise the owner counts as alive if
    it has recently rewritten its heartbeat file.
    """
    try:
        heartbeat_age = time.time() - (folder / _OWNER_FILE).stat().st_mtime
        with (folder / _LOCK_FILE).open("rb") as lock, suppress(OSError):  # Some file systems have no flock.
            if _read_owner(folder).get("kernel") == _kernel():
                return not _try_flock(lock.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False
    return heartbeat_age < _BEATS_TO_MISS * BEAT_SECONDS


def _take_over(folder: Path, descriptor: int) -> bool:
    """Take the `flock`, and check whether the lock's last owner is dead. Return False if a live run holds the lock."""
    last_owner = _read_owner(folder)
    with suppress(OSError):  # Some file systems have no flock.
        if not _try_flock(descriptor, fcntl.LOCK_EX):
            time.sleep(0.2)  # Wait and retry, since another process may hold the flock only briefly, in `is_in_use`.
            if not _try_flock(descriptor, fcntl.LOCK_EX):
                return False
        if last_owner.get("kernel") == _kernel():
            return True  # The last owner ran on this host and no longer holds the flock, so it is dead.
    return not last_owner or not _is_still_beating(folder, last_owner)


def _is_still_beating(folder: Path, last_owner: dict[str, Any]) -> bool:
    """Return whether the lock's owner is alive, by watching for the owner to rewrite its heartbeat file.

    `last_owner` is the file's content when it was last read. Return False if the content stays the same for
    `_BEATS_TO_MISS` heartbeat intervals. No timestamps are compared, so the hosts' clocks need not agree.
    """
    for _ in range(2 * _BEATS_TO_MISS):
        time.sleep(BEAT_SECONDS / 2)
        owner = _read_owner(folder)
        if owner and owner != last_owner:
            return True
    return False


def _try_flock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _read_owner(folder: Path) -> dict[str, Any]:
    """Read the heartbeat file, or return {} if there is none."""
    # Retry, because on NFS a read can fail while the file is being replaced. A single failed read would make a locked
    # folder look unlocked.
    for _ in range(3):
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((folder / _OWNER_FILE).read_bytes()))
        time.sleep(0.02)
    return {}


def _kernel() -> str:
    """Return an id of the running OS kernel.

    Processes that get the same id see each other's `flock`s, even if they are in different containers.
    """
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()
