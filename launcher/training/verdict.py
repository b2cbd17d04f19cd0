"""Checking that training has not made the model far worse, before the final model is written."""

import math
from collections.abc import Iterable

import torch.distributed as dist

from launcher.errors import RunFailed
from launcher.parallel.collectives import from_first_rank
from launcher.reporting.run_files import read_lines
from launcher.training.batch_source import EpochBatches
from launcher.training.history import History
from launcher.training.job import Job
from launcher.training.rollout_batches import RolloutBatches
from launcher.training.trainer import Trainer

ADVICE = "No model was written, and the checkpoints are kept. Lower optimizer.lr, or export an earlier --step."


def check_result(
    job: Job, trainer: Trainer, batches: EpochBatches | RolloutBatches, history: History, step: int, is_loaded: bool
) -> None:
    """Raise `RunFailed` if the trained model has a far higher loss than the model had at the start of the run.

    `step` is the step whose weights are checked. One batch's loss can be high by chance, so the error is raised only if
    two losses are both too high. `is_loaded` says whether those weights are still on the devices. If they are, the two
    losses are measured now, on the run's first and last batches.

    Otherwise `step` is an earlier step, chosen because it was the best by `train.best_by`. The two losses are then its
    evaluation loss and the recorded training loss of `step + 1`, whose forward pass used the weights of `step`.

    GRPO's loss is near 0 whatever the model is like. So the cross-entropy of the sampled replies takes its place.
    KTO's loss cannot pass its weights, so the cross-entropy of the desirable replies does.
    """
    if isinstance(batches, RolloutBatches):
        if is_loaded:  # An earlier step was chosen by its held-out score, which says more than this check.
            trainer.engine.setup.activity.beat("checking the result")
            with trainer.running():
                check_not_ruined(
                    step, history.first_loss, batches.cross_entropies(step), "cross-entropy on its replies"
                )
        return
    if is_loaded and batches.sequences.mismatched is not None:
        trainer.engine.setup.activity.beat("checking the result")
        with trainer.running():
            _check_desirable_replies(trainer, batches, step)
        return
    if is_loaded:
        trainer.engine.setup.activity.beat("checking the result")
        losses = (trainer.mean_loss(batches.sequences, batch) for batch in batches.first_and_last(step))
        with trainer.running():
            check_not_ruined(step, history.first_loss, losses)
        return
    lines = from_first_rank(read_lines(job.folder.path) if dist.get_rank() == 0 else None)
    next_losses = [line.loss for line in lines if line.step == step + 1]
    check_not_ruined(step, history.first_loss, [history.losses[step], *next_losses])


def _check_desirable_replies(trainer: Trainer, batches: EpochBatches, step: int) -> None:
    """Compare the model with KTO's reference, on the desirable replies of the run's first and last batches."""
    sequences = batches.sequences
    assert sequences.reference is not None
    scores: dict[int, float] = {}
    for batch in batches.first_and_last(step):
        scores |= trainer.reply_log_probs(sequences, batch)
    is_desirable = sequences.corpus.ratings["desirable"]
    rows = [row for row in scores if is_desirable[row] and math.isfinite(sequences.reference[row])]
    if targets := int(sequences.corpus.targets[rows].sum()):
        before = -float(sequences.reference[rows].sum()) / targets
        now = -sum(scores[row] for row in rows) / targets
        check_not_ruined(step, before, [now], "cross-entropy on desirable replies")


def check_not_ruined(step: int, first_loss: float | None, losses: Iterable[float], noun: str = "loss") -> None:
    """Raise `RunFailed` if all the given losses are far above the loss of the run's first step.

    `losses` is consumed lazily, and only up to the first acceptable value.
    """
    measured = []
    for loss in losses:
        if first_loss is None or not _is_far_worse(loss, first_loss):
            return
        measured.append(loss)
    if measured:
        raise RunFailed(
            f"the model of step {step} is far worse than it began: its {noun} went from {first_loss:.4g} to "
            f"{min(measured):.4g}.\n  {ADVICE}"
        )


def _is_far_worse(loss: float, first_loss: float) -> bool:
    return not math.isfinite(loss) or loss > max(2 * first_loss, first_loss + 1)
