"""What becomes of a begun run's earlier scores when it is resumed with other metrics or another `train.best_by`."""

import logging
from dataclasses import replace

from launcher.errors import BadInput
from launcher.recipe.schema import Recipe
from launcher.recipe.scoring import Scoring
from launcher.runs.checkpoints.store import Checkpoint

log = logging.getLogger(__name__)


def check_best_by_is_given(before: Scoring, recipe: Recipe) -> None:
    """Raise `BadInput` if a run that picks its best step by a task metric is repeated without `train.best_by`."""
    if before.best_metric and not before.is_implied and "train.best_by" not in recipe.written:
        # Going on by the default would delete the best checkpoint, though the user may only have forgotten the key.
        raise BadInput(
            f"this run picks its best step by {before.best_metric}, and the command no longer says so. Give "
            "train.best_by as before, or add train.best_by=loss to go by the loss from now on."
        )


def with_comparable_scores(checkpoint: Checkpoint, recipe: Recipe, steps: int) -> Checkpoint:
    """Return the checkpoint to resume from, without the scores that the coming evaluations cannot be compared with.

    `steps` is the run's total number of steps. Raises `BadInput` if `train.best_by` could not pick a step soundly.
    """
    manifest = checkpoint.manifest
    before = manifest.scoring
    now = Scoring.of(recipe)
    metric = now.best_metric
    scores = manifest.scores

    check_best_by_is_given(before, recipe)
    if before.max_new_tokens != now.max_new_tokens:
        if metric and metric == before.best_metric and scores.get(metric):
            raise BadInput(
                f"this run has measured {metric} on replies of up to {before.max_new_tokens} tokens, so scores with "
                f"train.max_new_tokens={now.max_new_tokens} could not be compared with those. Add "
                f"train.max_new_tokens={before.max_new_tokens}, or add --restart to begin afresh."
            )
        scores = {}
    if metric and not scores.get(metric) and manifest.step == steps:
        raise BadInput(
            f"train.best_by={metric} has no score to go by: this run has taken its last step, and did not measure "
            f"{metric} that way. Score its checkpoints with `shardfit evaluate --step N --metric`, or add --restart."
        )

    if before.best_by != now.best_by and manifest.evaluations:
        is_new = metric and not scores.get(metric)
        candidates = "the steps from here on" if is_new else "the checkpoints that are left, and the steps to come"
        log.warning(
            "train.best_by was %s, and is now %s. It chooses among %s.", before.best_by, now.best_by, candidates
        )
    elif metric and scores.get(metric) and before.metrics.get(metric) != now.metrics[metric]:
        # This is no error, because a function that crashed has to be edited before the run can go on.
        log.warning(
            "the file of %s has changed. Earlier steps keep their scores. If it now scores otherwise, add --restart.",
            metric,
        )
    return replace(checkpoint, manifest=manifest.model_copy(update={"scores": scores}))
