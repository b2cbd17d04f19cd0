"""The disk that a job needs, and where."""

import math
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from launcher.engines.optim.kinds import OPTIMIZERS
from launcher.hardware.devices import DTYPES
from launcher.hardware.host import free_bytes
from launcher.model.skeleton import embedding_names
from launcher.model.spec import ModelSpec
from launcher.parallel.plans import DiskUse, Plan
from launcher.recipe.schema import AUTO_SAVE_SECONDS, Recipe
from launcher.utils.places import runs_folder
from launcher.utils.units import counted, format_bytes

RESULT = "the result"


def disk_uses(plan: Plan, recipe: Recipe, spec: ModelSpec) -> tuple[DiskUse, ...]:
    uses = []
    if not spec.source.has_weights_here():
        uses.append(DiskUse("the download", constants.HF_HUB_CACHE, spec.published_bytes()))
    folder = str(runs_folder()) if recipe.output.dir == "auto" else recipe.output.dir
    copies = min(recipe.checkpoints_kept + 1, saves_left(plan, recipe, 0))
    uses.append(DiskUse(counted(copies, "checkpoint"), folder, copies * checkpoint_bytes(plan, recipe)))
    return *uses, DiskUse(RESULT, folder, _result_bytes(plan, spec))


def disk_warnings(uses: tuple[DiskUse, ...]) -> Iterator[str]:
    for path in dict.fromkeys(use.path for use in uses):
        needed, free = sum(use.bytes for use in uses if use.path == path), free_bytes(Path(path))
        if free < needed:
            yield f"Warning: the job needs {format_bytes(needed)} in {path}, which has {format_bytes(free)} free."


def checkpoint_bytes(plan: Plan, recipe: Recipe) -> int:
    tensors = len(OPTIMIZERS[recipe.optimizer.name].moments) + (2 if plan.precision == "bf16-pure" else 1)
    return 4 * plan.trainable_parameters * tensors


def _result_bytes(plan: Plan, spec: ModelSpec) -> int:
    if not spec.adapter:
        return plan.trainable_parameters * DTYPES[plan.precision].itemsize + spec.tower_bytes()
    # An adapter also holds the embeddings that grew and were not trained.
    model = spec.meta_model()
    ends = (model.get_input_embeddings().weight, model.get_output_embeddings().weight) if spec.trains_embeddings else ()
    grown = map(model.get_parameter, embedding_names(model) if spec.grown_vocabulary else [])
    frozen = sum(table.numel() for table in grown if not any(table is end for end in ends))
    return 4 * plan.trainable_parameters + frozen * DTYPES[plan.precision].itemsize


def saves_left(plan: Plan, recipe: Recipe, steps_done: int) -> int:
    every = recipe.output.save_every
    if plan.steps is None:
        return recipe.checkpoints_kept + 1
    left = plan.steps - steps_done
    if recipe.keeps_best:  # Any evaluation may bring a save.
        return left
    return min(left, math.ceil(left * plan.step_seconds / AUTO_SAVE_SECONDS if every == "auto" else left / every))
