"""The disk space that a job needs for its download, its checkpoints and its result."""

import math
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from launcher.engines.optim.kinds import OPTIMIZERS
from launcher.hardware.devices import DTYPES
from launcher.hardware.host import free_bytes
from launcher.model.skeleton import embedding_names
from launcher.model.spec import ModelSpec
from launcher.model.teacher import Teacher
from launcher.parallel.plans import DiskUse, Plan
from launcher.recipe.schema import AUTO_SAVE_SECONDS, Recipe
from launcher.utils.places import runs_folder
from launcher.utils.units import counted, format_bytes

RESULT = "the result"
# A token's id as JSON, and its text.
_ROLLOUT_BYTES_PER_TOKEN = 12


def disk_uses(plan: Plan, recipe: Recipe, spec: ModelSpec) -> tuple[DiskUse, ...]:
    uses = []
    if not spec.source.has_weights_here():
        uses.append(DiskUse("the download", constants.HF_HUB_CACHE, spec.published_bytes()))
    if plan.is_forward_only:
        return tuple(uses)
    folder = str(runs_folder()) if recipe.output.dir == "auto" else recipe.output.dir
    copies = min(recipe.checkpoints_kept + 1, saves_left(plan, recipe, steps_done=0))
    uses.append(DiskUse(counted(copies, "checkpoint"), folder, copies * checkpoint_bytes(plan, recipe)))
    if plan.group_size and plan.steps:
        tokens = plan.steps * plan.batch_size * plan.group_size * plan.longest_row
        uses.append(DiskUse("the rollouts at full length", folder, tokens * _ROLLOUT_BYTES_PER_TOKEN))
    return *uses, DiskUse(RESULT, folder, result_bytes(plan, spec))


def teacher_disk_uses(plan: Plan, teacher: Teacher) -> Iterator[DiskUse]:
    """Yield what a distillation job adds: the teacher's download, and its states that are not stored yet."""
    assert plan.teacher
    if not teacher.spec.source.has_weights_here():
        yield DiskUse("the teacher's download", constants.HF_HUB_CACHE, teacher.spec.published_bytes())
    if plan.teacher.store_bytes:
        yield DiskUse("the teacher's states", plan.teacher.store, plan.teacher.store_bytes)


def disk_warnings(uses: tuple[DiskUse, ...]) -> Iterator[str]:
    for path in dict.fromkeys(use.path for use in uses):
        needed = sum(use.bytes for use in uses if use.path == path)
        free = free_bytes(Path(path))
        if free < needed:
            yield f"Warning: the job needs {format_bytes(needed)} in {path}, which has {format_bytes(free)} free."


def checkpoint_bytes(plan: Plan, recipe: Recipe) -> int:
    """Return a checkpoint's size in bytes: fp32 weights, the optimizer's moments, and any Kahan compensation."""
    tensors = len(OPTIMIZERS[recipe.optimizer.name].moments) + (2 if plan.precision == "bf16-pure" else 1)
    return 4 * plan.trainable_parameters * tensors


def result_bytes(plan: Plan, spec: ModelSpec) -> int:
    """Return the size in bytes of the model or the adapter that the run writes when it ends."""
    if not spec.adapter:
        # The parts of the vision and audio towers that do not train are copied from the base model's files.
        trained_in_towers = plan.images.tower_trainable_parameters if plan.images else 0
        copied = sum(spec.traits.towers.values()) - trained_in_towers
        copied_bytes = copied and copied * spec.stored_item_bytes
        return plan.trainable_parameters * DTYPES[plan.precision].itemsize + copied_bytes
    # A saved adapter also includes any frozen embedding table that was enlarged for new tokens, so count those tables.
    model = spec.meta_model()
    grown = [model.get_parameter(name) for name in embedding_names(model)] if spec.grown_vocabulary else []
    trained = set()
    if spec.trains_embeddings:
        trained = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    frozen_elements = sum(table.numel() for table in grown if table not in trained)
    return 4 * plan.trainable_parameters + frozen_elements * DTYPES[plan.precision].itemsize


def saves_left(plan: Plan, recipe: Recipe, steps_done: int) -> int:
    """Estimate how many more checkpoints the run will write."""
    if plan.steps is None:
        return recipe.checkpoints_kept + 1
    steps_left = plan.steps - steps_done
    if recipe.keeps_best:  # Assume the worst case, in which every step gives a new best model that has to be saved.
        return steps_left
    every = recipe.output.save_every
    saves = steps_left * plan.step_seconds / AUTO_SAVE_SECONDS if every == "auto" else steps_left / every
    return min(steps_left, math.ceil(saves))
