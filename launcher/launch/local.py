"""Starting ranks on this machine with torch's launcher, and seeing them to their end."""

import logging
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from launcher.errors import RunFailed, ShardfitError, Stopped
from launcher.events import Notify
from launcher.hardware.allocator import prefer_expandable_segments
from launcher.hardware.devices import Device, Hardware
from launcher.hardware.heap import heap_environment
from launcher.hardware.host import usable_cores
from launcher.launch.job_request import JobRequest
from launcher.launch.relay import PAUSE_SECONDS, answer_event
from launcher.parallel.signing import KEY_VARIABLE, job_key, verified
from launcher.utils import signals

# The store's keys for the job's first error: as a rank reported it, and as a launcher saw a rank die.
REPORTED, DIED = "reported", "died"
# Its key for what the first rank returned.
OUTCOME = "outcome"
LOOPBACK = "127.0.0.1"
PREFIX_VARIABLE = "SHARDFIT_STORE_PREFIX"
_GRACE_SECONDS = 3
_SILENT_SECONDS = 60
# Takes the job's first error to the user.
Deliver = Callable[[ShardfitError], None]


@dataclass(frozen=True)
class Seats:
    """The ranks that one launcher starts, from `first_rank` on, of `size` in all."""

    first_rank: int
    devices: tuple[Device, ...]
    size: int
    threads: int


@dataclass(frozen=True)
class Assignment:
    """A request and its hardware, for ranks that have yet to plan their job."""

    request: JobRequest
    hardware: Hardware


@dataclass(frozen=True)
class Rendezvous:
    """The store that all of a job's launchers and ranks share."""

    store: dist.Store
    host: str
    port: int
    prefix: str

    @cached_property
    def keys(self) -> dist.Store:
        return dist.PrefixStore(self.prefix, self.store)

    def outcome(self) -> Any:
        """Wait for what the first rank returns. It may work on after the others have ended."""
        while not self.keys.check([OUTCOME]):
            if error := _first_error(self.keys):
                raise error
            time.sleep(0.1)
        return verified(self.keys.get(OUTCOME))


