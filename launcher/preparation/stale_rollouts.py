"""What becomes of a GRPO run whose reward function or length has changed since its last job.

Neither makes it another run, because a function that crashed has to be edited before its run can go on.
"""

import logging

from launcher.errors import BadInput
from launcher.preparation.stored_run import StoredRun
from launcher.recipe.schema import Recipe
from launcher.recipe.scoring import Scoring
from launcher.runs.record import scoring_of
from launcher.utils.units import counted

log = logging.getLogger(__name__)


def check_has_the_same_reward(run: StoredRun, recipe: Recipe) -> None:
    """Refuse to pass off a finished run as the result of another reward function with the same name."""
    if _has_another_reward(run, recipe):
        raise BadInput(
            f"the run in {run.folder.path} was finished with other code for objective.reward. Choose another "
            "output.dir, or add --restart to train it again."
        )


def reject_stale_rollouts(run: StoredRun, recipe: Recipe, steps: int, steps_done: int) -> None:
    """Move aside the replies that the last job sampled after its last checkpoint, if they no longer suit this job.

    Their rewards are stale if the reward has changed. With another number of `steps`, the learning rates differ. The
    replies after the next step then come from weights that this job will not reach.
    """
    if not run.record or run.restarts:
        return
    earlier_steps = run.record.get("steps") or 0
    if _has_another_reward(run, recipe):
        log.warning("the code of objective.reward has changed. To apply it from the first step, add --restart.")
        first_stale = steps_done + 1
    elif earlier_steps != steps:
        first_stale = steps_done + 2
    else:
        return
    rollouts = run.folder.rollouts
    moved = [rollouts.reject(step) for step in range(first_stale, earlier_steps + 1) if rollouts.has(step)]
    if moved:
        log.info("%s will be sampled again. The first one's file is now %s.", counted(len(moved), "step"), moved[0])


def _has_another_reward(run: StoredRun, recipe: Recipe) -> bool:
    before = scoring_of(run.record or {}).reward
    return before is not None and before != Scoring.of(recipe).reward
