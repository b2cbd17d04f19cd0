"""The one rule by which steps, and the runs of a sweep, are put in order from best to worst."""

from collections.abc import Collection, Mapping

# A task metric's mean at each step that measured it. The mean is None if the metric applied to no reply.
StepScores = Mapping[int, float | None]


def sort_key(loss: float, score: float | None = None) -> tuple[float, float]:
    """Return a key that sorts the best first: by the highest task metric `score`, if any, and then by the lowest loss.

    A metric that counts right answers often ties, for example at 0 early in a run. The loss still shows progress then.
    """
    # Round, so that means which differ only as 0.1 + 0.2 and 0.3 do are a tie.
    return -float(f"{score or 0:.12g}"), loss


def best_step(
    losses: Mapping[int, float], scores: StepScores | None = None, among: Collection[int] | None = None
) -> int | None:
    """Return the best evaluated step, or None if there is no candidate. The earliest of equal steps wins.

    `losses` holds the evaluation loss by step. With `scores`, a task metric decides, and only the steps that have a
    score are candidates. `among` limits the candidates further.
    """
    keys = {
        step: sort_key(loss, None if scores is None else scores[step])
        for step, loss in sorted(losses.items())
        if (scores is None or scores.get(step) is not None) and (among is None or step in among)
    }
    return min(keys, key=keys.__getitem__, default=None)
