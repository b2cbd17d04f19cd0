"""Estimating the time that a job spends loading its model, and saving its checkpoints and its result.

Each time is a number of bytes divided by an assumed rate. The devices wait meanwhile, so these times are paid for.
"""

import math

from launcher.model.spec import ModelSpec
from launcher.parallel.plans import Plan
from launcher.planning.constraints import Constraints
from launcher.planning.disk import checkpoint_bytes, result_bytes
from launcher.recipe.schema import AUTO_SAVE_SECONDS

# The assumed bytes per second at which one node reads from its storage, and writes to it.
READ_RATE = 1e9
WRITE_RATE = 1e9


def loading_seconds(plan: Plan, constraints: Constraints) -> float:
    """Estimate the seconds to read the weights. The nodes read at the same time, and each reads a byte only once."""
    spec = constraints.spec
    share = _share_read_by_a_node(plan, spec, constraints.hardware.per_node)
    # A reference model that the recipe names is loaded before the model that trains. Assume that both are of one size.
    models = 2 if constraints.recipe.objective.reference else 1
    return models * share * spec.published_bytes() / READ_RATE


def _share_read_by_a_node(plan: Plan, spec: ModelSpec, ranks_per_node: int) -> float:
    # An FSDP rank reads only its rows of each weight, unless the weight is quantized. ZeRO-3 reads whole weights.
    row_shards = plan.layout.shard if plan.engine == "fsdp" and not spec.quantization else 1
    return min(1, ranks_per_node / (row_shards * plan.layout.pipeline))


def saving_seconds(plan: Plan, constraints: Constraints) -> float:
    """Estimate the seconds to write every checkpoint and the result.

    All nodes write a checkpoint together, and rank 0 writes the result alone. If the number of steps is unknown, only
    the last step's checkpoint is counted.
    """
    if plan.is_forward_only:
        return 0
    checkpoint_seconds = checkpoint_bytes(plan, constraints.recipe) / constraints.hardware.nodes / WRITE_RATE
    result_seconds = result_bytes(plan, constraints.spec) / WRITE_RATE
    return _checkpoints_written(plan, constraints) * checkpoint_seconds + result_seconds


def _checkpoints_written(plan: Plan, constraints: Constraints) -> int:
    recipe = constraints.recipe
    steps = plan.steps or 1
    every = recipe.output.save_every
    steps_between = math.ceil(AUTO_SAVE_SECONDS / plan.step_seconds) if every == "auto" else every
    checkpoints = math.ceil(steps / steps_between)
    if recipe.keeps_best:
        # Assume that every evaluation finds a new best step, which is then saved. The last step is counted already.
        checkpoints += _evaluations(steps, constraints) - 1
    return min(steps, checkpoints)


def _evaluations(steps: int, constraints: Constraints) -> int:
    train = constraints.recipe.train
    if train.eval_every != "auto":
        return math.ceil(steps / train.eval_every)
    return math.ceil(steps * train.evals_per_epoch / (constraints.steps_per_epoch or steps))
