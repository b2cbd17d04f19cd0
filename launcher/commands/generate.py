"""`shardfit generate`: a trained model's replies to some prompts, and optionally its base model's."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from launcher.hardware.inventory import HardwareFlags, on_the_cpu_without_gpus
from launcher.reporting.replies import ReplyPrinter
from launcher.results.generation.answering import PromptOptions, answer
from launcher.results.generation.prompts import checked_prompts, read_prompts
from launcher.results.locating import held_place
from launcher.results.opening import open_trained, recipe_of
from launcher.runs.checkpoints.choosing import CheckpointChoice


def generate(
    place: str,
    wanted: CheckpointChoice,
    overrides: Iterable[str],
    trust: bool,
    flags: HardwareFlags,
    prompts: str | Path | Iterable[Any],
    options: PromptOptions,
    printer: ReplyPrinter | None = None,
) -> list[dict[str, Any]]:
    with held_place(place, wanted) as held:
        recipe = recipe_of(held, overrides)
        if isinstance(prompts, Path):
            sheet = recipe.data.split if recipe.is_overridden("data.split") else "train"
            prompts = read_prompts(prompts, recipe.data, sheet)
        elif not isinstance(prompts, Iterator):
            prompts = checked_prompts(prompts)
        return answer(open_trained(held, recipe, trust), on_the_cpu_without_gpus(flags), prompts, options, printer)
