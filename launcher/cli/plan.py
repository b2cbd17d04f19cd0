from typing import Annotated, Any

import typer

import launcher
from launcher.cli import common
from launcher.errors import Refusal

Machines = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CARDS",
        help="The GPUs of each node, such as 6xA100-40GB, or 1xRTX3090,1xT4, or 4x24GiB. 4x8xH100 is four nodes, and "
        "fewest:H100 finds the fewest that fit. Repeat the flag to compare machines.",
    ),
]
Prices = Annotated[
    list[str] | None,
    typer.Option(
        metavar="AMOUNT",
        help="The price of one GPU for an hour. Give one for all machines, one for each, or cards', as in H100=2.50.",
    ),
]
Tokens = Annotated[
    str | None,
    typer.Option(metavar="COUNT", help="Plan for data of this many tokens, such as 200M, and read no data."),
]


class _NoMachineFits(Refusal):
    """Every machine of a table was refused. The table is printed all the same, and is part of the error's JSON."""

    def __init__(self, table: dict[str, Any]) -> None:
        super().__init__("does-not-fit", "none of these machines fits the job.")
        self._table = table

    def as_json(self) -> dict[str, Any]:
        return self._table | super().as_json()


def plan(
    words: common.RecipeAndOverrides = None,
    gpus: Machines = None,
    nodes: common.Nodes = 1,
    link: common.Link = None,
    price: Prices = None,
    tokens: Tokens = None,
    cpu_ranks: common.CpuRanks = None,
    memory_limit: common.MemoryLimit = None,
    host_memory: common.HostMemory = None,
    force: common.Force = False,
    multirun: common.Multirun = False,
    recipe_dir: common.RecipeDirs = None,
    trust_remote_code: common.TrustRemoteCode = False,
    as_json: common.Json = False,
) -> None:
    """Predict whether a job fits, with which strategy, and what it takes in time and money, from the model's config."""
    # A list always gives a table, so pass a single --gpus as text.
    machines = gpus[0] if gpus and len(gpus) == 1 else gpus or None
    flags: dict[str, Any] = {"gpus": machines, "nodes": nodes, "link": link, "cpu_ranks": cpu_ranks, "force": force}
    flags |= {"memory_limit": memory_limit, "host_memory": host_memory, "trust_remote_code": trust_remote_code}
    flags |= {"price": price, "tokens": tokens}

    def show(recipe: Any) -> dict[str, Any]:
        planned = launcher.plan(recipe, **flags)
        if not as_json:
            print(planned, flush=True)
        result: dict[str, Any] = planned.as_json()
        if not result["ok"]:
            raise _NoMachineFits(result)
        return result

    with common.exiting_on_error(as_json):
        runs = common.recipes_from(words, recipe_dir, multirun)
        if multirun:
            common.run_each(runs, show, as_json)
        result = show(runs[0])
    if as_json:
        common.print_json(result)
