"""Ranking the runs of a sweep by the figure that `train.best_by` names, and finding the winner.

Only finished runs are ranked, each at the step that is its result. Two runs are ranked together only if they are in the
same folder and their figures measure the same thing. So one folder may hold several rankings, each with a winner.
"""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.recipe.scoring import Scoring
from launcher.reporting.run_files import StepLine, read_replies
from launcher.reporting.standings import Lead, Standing
from launcher.runs.best_step import best_step, sort_key
from launcher.runs.record import scoring_of

# Settings that change the tokens of the held-out data. They stand in for a digest of those tokens if run.json has none.
_TOKENIZING_KEYS = (
    "model.name",
    "model.special_tokens",
    "data.chat_template",
    "data.template_args",
    "data.system_prompt",
    "data.train_on",
    "data.max_length",
    "data.image_tokens",
)


@dataclass(frozen=True)
class Entrant:
    """One run. `record` is the content of its run.json, and `lines` that of its metrics.jsonl."""

    path: Path
    name: str
    record: dict[str, Any]
    lines: list[StepLine]
    is_done: bool

    @cached_property
    def scoring(self) -> Scoring:
        return scoring_of(self.record)

    @property
    def is_swept(self) -> bool:
        return bool(self.record.get("variant"))

    @cached_property
    def evaluations(self) -> dict[int, StepLine]:
        return {int(line.step): line for line in self.lines if line.eval_loss is not None}

    @property
    def best_step(self) -> int | None:
        metric = self.scoring.best_metric
        losses = {step: line.eval_loss or 0 for step, line in self.evaluations.items()}
        scores = {step: line.eval_figures.get(metric) for step, line in self.evaluations.items()} if metric else None
        return best_step(losses, scores)

    @property
    def result_step(self) -> int | None:
        """The step whose weights are in the run's model/ folder, or None if the run has not finished."""
        return self.record.get("result_step") if self.is_done else None

    @property
    def judged(self) -> StepLine | None:
        """The evaluation of the run's result. For an unfinished run, this is its newest evaluation."""
        return self.evaluations.get(self.result_step or max(self.evaluations, default=0))

    @property
    def score(self) -> float | None:
        """The figure that `train.best_by` names, at the evaluation `judged`."""
        return self.judged.eval_figures.get(self.scoring.best_by) if self.judged else None

    def terms_of_the_loss(self) -> dict[str, Any]:
        """Return what must be equal for two runs' evaluation losses to be comparable, under names for messages."""
        settings = self.record.get("settings", {})
        objective = {key: value for key, value in settings.items() if key.startswith("objective.")}
        if "objective.reference" in objective and not objective["objective.reference"]:
            # By default, DPO's loss is measured against the model that the run began with.
            objective["objective.reference"] = [settings.get("model.name"), settings.get("model.adapter")]
        tokens = self.record.get("held_out", {}).get("tokens") or [settings.get(key) for key in _TOKENIZING_KEYS]
        return {"held-out data": self._held_out_examples(), "objective": objective, "tokenization": tokens}

    def terms(self) -> dict[str, Any]:
        """Return what must be equal for two runs' values of `score` to be comparable, under names for messages."""
        scoring = self.scoring
        if not scoring.best_metric:
            return {"train.best_by": scoring.best_by} | self.terms_of_the_loss()
        return {
            "train.best_by": scoring.best_by,
            "held-out data": self._held_out_examples(),
            "metric's code": scoring.metrics.get(scoring.best_metric),
            "train.max_new_tokens": scoring.max_new_tokens,
        }

    def _held_out_examples(self) -> Any:
        settings = self.record.get("settings", {})
        if digest := self.record.get("held_out", {}).get("examples") or settings.get("evaluation content"):
            return digest
        seed = settings.get("train.seed") if settings.get("data.hold_out") == "by_seed" else None
        return [settings.get("data content"), settings.get("data.eval_fraction"), seed]


