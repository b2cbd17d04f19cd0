import os
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli import common


def submit(
    words: common.RecipeAndOverrides = None,
    site: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The cluster's settings; flags override it.")
    ] = None,
    gpus: common.Gpus = None,
    nodes: Annotated[int | None, typer.Option(metavar="N", help="How many such nodes.")] = None,
    link: common.Link = None,
    cpu_ranks: common.CpuRanks = None,
    memory_limit: common.MemoryLimit = None,
    host_memory: common.HostMemory = None,
    partition: Annotated[str | None, typer.Option(metavar="NAME")] = None,
    account: Annotated[str | None, typer.Option(metavar="NAME")] = None,
    qos: Annotated[str | None, typer.Option(metavar="NAME")] = None,
    time: Annotated[str | None, typer.Option(metavar="LIMIT", help="Of each start, as in 4:00:00.")] = None,
    gpu_type: Annotated[str | None, typer.Option(metavar="NAME", help="SLURM's name for the cards.")] = None,
    cpus_per_gpu: Annotated[int | None, typer.Option(metavar="N")] = None,
    directive: Annotated[
        list[str] | None, typer.Option(metavar="FLAG", help="One more for sbatch, as in --directive=--exclusive.")
    ] = None,
    setup: Annotated[list[str] | None, typer.Option(metavar="LINE", help="One more shell line to run first.")] = None,
    tokenize: common.Tokenize = True,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the script; fetch no weights, submit nothing.")
    ] = False,
    force: common.Force = False,
    restart: common.Restart = False,
    stall_timeout: common.StallTimeout = 600,
    profile: common.Profile = False,
    multirun: common.Multirun = False,
    recipe_dir: common.RecipeDirs = None,
    trust_remote_code: common.TrustRemoteCode = False,
    as_json: common.Json = False,
) -> None:
    """Plan a job, prepare it, and submit it to SLURM. Prints the run folder."""
    from launcher.data.first_rows import check_first_rows
    from launcher.launch.slurm.site import load_site

    with common.exiting_on_error(as_json):
        flags = {"gpus": gpus, "nodes": nodes, "link": link, "host_memory": host_memory, "partition": partition}
        flags |= {"account": account, "qos": qos, "time": time, "gpu_type": gpu_type, "cpus_per_gpu": cpus_per_gpu}
        settings = load_site(site, flags, directive or [], setup or [])
        os.environ.update(settings.folders())  # Before the hub's library is imported, which reads HF_HOME once.

        runs = common.recipes_from(words, recipe_dir, multirun)
        for _, recipe in runs:
            check_first_rows(recipe, must_exist=True)
        from launcher.commands.submit import hardware_flags, submit_jobs
        from launcher.preparation.request import Request

        hardware = hardware_flags(settings, cpu_ranks, memory_limit, has_gpus_flag=gpus is not None)
        requests = [
            Request(recipe, hardware, trust_remote_code, force, restart, stall_timeout, profile=profile)
            for _, recipe in runs
        ]
        submissions = submit_jobs(requests, settings, tokenize, dry_run)
    script = next((one.script for one in submissions if one.script), None)
    if as_json and multirun:
        listed = [
            {"overrides": overrides} | one.as_json() for (overrides, _), one in zip(runs, submissions, strict=True)
        ]
        common.print_json({"version": 1, "ok": True, "runs": listed})
    elif as_json:
        common.print_json(submissions[0].as_json())
    elif dry_run and script:
        print(script, end="")
    else:
        print(*(one.run for one in submissions), sep="\n")
