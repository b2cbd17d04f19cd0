from typing import Any

import launcher
from launcher.cli import common


def plan(
    words: common.RecipeAndOverrides = None,
    gpus: common.Gpus = None,
    nodes: common.Nodes = 1,
    link: common.Link = None,
    cpu_ranks: common.CpuRanks = None,
    memory_limit: common.MemoryLimit = None,
    host_memory: common.HostMemory = None,
    force: common.Force = False,
    multirun: common.Multirun = False,
    recipe_dir: common.RecipeDirs = None,
    trust_remote_code: common.TrustRemoteCode = False,
    as_json: common.Json = False,
) -> None:
    """Predict whether a job fits in memory, and with which strategy, from the model's config alone."""
    flags: dict[str, Any] = {"gpus": gpus, "nodes": nodes, "link": link, "cpu_ranks": cpu_ranks, "force": force}
    flags |= {"memory_limit": memory_limit, "host_memory": host_memory, "trust_remote_code": trust_remote_code}

    def show(recipe: Any) -> dict[str, Any]:
        planned = launcher.plan(recipe, **flags)
        if not as_json:
            from launcher.reporting.plan import describe_plan

            print(describe_plan(planned), flush=True)
        return planned.as_json()

    with common.exiting_on_error(as_json):
        runs = common.recipes_from(words, recipe_dir, multirun)
        if multirun:
            common.run_each(runs, show, as_json)
        result = show(runs[0])
    if as_json:
        common.print_json(result)
