"""The functions behind every command. Python callers and the command line both use them.

Each function validates what it can before it imports the module that does the work, because importing torch takes
seconds. The `launcher` package re-exports the functions that are documented in the manual. The other functions here
exist for the command line, and may change.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from launcher.arguments import PathLike, RecipeLike, absolute_path, all_overrides, checked_recipe, composed_recipe
from launcher.commands import recipes as recipes
from launcher.data.first_rows import check_first_rows
from launcher.errors import BadInput
from launcher.events import Callback, Listener
from launcher.hardware.allocator import prefer_expandable_segments as prefer_expandable_segments
from launcher.hardware.heap import return_garbage as return_garbage
from launcher.launch.origin import is_leader
from launcher.launch.origin import is_one_of_several as is_one_of_several
from launcher.launch.origin import started_by_torchrun as started_by_torchrun
from launcher.recipe.layers import Overrides
from launcher.recipe.metrics import MetricSpec
from launcher.recipe.schema import Recipe
from launcher.recipe.trust import check_code_may_run
from launcher.utils.counts import parse_tokens
from launcher.utils.terminal import show_messages

if TYPE_CHECKING:
    from launcher.commands.data import DataPreview
    from launcher.commands.export import Exported
    from launcher.commands.submit import Submission
    from launcher.commands.watch import Watched
    from launcher.hardware.prices import Prices
    from launcher.reporting.machine_plan import MachinePlan
    from launcher.reporting.plan_table import PlanTable
    from launcher.reporting.replies import ReplyPrinter


@overload
def plan(
    recipe: RecipeLike = None, overrides: Overrides = (), *, gpus: str | None = None, **flags: Any
) -> "MachinePlan": ...


@overload
def plan(
    recipe: RecipeLike = None, overrides: Overrides = (), *, gpus: list[str] | tuple[str, ...], **flags: Any
) -> "PlanTable": ...


def plan(  # type: ignore[misc]  # The overloads do not repeat every flag.
    recipe: RecipeLike = None,
    overrides: Overrides = (),
    *,
    gpus: str | list[str] | tuple[str, ...] | None = None,
    nodes: int = 1,
    link: str | None = None,
    price: "Prices | None" = None,
    tokens: str | float | None = None,
    cpu_ranks: int | None = None,
    memory_limit: str | int | None = None,
    host_memory: str | int | None = None,
    force: bool = False,
    trust_remote_code: bool = False,
    data: Any = None,
    eval_data: Any = None,
) -> "MachinePlan | PlanTable":
    """Return the plan that `train` would follow on this machine, or on the hardware that the arguments describe.

    Raises `Refusal` if no plan fits that hardware. If `gpus` is a list of machines, the result is a table with a row
    for each, and a machine that is refused is a row too.

    `price` is for one GPU and one hour: a number, a list with one for each machine, or a dict by card. `tokens`, such
    as "200M", is the size of the data, and stands in for the data.
    """
    token_count = None if tokens is None else parse_tokens(tokens)
    if token_count:
        loaded = composed_recipe(recipe, overrides, data, eval_data)
    else:
        loaded = checked_recipe(recipe, overrides, data, eval_data, needs_data=False)
    from launcher.commands.plan import plan as make_plan
    from launcher.hardware.inventory import HardwareFlags
    from launcher.preparation.request import Request

    flags = HardwareFlags(cpu_ranks, memory_limit, host_memory, nodes=nodes, link=link)
    return make_plan(Request(loaded, flags, trust_remote_code, force), gpus, price, token_count)


def train(
    recipe: RecipeLike = None,
    overrides: Overrides = (),
    *,
    cpu_ranks: int | None = None,
    memory_limit: str | int | None = None,
    host_memory: str | int | None = None,
    force: bool = False,
    restart: bool = False,
    stall_timeout: float = 600,
    trust_remote_code: bool = False,
    trust_recipe_code: bool = False,
    profile: bool = False,
    data: Any = None,
    eval_data: Any = None,
    on_step: Callback | None = None,
    on_evaluation: Callback | None = None,
    on_save: Callback | None = None,
) -> Path:
    """Train on every visible GPU and return the run folder. Under torchrun or srun, every process calls this.

    `data` and `eval_data` are each a list, a `datasets.Dataset` or a DataFrame. The `on_*` callbacks run in the
    calling process, and each receives an `Event`. A `file.py:function` in the recipe runs only if `overrides` names
    it, or with `trust_recipe_code`.
    """
    loaded = checked_recipe(recipe, overrides, data, eval_data)
    check_code_may_run(loaded, trust_recipe_code)
    from launcher.commands import train as command
    from launcher.hardware.inventory import HardwareFlags

    callbacks = {"step": on_step, "evaluation": on_evaluation, "save": on_save}
    request = command.TrainingRequest(
        recipe=loaded,
        hardware=HardwareFlags(cpu_ranks, memory_limit, host_memory),
        trust_remote_code=trust_remote_code,
        trust_recipe_code=trust_recipe_code,
        force=force,
        restart=restart,
        stall_timeout=stall_timeout,
        profile=profile,
    )
    return command.train(request, Listener(callbacks) if any(callbacks.values()) else None)


def prepare(
    recipe: RecipeLike = None,
    overrides: Overrides = (),
    *,
    tokenize: bool = True,
    trust_remote_code: bool = False,
    data: Any = None,
    eval_data: Any = None,
) -> dict[str, Any]:
    """Download the model, and check and tokenize the data, so that training then needs no network.

    Returns the dict that `shardfit prepare --json` prints.
    """
    loaded = checked_recipe(recipe, overrides, data, eval_data)
    from launcher.commands.prepare import prepare as prepare_inputs
    from launcher.hardware.inventory import HardwareFlags
    from launcher.preparation.request import Request

    show_messages()
    return prepare_inputs(Request(loaded, HardwareFlags(), trust_remote_code), tokenize)


def submit(
    recipe: RecipeLike = None,
    overrides: Overrides = (),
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
    trust_recipe_code: bool = False,
    data: Any = None,
    eval_data: Any = None,
    **settings: Any,
) -> "Submission":
    """Plan a training job and submit it to SLURM.

    `settings` override keys of the site file (the file of cluster settings), such as `gpus`, `nodes` and `time`.
    """
    (submission,) = submit_many(
        lambda: [composed_recipe(recipe, overrides, data, eval_data)],
        site=site,
        directives=directives,
        setup=setup,
        cpu_ranks=cpu_ranks,
        memory_limit=memory_limit,
        tokenize=tokenize,
        dry_run=dry_run,
        force=force,
        restart=restart,
        stall_timeout=stall_timeout,
        profile=False,
        trust_remote_code=trust_remote_code,
        trust_recipe_code=trust_recipe_code,
        **settings,
    )
    return submission


def submit_many(
    compose: Callable[[], list[Recipe]],
    *,
    site: PathLike | None,
    directives: Iterable[str],
    setup: Iterable[str],
    cpu_ranks: int | None,
    memory_limit: str | None,
    tokenize: bool,
    dry_run: bool,
    force: bool,
    restart: bool,
    stall_timeout: float,
    profile: bool,
    trust_remote_code: bool,
    trust_recipe_code: bool,
    **settings: Any,
) -> list["Submission"]:
    """Submit the runs of a sweep as one SLURM job array.

    `compose` is a function that returns the recipes of the runs. `site` is a file of cluster settings, which may name
    the folders for the cache and for runs. Those folders are set as environment variables before `compose` is called.
    """
    from launcher.launch.slurm.site import load_site

    cluster = load_site(absolute_path(site) if site else None, settings, list(directives), list(setup))
    # The cluster's settings may set HF_HOME. Apply them before huggingface_hub is imported, because that library reads
    # HF_HOME only on import.
    with cluster.using_its_folders():
        composed = compose()
        for recipe in composed:
            check_code_may_run(recipe, trust_recipe_code)
            check_first_rows(recipe, must_exist=True)
        from launcher.commands.submit import hardware_flags, submit_jobs
        from launcher.preparation.request import Request

        show_messages()
        hardware = hardware_flags(cluster, cpu_ranks, memory_limit, has_gpus_flag=settings.get("gpus") is not None)
        requests = [
            Request(
                recipe,
                hardware,
                trust_remote_code=trust_remote_code,
                trust_recipe_code=trust_recipe_code,
                force=force,
                restart=restart,
                stall_timeout=stall_timeout,
                profile=profile,
            )
            for recipe in composed
        ]
        return submit_jobs(requests, cluster, tokenize, dry_run)


def list_runs(*folders: PathLike) -> list[dict[str, Any]]:
    """Describe each run in or under `folders`, which default to $SHARDFIT_RUNS (or ./runs) and the working folder.

    Returns the `runs` list that `shardfit runs --json` prints.
    """
    from launcher.commands import runs as listing

    show_messages()
    return listing.list_runs(map(absolute_path, folders))


def generate(
    run: PathLike,
    prompts: str | Path | Iterable[Any],
    overrides: Overrides = (),
    *,
    to: PathLike | None = None,
    server: str | None = None,
    images: Any = (),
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
    printer: "ReplyPrinter | None" = None,
) -> list[dict[str, Any]]:
    """Generate replies with a run or any other model, and return the `replies` that `shardfit generate --json` prints.

    `prompts` is one prompt, a list of texts or conversations, or the `Path` of a file of prompts. `images` is one
    image or a list, as paths, bytes or PIL images. Every prompt gets all of them, at its `<image>` placeholders or else
    before its text. With `server`, `run` is the model's name on that server.
    """
    from launcher.commands import generate as command
    from launcher.hardware.inventory import HardwareFlags
    from launcher.results.generation.decoding import Decoding, PromptOptions
    from launcher.results.locating import as_place
    from launcher.runs.checkpoints.choosing import CheckpointChoice

    show_messages()
    decoding = Decoding(max_new_tokens, temperature, top_p, seed)
    request = command.GenerateRequest(
        prompts=prompts,
        images=images,
        overrides=all_overrides(overrides),
        options=PromptOptions(decoding, with_base=base, is_raw=raw, system=system),
        to=None if to is None else Path(to).expanduser(),
        printer=printer,
    )
    wanted = CheckpointChoice(step, best, last)
    hardware = HardwareFlags(cpu_ranks, memory_limit)
    if server is None:
        return command.generate(as_place(run), wanted, request, hardware, trust_remote_code)
    if base or wanted != CheckpointChoice() or hardware != HardwareFlags():
        raise BadInput(
            "with --server, the server holds the model. Leave out --base, --step, --best, --last, --cpu-ranks and "
            "--memory-limit."
        )
    return command.generate_by_server(server, os.fspath(run), request)


def evaluate(
    run: PathLike | Iterable[PathLike],
    overrides: Overrides = (),
    *,
    data: Any = None,
    metrics: MetricSpec | Iterable[MetricSpec] = (),
    max_new_tokens: int | None = None,
    base: bool = True,
    step: int | None = None,
    best: bool = False,
    last: bool = False,
    cpu_ranks: int | None = None,
    memory_limit: str | int | None = None,
    host_memory: str | int | None = None,
    force: bool = False,
    stall_timeout: float = 600,
    trust_remote_code: bool = False,
    trust_recipe_code: bool = False,
) -> dict[str, Any]:
    """Evaluate a model and its base, or a list of models side by side, on a run's held-out examples or on `data`.

    Each of `metrics` is a name such as "exact_match", a "file.py:function", or a function. Returns the dict that
    `shardfit evaluate --json` prints.
    """
    from launcher.commands import evaluate as command
    from launcher.hardware.inventory import HardwareFlags
    from launcher.results.locating import as_place
    from launcher.runs.checkpoints.choosing import CheckpointChoice

    show_messages(enabled=is_leader())
    models = [run] if isinstance(run, str | os.PathLike) else run
    options = command.EvaluateOptions(
        wanted=CheckpointChoice(step, best, last),
        metrics=[metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics),
        max_new_tokens=max_new_tokens,
        with_base=base,
        hardware=HardwareFlags(cpu_ranks, memory_limit, host_memory),
        trust_remote_code=trust_remote_code,
        trust_recipe_code=trust_recipe_code,
        force=force,
        stall_timeout=stall_timeout,
    )
    return command.evaluate(list(map(as_place, models)), all_overrides(overrides, data), options)


def export(
    run: PathLike,
    to: PathLike,
    overrides: Overrides = (),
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
    """Write a run's final model, or one of its checkpoints, as a Hugging Face folder. Returns the folder's path.

    `gguf` is the type of a GGUF file to write as well, such as "q8_0". `push` names a Hub repository to upload to.
    """
    export_model(
        run,
        to,
        overrides,
        merge=merge,
        step=step,
        best=best,
        last=last,
        precision=precision,
        gguf=gguf,
        push=push,
        public=public,
        replace=replace,
        trust_remote_code=trust_remote_code,
    )
    return absolute_path(to)


def export_model(
    run: PathLike,
    to: PathLike | None,
    overrides: Overrides,
    *,
    merge: bool,
    step: int | None,
    best: bool,
    last: bool,
    precision: str | None,
    gguf: str | None,
    push: str | None,
    public: bool,
    replace: bool,
    trust_remote_code: bool,
) -> "Exported":
    """Export a model as `export` does, but return the GGUF file and the Hub URL as well as the folder.

    If `to` is None, the model is pushed to the Hub and no local folder is kept.
    """
    from launcher.commands import export as command
    from launcher.results.locating import as_place
    from launcher.runs.checkpoints.choosing import CheckpointChoice

    show_messages()
    options = command.ExportOptions(
        merge=merge, precision=precision, gguf=gguf, push=push, is_public=public, may_replace=replace
    )
    folder = absolute_path(to) if to else None
    return command.export(
        as_place(run), folder, all_overrides(overrides), CheckpointChoice(step, best, last), options, trust_remote_code
    )


def clean(run: PathLike, *, dry_run: bool = False) -> dict[str, Any]:
    """Delete a finished run's checkpoints, and the earlier versions of its model/ folder, such as model-step-100/.

    Returns the dict that `shardfit clean --json` prints.
    """
    from launcher.commands.clean import clean_run

    show_messages()
    return clean_run(absolute_path(run), dry_run)


def preview_data(recipe: Recipe, *, trust_remote_code: bool) -> "DataPreview":
    """Read and tokenize a recipe's examples, to show them as the model will see them."""
    check_first_rows(recipe, must_exist=True)
    from launcher.commands import data as command
    from launcher.hardware.inventory import HardwareFlags
    from launcher.preparation.request import Request

    return command.preview_data(Request(recipe, HardwareFlags(), trust_remote_code))


def report(*runs: PathLike, to: PathLike | None = None) -> Path:
    """Write one HTML page of plots for some runs, or for a sweep's folder, and return its path."""
    from launcher.commands import report as command

    show_messages()
    return command.report([Path(run).expanduser() for run in runs], Path(to).expanduser() if to else None)


def doctor(findings: dict[str, Any], say: Callable[[str], None], *, cpu_ranks: int | None) -> None:
    """Check this machine's devices, the links between them, and the compute kernels, such as attention.

    The results are added to the `findings` dict. `say` is called with each line to print.
    """
    from launcher.commands import doctor as command

    command.doctor(cpu_ranks, findings, say)


def watch(program: list[str], *, interval: float, keeps_stdout_free: bool) -> "Watched":
    """Run any program, and sample the GPUs every `interval` seconds until it ends."""
    from launcher.commands import watch as command

    return command.watch(program, interval, keeps_stdout_free)
