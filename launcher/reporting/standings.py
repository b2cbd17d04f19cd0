"""A run's standing in its sweep, and the sentences in which `shardfit runs` and the report name a winner."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from launcher.utils.units import counted


@dataclass(frozen=True)
class Lead:
    """How much higher a winner scores than the run named `over`, on the same questions."""

    over: str
    mean: float
    # The 95% confidence interval of `mean`, or None if there are too few questions to give one.
    interval: tuple[float, float] | None
    # Whether the whole interval is above 0.
    is_clear: bool


@dataclass(frozen=True)
class Standing:
    # "loss", or the name of a task metric.
    best_by: str = "loss"
    result_step: int | None = None
    # The figure that `best_by` names, and every task metric. They are those of `result_step`, or of the newest
    # evaluation if the run has not finished.
    score: float | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    # The run's place, from 1, among `ranked` comparable runs. `unfinished` more runs of its sweep have no result yet.
    rank: int | None = None
    ranked: int = 0
    unfinished: int = 0
    lead: Lead | None = None
    # Why a finished run of a sweep has no rank.
    why_unranked: str | None = None

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"is_winner": self.rank == 1}


def winner_lines(runs: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return a line for each winner. Each of `runs` has a run's `name`, and the fields of `Standing.as_json`."""
    lines = []
    for run in runs:
        if not run["is_winner"]:
            continue
        measure = "evaluation loss" if run["best_by"] == "loss" else run["best_by"]
        title = "Winner so far" if run["unfinished"] else "Winner"
        line = f"{title} of {counted(run['ranked'], 'run')} by {measure}: {run['name']}"
        line += f", with {run['score']:.4f} at step {run['result_step']}."
        if run["lead"]:
            line += f" {_describe_lead(Lead(**run['lead']))}"
        if run["unfinished"]:
            line += f" That leaves out {counted(run['unfinished'], 'unfinished run')}."
        lines.append(line)
    return lines


def _describe_lead(lead: Lead) -> str:
    if abs(lead.mean) < 1e-12:
        return f"It scores the same as {lead.over}."
    interval = " (95% interval {:.4f} to {:.4f})".format(*lead.interval) if lead.interval else ""
    doubt = "" if lead.is_clear else ", which may be chance"
    return f"It leads {lead.over} by {lead.mean:.4f}{interval}{doubt}."
