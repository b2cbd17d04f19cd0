"""What a launcher needs to know of a job, whether that trains a model or evaluates one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from launcher.hardware.devices import Hardware
from launcher.preparation.request import Request
from launcher.runs.lock import RunLock

if TYPE_CHECKING:  # A process that only starts others must not wait for transformers to import.
    from launcher.launch.planned_task import PlannedTask


@dataclass(frozen=True)
class AlreadyDone:
    """The outcome of a job that needs no ranks, such as a run that had finished before."""

    outcome: Any


class JobRequest(Request, ABC):
    """A request for work on every device. It is pickled on its way to other nodes."""

    # Whether a job that was stopped can go on where it left off, so that SLURM should requeue it.
    is_resumable: ClassVar[bool]

    @abstractmethod
    def prepare(self, hardware: Hardware, lock: RunLock) -> "PlannedTask | AlreadyDone":
        """Read the inputs and make the plan, in one process. `lock` is held until the ranks have ended."""
