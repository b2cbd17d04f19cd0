"""One rank's connection to its job: its rank number, the key-value store, the process group, and error reporting.

When one rank fails, the others soon fail too, with broken connections or the same exception. To show the error only
once, each failing rank increments a counter in the store. The rank that brings the counter to 1 shows its error to the
user and puts the error in the store. The other ranks wait until the error is there, and then exit silently.
"""

import atexit
import itertools
import os
import signal
import socket
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

import psutil
import torch
import torch.distributed as dist
import transformers

from launcher.errors import RunFailed, ShardfitError, Stopped
from launcher.hardware.devices import Device
from launcher.hardware.host import usable_cores
from launcher.launch.local import LOOPBACK, PREFIX_VARIABLE, REPORTED, Deliver
from launcher.parallel.mesh import NO_TIMEOUT
from launcher.parallel.signing import signed, verified
from launcher.utils import signals
from launcher.utils.terminal import show_messages

_LONGEST_PAUSE_SECONDS = 0.2
# Counts the jobs that this process has run, so that each job of a sweep gets its own key prefix in the store.
_runs = itertools.count()


@cache
def _shared_store() -> Any:
    return next(dist.rendezvous("env://"))[0]


def _address_towards(host: str) -> str:
    """Return the local IP address through which this machine reaches `host`, or "" if there is no route."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((host, 1))  # Connecting a UDP socket only looks up the route. Nothing is sent.
        return route.getsockname()[0]
    return ""


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class Membership:
    """This process's rank in a job and its connection to the job's store, set up from torchrun's variables.

    `deliver` is the function that shows the job's first error to the user.
    """

    def __init__(self, deliver: Deliver) -> None:
        self.rank = int(os.environ["RANK"])
        self.size = int(os.environ["WORLD_SIZE"])
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self.deliver = deliver
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self._prefix = os.environ.get(PREFIX_VARIABLE) or f"shardfit/{restarts}/{next(_runs)}"
        self.store: Any = self.connect()
        show_messages(enabled=self.rank == 0)
        if self.rank > 0:
            transformers.logging.set_verbosity_error()
            warnings.simplefilter("ignore")

    def connect(self) -> dist.Store:
        """Open a new connection to the job's key-value store.

        Each thread needs its own connection, because a blocking call holds up every other call on the same connection.
        """
        store = dist.PrefixStore(self._prefix, _shared_store().clone())
        store.set_timeout(NO_TIMEOUT)
        return store

    def meet(self, name: str) -> None:
        """Wait until every rank has called this with `name`. This barrier needs no process group."""
        if self.store.add(f"arrived/{name}", 1) == self.size:
            self.store.set(f"met/{name}", "")
        self.wait_for(f"met/{name}")

    def wait_for(self, key: str) -> None:
        """Wait until the store has `key`. If any rank reports an error first, raise that error."""
        pause = 0.002
        while not self.store.check([key]):
            if self.store.check([REPORTED]):
                raise verified(self.store.get(REPORTED))
            number = signals.received()
            if number in (signal.SIGTERM, signal.SIGINT) and pause == _LONGEST_PAUSE_SECONDS:
                # A stop signal has arrived, so give up waiting. Training has not begun, so there is no checkpoint to
                # save. The rank that should set `key` may already have exited.
                raise Stopped(number.name)
            pause = min(_LONGEST_PAUSE_SECONDS, 1.2 * pause)
            time.sleep(pause)

    @contextmanager
    def process_group(self, device: Device) -> Iterator[None]:
        """Initialize the default process group, unless it already exists.

        The group outlives the block and is destroyed only at process exit, because DeepSpeed keeps a reference to it.
        """
        if device.type == "cuda":
            torch.cuda.set_device(device.index)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, len(usable_cores()) // self.local_size))
        if not dist.is_initialized():
            self._choose_interface()
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(
                backend, timeout=NO_TIMEOUT, world_size=self.size, rank=self.rank, store=self.connect()
            )
            atexit.register(_destroy_process_group)
        try:
            yield
        except BaseException:
            # This rank has failed, so do not destroy the process group at exit. The other ranks may be inside a
            # collective, and destroying the group would wait for them.
            atexit.unregister(_destroy_process_group)
            raise

    def _choose_interface(self) -> None:
        """Choose the network interface that gloo and NCCL listen on.

        A job on one node uses only loopback, whatever the environment says.

        On several nodes, gloo listens by default on the address that the host name resolves to. On Debian and Ubuntu
        that is a loopback address, which other nodes cannot reach. In that case gloo is given the interface that routes
        to the first node. The first node's route to itself is loopback, so that node uses the interface that routes to
        the last node instead.
        """
        is_launched_on_one_node = PREFIX_VARIABLE in os.environ and os.environ["MASTER_ADDR"] == LOOPBACK
        if self.size == self.local_size or is_launched_on_one_node:
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="=lo")
            return
        local_address = _address_towards(os.environ["MASTER_ADDR"])
        if self.rank == self.size - 1:
            self.store.set("last address", local_address)
        with suppress(OSError):
            if "GLOO_SOCKET_IFNAME" in os.environ or not socket.gethostbyname(socket.gethostname()).startswith("127."):
                return
        if local_address.startswith("127."):  # The route to MASTER_ADDR is loopback, so this is the first node.
            self.wait_for("last address")
            local_address = _address_towards(self.store.get("last address").decode())
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == local_address for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)

    def is_first_to_fail(self, store: dist.Store) -> bool:
        """Add this rank's failure to the job's failure counter, and return whether it is the job's first failure."""
        try:
            return store.add("failures", 1) == 1
        except dist.DistError:
            # The store is gone, so the ranks cannot find out which of them failed first. Instead, local rank 0 on each
            # node reports its own error.
            return self.local_rank == 0

    def report(self, error: ShardfitError, store: Any) -> None:
        """Show the job's first error to the user, and put it in the store for the other ranks."""
        self.deliver(error)
        with suppress(dist.DistError):
            store.set(REPORTED, signed(error))

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """Catch an exception from the block, and report it to the user if this rank is the first in the job to fail.

        The exception is then re-raised as a `ShardfitError` with `is_delivered` set, so that it is not printed again.
        """
        try:
            yield
        except Exception as cause:
            error = cause if isinstance(cause, ShardfitError) else RunFailed.from_crash(f"rank {self.rank}", cause)
            if self.is_first_to_fail(self.store):
                self.report(error, self.store)
            else:
                with suppress(dist.DistError):
                    # Wait until the first rank to fail has reported its error. If this rank exited now, torchrun would
                    # kill that rank before it had printed the error.
                    self.store.wait([REPORTED], timedelta(seconds=15))
                    error = verified(self.store.get(REPORTED)) if error.is_crash else error
            error.is_delivered = True
            if error is cause:
                raise
            raise error from cause
