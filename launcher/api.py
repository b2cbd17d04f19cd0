"""The commands, for Python callers. Each checks what it can before it imports torch, which takes seconds."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.data.first_rows import check_first_rows
from launcher.data.in_memory import stored_examples
from launcher.errors import BadInput, Stopped
from launcher.events import Callback, Listener
from launcher.launch.origin import is_leader, started_by_torchrun
from launcher.recipe.compose import amended, load_recipe
from launcher.recipe.interpolation import escape
from launcher.recipe.schema import Recipe
from launcher.utils.terminal import show_messages

if TYPE_CHECKING:
    from launcher.commands.submit import Submission
    from launcher.parallel.plans import Plan

PathLike = str | os.PathLike[str]
RecipeLike = Recipe | PathLike | None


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
    data: Any = None,
    eval_data: Any = None,
) -> "Plan":
    """Say how `train` would run the job, on this machine or on the one described. Raises `Refusal` if it would not."""
    loaded = _loaded(recipe, overrides, data, eval_data, needs_data=False)
    from launcher.commands.plan import make_plan
    from launcher.hardware.inventory import HardwareFlags, find_hardware
    from launcher.preparation.request import Request

    flags = HardwareFlags(cpu_ranks, memory_limit, host_memory, gpus, nodes, link)
    return make_plan(Request(loaded, flags, trust_remote_code, force), find_hardware(flags, to_run=False))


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
    profile: bool = False,
    data: Any = None,
    eval_data: Any = None,
    on_step: Callback | None = None,
    on_evaluation: Callback | None = None,
    on_save: Callback | None = None,
) -> Path:
    """Train on every visible GPU and return the run folder. Under torchrun or srun, every process calls this.

    `data` and `eval_data` are each a list or a `datasets.Dataset`. The callbacks get an `Event`, in this process.
    """
    loaded = _loaded(recipe, overrides, data, eval_data)
    from launcher.hardware.inventory import HardwareFlags
    from launcher.launch.start import start_job
    from launcher.preparation.request import Request

    flags = HardwareFlags(cpu_ranks, memory_limit, host_memory)
    callbacks = {"step": on_step, "evaluation": on_evaluation, "save": on_save}
    listener = Listener(callbacks) if any(callbacks.values()) else None
    request = Request(loaded, flags, trust_remote_code, force, restart, stall_timeout, profile=profile)
    run: Path = start_job(request, listener)
    if listener and listener.error:
        raise listener.error
    return run


def prepare(
    recipe: RecipeLike = None,
    overrides: Iterable[str] = (),
    *,
    tokenize: bool = True,
    trust_remote_code: bool = False,
    data: Any = None,
    eval_data: Any = None,
) -> dict[str, Any]:
    """Download, check and tokenize, so that the job then needs no network. Returns what `--json` prints."""
    loaded = _loaded(recipe, overrides, data, eval_data)
    from launcher.commands.prepare import prepare_inputs
    from launcher.hardware.inventory import HardwareFlags
    from launcher.preparation.request import Request

    show_messages()
    return prepare_inputs(Request(loaded, HardwareFlags(), trust_remote_code), tokenize)


def submit(
    recipe: RecipeLike = None,
    overrides: Iterable[str] = (),
    *,
    site: PathLike | None = None,
    directives: Iterable[str] = (),
    setup: Iterable[str] = (),
    cpu_ranks: int | None = None,
    memory_limit: str | None = None,
    tokenize: bool = True,
    dry_run: bool = False,
    force: bool = False,
    restart: bool = False,
    stall_timeout: float = 600,
    trust_remote_code: bool = False,
    data: Any = None,
    eval_data: Any = None,
    **settings: Any,
) -> "Submission":
    """Plan a job and hand it to SLURM. `settings` are the site file's, such as `gpus`, `nodes` and `time`."""
    from launcher.launch.slurm.site import load_site

    cluster = load_site(_path(site) if site else None, settings, list(directives), list(setup))
    with cluster.using_its_folders():
        loaded = _loaded(recipe, overrides, data, eval_data)
        from launcher.commands.submit import hardware_flags, submit_jobs
        from launcher.preparation.request import Request

        show_messages()
        flags = hardware_flags(cluster, cpu_ranks, memory_limit, has_gpus_flag=settings.get("gpus") is not None)
        request = Request(loaded, flags, trust_remote_code, force, restart, stall_timeout)
        return submit_jobs([request], cluster, tokenize, dry_run)[0]


def list_runs(*folders: PathLike) -> list[dict[str, Any]]:
    """Describe the runs in or under these folders, or in the usual one. Returns the `runs` that `--json` prints."""
    from launcher.commands import runs as listing

    show_messages()
    return listing.list_runs(map(_path, folders))


