"""Starting ranks on this machine with torch's launcher, and supervising them until they end.

`launch` pickles the task to a private file, and starts one process of `rank_main.py` per device. `launch` then polls in
a loop. The loop forwards the first stop signal to the ranks, and runs the user's callbacks on events from rank 0. If a
rank dies without reporting an error, the loop records the death in the job's key-value store.

Once the store holds an error from any node, the ranks get a few seconds to exit and are then killed, with their child
processes. The supervising process on every node then raises that same error.
"""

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
from launcher.parallel.signing import KEY_VARIABLE, job_key, stored_value, verified
from launcher.utils import signals

# The store's key for the first error that a rank reported.
REPORTED = "reported"
# The key under which the job's store records that a rank died without reporting an error. The value is a message about
# the first such rank.
DIED = "died"
# The store's key for the value that rank 0 returned.
OUTCOME = "outcome"
LOOPBACK = "127.0.0.1"
PREFIX_VARIABLE = "SHARDFIT_STORE_PREFIX"
# How long the ranks get to exit by themselves once the job has failed.
_GRACE_SECONDS = 3
# A launcher (a process that supervises ranks) is taken for dead after this many seconds without a heartbeat.
_SILENT_SECONDS = 60
# A function that shows the job's first error to the user.
Deliver = Callable[[ShardfitError], None]
# A function that takes what the ranks have put in the store so far. It is last called after they have ended.
Collect = Callable[[dist.Store], None]


@dataclass(frozen=True)
class Seats:
    """Describes the ranks that one supervising process starts.

    There is one rank for each of `devices`, and the ranks are numbered upwards from `first_rank`.
    """

    first_rank: int
    devices: tuple[Device, ...]
    size: int  # The world size of the whole job.
    threads: int  # CPU threads per rank.


@dataclass(frozen=True)
class Assignment:
    """A job request and the job's hardware, which each rank receives under srun.

    The job has no plan yet. Rank 0 makes the plan, which says how to run the job on this hardware.
    """

    request: JobRequest
    hardware: Hardware


@dataclass(frozen=True)
class Rendezvous:
    """The job's key-value store, with its host and port. All ranks and their supervising processes share the store."""

    store: dist.Store
    host: str
    port: int
    prefix: str

    @cached_property
    def keys(self) -> dist.Store:
        """A view of the store that adds this job's prefix to every key, so that several jobs can share a server."""
        return dist.PrefixStore(self.prefix, self.store)

    def outcome(self) -> Any:
        """Wait for rank 0's result and return it, or raise the job's first error.

        The caller's own ranks have already ended. But under srun, rank 0 may belong to another srun task, and may still
        be working.
        """
        while not self.keys.check([OUTCOME]):
            if error := _first_error(self.keys):
                raise error
            time.sleep(0.1)
        return stored_value(self.keys, OUTCOME)


