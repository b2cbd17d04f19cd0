from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli import common

if TYPE_CHECKING:
    from launcher.recipe.schema import Recipe


def submit(
    words: common.RecipeAndOverrides = None,
    site: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A file of the cluster's settings. Flags override them.")
    ] = None,
    gpus: common.Gpus = None,
    nodes: Annotated[int | None, typer.Option(metavar="N", help="How many nodes to ask for.")] = None,
    link: common.Link = None,
    cpu_ranks: common.CpuRanks = None,
    memory_limit: common.MemoryLimit = None,
    host_memory: common.HostMemory = None,
    partition: Annotated[str | None, typer.Option(metavar="NAME", help="The SLURM partition.")] = None,
    account: Annotated[str | None, typer.Option(metavar="NAME", help="The SLURM account to charge.")] = None,
    qos: Annotated[str | None, typer.Option(metavar="NAME", help="The SLURM quality of service.")] = None,
    time: Annotated[
        str | None, typer.Option(metavar="LIMIT", help="The time limit of each start of the job, as in 4:00:00.")
    ] = None,
    gpu_type: Annotated[
        str | None, typer.Option(metavar="NAME", help="SLURM's name for the type of GPU, as in a100.")
    ] = None,
    cpus_per_gpu: Annotated[
        int | None, typer.Option(metavar="N", help="CPU cores to ask for per GPU; 4 by default.")
    ] = None,
    directive: Annotated[
        list[str] | None,
        typer.Option(metavar="FLAG", help="An extra flag for sbatch, as in --directive=--exclusive; repeatable."),
    ] = None,
    setup: Annotated[
        list[str] | None, typer.Option(metavar="LINE", help="A shell line to run before training; repeatable.")
    ] = None,
    tokenize: common.Tokenize = True,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print the script. Download no weights, and submit nothing.")
    ] = False,
    force: common.Force = False,
    restart: common.Restart = False,
    stall_timeout: common.StallTimeout = 600,
    profile: common.Profile = False,
    multirun: common.Multirun = False,
    recipe_dir: common.RecipeDirs = None,
    trust_remote_code: common.TrustRemoteCode = False,
    trust_recipe_code: common.TrustRecipeCode = False,
    as_json: common.Json = False,
) -> None:
    """Plan a job, prepare it, and submit it to SLURM. Prints the run folder."""
    from launcher import api

    recipes: list[Recipe] = []

    def compose() -> list["Recipe"]:
        recipes.extend(common.recipes_from(words, recipe_dir, multirun))
        return recipes

    with common.exiting_on_error(as_json):
        submissions = api.submit_many(
            compose,
            site=site,
            directives=directive or [],
            setup=setup or [],
            cpu_ranks=cpu_ranks,
            memory_limit=memory_limit,
            tokenize=tokenize,
            dry_run=dry_run,
            force=force,
            restart=restart,
            stall_timeout=stall_timeout,
            profile=profile,
            trust_remote_code=trust_remote_code,
            trust_recipe_code=trust_recipe_code,
            gpus=gpus,
            nodes=nodes,
            link=link,
            host_memory=host_memory,
            partition=partition,
            account=account,
            qos=qos,
            time=time,
            gpu_type=gpu_type,
            cpus_per_gpu=cpus_per_gpu,
        )
    script = next((submission.script for submission in submissions if submission.script), None)
    if as_json and multirun:
        pairs = zip(recipes, submissions, strict=True)
        listed = [{"overrides": list(recipe.variant)} | submission.as_json() for recipe, submission in pairs]
        common.print_json({"version": 1, "ok": True, "runs": listed})
    elif as_json:
        common.print_json(submissions[0].as_json())
    elif dry_run and script:
        print(script, end="")
    else:
        print(*(submission.run for submission in submissions), sep="\n")