def standings(runs: list[Entrant]) -> dict[Path, Standing]:
    """Return each run's standing, by its folder, in the order in which to list the runs.

    The runs of a sweep come together, the best first, where the last of them is in `runs`. Other runs keep their order.
    """
    by_parent = defaultdict(list)
    for run in runs:
        by_parent[run.path.parent].append(run)
    sweeps = {parent: _sweep_standings(siblings) for parent, siblings in by_parent.items()}
    last_of_sweep = {run.path.parent: run for run in runs if run.path in sweeps[run.path.parent]}
    ordered: dict[Path, Standing] = {}
    for run in runs:
        sweep = sweeps[run.path.parent]
        if run.path not in sweep:
            ordered[run.path] = _standing(run)
        elif run is last_of_sweep[run.path.parent]:
            ordered |= sweep
    return ordered


def _standing(run: Entrant, **ranking: Any) -> Standing:
    figures = run.judged.eval_figures if run.judged else {}
    return Standing(
        best_by=run.scoring.best_by,
        result_step=run.result_step,
        score=run.score,
        metrics={name: figures.get(name) for name in run.scoring.metrics},
        **ranking,
    )


def _sweep_standings(siblings: list[Entrant]) -> dict[Path, Standing]:
    """Rank the runs in one folder. The result has the ranked runs, best first, and then the sweep's other runs."""
    finished = [run for run in siblings if run.is_done and run.score is not None]
    unfinished = [run for run in siblings if run.is_swept and not run.is_done]
    groups = defaultdict(list)
    for run in finished:
        groups[json.dumps(run.terms(), sort_keys=True)].append(run)

    found: dict[Path, Standing] = {}
    swept = [run for run in finished if run.is_swept]
    for group in groups.values():
        is_only_finisher = group == swept and bool(unfinished)
        if len(group) > 1 or is_only_finisher:
            found |= _ranked(group, len(unfinished) if any(run.is_swept for run in group) else 0)
    for run in swept:
        if run.path not in found and len(swept) > 1:
            found[run.path] = _standing(run, why_unranked=_difference(run, swept))
    return found | {run.path: _standing(run) for run in unfinished} if found else {}


def _ranked(group: list[Entrant], unfinished: int) -> dict[Path, Standing]:
    """Rank runs whose scores are comparable. Runs that are equal share a rank."""
    metric = group[0].scoring.best_metric
    losses_compare = all(run.terms_of_the_loss() == group[0].terms_of_the_loss() for run in group)

    def key(run: Entrant) -> tuple[float, float]:
        loss = run.judged.eval_loss if run.judged and losses_compare else None
        return sort_key(loss or 0, run.score if metric else None)

    ordered = sorted(group, key=lambda run: (key(run), run.name))
    keys = list(map(key, ordered))
    found = {}
    for run, own_key in zip(ordered, keys, strict=True):
        lead = _lead(run, ordered[1], metric) if run is ordered[0] and metric and len(ordered) > 1 else None
        rank = keys.index(own_key) + 1
        found[run.path] = _standing(run, rank=rank, ranked=len(group), unfinished=unfinished, lead=lead)
    return found


def _difference(run: Entrant, swept: list[Entrant]) -> str:
    """Say why a run cannot be compared with the run of its sweep that is most like it."""
    terms = run.terms()

    def differing(other: Entrant) -> list[str]:
        other_terms = other.terms()
        return [name for name, value in terms.items() if other_terms.get(name) != value]

    fewest = min((differing(other) for other in swept if other is not run), key=len)
    return f"its {fewest[0]} differs from the other runs'"


def _lead(winner: Entrant, second: Entrant, metric: str) -> Lead | None:
    """Compare two runs' results question by question. Return None if their replies are not at hand."""
    from launcher.results.judging.scores import Scores, compare  # Slow to import, and few listings need it.

    with suppress(BadInput):
        ours, theirs = (read_replies(run.path, run.result_step or 0) for run in (winner, second))
        if ours and [reply.prompt for reply in ours] == [reply.prompt for reply in theirs]:
            scores = [Scores({metric: [reply.scores.get(metric) for reply in replies]}) for replies in (ours, theirs)]
            difference = compare(*scores)[metric]
            if difference.mean is not None:
                return Lead(second.name, difference.mean, difference.interval, difference.verdict == "better")
    return None
