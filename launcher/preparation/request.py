"""What a user asked for. It is passed between processes, so this module imports nothing slow but torch."""

from dataclasses import dataclass
from typing import Any

from launcher.errors import BadInput
from launcher.hardware.inventory import HardwareFlags
from launcher.recipe.schema import Recipe


@dataclass(frozen=True)
class Attempt:
    """One start of a job. SLURM or torchrun may start the same job several times."""

    # The scheduler's id of the job, which stays the same when it is requeued.
    job: str | None = None
    is_repeat: bool = False
    array_task: str | None = None


@dataclass(frozen=True)
class Request:
    """A recipe, and the flags that are not part of it."""

    recipe: Recipe
    hardware: HardwareFlags
    trust_remote_code: bool = False
    force: bool = False
    restart: bool = False
    stall_timeout: float = 600
    attempt: Attempt = Attempt()
    # Whether the Python caller of the first process gave any callbacks.
    has_callbacks: bool = False
    profile: bool = False

    def __post_init__(self) -> None:
        if not self.stall_timeout > 0:
            raise BadInput(f"--stall-timeout {self.stall_timeout} should be a number of seconds above 0.")

    def restarts(self, record: dict[str, Any] | None) -> bool:
        """Return whether to begin afresh in a folder with this run.json.

        A job with --restart in its script restarts the run once, and resumes it each time that it is requeued.
        """
        is_requeued = self.attempt.is_repeat and record is not None and record.get("job") == self.attempt.job
        return self.restart and not is_requeued
