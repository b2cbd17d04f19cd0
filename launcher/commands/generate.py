"""`shardfit generate`: a trained model's replies to some prompts, and optionally its base model's."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.hardware.inventory import HardwareFlags, on_the_cpu_without_gpus
from launcher.recipe.layers import Override
from launcher.reporting.replies import ReplyPrinter
from launcher.results.generation.answering import PromptOptions, answer
from launcher.results.generation.prompt_files import read_prompts
from launcher.results.generation.prompt_images import checked_images
from launcher.results.generation.prompts import checked_prompts
from launcher.results.locating import held_place
from launcher.results.opening import open_trained, recipe_of
from launcher.runs.checkpoints.choosing import CheckpointChoice


def generate(
    place: str,
    wanted: CheckpointChoice,
    overrides: Iterable[Override],
    trust: bool,
    flags: HardwareFlags,
    prompts: str | Path | Iterable[Any],
    images: Any,
    options: PromptOptions,
    printer: ReplyPrinter | None = None,
) -> list[dict[str, Any]]:
    with held_place(place, wanted) as held:
        recipe = recipe_of(held, overrides)
        data = recipe.data
        files = checked_images(images, data)
        if isinstance(prompts, Path):
            # The run's `data.image_dir` is for the run's data. The paths in this file start from the file's folder.
            if not recipe.is_overridden("data.image_dir"):
                data = data.model_copy(update={"image_dir": None})
            sheet = data.split if recipe.is_overridden("data.split") else "train"
            prompts = read_prompts(prompts, data, sheet)
            prompts = checked_prompts(prompts, files) if files else prompts
        elif isinstance(prompts, Iterator):
            prompts = (checked_prompts([prompt], files, data.fetch_images)[0] for prompt in prompts)
        else:
            prompts = checked_prompts(prompts, files, data.fetch_images)
        options = replace(options, expects_images=bool(files))
        return answer(open_trained(held, recipe, trust), on_the_cpu_without_gpus(flags), prompts, options, printer)
