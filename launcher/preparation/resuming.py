"""Finding the checkpoint that a job resumes from, and telling the user how resuming will affect the run."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from launcher.engines.optim.schedule import learning_rate
from launcher.errors import BadInput
from launcher.model.spec import ModelSpec
from launcher.parallel.plans import Plan
from launcher.preparation.inputs import Inputs
from launcher.preparation.rescoring import with_comparable_scores
from launcher.recipe.schema import Recipe
from launcher.runs.checkpoints.store import Checkpoint
from launcher.runs.folder import RunFolder
from launcher.runs.settings import check_same_settings

log = logging.getLogger(__name__)

_RESTART = "add --restart to begin afresh"


def find_checkpoint(inputs: Inputs) -> Checkpoint | None:
    """Return the checkpoint to resume from, or None, after checking that the job is compatible with it.

    The caller must hold the run folder's lock.
    """
    if inputs.run.record is None or inputs.run.restarts:
        return None
    assert inputs.data
    folder = inputs.run.folder
    recipe = inputs.model.recipe
    steps = inputs.data.steps
    checkpoint = folder.checkpoints.newest_whole(set_aside=True)
    if checkpoint is None:
        _check_can_start_again(folder, steps)
        return None
    manifest = checkpoint.manifest
    check_same_settings(
        checkpoint.path, manifest.settings, inputs.run.settings, recipe, f"Move that checkpoint away, or {_RESTART}."
    )
    if manifest.step > steps:
        raise BadInput(
            f"the run in {folder.path} is at step {manifest.step}, past the {steps} now asked for. Raise train.steps, "
            f"choose another output.dir, or {_RESTART}."
        )
    if manifest.data.tokens == inputs.data.corpus.digest:
        return with_comparable_scores(checkpoint, recipe, steps)
    if manifest.data.may_be_outdated and inputs.model.spec.source.has_tokenizer():
        log.warning(
            "an earlier release began this run, and gave the same data other tokens or targets, which have been "
            "mended since. It goes on from its weights with the right ones, so its losses may jump."
        )
        checkpoint = replace(checkpoint, manifest=manifest.model_copy(update={"evaluations": {}, "best": None}))
        return with_comparable_scores(checkpoint, recipe, steps)
    raise BadInput(
        f"the same data now gives other tokens than when {checkpoint.path} was saved: the tokenizer or its chat "
        f"template has changed. Use the earlier one, or {_RESTART}."
    )


def _check_can_start_again(folder: RunFolder, steps: int) -> None:
    """Check that a run with no usable checkpoint may start again from step 1.

    An unfinished run may always start again. A finished run may do so only to recreate its missing model/ folder, and
    only if `steps` equals the number of steps that it was trained for. Otherwise this raises `BadInput`.
    """
    record = folder.record()
    if record and record["finished"] and record["steps"] != steps:
        raise BadInput(
            f"the run in {folder.path} ended at step {record['steps']}, and has no checkpoint to go on to {steps} "
            f"from. Start a new run from its result, with model.name={folder.path} and another output.dir, or "
            f"{_RESTART}."
        )
    if record and record["finished"] and folder.model.is_dir():
        raise BadInput(
            f"the run in {folder.path} is finished, and has no checkpoint left to end otherwise from. Use the "
            f"train.best_by, train.patience, output.keep_best and output.prompts that it had, or {_RESTART}."
        )
    if folder.metrics.exists():
        log.warning("the run in %s has no whole checkpoint, so it starts again from its first step.", folder.path)


def resumption_notes(
    checkpoint: Checkpoint, recipe: Recipe, plan: Plan, spec: ModelSpec, model: nn.Module
) -> Iterator[str]:
    """Yield the lines that tell the user how the resumed run differs from one that was never stopped."""
    manifest = checkpoint.manifest
    steps = plan.steps or 0
    yield f"Resuming after step {manifest.step} of {steps}, from {checkpoint.path}."
    if manifest.steps != steps and manifest.step < steps:
        yield (
            f"The schedule now spans {steps} steps and not {manifest.steps}, so the learning rate goes from "
            f"{manifest.learning_rate:.3g} at step {manifest.step} to "
            f"{learning_rate(recipe, manifest.step + 1, steps):.3g} at the next."
        )
    if manifest.precision != plan.precision:
        yield f"It was trained in {manifest.precision} and goes on in {plan.precision}, so its rounding changes."
    if manifest.choice == plan.choice:
        return
    before = manifest.choice
    inexact = []
    if recipe.optimizer.name == "adamw8bit":
        inexact.append("the 8-bit optimizer state is rounded again")
    if any(site.dropout for site in spec.traits.attention.values()) or _has_dropout(model):
        inexact.append("dropout draws other masks")
    result = f"is not that of an unbroken run: {' and '.join(inexact)}" if inexact else "is the same up to rounding"
    yield f"The layout has changed from strategy={before.strategy} on {before.layout.devices}. The result {result}."


def _has_dropout(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Dropout) and module.p > 0 for module in model.modules())
