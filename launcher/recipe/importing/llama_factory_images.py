"""Importing the image settings of a LLaMA-Factory YAML. An omitted setting gets LLaMA-Factory's default."""

from pathlib import Path

from launcher.recipe.importing import jobs, media, vision
from launcher.recipe.importing.conversion import Conversion
from launcher.recipe.importing.dropped import is_off
from launcher.recipe.importing.sources import is_local

_DEFAULT_MAX_PIXELS = 768 * 768
_IMAGE_TEMPLATES = r"vl|omni|llava|mllama|paligemma|pixtral|minicpm [vo]"


def suggests_images(made: Conversion, names: list[str], index: Path) -> bool:
    """Return whether the settings or the data sets' names suggest images. Raise BadInput for video or audio.

    `index` is the path of dataset_info.json. `names` lists the data sets that have no entry there. Without an entry, a
    data set's columns are unknown, so the settings and its name are the only evidence of what it holds.
    """
    otherwise = f"If the data has neither, describe it in {index}, or run this where that file is."
    template = str(made.peek("template"))
    if jobs.has_word(template, "audio|video"):
        raise jobs.refusal(jobs.VIDEO_OR_AUDIO, f"template is {template}", otherwise)
    is_named = any(map(media.is_named_for_images, names))
    # Configs for images often set video options too, such as `video_fps`. So a video or audio option causes a refusal
    # only if no data set's name suggests images and `image_max_pixels` is not set.
    if not is_named and not made.is_on("image_max_pixels"):
        for name in ("video_max_pixels", "video_fps", "audio_sampling_rate"):
            if made.is_on(name):
                raise jobs.refusal(jobs.VIDEO_OR_AUDIO, f"{name} is set", otherwise)
        if not made.is_on("media_dir") and not jobs.has_word(template, _IMAGE_TEMPLATES):
            return False
    media.refuse_video_and_audio(names)
    return True


def carry_images(made: Conversion, dataset_dir: Path) -> None:
    """Import the settings of a job whose data has images. Call this after the method and the data are imported."""
    if made.is_on("freeze_language_model"):
        raise jobs.refusal(jobs.FROZEN_LANGUAGE_MODEL, "freeze_language_model is set")
    _trained_parts(made)
    # LLaMA-Factory looks in `media_dir` only for the images of local data.
    paths = media.data_paths(made) + media.data_paths(made, "data.eval_path")
    if not paths or any(map(is_local, paths)):
        made.carry("data.image_dir", "media_dir", default=str(dataset_dir))
    made.ignore_matching("media_dir", "the data is on the Hub")
    _size(made)
    vision.settle_unused(made)


def _trained_parts(made: Conversion) -> None:
    switches = {"tower": "freeze_vision_tower", "projector": "freeze_multi_modal_projector"}
    unfrozen = {part for part, name in switches.items() if is_off(made.take(name, default=True))}
    if made.get("method.name") == "full":
        if unfrozen == {"tower"}:
            made.lose(switches["projector"], True, "with method.vision=all, the projector trains too")
        vision.carry_trained_parts(made, unfrozen)
        return
    # Under LoRA, LLaMA-Factory trains an unfrozen vision tower or projector only where `lora_target` puts adapters on
    # it. `lora_target: all` includes the modules of an unfrozen tower, but does not look for modules in the projector.
    adapted = unfrozen & (vision.take_vision_targets(made, "lora_target") | {"tower"})
    saved = vision.take_saved_parts(made, "additional_target")
    if adapted:
        vision.report_adapted(made, switches["tower" if "tower" in adapted else "projector"], False, adapted)
    elif unfrozen and not saved:
        made.lose(
            switches["projector"],
            False,
            "LLaMA-Factory adapts the projector only where a module's name is a LoRA target. Here it is frozen; "
            "method.vision=projector trains it whole",
        )
    vision.carry_trained_parts(made, adapted | saved)


def _size(made: Conversion) -> None:
    if str(made.original("template")).startswith("intern") and not made.is_on("crop_to_patches"):
        made.notes.append(
            "Without crop_to_patches, LLaMA-Factory does not split an image into tiles. Here the processor may; "
            "data.image_tokens limits that."
        )
    if pixels := made.number("image_max_pixels"):
        made.lose("image_max_pixels", pixels, f"the processor's own limit is used; {vision.tokens_advice(pixels)}")
    else:
        made.notes.append(
            "LLaMA-Factory shrinks an image to the area of 768x768 pixels. Here the processor's own limit is used; "
            f"{vision.tokens_advice(_DEFAULT_MAX_PIXELS)}."
        )
