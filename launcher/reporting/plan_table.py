"""What `launcher.plan` returns for several machines: a table with a row for each, as text, HTML or JSON."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from launcher.errors import Refusal, printable
from launcher.reporting.machine_plan import MachinePlan
from launcher.reporting.plan_html import table_html
from launcher.reporting.tables import aligned
from launcher.utils.units import format_bytes, format_cost, format_estimate, format_seconds


@dataclass(frozen=True)
class MachineRow:
    """One machine's outcome. Exactly one of `plan` and `refusal` is set."""

    # The machine as a value of `--gpus`. For `fewest:`, this is the machine that was found, if any was.
    machine: str
    gpus: str | None
    nodes: int
    price: float | None
    plan: MachinePlan | None
    refusal: Refusal | None

    @property
    def fits(self) -> bool:
        return bool(self.plan and self.plan.fits)

    def as_json(self) -> dict[str, Any]:
        """Return what `plan --json` prints for one machine, with the machine's name."""
        outcome = self.plan or self.refusal
        assert outcome
        machine = {"machine": self.machine, "gpus": self.gpus, "nodes": self.nodes, "price": self.price}
        return machine | outcome.as_json() | {"fits": self.fits}


@dataclass(frozen=True, repr=False)
class PlanTable:
    """One job's plans on several machines, in the order in which the user gave the machines."""

    machines: tuple[MachineRow, ...]

    def __iter__(self) -> Iterator[MachineRow]:
        return iter(self.machines)

    def __len__(self) -> int:
        return len(self.machines)

    def __getitem__(self, index: int) -> MachineRow:
        return self.machines[index]

    @property
    def ok(self) -> bool:
        """Whether any machine has a plan."""
        return any(row.plan for row in self)

    @property
    def fastest(self) -> MachineRow | None:
        """Of the machines that fit, the one with the least total time or, if that is unknown, the fastest steps."""
        return self._lowest(lambda plan: plan.total_seconds or 1 / plan.tokens_per_second)

    @property
    def cheapest(self) -> MachineRow | None:
        """Of the machines that fit and have a price, the one that costs the least: in all, or else for a token."""
        return self._lowest(lambda plan: plan.cost_per_million_tokens if plan.cost is None else plan.cost)

    def _lowest(self, measure: Callable[[MachinePlan], float | None]) -> MachineRow | None:
        measured = [(measure(row.plan), row) for row in self if row.plan and row.fits]
        known = [(value, row) for value, row in measured if value is not None]
        return min(known, key=lambda pair: pair[0])[1] if known else None

    def as_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "ok": self.ok,
            "machines": [row.as_json() for row in self],
            "fastest": self.fastest.machine if self.fastest else None,
            "cheapest": self.cheapest.machine if self.cheapest else None,
            "refusal": None,
        }

    def __repr__(self) -> str:
        return printable("\n".join([aligned(self._cells()), "", *self._remarks()]))

    def _repr_html_(self) -> str:
        return table_html(self._cells(), self._remarks())

    def _cells(self) -> list[list[str]]:
        """Return the table's headings, and then its rows. A column in which no machine has a figure is left out."""
        rows = [_row_cells(row) for row in self]
        headings = [heading for heading in _HEADINGS if any(heading in row for row in rows)]
        return [headings, *([row.get(heading, "-") for heading in headings] for row in rows)]

    def _remarks(self) -> list[str]:
        """Return the lines below the table: the winners, why each refused machine is refused, and the plans' notes."""
        lines = []
        if self.fastest:
            cheapest = f" Cheapest: {self.cheapest.machine}." if self.cheapest else ""
            lines.append(f"Fastest: {self.fastest.machine}.{cheapest} Times and costs are estimates.")
        refused = [(row.machine, row.refusal) for row in self if row.refusal]
        for machine, refusal in refused:
            lines.append(f"{machine} is refused ({refusal.code}): {' '.join(refusal.message.split())}")
        if refused:
            lines.append("To see what would make a machine fit, plan for it alone.")

        machines_by_note: dict[str, list[str]] = {}
        planned = [(row.machine, row.plan) for row in self if row.plan]
        for machine, plan in planned:
            for note in dict.fromkeys(plan.notes):
                machines_by_note.setdefault(note, []).append(machine)
        for note, machines in machines_by_note.items():
            lines.append(note if len(machines) == len(planned) else f"{', '.join(machines)}: {note}")
        return lines


_HEADINGS = ("Machine", "Fits", "Layout", "Memory", "Step", "Tokens/s", "Time", "GPU-hours", "Cost", "Cost/1M tokens")


def _row_cells(row: MachineRow) -> dict[str, str]:
    """Return the cells that a machine has a figure for, by their headings."""
    cells = {"Machine": row.machine, "Fits": "yes" if row.fits else "no"}
    # A machine that lacks memory shows the need of the layout that came nearest to fitting.
    if nearest := row.plan or (row.refusal and row.refusal.plan):
        device = nearest.tightest
        cells["Memory"] = f"{format_bytes(device.needed_bytes)} of {format_bytes(device.capacity_bytes)}"
    plan = row.plan
    if plan is None:
        return cells
    cells["Layout"] = _layout(plan)
    cells["Step"] = format_seconds(plan.step_seconds)
    cells["Tokens/s"] = format_estimate(plan.tokens_per_second)
    if plan.total_seconds and plan.gpu_hours:
        cells["Time"] = format_seconds(plan.total_seconds)
        cells["GPU-hours"] = format_estimate(plan.gpu_hours)
    if plan.cost is not None:
        cells["Cost"] = format_cost(plan.cost)
    elif plan.cost_per_million_tokens is not None:
        cells["Cost/1M tokens"] = format_cost(plan.cost_per_million_tokens)
    return cells


def _layout(plan: MachinePlan) -> str:
    """Describe a layout in a few words, such as "ulysses, context 2, shard 8"."""
    layout = plan.layout
    sizes = {"context": layout.context, "stages": layout.pipeline, "expert": layout.expert}
    if layout.shard < layout.devices:
        sizes["shard"] = layout.shard
    parts = [plan.strategy, *(f"{name} {size}" for name, size in sizes.items() if size > 1)]
    if plan.offload != "none":
        parts.append(f"offload {plan.offload}")
    return ", ".join(parts)