def host_store(host: str, port: int) -> dist.TCPStore:
    """Start a TCPStore server.

    If `host` is the loopback address, the server accepts no connections from other machines. Port 0 picks a free port.
    """
    if host != LOOPBACK:
        return dist.TCPStore(host, port, is_master=True, wait_for_workers=False)
    listener = socket.create_server((host, port))
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def launch_here(
    task: object, devices: tuple[Device, ...], notify: Notify | None = None, collect: Collect | None = None
) -> Any:
    """Start one rank for each of this machine's `devices`, run the `RankTask` on them, and return rank 0's result."""
    store = host_store(LOOPBACK, 0)
    seats = Seats(0, devices, len(devices), max(1, len(usable_cores()) // len(devices)))
    rendezvous = Rendezvous(store, store.host, store.port, "shardfit")
    launch(task, seats, rendezvous, notify, collect)
    return rendezvous.outcome()


def launch(
    task: object, seats: Seats, rendezvous: Rendezvous, notify: Notify | None = None, collect: Collect | None = None
) -> None:
    """Start ranks to run `task`, which is a `RankTask` or an `Assignment`, and wait for them to end.

    If the job fails on any node, the job's first error is raised.
    """
    environments = {index: _rank_environment(index, seats, rendezvous) for index in range(len(seats.devices))}
    with tempfile.TemporaryDirectory(prefix="shardfit-") as scratch, signals.listening():
        # Only this user can access the temporary folder, so the ranks can safely unpickle this file.
        file = Path(scratch) / "task.pickle"
        file.write_bytes(pickle.dumps(task))
        # Python's -P flag keeps the working folder off sys.path. Otherwise a user's own launcher.py would shadow this
        # package.
        arguments = dict.fromkeys(environments, ("-P", "-m", "launcher.launch.rank_main", str(file), str(os.getpid())))
        with _undisturbed(), signals.held_back():
            ranks = start_processes("rank", sys.executable, arguments, environments, DefaultLogsSpecs(scratch))
        pids = {seats.first_rank + index: pid for index, pid in ranks.pids().items()}
        try:
            _supervise(pids, seats, rendezvous.keys, notify if seats.first_rank == 0 else None, collect)
        finally:
            # Kill each rank's whole process group with SIGKILL. A rank would treat SIGTERM as a request to save a
            # checkpoint.
            for pid in pids.values():
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            ranks.close()
        if error := _first_error(rendezvous.keys):
            raise error


def _rank_environment(index: int, seats: Seats, rendezvous: Rendezvous) -> dict[str, str]:
    """Return torchrun's usual environment variables, plus shardfit's own, for the rank on `seats.devices[index]`."""
    device = seats.devices[index]
    variables = {
        "RANK": str(seats.first_rank + index),
        "LOCAL_RANK": str(device.index),
        "WORLD_SIZE": str(seats.size),
        "LOCAL_WORLD_SIZE": str(len(seats.devices)),
        "MASTER_ADDR": rendezvous.host,
        "MASTER_PORT": str(rendezvous.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(seats.threads)),
        PREFIX_VARIABLE: rendezvous.prefix,
        KEY_VARIABLE: job_key(),
    }
    if device.type == "cpu":
        variables |= heap_environment(device.memory_bytes)
    return variables


def _supervise(
    pids: dict[int, int], seats: Seats, keys: dist.Store, notify: Notify | None, collect: Collect | None
) -> None:
    """Wait until the ranks have ended. If the job fails, wait at most `_GRACE_SECONDS` longer.

    `pids` maps each rank to its process id.
    """
    running = dict(pids)
    deadline = float("inf")
    has_forwarded_signal = False
    heartbeat = _Heartbeat(seats, keys)
    while running and time.monotonic() < deadline:
        time.sleep(PAUSE_SECONDS if notify else 0.1)
        if notify:
            answer_event(keys, notify)
        heartbeat.beat()
        if signals.is_urgent():
            raise RunFailed("ended at once by a second Ctrl-C. The last whole checkpoint is kept.")
        number = signals.received()
        if number and not has_forwarded_signal:
            has_forwarded_signal = True
            for pid in running.values():
                os.kill(pid, number)
        for rank, pid in list(running.items()):
            # WNOWAIT leaves the process unreaped, so that no other process can take its pid before we kill its group.
            if ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                del running[rank]
                if ended.si_code != os.CLD_EXITED or (ended.si_status and not keys.check([REPORTED])):
                    keys.compare_set(DIED, "", _describe_death(rank, ended))
        if collect:
            collect(keys)
        if keys.check([REPORTED]) or keys.check([DIED]):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    keys.set(f"ended/{seats.first_rank}", "")


class _Heartbeat:
    """Detects the death of another launcher. A launcher is a process that starts and supervises some of the ranks.

    When a launcher dies, its ranks die too, so only another launcher can report the death. The launchers form a ring.
    Each launcher increments its own counter in the key-value store once a second, and watches the counter of the next
    launcher.
    """

    def __init__(self, seats: Seats, keys: dist.Store) -> None:
        self._keys = keys
        # A process that supervises ranks is identified by the lowest rank that it starts. For example, the supervisor
        # of ranks 8 to 15 counts its heartbeats under the store key "pulse/8".
        self._launcher = seats.first_rank
        self._next = (seats.first_rank + len(seats.devices)) % seats.size
        self._count_of_next = 0
        self._silent_beats = 0
        self._last_beat_at = 0.0

    def beat(self) -> None:
        if time.monotonic() - self._last_beat_at < 1:
            return
        self._last_beat_at = time.monotonic()
        self._keys.add(f"pulse/{self._launcher}", 1)
        count = self._keys.add(f"pulse/{self._next}", 0)
        self._silent_beats = self._silent_beats + 1 if count == self._count_of_next else 0
        self._count_of_next = count
        if self._silent_beats > _SILENT_SECONDS and not self._keys.check([f"ended/{self._next}"]):
            self._keys.compare_set(DIED, "", f"the task that runs rank {self._next} was killed, or its node is down.")


def _describe_death(rank: int, ended: os.waitid_result) -> str:
    if ended.si_code == os.CLD_EXITED:
        return f"rank {rank} exited with code {ended.si_status}."
    is_forced = ended.si_status == signal.SIGKILL
    hint = " The usual cause is that the machine or the job ran out of memory." if is_forced else ""
    return f"rank {rank} was killed by {signal.Signals(ended.si_status).name}.{hint}"


def _first_error(keys: dist.Store) -> ShardfitError | None:
    """Return the error that ended the job, or None if the store has none."""
    reported = verified(keys.get(REPORTED)) if keys.check([REPORTED]) else None
    # When a rank is killed, the other ranks crash on their broken connections, and report those crashes. The killed
    # rank is the real cause, so report its death instead.
    if keys.check([DIED]) and (reported is None or reported.is_crash):
        return RunFailed(keys.get(DIED).decode())
    if isinstance(reported, Stopped) and (number := signals.received()):
        reported.cause = number.name
    return reported


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Set the environment variables needed for starting ranks, and restore the environment after the block.

    An empty TORCHELASTIC_SIGNALS_TO_HANDLE stops torch's launcher from installing its signal handlers, which would kill
    the ranks in the middle of saving a checkpoint.
    """
    logging.getLogger("torch.distributed.elastic").setLevel(logging.ERROR)
    environment = dict(os.environ)
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ""
    prefer_expandable_segments()
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(environment)
