from typing import Any

import launcher
from launcher.cli import common
from launcher.utils import signals


def train(
    words: common.RecipeAndOverrides = None,
    cpu_ranks: common.CpuRanks = None,
    memory_limit: common.MemoryLimit = None,
    host_memory: common.HostMemory = None,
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
    """Fine-tune a model on every visible GPU, and print the run folder. Repeat the command to resume."""
    flags: dict[str, Any] = {"cpu_ranks": cpu_ranks, "memory_limit": memory_limit, "host_memory": host_memory}
    flags |= {"force": force, "restart": restart, "stall_timeout": stall_timeout, "profile": profile}
    flags |= {"trust_remote_code": trust_remote_code, "trust_recipe_code": trust_recipe_code}

    def run(recipe: Any) -> dict[str, Any]:
        folder = launcher.train(recipe, **flags)
        if common.is_leader() and not as_json:
            print(folder, flush=True)
        return {"version": 1, "ok": True, "run": str(folder), "model": str(folder / "model")}

    with signals.listening(), common.exiting_on_error(as_json):
        # Import only after the signal handlers are installed, so that a signal during the slow import stops the run
        # cleanly.
        from launcher import api

        # The CUDA allocator must be configured before CUDA is initialised, so do it now. Under torchrun this process is
        # itself a rank, and the imports that follow initialise CUDA.
        api.prefer_expandable_segments()
        try:
            runs = common.recipes_from(words, recipe_dir, multirun)
            if multirun:
                common.run_each(runs, run, as_json)
            result = run(runs[0])
        finally:
            signals.ignore_from_now()
    if as_json:
        common.print_json(result)
