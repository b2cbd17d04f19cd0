"""Finding what a larger batch would gain.

The default batch size does not depend on the hardware, so that a recipe gives the same model everywhere. On many
devices that batch is too small to keep them busy: sequences have to be split, and the weights are gathered for few
tokens. The planner never changes the batch, since that changes the result, but it says what the change would gain.
"""

from launcher.data.batches import STEPS_PER_EPOCH
from launcher.errors import BadInput, Refusal
from launcher.parallel.plans import LargerBatch, Plan
from launcher.planning.constraints import Constraints
from launcher.planning.planner import Planner
from launcher.recipe.compose import amended
from launcher.utils.units import format_estimate

# A larger batch is worth mentioning if it multiplies the tokens per second by at least this much.
_WORTH_MENTIONING = 1.15


def larger_batches(planner: Planner, constraints: Constraints, plan: Plan) -> tuple[LargerBatch, ...]:
    """List the larger batch sizes that fit and are much faster than the plan's, if the recipe left the batch `auto`."""
    if constraints.recipe.train.batch_size != "auto" or len(plan.devices) == 1:
        return ()
    faster: list[LargerBatch] = []
    for size in reversed(_sizes_to_try(constraints)):
        recipe = amended(constraints.recipe, [f"train.batch_size={size}"])
        try:
            comparison = planner.compare(recipe, constraints.hardware)
        except (Refusal, BadInput):
            continue
        # A larger batch has no need to split its sequences further, so save the time of searching such layouts.
        comparison.layouts = [pair for pair in comparison.layouts if pair[1].context <= plan.layout.context]
        if not comparison.layouts:
            continue
        best = comparison.best
        if not best.fits:
            continue
        speed = comparison.constraints.tokens_per_step / best.seconds
        if speed < _WORTH_MENTIONING * plan.tokens_per_second:
            break  # Smaller sizes would gain less still.
        faster.insert(0, LargerBatch(size, speed, best.choice.strategy))
    return tuple(faster)


def _sizes_to_try(constraints: Constraints) -> list[int]:
    """List the first three sizes above the current one that give each device 1, 2, 4, 8, ... sequences.

    A size is left out if the data would then have fewer steps in an epoch than `train.batch_size=auto` aims for.
    """
    size = len(constraints.hardware.devices)
    while size <= constraints.batch_size:
        size *= 2
    sequences = constraints.workload.sequences
    return [size for size in (size, 2 * size, 4 * size) if sequences is None or sequences // size >= STEPS_PER_EPOCH]


def larger_batch_note(plan: Plan, faster: tuple[LargerBatch, ...]) -> str:
    """Say what the batch sizes in `faster` gain over the plan's."""
    first, *others = faster
    gains = [f"train.batch_size={first.batch_size} plans {format_estimate(first.tokens_per_second)}"]
    gains += [f"{batch.batch_size} plans {format_estimate(batch.tokens_per_second)}" for batch in others]
    now = f"The default of {plan.batch_size} sequences plans {format_estimate(plan.tokens_per_second)} tokens a second"
    return f"A larger batch would be faster, and changes the result. {now}; {', '.join(gains)}."
