"""What the commands share: common arguments, running a sweep, printing JSON, and exiting on an error."""

import json
import logging
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.completion import complete
from launcher.errors import BadInput, Refusal, ShardfitError, Stopped

if TYPE_CHECKING:
    from launcher.recipe.schema import Recipe

RecipeAndOverrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE] [KEY=VALUE]...",
        help="A recipe's name, file or URL, or a run folder, followed by settings to override.",
        autocompletion=complete,
    ),
]
RecipeDirs = Annotated[
    list[Path] | None, typer.Option("--recipe-dir", metavar="DIR", help="A folder of recipes to look in; repeatable.")
]
Multirun = Annotated[bool, typer.Option("--multirun", "-m", help="Sweep over values, as in optimizer.lr=1e-4,3e-4.")]
Nodes = Annotated[int, typer.Option(metavar="N", help="Plan for this many nodes, each with the GPUs of --gpus.")]
CpuRanks = Annotated[int | None, typer.Option(metavar="N", help="Use N processes on the CPU in place of GPUs.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Allow running the Python code that comes with a model.")
]
TrustRecipeCode = Annotated[
    bool, typer.Option("--trust-recipe-code", help="Allow running a file.py:function that the recipe's file names.")
]
MemoryLimit = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="Usable memory per device, such as 20GiB. A list with commas gives one size for each device.",
    ),
]
HostMemory = Annotated[str | None, typer.Option(metavar="SIZE", help="Usable host memory per node, such as 512GiB.")]
Gpus = Annotated[
    str | None,
    typer.Option(metavar="CARDS", help="The GPUs of each node, such as 6xA100-40GB, or 1xRTX3090,1xT4, or 4x24GiB."),
]
Link = Annotated[str | None, typer.Option(metavar="nvlink|pcie", help="How the GPUs of a node are connected.")]
Restart = Annotated[
    bool, typer.Option("--restart", help="Train again from step 1 in the same run folder. Any earlier result is kept.")
]
Profile = Annotated[bool, typer.Option("--profile", help="Write a PyTorch trace of one step into the run folder.")]
StallTimeout = Annotated[
    float, typer.Option(metavar="SECONDS", help="End the job when no rank has made progress for this long.")
]
Tokenize = Annotated[bool, typer.Option(help="Tokenize the data now, or only check it and leave that to the job.")]
Force = Annotated[bool, typer.Option("--force", help="Go on even if the job is predicted not to fit in memory.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run, a checkpoint, a model's folder or a name on the Hub.")]
Step = Annotated[int | None, typer.Option(metavar="N", help="Use the checkpoint of this step.")]
Best = Annotated[bool, typer.Option("--best", help="Use the best step, by the run's train.best_by.")]
Last = Annotated[
    bool, typer.Option("--last", help="Use the newest checkpoint, even if the run's result is its best step.")
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


# `launcher.api` is slow to import. The functions here and the command functions each import it in their body, so that
# `--help` stays fast.
def is_leader() -> bool:
    """Return whether this process should print. Under torchrun or srun, only the first process does."""
    from launcher import api

    return api.is_leader()


def recipe_from(words: list[str] | None, folders: list[Path] | None, is_check: bool = False) -> "Recipe":
    """Build the `Recipe` from the command line's positional arguments, `words`.

    With `is_check`, the recipe is only being validated, and need not name a model.
    """
    from launcher import api

    api.show_messages(enabled=is_leader())
    return api.recipes.from_words(words or [], folders or [], is_check)


def recipes_from(words: list[str] | None, folders: list[Path] | None, multirun: bool) -> list["Recipe"]:
    """Return the command line's recipes: one for each run of the sweep if `multirun`, and otherwise just one."""
    from launcher import api

    if not multirun:
        return [recipe_from(words, folders)]
    api.show_messages(enabled=is_leader())
    return api.recipes.sweep_from_words(words or [], folders or [])


def run_each(runs: list["Recipe"], act: Callable[["Recipe"], dict[str, Any]], as_json: bool) -> None:
    """Call `act` on each recipe of a sweep, and then exit.

    If a run fails, the sweep continues with the next run, except under torchrun. If a run is stopped by a signal or a
    time limit, the whole sweep ends.
    """
    from launcher import api

    results = []
    code = 0
    for number, recipe in enumerate(runs, 1):
        overrides = list(recipe.variant)
        logging.getLogger("launcher").info("\nRun %d of %d: %s", number, len(runs), shlex.join(overrides))
        try:
            results.append({"overrides": overrides} | act(recipe))
        except ShardfitError as error:
            if isinstance(error, Stopped) or api.started_by_torchrun():
                raise
            if not error.is_delivered and is_leader():
                print(error.describe(), file=sys.stderr, flush=True)
            results.append({"overrides": overrides} | error.as_json())
            code = code or error.exit_code
        api.return_garbage()
    if as_json:
        print_json({"version": 1, "ok": not code, "runs": results})
    if failed := [shlex.join(result["overrides"]) for result in results if not result["ok"]]:
        logging.getLogger("launcher").warning("%d of %d did not succeed: %s", len(failed), len(runs), "; ".join(failed))
    raise typer.Exit(code)


def print_json(content: Any) -> None:
    if is_leader():
        with suppress(BrokenPipeError):
            print(json.dumps(content, indent=2), flush=True)


@contextmanager
def exiting_on_error(as_json: bool, found_so_far: dict[str, Any] | None = None) -> Iterator[None]:
    """Catch a `ShardfitError` from the block, print it unless it was already shown, and exit with its exit code.

    With `as_json`, the error is also printed as JSON, together with the partial results in `found_so_far`.
    """
    try:
        yield
    except ShardfitError as error:
        from launcher import api

        if as_json:
            print_json(error.as_json() | (found_so_far or {}))
        if not error.is_delivered:
            if not is_leader():
                # Only rank 0 should print the error, and rank 0 has most likely raised the same error. So this rank
                # sleeps: when rank 0 exits, torchrun kills this rank before it can print a duplicate.
                time.sleep(5)
            if is_leader() or api.started_by_torchrun() or not isinstance(error, BadInput | Refusal):
                with suppress(OSError):
                    print(error.describe(), file=sys.stderr, flush=True)
        # After a rank has reported an error, or the job has been stopped, exit at once. Python's normal shutdown could
        # wait for unfinished collectives, or fail on a closed output pipe.
        if error.is_delivered or isinstance(error, Stopped):
            os._exit(error.exit_code)
        raise typer.Exit(error.exit_code) from None
