"""A rank's place in its job, as torch's launcher describes it."""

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

_runs = itertools.count()


@cache
def _shared_store() -> Any:
    return next(dist.rendezvous("env://"))[0]


def _address_towards(host: str) -> str:
    """Find this machine's own address on the route to `host`, or nothing."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((host, 1))  # This only looks the route up; nothing is sent.
        return route.getsockname()[0]
    return ""


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class Membership:
    """One run's view of the job. `deliver` takes the job's first error to the user."""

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
        """Open a connection of the caller's own, since a blocked call holds up all others on the same one."""
        store = dist.PrefixStore(self._prefix, _shared_store().clone())
        store.set_timeout(NO_TIMEOUT)
        return store

    def meet(self, name: str) -> None:
        """Wait for every rank, without a process group."""
        if self.store.add(f"arrived/{name}", 1) == self.size:
            self.store.set(f"met/{name}", "")
        self.wait_for(f"met/{name}")

    def wait_for(self, key: str) -> None:
        """Wait for a key of the store. Raises the job's error, if one comes first."""
        pause = 0.002
        while not self.store.check([key]):
            if self.store.check([REPORTED]):
                raise verified(self.store.get(REPORTED))
            if (number := signals.received()) in (signal.SIGTERM, signal.SIGINT) and pause == 0.2:
                raise Stopped(number.name)  # It is before training, and the rank that is awaited may be gone.
            time.sleep(pause := min(0.2, 1.2 * pause))

    @contextmanager
    def process_group(self, device: Device) -> Iterator[None]:
        """Make the default process group if there is none. It lasts until exit, because DeepSpeed holds on to it."""
        if device.type == "cuda":
            torch.cuda.set_device(device.index)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, len(usable_cores()) // self.local_size))
        if not dist.is_initialized():
            self._choose_interface()
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, None, NO_TIMEOUT, self.size, self.rank, self.connect())
            atexit.register(_leave)
        try:
            yield
        except BaseException:
            atexit.unregister(_leave)  # The other ranks may be inside a collective, and leaving would wait for them.
            raise

    def _choose_interface(self) -> None:
        """Point gloo at an interface that other nodes reach. On Debian and Ubuntu the host's own name leads to none.

        A job on one node listens only on loopback, whatever interface the site names for jobs on several.
        """
        is_launched_on_one_node = PREFIX_VARIABLE in os.environ and os.environ["MASTER_ADDR"] == LOOPBACK
        if self.size == self.local_size or is_launched_on_one_node:
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="=lo")
            return
        own = _address_towards(os.environ["MASTER_ADDR"])
        if self.rank == self.size - 1:
            self.store.set("last address", own)
        with suppress(OSError):
            if "GLOO_SOCKET_IFNAME" in os.environ or not socket.gethostbyname(socket.gethostname()).startswith("127."):
                return
        if own.startswith("127."):  # This is the first node.
            self.wait_for("last address")
            own = _address_towards(self.store.get("last address").decode())
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == own for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)

    def is_first_to_fail(self, store: dist.Store) -> bool:
        try:
            return store.add("failures", 1) == 1
        except dist.DistError:  # The store went with a rank or launcher that died without a word.
            return self.local_rank == 0

    def report(self, error: ShardfitError, store: Any) -> None:
        """Deliver and record the error of the rank that is first to fail."""
        self.deliver(error)
        with suppress(dist.DistError):
            store.set(REPORTED, signed(error))

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """Deliver the job's first error, once. Later ones are only its echoes in the other ranks."""
        try:
            yield
        except Exception as cause:
            error = cause if isinstance(cause, ShardfitError) else RunFailed.from_crash(f"rank {self.rank}", cause)
            if self.is_first_to_fail(self.store):
                self.report(error, self.store)
            else:
                with suppress(dist.DistError):
                    # Exiting now would have torchrun end the first rank before it has spoken.
                    self.store.wait([REPORTED], timedelta(seconds=15))
                    error = verified(self.store.get(REPORTED)) if error.is_crash else error
            error.is_delivered = True
            if error is cause:
                raise
            raise error from cause
