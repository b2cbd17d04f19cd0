"""What a user asked for. It is passed between processes, so this module imports nothing slow but torch."""

from dataclasses import dataclass

from launcher.errors import BadInput
from launcher.hardware.inventory import HardwareFlags
from launcher.recipe.schema import Recipe


@dataclass(frozen=True)
class Attempt:
    """This start of a job that SLURM or torchrun may start several times."""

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
    has_callbacks: bool = False
    # With this, the job is to evaluate the model in that checkpoint, folder or repository, and not to train.
    evaluated: str | None = None
    profile: bool = False

    def __post_init__(self) -> None:
        if not self.stall_timeout > 0:
            raise BadInput(f"--stall-timeout {self.stall_timeout} should be a number of seconds above 0.")
