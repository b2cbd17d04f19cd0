"""The interface that training and evaluation requests share, so that the same code can launch both."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from launcher.hardware.devices import Hardware
from launcher.preparation.request import Request
from launcher.runs.lock import RunLock

# `rank_task` imports transformers, which is slow. A process that only starts other processes does not need it.
if TYPE_CHECKING:
    from launcher.launch.rank_task import JobTask


@dataclass(frozen=True)
class AlreadyDone:
    """What `JobRequest.prepare` returns if a job has no work left, as in a finished run. No ranks are started."""

    outcome: Any


class JobRequest(Request, ABC):
    """A request for a job that runs on all devices. The request is pickled and sent to the other nodes."""

    # Whether a stopped job of this kind can resume where it left off. Only such jobs are requeued in SLURM.
    is_resumable: ClassVar[bool]

    @abstractmethod
    def prepare(self, hardware: Hardware, lock: RunLock) -> "JobTask | AlreadyDone":
        """Read the job's model config and data, and make its plan. Only one process of the job calls this.

        A job that writes to a run folder acquires `lock` on that folder here. The caller releases the lock after the
        ranks have ended.
        """
