"""Whether a run goes on from a checkpoint, and what then differs from a run that was never stopped."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from launcher.data.readers import readers_of
from launcher.data.survey import Survey
from launcher.engines.optim.schedule import learning_rate
from launcher.errors import BadInput
from launcher.model.result_record import read_result_record
from launcher.model.source import ModelSource
from launcher.model.spec import ModelSpec
from launcher.parallel.plans import Plan
from launcher.preparation.request import Request
from launcher.recipe.compose import with_values
from launcher.recipe.saved import decisive_settings
from launcher.recipe.schema import Recipe
from launcher.results.bases import recorded_base
from launcher.runs.checkpoints.store import Checkpoint
from launcher.runs.folder import RunFolder
from launcher.runs.settings import check_same_settings, differences, values_to_keep
from launcher.runs.upgrade import rope_scaling_as_trained
from launcher.utils.terminal import silenced

log = logging.getLogger(__name__)

_RESTART = "add --restart to begin afresh"
_ANY_VOCABULARY = 2**31
Opened = tuple[Recipe, ModelSource]


def wants_restart(request: Request, folder: RunFolder) -> bool:
    """Say whether to begin afresh. A job with --restart in its script does once, and not each time it is requeued."""
    attempt, record = request.attempt, folder.record()
    return request.restart and not (attempt.is_repeat and record and record.get("job") == attempt.job)


def data_settings(surveys: Iterable[Survey]) -> dict[str, str]:
    return dict(zip(("data content", "evaluation content"), (survey.fingerprint for survey in surveys), strict=False))


def as_it_began(request: Request, open_model: Callable[[Recipe], Opened]) -> Opened:
    """Open a recipe's model. If its run has begun, what the user left to the defaults stays as it was then."""
    asked = request.recipe
    recipe, source = opened = open_model(_with_moved_base(asked))
    for folder, record in RunFolder.begun(recipe, request.attempt.array_task):
        kept = values_to_keep(record, asked, recipe)
        kept |= rope_scaling_as_trained(recipe, source) if record["version"] == 1 else {}
        if not kept or wants_restart(request, folder) or not _agrees_with_the_user(record["settings"], asked, recipe):
            continue
        begun = open_model(with_values(_with_moved_base(asked), kept, f"the run in {folder.path}"))
        if recipe.output.dir != "auto" or _has_same_data(record["settings"], begun[0]):
            return begun
    return opened


def _with_moved_base(recipe: Recipe) -> Recipe:
    """Follow the base of `shardfit train RUN`, if that has moved along with the run, or aside in a run of its own."""
    setting = recipe.written.get("model.name")
    if not setting or str(setting.folder) != recipe.output.dir:
        return recipe
    record = read_result_record(RunFolder(setting.folder).start.result)
    if not record or not record.base.is_local:
        return recipe
    return with_values(recipe, recorded_base(record.base, setting.folder / "model", "this run"), "the run")


def _agrees_with_the_user(stored: dict[str, Any], asked: Recipe, recipe: Recipe) -> bool:
    differing = differences(stored, decisive_settings(recipe), recipe).keys() - {"model.adapter", "model.rope_scaling"}
    return not differing & {"model.name", *asked.written}


def _has_same_data(stored: dict[str, Any], recipe: Recipe) -> bool:
    """Say whether the run is this recipe's, among those that share its name."""
    readers = readers_of(recipe)
    with silenced():  # The run's own survey says what there is to say.
        surveys = [Survey.of(reader, _ANY_VOCABULARY) for reader in readers]
    now = decisive_settings(recipe) | data_settings(surveys)
    return not differences(stored, now, recipe).keys() & now.keys()


def find_checkpoint(
    folder: RunFolder, recipe: Recipe, settings: dict[str, Any], steps: int, tokens: str, has_tokenizer: bool
) -> Checkpoint | None:
    """Find the checkpoint to resume, under the folder's lock. `tokens` is the digest of the tokenized data."""
    checkpoint = folder.checkpoints.newest_whole(set_aside=True)
    if checkpoint is None:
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
                f"train.patience, output.keep_best and output.prompts that it had, or {_RESTART}."
            )
        if folder.metrics.exists():
            log.warning("the run in %s has no whole checkpoint, so it starts again from its first step.", folder.path)
        return None
    manifest = checkpoint.manifest
    check_same_settings(
        checkpoint.path, manifest.settings, settings, recipe, f"Move that checkpoint away, or {_RESTART}."
    )
    if manifest.step > steps:
        raise BadInput(
            f"the run in {folder.path} is at step {manifest.step}, past the {steps} now asked for. Raise train.steps, "
            f"choose another output.dir, or {_RESTART}."
        )
    if manifest.data.tokens != tokens and manifest.data.may_be_outdated and has_tokenizer:
        log.warning(
            "an earlier release began this run, and gave the same data other tokens or targets, which have been "
            "mended since. It goes on from its weights with the right ones, so its losses may jump."
        )
        return replace(checkpoint, manifest=manifest.model_copy(update={"evaluations": {}, "best": None}))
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
