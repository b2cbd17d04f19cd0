"""What every rank does once it has started: meet the others, check the links, and work under the watchdog."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from launcher.hardware.devices import Device, Hardware
from launcher.hardware.meters import Activity
from launcher.kernels.eager import without_hidden_compiles
from launcher.launch.membership import Membership
from launcher.launch.watchdog import Watchdog
from launcher.training.checks.links import LINK_ADVICE, check_links

CHECK_SECONDS = 120


@dataclass(frozen=True)
class RankTask(ABC):
    """The work that a launcher sends to each of its ranks, as a pickle."""

    hardware: Hardware
    stall_timeout: float

    def perform(self, membership: Membership) -> Any:
        """Join the process group, check the links between devices, and return the result of `work`."""
        device = self.hardware.devices[membership.rank]
        activity = Activity(device.torch_device())
        # The watchdog starts only after this, since importing or downloading may take any time.
        membership.meet("ready")
        with Watchdog(membership, activity, self.stall_timeout) as watchdog:
            watchdog.begin_checks(min(CHECK_SECONDS, self.stall_timeout), LINK_ADVICE)
            with membership.process_group(device), without_hidden_compiles():
                activity.beat("the start-up checks")
                check_links(self.hardware)
                watchdog.end_checks()  # Kernels get the usual timeout, since compiling one can take minutes.
                activity.beat("the checks of the kernels")
                return self.work(device, activity)

    @abstractmethod
    def work(self, device: Device, activity: Activity) -> Any:
        """Do this rank's part of the job, with the process group ready and the watchdog running."""
