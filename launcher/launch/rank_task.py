"""What every rank does once started: wait for the other ranks, check the device links, and run its work.

A watchdog thread ends the job if the checks or the work hang.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

from launcher.events import Notify
from launcher.hardware.devices import Device, Hardware
from launcher.hardware.meters import Activity
from launcher.kernels.eager import without_hidden_compiles
from launcher.launch.membership import Membership
from launcher.launch.watchdog import Watchdog
from launcher.training.checks.links import LINK_ADVICE, check_links

CHECK_SECONDS = 120


@dataclass(frozen=True)
class RankTask(ABC):
    """Base class for the work that every rank runs. The parent process pickles the task and sends it to each rank."""

    hardware: Hardware
    stall_timeout: float

    def perform(self, membership: Membership) -> Any:
        """Join the process group, check the links between devices, and return the result of `work`."""
        device = self.hardware.devices[membership.rank]
        activity = Activity(device.torch_device())
        # Wait for all ranks before starting the watchdog. A rank that is still importing or downloading may take
        # arbitrarily long, and must not be taken for hung.
        membership.meet("ready")
        with Watchdog(membership, activity, self.stall_timeout) as watchdog:
            watchdog.begin_checks(min(CHECK_SECONDS, self.stall_timeout), LINK_ADVICE)
            with membership.process_group(device), without_hidden_compiles():
                activity.beat("the start-up checks")
                check_links(self.hardware)
                # The watchdog used a short timeout while communication between the devices was tested. Restore the
                # normal timeout, because the kernels are tested next, and compiling one can take minutes.
                watchdog.end_checks()
                activity.beat("the checks of the kernels")
                return self.work(device, activity)

    @abstractmethod
    def work(self, device: Device, activity: Activity) -> Any:
        """Do this rank's part of the job, with the process group ready and the watchdog running."""


@dataclass(frozen=True)
class JobTask(RankTask):
    """Base class for a task that one process has prepared, and that may run on several nodes."""

    # A function that runs the user's callbacks from the Python API. It is set only if this rank runs in the same
    # process as the user's script, as under torchrun.
    notify: Notify | None = field(default=None, kw_only=True)

    @abstractmethod
    def on_this_node(self, node: str) -> Self:
        """Return a copy of the task whose file paths point into this node's caches.

        The original paths are those of the node that prepared the job, so every other node has to call this.
        """

    def recording_an_early_end(self) -> AbstractContextManager[None]:
        """Return a context manager that, if the job is stopped or fails, records that outcome in the run folder.

        By default it does nothing, which suits jobs that have no run folder.
        """
        return nullcontext()
