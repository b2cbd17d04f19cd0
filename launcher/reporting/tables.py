"""The tables that `shardfit runs` and `shardfit evaluate` print."""

import os
from typing import Any

from launcher.errors import printable
from launcher.utils.units import counted, format_seconds

_MEASURES = {
    "loss": ("Loss", ".4f"),
    "perplexity": ("Perplexity", ",.2f"),
    "token_accuracy": ("Token accuracy", ".1%"),
    "reward_accuracy": ("Reward accuracy", ".1%"),
    "reward_margin": ("Reward margin", ".4f"),
}


def describe_runs(runs: list[dict[str, Any]]) -> str:
    rows = [["Run", "State", "Step", "Loss", "Eval loss", "Left", "SLURM job", "Folder", "Why"]]
    for run in runs:
        losses = ["-" if run[key] is None else f"{run[key]:.4f}" for key in ("loss", "eval_loss")]
        left = format_seconds(run["seconds_left"]) if run["seconds_left"] else "-"
        step = f"{run['step']}/{run['steps'] or '?'}"
        folder = min(run["run"], os.path.relpath(run["run"]), key=len)
        rows.append([run["name"], run["state"], step, *losses, left, run["job"] or "-", folder, run["reason"] or ""])
    return aligned(rows)


def describe_scores(scores: dict[str, Any]) -> str:
    rows = [["", "Base", f"Step {scores['step']}"]]
    for key, (title, form) in _MEASURES.items():
        if key in scores:
            rows.append([title, format(scores[f"base_{key}"], form), format(scores[key], form)])
    for name, source in scores["sources"].items():
        rows.append([f"Loss on {name}", f"{source['base_loss']:.4f}", f"{source['loss']:.4f}"])
    verdict = "beats" if scores["loss"] < scores["base_loss"] else "does not beat"
    size = f"{counted(scores['examples'], 'example')}, with {counted(scores['targets'], 'target token')}"
    return f"{aligned(rows)}\nBy its loss, the run {verdict} its base on {size}."


def aligned(rows: list[list[str]]) -> str:
    """Format rows of cells as a text table, with each column as wide as its widest cell."""
    rows = [[printable(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