def host_store(host: str, port: int) -> dist.TCPStore:
    """Start the job's store. On one node it takes no connection from outside. Port 0 is any that is free."""
    if host != LOOPBACK:
        return dist.TCPStore(host, port, is_master=True, wait_for_workers=False)
    listener = socket.create_server((host, port))
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def launch_here(task: object, devices: tuple[Device, ...], notify: Notify | None = None) -> Any:
    """Run a `RankTask` on ranks of this machine alone. Each is a new process of `launch/rank_main.py`."""
    store = host_store(LOOPBACK, 0)
    seats = Seats(0, devices, len(devices), max(1, len(usable_cores()) // len(devices)))
    rendezvous = Rendezvous(store, store.host, store.port, "shardfit")
    launch(task, seats, rendezvous, notify)
    return rendezvous.outcome()


def launch(task: object, seats: Seats, rendezvous: Rendezvous, notify: Notify | None = None) -> None:
    """Run a `RankTask` or an `Assignment` on new ranks. Raises the job's first error, wherever that was."""
    shared = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(seats.threads))}
    shared |= {"MASTER_ADDR": rendezvous.host, "MASTER_PORT": str(rendezvous.port), PREFIX_VARIABLE: rendezvous.prefix}
    shared |= {"WORLD_SIZE": str(seats.size), "LOCAL_WORLD_SIZE": str(len(seats.devices))}
    shared["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    shared[KEY_VARIABLE] = job_key()
    environments = {}
    for at, device in enumerate(seats.devices):
        own = {"RANK": str(seats.first_rank + at), "LOCAL_RANK": str(device.index)}
        environments[at] = shared | own | (heap_environment(device.memory_bytes) if device.type == "cpu" else {})
    with tempfile.TemporaryDirectory(prefix="shardfit-") as scratch, signals.listening():
        file = Path(scratch) / "task.pickle"  # Readable by this user alone, so it can be trusted.
        file.write_bytes(pickle.dumps(task))
        # -P keeps the working folder off the path, where a user's launcher.py would hide this package.
        arguments = dict.fromkeys(environments, ("-P", "-m", "launcher.launch.rank_main", str(file), str(os.getpid())))
        with _undisturbed(), signals.held_back():
            ranks = start_processes("rank", sys.executable, arguments, environments, DefaultLogsSpecs(scratch))
        pids = {seats.first_rank + at: pid for at, pid in ranks.pids().items()}
        try:
            _supervise(pids, seats, rendezvous.keys, notify if seats.first_rank == 0 else None)
        finally:
            for pid in pids.values():  # With whatever they started. They take SIGTERM for a request to save.
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            ranks.close()
        if error := _first_error(rendezvous.keys):
            raise error


def _supervise(running: dict[int, int], seats: Seats, keys: dist.Store, notify: Notify | None) -> None:
    """Wait until the ranks have ended, or the job has failed and they have had a moment to say why."""
    running, deadline, has_passed_on = dict(running), float("inf"), False
    pulse = _Pulse(seats, keys)
    while running and time.monotonic() < deadline:
        time.sleep(PAUSE_SECONDS if notify else 0.1)
        if notify:
            answer_event(keys, notify)
        pulse.beat()
        if signals.is_urgent():
            raise RunFailed("ended at once by a second Ctrl-C. The last whole checkpoint is kept.")
        if (number := signals.received()) and not has_passed_on:
            has_passed_on = True
            for pid in running.values():
                os.kill(pid, number)
        for rank, pid in list(running.items()):
            # Without reaping it, so that its number stays ours.
            if ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                del running[rank]
                if ended.si_code != os.CLD_EXITED or (ended.si_status and not keys.check([REPORTED])):
                    keys.compare_set(DIED, "", _death(rank, ended))
        if keys.check([REPORTED]) or keys.check([DIED]):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    keys.set(f"ended/{seats.first_rank}", "")


class _Pulse:
    """One launcher's watch on the next. One that is killed takes its ranks along, and nobody would report them."""

    def __init__(self, seats: Seats, keys: dist.Store) -> None:
        self._keys, self._own, self._next = keys, seats.first_rank, (seats.first_rank + len(seats.devices)) % seats.size
        self._seen, self._silent_beats, self._last = 0, 0, 0.0

    def beat(self) -> None:
        if time.monotonic() - self._last < 1:
            return
        self._last = time.monotonic()
        self._keys.add(f"pulse/{self._own}", 1)
        seen = self._keys.add(f"pulse/{self._next}", 0)
        self._seen, self._silent_beats = seen, self._silent_beats + 1 if seen == self._seen else 0
        if self._silent_beats > _SILENT_SECONDS and not self._keys.check([f"ended/{self._next}"]):
            self._keys.compare_set(DIED, "", f"the task that runs rank {self._next} was killed, or its node is down.")


def _death(rank: int, ended: os.waitid_result) -> str:
    if ended.si_code == os.CLD_EXITED:
        return f"rank {rank} exited with code {ended.si_status}."
    is_forced = ended.si_status == signal.SIGKILL
    hint = " The usual cause is that the machine or the job ran out of memory." if is_forced else ""
    return f"rank {rank} was killed by {signal.Signals(ended.si_status).name}.{hint}"


def _first_error(keys: dist.Store) -> ShardfitError | None:
    reported = verified(keys.get(REPORTED)) if keys.check([REPORTED]) else None
    # A rank that is killed cannot report, and what the others report is only that it has gone.
    if keys.check([DIED]) and (reported is None or reported.is_crash):
        return RunFailed(keys.get(DIED).decode())
    if isinstance(reported, Stopped) and (number := signals.received()):
        reported.cause = number.name
    return reported


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keep torch's launcher from taking the stop signals, on which it would kill the ranks in the middle of a save."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.ERROR)
    environment = dict(os.environ)
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ""
    prefer_expandable_segments()
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(environment)
