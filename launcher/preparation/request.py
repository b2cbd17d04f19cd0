"""`Request`, which holds what the user asked for.

A request is pickled and sent to the job's other nodes, where unpickling it imports this module. To keep the processes
there quick to start, do not import any slow library here other than torch."""

from dataclasses import dataclass
from typing import Any

from launcher.errors import BadInput
from launcher.hardware.inventory import HardwareFlags
from launcher.recipe.schema import Recipe


@dataclass(frozen=True)
class Attempt:
    """One start of a job. SLURM or torchrun may start the same job several times."""

    # The job id from SLURM or torchrun. The id stays the same when the job is requeued.
    job: str | None = None
    is_repeat: bool = False
    array_task: str | None = None


@dataclass(frozen=True)
class Request:
    """A recipe, together with the command-line flags that are not recipe settings."""

    recipe: Recipe
    hardware: HardwareFlags
    trust_remote_code: bool = False
    force: bool = False
    restart: bool = False
    stall_timeout: float = 600
    attempt: Attempt = Attempt()
    # Whether the user passed any callbacks, such as `on_step`, to the Python API.
    has_callbacks: bool = False
    profile: bool = False
    # Whether to run a `file.py:function` that a recipe file names, and not only one that an override names.
    trust_recipe_code: bool = False

    def __post_init__(self) -> None:
        if not self.stall_timeout > 0:
            raise BadInput(f"--stall-timeout {self.stall_timeout} should be a number of seconds above 0.")

    def restarts(self, record: dict[str, Any] | None) -> bool:
        """Return whether to train again from step 1. `record` is the run folder's existing run.json, or None.

        --restart applies only to a job's first start. When SLURM or torchrun starts the same job again, the job
        resumes, even though its command line still has --restart.
        """
        is_requeued = self.attempt.is_repeat and record is not None and record.get("job") == self.attempt.job
        return self.restart and not is_requeued
