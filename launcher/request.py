"""What a user asked for. It is passed between processes, so this module imports nothing slow but torch."""

from dataclasses import dataclass
from pathlib import Path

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
    # With this, the job is to evaluate that checkpoint, and not to train.
    checkpoint: Path | None = None
