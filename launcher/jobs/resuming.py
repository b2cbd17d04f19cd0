"""Whether a run goes on from a checkpoint, and what then differs from a run that was never stopped."""

import logging
from collections.abc import Iterator
from typing import Any

from torch import nn

from launcher.errors import BadInput
from launcher.model.spec import ModelSpec
from launcher.optim.schedule import learning_rate
from launcher.plans import Plan
from launcher.recipe.schema import Recipe
from launcher.request import Request
from launcher.runs.checkpoints.store import Checkpoint
from launcher.runs.folder import RunFolder, check_same_settings

log = logging.getLogger(__name__)

_RESTART = "add --restart to begin afresh"


def wants_restart(request: Request, folder: RunFolder) -> bool:
    """Say whether to begin afresh. A job with --restart in its script does once, and not each time it is requeued."""
    attempt, record = request.attempt, folder.record()
    return request.restart and not (attempt.is_repeat and record and record.get("job") == attempt.job)


def find_checkpoint(folder: RunFolder, settings: dict[str, Any], steps: int, tokens: str) -> Checkpoint | None:
    """Find the checkpoint to resume, under the folder's lock. `tokens` is the digest of the tokenized data."""
    checkpoint = folder.checkpoints.newest_whole(set_aside=True)
    if checkpoint is None:
        record = folder.record()
        if record and record["finished"] and record["steps"] != steps:
            raise BadInput(
                f"the run in {folder.path} ended at step {record['steps']}, and has no checkpoint to go on to {steps} "
                f"from. Choose another output.dir, or {_RESTART}."
            )
        if record and record["finished"] and folder.model.is_dir():
            raise BadInput(
                f"the run in {folder.path} is finished, and has no checkpoint left to end otherwise from. Use the "
                f"train.patience, output.keep_best and output.prompts that it had, or {_RESTART}."
            )
        if folder.metrics.exists():
            log.warning("the run in %s has no whole checkpoint, so it starts again from its first step.", folder.path)
        return None
    manifest = checkpoint.manifest
    check_same_settings(checkpoint.path, manifest.settings, settings, f"Move that checkpoint away, or {_RESTART}.")
    if manifest.step > steps:
        raise BadInput(
            f"the run in {folder.path} is at step {manifest.step}, past the {steps} now asked for. Raise train.steps, "
            f"choose another output.dir, or {_RESTART}."
        )
    if manifest.data.tokens != tokens:
        raise BadInput(
            f"the same data now gives other tokens than when {checkpoint.path} was saved: the tokenizer or its chat "
            f"template has changed. Use the earlier one, or {_RESTART}."
        )
    return checkpoint


def resumption_notes(checkpoint: Checkpoint, recipe: Recipe, plan: Plan, spec: ModelSpec, model: Any) -> Iterator[str]:
    manifest, steps = checkpoint.manifest, plan.steps or 0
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
    before, inexact = manifest.choice, []
    if recipe.optimizer.name == "adamw8bit":
        inexact.append("the 8-bit optimizer state is rounded again")
    if any(site.dropout for site in spec.traits.attention.values()) or _has_dropout(model):
        inexact.append("dropout draws other masks")
    result = f"is not that of an unbroken run: {' and '.join(inexact)}" if inexact else "is the same up to rounding"
    yield f"The layout has changed from strategy={before.strategy} on {before.layout.devices}. The result {result}."


def _has_dropout(model: Any) -> bool:
    return any(isinstance(module, nn.Dropout) and module.p > 0 for module in model.modules())
