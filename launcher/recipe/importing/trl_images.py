"""Importing a TRL job that trains on images. TRL has no setting for this, and goes by the columns of the data."""

from typing import Any

from launcher.recipe.importing import jobs, media, vision
from launcher.recipe.importing.commands import Command
from launcher.recipe.importing.conversion import Conversion


def carry_images(made: Conversion, command: Command) -> None:
    """Import the image settings of a TRL job, if it has images. Call this after importing the method and the data."""
    kinds = [_kinds(source) for source in media.data_sources(made)]
    is_image_script = jobs.has_word(command.name, jobs.OTHER_IMAGE_TRAINING.words)
    has_images = is_image_script or any("image" in found for found in kinds if found)
    trainer_reads_images = made.get("objective.name") not in ("simpo", "orpo")
    if not has_images:
        if None in kinds and trainer_reads_images:
            vision.note_unseen_data(made)
        return
    if not trainer_reads_images:
        raise jobs.refusal(jobs.OTHER_IMAGE_TRAINING, "of TRL's trainers, those for SimPO and ORPO read no images")
    media.refuse_video_and_audio(media.data_paths(made))
    vision.carry_peft_model(made, "lora_target_modules", "lora_modules_to_save")
    vision.carry_working_folder(made)
    if not made.get("objective.name"):
        made.notes.append("TRL trains on image tokens wherever it trains on the prompt. Here they are never targets.")
    # TRL's example scripts hard-code settings that no flag shows: sft_vlm.py turns `max_length` off, and dpo_vlm.py
    # turns image tiling off.
    if command.name.startswith("sft_vlm"):
        made.unset("data.max_length")
        made.notes.append(f"TRL's {command.name}.py turns max_length off, so data.max_length is left at auto.")
    elif command.name == "dpo_vlm":
        made.notes.append(
            "TRL's dpo_vlm.py asks the processor not to split images into tiles. Here the processor does as "
            "published; data.image_tokens sets a limit."
        )


def _kinds(source: dict[str, Any]) -> set[str] | None:
    """Return the kinds of media in a data source, such as {"image"}, or None if that is unknown.

    If TRL's config lists the source's columns, they decide. Otherwise `media.kinds_in` judges by its rows or its name.
    """
    if "images" in source.get("columns", {}):
        return {"image"}
    # An imported source has a `format` only if the config lists its columns.
    return set() if "format" in source else media.kinds_in(str(source.get("path")))
