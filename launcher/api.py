"""The commands, for Python callers. Each imports transformers only if it needs it, since that takes seconds."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.jobs.start import start_job
from launcher.plans import Plan
from launcher.recipe.compose import amended, load_recipe
from launcher.recipe.schema import Recipe
from launcher.reporting.terminal import show_messages
from launcher.request import Request

RecipeLike = Recipe | str | os.PathLike[str] | None


def plan(
    recipe: RecipeLike = None,
    overrides: Iterable[str] = (),
    *,
    gpus: str | None = None,
    nodes: int = 1,
    link: str | None = None,
    cpu_ranks: int | None = None,
    memory_limit: str | int | None = None,
    host_memory: str | int | None = None,
    force: bool = False,
    trust_remote_code: bool = False,
) -> Plan:
    """Say how `train` would run the job, on this machine or on the one described. Raises `Refusal` if it would not."""
    from launcher.jobs.plan import make_plan

    flags = HardwareFlags(cpu_ranks, memory_limit, host_memory, gpus, nodes, link)
    request = Request(_loaded(recipe, overrides), flags, trust_remote_code, force)
    return make_plan(request, find_hardware(flags, to_run=False))


def train(
    recipe: RecipeLike = None,
    overrides: Iterable[str] = (),
    *,
    cpu_ranks: int | None = None,
    memory_limit: str | int | None = None,
    host_memory: str | int | None = None,
    force: bool = False,
    restart: bool = False,
    stall_timeout: float = 600,
    trust_remote_code: bool = False,
) -> Path:
    """Train on every visible GPU and return the run folder. Under torchrun or srun, every process calls this."""
    if not stall_timeout > 0:
        raise BadInput(f"--stall-timeout {stall_timeout} should be a number of seconds above 0.")
    flags = HardwareFlags(cpu_ranks, memory_limit, host_memory)
    return start_job(Request(_loaded(recipe, overrides), flags, trust_remote_code, force, restart, stall_timeout))


def prepare(
    recipe: RecipeLike = None, overrides: Iterable[str] = (), *, tokenize: bool = True, trust_remote_code: bool = False
) -> dict[str, Any]:
    """Download, check and tokenize, so that the job then needs no network. Returns what `--json` prints."""
    from launcher.jobs.prepare import prepare_inputs

    show_messages()
    return prepare_inputs(Request(_loaded(recipe, overrides), HardwareFlags(), trust_remote_code), tokenize)


def export(
    run: str | os.PathLike[str],
    to: str | os.PathLike[str],
    overrides: Iterable[str] = (),
    *,
    merge: bool = False,
    step: int | None = None,
    precision: str | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write a run's newest checkpoint, or that of `step`, as a Hugging Face folder, and return that folder."""
    from launcher.jobs.export import export_checkpoint

    show_messages()
    source, target = (Path(path).expanduser().resolve() for path in (run, to))
    export_checkpoint(source, target, overrides, merge, step, precision, trust_remote_code)
    return target


def _loaded(recipe: RecipeLike, overrides: Iterable[str]) -> Recipe:
    if not isinstance(recipe, Recipe):
        return load_recipe(recipe, overrides)
    overrides = list(overrides)
    return amended(recipe, overrides) if overrides else recipe
