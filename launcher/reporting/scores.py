"""The table that `shardfit evaluate` prints, made from what `--json` prints."""

import os
from typing import Any

from launcher.reporting.tables import aligned
from launcher.utils.units import counted

_MEASURES = {
    "loss": ("Loss", ".4f"),
    "kl": ("KL from the teacher", ".4f"),
    "perplexity": ("Perplexity", ",.2f"),
    "token_accuracy": ("Token accuracy", ".1%"),
    "reward_accuracy": ("Reward accuracy", ".1%"),
    "reward_margin": ("Reward margin", ".4f"),
    "desirable_reward": ("Reward of desirable replies", ".4f"),
    "undesirable_reward": ("Reward of undesirable replies", ".4f"),
}
_VERDICTS = {"better": "beats", "worse": "is worse than", "unclear": "cannot be told from"}

# One model's results, as `--json` prints them.
Result = dict[str, Any]


def describe_scores(scores: dict[str, Any]) -> str:
    """Return a table with a column for each model, and then a sentence for each comparison."""
    if "models" in scores:
        results = scores["models"]
        titles = [_name(result) for result in results]
        sentences = [
            sentence
            for result, title in zip(results[1:], titles[1:], strict=True)
            for sentence in _comparisons(result, title, titles[0])
        ]
        if any("loss" in result and "loss" not in result["differences"] for result in results[1:]):
            sentences.append("Losses on other tokens, or against other references, cannot be compared.")
    else:
        results = [_base_of(scores), scores] if scores["differences"] else [scores]
        titles = ["Base", f"Step {scores['step']}" if scores.get("step") else "Model"][-len(results) :]
        sentences = _comparisons(scores, "the run" if scores.get("step") else "the model", "its base")
    if not sentences:
        sentences.append(f"On {counted(results[0].get('replies') or results[0]['examples'], 'example')}.")
    for result, title in zip(results, titles, strict=True):
        if result.get("replies_cut"):
            count = f"{result['replies_cut']:,} of {results[-1]['replies']:,}"
            sentences.append(f"{title}: {count} replies reached --max-new-tokens.")
    return "\n".join([aligned([["", *titles], *_rows(results)]), *sentences])


def _name(result: Result) -> str:
    place: str = result["run"]
    return min(place, os.path.relpath(place), key=len) if os.path.isabs(place) else place  # noqa: PTH117


def _base_of(result: Result) -> Result:
    base = {key.removeprefix("base_"): value for key, value in result.items() if key.startswith("base_")}
    return base | {"sources": {name: {"loss": one["base_loss"]} for name, one in result.get("sources", {}).items()}}


def _rows(results: list[Result]) -> list[list[str]]:
    rows = []
    for name in results[-1]["metrics"]:
        rows.append([name, *(_with_interval(one["metrics"][name], one["intervals"][name]) for one in results)])
    for key, (title, form) in _MEASURES.items():
        if any(key in result for result in results):
            rows.append([title, *(format(result[key], form) if key in result else "-" for result in results)])
    for name in results[-1].get("sources", {}):
        losses = (result["sources"].get(name, {}).get("loss") for result in results)
        rows.append([f"Loss on {name}", *("-" if loss is None else f"{loss:.4f}" for loss in losses)])
    return rows


def _with_interval(mean: float | None, interval: list[float] | None, form: str = ".3f") -> str:
    if mean is None:
        return "-"
    return f"{mean:{form}} ({interval[0]:{form}} to {interval[1]:{form}})" if interval else f"{mean:{form}}"


def _comparisons(result: Result, subject: str, baseline: str) -> list[str]:
    """Say how a model compares with its baseline by each task metric, or by the loss if there are no task metrics."""
    sentences = []
    for name, difference in result["differences"].items():
        verdict = f"{subject} {_VERDICTS[difference['verdict']]} {baseline}"
        if name != "loss":
            change = _with_interval(difference["mean"], difference["interval"], "+.3f")
            sentences.append(f"By {name}, {verdict} on {counted(difference['count'], 'example')}: {change}.")
        elif not result["metrics"]:
            size = f"{counted(result['examples'], 'example')}, with {counted(result['targets'], 'target token')}"
            sentences.append(f"By its loss, {verdict} on {size}.")
    return sentences
