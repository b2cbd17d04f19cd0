import os
import re
from typing import Annotated, Any

import typer

from launcher.cli import common
from launcher.cli.completion import complete
from launcher.reporting.scores import describe_scores
from launcher.utils import signals

# An override such as `data.path=test.csv` or `~data.limit`. A run of a sweep may have `=` in its folder's name too.
_OVERRIDE = re.compile(r"~[a-z_][\w.]*|[+~]*[a-z_][\w.]*=.*", re.DOTALL)


def evaluate(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL... [KEY=VALUE]...",
            help="Runs, checkpoints, folders or names on the Hub. Then overrides, as in data.path=test.csv.",
            autocompletion=complete,
        ),
    ],
    metrics: Annotated[
        list[str] | None,
        typer.Option(
            "--metric",
            metavar="NAME",
            help="exact_match, contains, number, json, tool_call, or file.py:function. Repeatable.",
        ),
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", help="The most tokens in a reply. The default is the run's, which is usually 256."),
    ] = None,
    base: Annotated[bool, typer.Option(help="Evaluate a single model's base too.")] = True,
    step: common.Step = None,
    best: common.Best = False,
    last: common.Last = False,
    cpu_ranks: common.CpuRanks = None,
    memory_limit: common.MemoryLimit = None,
    host_memory: common.HostMemory = None,
    force: common.Force = False,
    stall_timeout: common.StallTimeout = 600,
    trust_remote_code: common.TrustRemoteCode = False,
    trust_recipe_code: common.TrustRecipeCode = False,
    as_json: common.Json = False,
) -> None:
    """Compare a model with its base, or several models, by their loss and by task metrics."""
    overrides = [word for word in words if _OVERRIDE.fullmatch(word) and not os.path.isdir(word)]  # noqa: PTH112
    models = [word for word in words if word not in overrides]
    flags: dict[str, Any] = {"cpu_ranks": cpu_ranks, "memory_limit": memory_limit, "host_memory": host_memory}
    flags |= {"force": force, "stall_timeout": stall_timeout, "trust_remote_code": trust_remote_code}
    flags |= {"metrics": metrics or [], "max_new_tokens": max_new_tokens, "trust_recipe_code": trust_recipe_code}
    with signals.listening(), common.exiting_on_error(as_json):
        # Import only after the signal handlers are installed, so that a signal during the slow import stops the job
        # cleanly.
        from launcher import api

        api.prefer_expandable_segments()
        scores = api.evaluate(models, overrides, base=base, step=step, best=best, last=last, **flags)
    if as_json:
        common.print_json(scores)
    elif common.is_leader():
        print(describe_scores(scores))
