from typing import Annotated, Any

import typer

from launcher.cli import common
from launcher.cli.completion import complete
from launcher.reporting.tables import describe_scores
from launcher.utils import signals


def evaluate(
    run: common.Run,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="Overrides that name other data, as in data.path=test.csv.",
            autocompletion=complete,
        ),
    ] = None,
    step: common.Step = None,
    best: common.Best = False,
    last: common.Last = False,
    cpu_ranks: common.CpuRanks = None,
    memory_limit: common.MemoryLimit = None,
    host_memory: common.HostMemory = None,
    force: common.Force = False,
    stall_timeout: common.StallTimeout = 600,
    trust_remote_code: common.TrustRemoteCode = False,
    as_json: common.Json = False,
) -> None:
    """Compare a run with its base model, on the held-out examples or on other data."""
    flags: dict[str, Any] = {"cpu_ranks": cpu_ranks, "memory_limit": memory_limit, "host_memory": host_memory}
    flags |= {"force": force, "stall_timeout": stall_timeout, "trust_remote_code": trust_remote_code}
    with signals.listening(), common.exiting_on_error(as_json):
        # Import only after the signal handlers are installed, so that a signal during the slow import stops the job
        # cleanly.
        from launcher import api

        api.prefer_expandable_segments()
        scores = api.evaluate(run, overrides or [], step=step, best=best, last=last, **flags)
    if as_json:
        common.print_json(scores)
    elif common.is_leader():
        print(describe_scores(scores))
