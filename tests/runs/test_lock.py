"""Two live runs cannot share a folder, and a dead run does not keep the folder locked."""

import errno
import fcntl
import signal
import subprocess
import sys

import pytest

from launcher import Refusal, RunFailed
from launcher.runs import lock as run_lock
from launcher.runs.lock import RunLock, check_still_held

pytestmark = pytest.mark.timed

OWNER = """
import pathlib, sys
from launcher.runs import lock as run_lock
run_lock.BEAT_SECONDS = 0.05
with run_lock.RunLock() as lock:
    lock.acquire(pathlib.Path(sys.argv[1]))
    print(lock.token, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def owner(tmp_path, monkeypatch):
    """Start a process that holds the lock on `tmp_path`."""
    monkeypatch.setattr(run_lock, "BEAT_SECONDS", 0.2)
    with subprocess.Popen([sys.executable, "-c", OWNER, tmp_path], stdin=-1, stdout=-1, text=True) as process:
        process.token = process.stdout.readline().strip()
        yield process
        process.kill()


def unsupported(*_):
    raise OSError(errno.ENOSYS, "")


@pytest.fixture(params=["this host", "locks that stay on their host", "no locks"])
def elsewhere(request, monkeypatch):
    """Put this process on the owner's host, or on another host whose `flock` is local or missing."""
    if request.param != "this host":
        monkeypatch.setattr(run_lock, "_kernel", lambda: "another")
        monkeypatch.setattr(fcntl, "flock", unsupported if request.param == "no locks" else lambda *_: None)


def test_the_lock_lasts_as_long_as_its_owner(owner, elsewhere, tmp_path):
    with pytest.raises(Refusal, match=f"another run is using {tmp_path} .process {owner.pid} on"), RunLock() as lock:
        lock.acquire(tmp_path)
    check_still_held(tmp_path, owner.token)
    owner.kill()
    owner.wait()
    with RunLock() as lock:
        lock.acquire(tmp_path)
        check_still_held(tmp_path, lock.token)


def test_an_owner_that_was_frozen_and_replaced_finds_out(owner, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", unsupported)
    owner.send_signal(signal.SIGSTOP)
    with RunLock() as lock:
        lock.acquire(tmp_path)
        with pytest.raises(RunFailed, match="another run has taken over"):
            check_still_held(tmp_path, owner.token)