def generate(
    run: PathLike,
    prompts: str | Path | Iterable[Any],
    overrides: Iterable[str] = (),
    *,
    max_new_tokens: int = 256,
    base: bool = False,
    temperature: float = 0,
    top_p: float = 1,
    seed: int = 0,
    system: str | None = None,
    raw: bool = False,
    step: int | None = None,
    best: bool = False,
    last: bool = False,
    cpu_ranks: int | None = None,
    memory_limit: str | int | None = None,
    trust_remote_code: bool = False,
) -> list[dict[str, Any]]:
    """Answer a prompt, several texts or lists of turns, or a `Path` of them. Returns the `replies` of `--json`."""
    from launcher.commands.generate import PromptOptions, generate_from
    from launcher.hardware.inventory import HardwareFlags
    from launcher.results.generation.responder import Decoding
    from launcher.results.locating import as_place
    from launcher.runs.checkpoints.choosing import CheckpointChoice

    show_messages()
    options = PromptOptions(Decoding(max_new_tokens, temperature, top_p, seed), base, raw, system)
    source = as_place(run), CheckpointChoice(step, best, last), overrides, trust_remote_code
    return generate_from(*source, HardwareFlags(cpu_ranks, memory_limit), prompts, options)


def evaluate(
    run: PathLike,
    overrides: Iterable[str] = (),
    *,
    data: Any = None,
    step: int | None = None,
    best: bool = False,
    last: bool = False,
    cpu_ranks: int | None = None,
    memory_limit: str | int | None = None,
    host_memory: str | int | None = None,
    force: bool = False,
    stall_timeout: float = 600,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Score a run and its base on its held-out examples, or on others. Returns what `--json` prints."""
    from launcher.hardware.inventory import HardwareFlags, on_the_cpu_without_gpus
    from launcher.launch.start import start_job
    from launcher.preparation.evaluation_recipe import evaluation_recipe
    from launcher.preparation.request import Request
    from launcher.results.locating import as_place, held_place
    from launcher.results.opening import recipe_of
    from launcher.runs.checkpoints.choosing import CheckpointChoice

    show_messages(enabled=is_leader())
    with held_place(place := as_place(run), CheckpointChoice(step, best, last)) as held:
        given = [*_listed(overrides), *_as_overrides(data, None)]
        recipe = evaluation_recipe(partial(recipe_of, held), given, _sees_all_files())
        flags = on_the_cpu_without_gpus(HardwareFlags(cpu_ranks, memory_limit, host_memory))
        request = Request(recipe, flags, trust_remote_code, force, False, stall_timeout, evaluated=held)
        try:
            return {"version": 1, "ok": True, "run": place, **start_job(request)}
        except Stopped as stop:
            stop.progress = "The evaluation was not finished."
            raise


def export(
    run: PathLike,
    to: PathLike,
    overrides: Iterable[str] = (),
    *,
    merge: bool = False,
    step: int | None = None,
    precision: str | None = None,
    trust_remote_code: bool = False,
    best: bool = False,
    last: bool = False,
    gguf: str | None = None,
    push: str | None = None,
    public: bool = False,
    replace: bool = False,
) -> Path:
    """Write a run's result, or another checkpoint, as a Hugging Face folder, and return that. `gguf` is a type."""
    from launcher.commands.export import ExportOptions, export_run
    from launcher.results.locating import as_place
    from launcher.runs.checkpoints.choosing import CheckpointChoice

    show_messages()
    options = ExportOptions(merge, precision, gguf, push, public, replace)
    export_run(as_place(run), _path(to), overrides, CheckpointChoice(step, best, last), options, trust_remote_code)
    return _path(to)


def clean(run: PathLike, *, dry_run: bool = False) -> dict[str, Any]:
    """Delete a finished run's checkpoints and earlier results. Returns what `--json` prints."""
    from launcher.commands.clean import clean_run

    show_messages()
    return clean_run(_path(run), dry_run)


def _path(path: PathLike) -> Path:
    return Path(path).expanduser().resolve()


def _sees_all_files() -> bool:
    """Say whether a file that is missing here is missing for the job. A node of a cluster may have its own."""
    return not started_by_torchrun() and "SLURM_JOB_ID" not in os.environ


def _listed(overrides: Iterable[str]) -> list[str]:
    if isinstance(overrides, str):
        raise BadInput(f"overrides should be a list of strings: [{overrides!r}].")
    return list(overrides)


def _as_overrides(data: Any, eval_data: Any) -> list[str]:
    given = [("data.path", "data", data), ("data.eval_path", "eval_data", eval_data)]
    paths = [f"{key}={escape(str(stored_examples(rows, name)))}" for key, name, rows in given if rows is not None]
    return paths if eval_data is None else [*paths, "~data.eval_fraction"]


def _loaded(recipe: RecipeLike, overrides: Iterable[str], data: Any, eval_data: Any, needs_data: bool = True) -> Recipe:
    overrides = [*_listed(overrides), *_as_overrides(data, eval_data)]
    if not isinstance(recipe, Recipe):
        recipe = load_recipe(recipe, overrides)
    elif overrides:
        recipe = amended(recipe, overrides)
    check_first_rows(recipe, must_exist=needs_data and _sees_all_files())
    return recipe
