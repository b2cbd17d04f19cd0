"""The tables that `shardfit runs` and `shardfit evaluate` print."""

import os
from typing import Any

from launcher.errors import printable
from launcher.reporting.standings import winner_lines
from launcher.utils.units import format_seconds


def describe_runs(runs: list[dict[str, Any]]) -> str:
    has_ranks = any(run["rank"] for run in runs)
    has_scores = has_ranks or any(run["best_by"] != "loss" for run in runs)
    rows = []
    for run in runs:
        row = {"Run": run["name"], "State": run["state"]}
        if has_ranks:
            row["Rank"] = "1 winner" if run["is_winner"] else str(run["rank"] or "-")
        if has_scores:
            row["Judged by"] = _judged_by(run)
        row |= {
            "Step": f"{run['step']}/{run['steps'] or '?'}",
            "Loss": "-" if run["loss"] is None else f"{run['loss']:.4f}",
            "Eval loss": "-" if run["eval_loss"] is None else f"{run['eval_loss']:.4f}",
            "Left": format_seconds(run["seconds_left"]) if run["seconds_left"] else "-",
            "SLURM job": run["job"] or "-",
            "Folder": min(run["run"], os.path.relpath(run["run"]), key=len),
            "Why": run["reason"] or (f"not ranked: {run['why_unranked']}" if run["why_unranked"] else ""),
        }
        rows.append(row)
    table = aligned([list(rows[0]), *(list(row.values()) for row in rows)])
    return "\n".join([table, *map(printable, winner_lines(runs))])


def _judged_by(run: dict[str, Any]) -> str:
    if run["score"] is None:
        return "-"
    when = f"at step {run['result_step']}" if run["result_step"] else "so far"
    return f"{run['best_by']} {run['score']:.4f} {when}"


def aligned(rows: list[list[str]]) -> str:
    """Format rows of cells as a text table, with each column as wide as its widest cell."""
    rows = [[printable(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
