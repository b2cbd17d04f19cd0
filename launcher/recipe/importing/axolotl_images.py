"""Importing the image settings of an Axolotl config."""

import math
import re

from launcher.errors import BadInput
from launcher.recipe.importing import jobs, media, vision
from launcher.recipe.importing.conversion import Conversion


def reads_images(made: Conversion) -> bool:
    """Return whether Axolotl passes images to the model. It does so only with a processor, and only in SFT."""
    return made.is_on("processor_type") and not made.get("objective.name")


def carry_images(made: Conversion) -> None:
    """Import the settings that concern images. Call this after the method and the data are imported."""
    paths = media.data_paths(made)
    if not reads_images(made):
        _note_unread_images(made, paths)
        return
    processor = str(made.take("processor_type"))
    if re.search("Audio|Speech|Whisper|Video", processor):
        raise jobs.refusal(jobs.VIDEO_OR_AUDIO, f"processor_type is {processor}")
    media.refuse_video_and_audio(paths)
    made.take("is_multimodal")
    _trained_parts(made)
    vision.carry_working_folder(made)
    _size(made)
    vision.settle_unused(made)
    made.notes.append("Axolotl takes only the first image of a row's `images` column. Here all of them are used.")
    if not made.get("data.train_on"):
        made.notes.append(
            "Axolotl trains on the prompts too if it has no role markers for the model. Here only the replies are "
            "targets; data.train_on=all adds the prompts."
        )


def _note_unread_images(made: Conversion, paths: list[str]) -> None:
    made.ignore_matching("processor_type|is_multimodal", "Axolotl reads no images in this job")
    for path in paths:
        if "image" in (media.kinds_in(path) or ()):
            made.notes.append(
                f"Axolotl reads images only with processor_type and without rl. Here any images in {path} are read."
            )


def _trained_parts(made: Conversion) -> None:
    patterns = made.peek("unfrozen_parameters") or []
    patterns = patterns if isinstance(patterns, list) else [patterns]
    if patterns and all(vision.parts_named([pattern]) for pattern in patterns):
        raise jobs.refusal(jobs.FROZEN_LANGUAGE_MODEL, f"unfrozen_parameters names only {patterns}")
    # Axolotl applies `freeze_mm_modules` after it has added the adapter, so this also freezes LoRA on the tower.
    if made.take("freeze_mm_modules"):
        vision.take_vision_targets(made, "lora_target_modules")
        vision.carry_trained_parts(made, set())
        if made.get("method.name") == "full" or made.get("method.targets") == "all-linear":
            made.notes.append(
                "Axolotl's freeze_mm_modules misses a projector that is named `connector` or `projector`. Here every "
                "projector is frozen; method.vision=projector trains it."
            )
    elif patterns:
        vision.carry_trained_parts(made, vision.parts_named(patterns))
    else:
        vision.carry_peft_model(made, "lora_target_modules", "lora_modules_to_save")


def _size(made: Conversion) -> None:
    size = made.take("image_size")
    if not size:
        made.notes.append(
            "Axolotl resizes a column's images to the size in the model's config, if it has one. Here the model's "
            "processor sizes them; data.image_tokens sets a limit."
        )
        return
    sides = size if isinstance(size, list) else [size, size]
    if len(sides) != 2 or not all(str(side).isdecimal() and len(str(side)) < 10 for side in sides):
        raise BadInput(f"image_size is {size!r:.60} in the Axolotl settings, and should be 512 or [640, 480], say.")
    pixels = math.prod(map(int, sides))
    made.lose("image_size", size, f"images are not padded or stretched to one size; {vision.tokens_advice(pixels)}")
