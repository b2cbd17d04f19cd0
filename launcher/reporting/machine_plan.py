"""What `launcher.plan` returns for one machine: a plan that has a cost, and that prints readably in a notebook."""

from dataclasses import dataclass, fields
from typing import Any

from launcher.errors import printable
from launcher.parallel.plans import Plan
from launcher.reporting.plan import cost_per_million_tokens, describe_plan
from launcher.reporting.plan_html import plan_html


@dataclass(frozen=True, kw_only=True, repr=False)
class MachinePlan(Plan):
    """A `Plan`, with the machine that it is for and that machine's price."""

    # The values of `--gpus` and `--nodes` that describe the machine. `gpus` is None for the machine that is planning.
    gpus: str | None
    nodes: int
    # The price of one GPU for an hour, if the user gave one.
    price: float | None

    @classmethod
    def of(cls, plan: Plan, gpus: str | None, nodes: int, price: float | None = None) -> "MachinePlan":
        values = {field.name: getattr(plan, field.name) for field in fields(Plan)}
        return cls(**values, gpus=gpus, nodes=nodes, price=price)

    @property
    def cost(self) -> float | None:
        """The cost of the whole job, or None if the price or the number of steps is unknown."""
        return None if self.price is None or self.gpu_hours is None else self.gpu_hours * self.price

    @property
    def cost_per_million_tokens(self) -> float | None:
        """The cost of the steps that train on a million tokens, or None if the price is unknown."""
        return None if self.price is None else cost_per_million_tokens(self, self.price)

    def as_json(self) -> dict[str, Any]:
        machine = {"gpus": self.gpus, "nodes": self.nodes, "price": self.price}
        costs = {"cost": self.cost, "cost_per_million_tokens": self.cost_per_million_tokens}
        return super().as_json() | machine | costs

    def __repr__(self) -> str:
        return printable(describe_plan(self, self.price))

    def _repr_html_(self) -> str:
        return plan_html(self, self.price)
