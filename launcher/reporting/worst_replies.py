"""Choosing a run's worst replies for the report."""

import json
from dataclasses import dataclass
from typing import Any

from launcher.reporting.run_files import RunFiles, ScoredReply, read_replies

_MOST_REPLIES = 10
_MOST_CHARACTERS = 1500


@dataclass(frozen=True)
class ShownReply:
    """A reply, with its texts shortened for the page. `before` is the base model's reply to the same prompt."""

    place: str
    prompt: str
    expected: str | None
    reply: str
    before: str | None
    is_cut: bool
    score: float


@dataclass(frozen=True)
class WorstReplies:
    """The replies of one step that score lowest by `metric`, out of `scored` replies that have a score."""

    metric: str
    step: int
    scored: int
    replies: list[ShownReply]


def worst_replies(run: RunFiles) -> WorstReplies | None:
    """Return the worst replies of a run's result, or of its newest evaluation if it has no result yet.

    They are chosen by the metric that `train.best_by` names, or else by the run's first metric. Return None if the run
    has no scored replies.
    """
    scoring = run.record.scoring
    metric = scoring.best_metric or next(iter(scoring.metrics), None)
    evaluated = [int(line.step) for line in run.lines if line.eval_loss is not None]
    if not metric or not evaluated:
        return None
    step = run.record.result_step if run.record.result_step in evaluated else evaluated[-1]
    replies = read_replies(run.path, step)
    scored = [(score, reply) for reply in replies if (score := reply.scores.get(metric)) is not None]
    if not scored:
        return None
    # Leave out the replies that score highest, since they are not among the worst. If all replies score the same, they
    # are all right if that score is 1, and may all be wrong otherwise.
    scores = {score for score, _ in scored}
    left_out = max(scores) if len(scores) > 1 else 1
    worst = sorted((entry for entry in scored if entry[0] != left_out), key=lambda entry: entry[0])[:_MOST_REPLIES]
    before = {reply.place: reply.reply for reply in read_replies(run.path, 0)}
    shown = [_shown(reply, score, before.get(reply.place)) for score, reply in worst]
    return WorstReplies(metric, step, len(scored), shown)


def _shown(reply: ScoredReply, score: float, before: str | None) -> ShownReply:
    prompt = reply.prompt if isinstance(reply.prompt, str) else "\n".join(map(_turn, reply.prompt))
    return ShownReply(
        place=reply.place.rpartition("/")[2],
        prompt=_shortened(prompt),
        expected=reply.expected and _shortened(reply.expected),
        reply=_shortened(reply.reply),
        before=before and _shortened(before),
        is_cut=reply.is_cut,
        score=score,
    )


def _turn(message: dict[str, Any]) -> str:
    calls = json.dumps(message["tool_calls"], ensure_ascii=False) if message.get("tool_calls") else ""
    return f"{message.get('role')}: {message.get('content') or ''}{calls}"


def _shortened(text: str) -> str:
    """Cut the middle out of a long text. A prompt's question and a reply's final answer are usually at the end."""
    half = _MOST_CHARACTERS // 2
    if len(text) <= _MOST_CHARACTERS:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
