"""Whether a run has ruined its model. One batch's loss can be high by chance, so two measurements have to agree."""

import math
from collections.abc import Iterable

from launcher.errors import RunFailed

ADVICE = "No model was written, and the checkpoints are kept. Lower optimizer.lr, or export an earlier --step."


def _is_far_worse(loss: float, first_loss: float) -> bool:
    return not math.isfinite(loss) or loss > max(2 * first_loss, first_loss + 1)


def check_not_ruined(step: int, first_loss: float | None, losses: Iterable[float]) -> None:
    """Raise an error if every one of a step's `losses` is far above the run's first. They may be measured lazily."""
    measured = []
    for loss in losses:
        if first_loss is None or not _is_far_worse(loss, first_loss):
            return
        measured.append(loss)
    if measured:
        raise RunFailed(
            f"the model of step {step} is far worse than it began: its loss went from {first_loss:.4g} to "
            f"{min(measured):.4g}.\n  {ADVICE}"
        )
