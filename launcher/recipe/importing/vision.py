"""Importing the settings that image jobs have in every tool: what trains, where the images are, and their size.

An image-text model has three parts. The vision tower encodes an image, the projector maps that encoding to token
embeddings, and the language model reads them. shardfit always trains the language model, and `method.vision` says
which of the other two parts train.
"""

import os
import re
from collections.abc import Iterable
from typing import Any

from launcher.recipe.importing import adapters, jobs, media
from launcher.recipe.importing.conversion import Conversion
from launcher.recipe.importing.sources import is_local

# The import does not load the model. It tells which part a module belongs to by these words in the module's name.
_PROJECTOR = re.compile(r"projector|merger|connector|embed_vision|vision_adapter|resampler")
_TOWER = re.compile(r"vis(ual|ion)")
_LANGUAGE_MODEL = re.compile(r"language_model|text_model")
# Matches the part of a regular expression that excludes names, such as `(?!.*visual)`.
_EXCLUSION = re.compile(r"\(\?<?![^)]*\)")
_PROJECTOR_WITH_AN_ADAPTER = "with method.vision=projector, the projector trains whole and has no adapter"
_ALL_WITH_AN_ADAPTER = (
    "with method.vision=all, every linear module of the tower's blocks is adapted, and the projector trains whole"
)


def parts_named(names: Iterable[Any]) -> set[str]:
    """Return which of `tower` and `projector` are mentioned in module names or in regular expressions for them."""
    parts = set()
    for name in names:
        for alternative in _EXCLUSION.sub("", str(name)).split("|"):
            if _PROJECTOR.search(alternative):
                parts.add("projector")
            elif _TOWER.search(alternative):
                parts.add("tower")
    return parts


def carry_trained_parts(made: Conversion, parts: set[str]) -> None:
    """Set `method.vision` to the narrowest choice that trains `parts`, which may hold `tower` and `projector`."""
    made.set("method.vision", "all" if "tower" in parts else "projector" if parts else "frozen")


def carry_peft_model(made: Conversion, targets_name: str, saved_name: str) -> None:
    """Set `method.vision` for a tool that freezes nothing itself, and leaves the choice of LoRA's modules to PEFT.

    `targets_name` and `saved_name` are the tool's names for PEFT's `target_modules` and `modules_to_save`. Call this
    after the method has been imported.
    """
    if made.get("method.name") == "full":
        carry_trained_parts(made, {"tower", "projector"})
        return
    targets = made.get("method.targets")
    adapted = {"tower", "projector"} if targets == "all-linear" else take_vision_targets(made, targets_name)
    if "tower" not in adapted and not _is_language_model_only(made.get("method.targets")):
        reason = (
            "PEFT also adapts matching modules in the vision tower, such as SigLIP's q_proj. Here the tower is "
            "frozen; method.vision=all adapts it"
        )
        made.lose(targets_name, targets or [], f"{_PROJECTOR_WITH_AN_ADAPTER}. {reason}" if adapted else reason)
    elif adapted:
        report_adapted(made, targets_name, targets, adapted)
    carry_trained_parts(made, adapted | take_saved_parts(made, saved_name))


def take_vision_targets(made: Conversion, name: str) -> set[str]:
    """Return which of `tower` and `projector` the recipe's `method.targets` refers to.

    If `method.targets` is a list, their modules are removed from it, because it selects modules only in the language
    model. `name` is the other tool's setting that `method.targets` was imported from.
    """
    targets = made.get("method.targets", [])
    # Leave a regular expression unchanged if it may match modules of the language model: that is, if it contains `|`,
    # or mentions neither the vision tower nor the projector.
    if not isinstance(targets, list) and ("|" in str(targets) or not parts_named([targets])):
        return parts_named([targets])
    targets = targets if isinstance(targets, list) else [targets]
    in_language_model = [target for target in targets if not parts_named([target])]
    if targets and not in_language_model:
        raise jobs.refusal(jobs.FROZEN_LANGUAGE_MODEL, f"{name} names only {targets}")
    made.set("method.targets", in_language_model or None, name)
    return parts_named(targets)


def report_adapted(made: Conversion, name: str, value: Any, adapted: set[str]) -> None:
    """Tell the user that `method.vision` only approximates the LoRA that the imported setting `name` asks for.

    `adapted` holds the parts on which that setting puts LoRA: `tower`, `projector` or both.
    """
    made.lose(name, value, _ALL_WITH_AN_ADAPTER if "tower" in adapted else _PROJECTOR_WITH_AN_ADAPTER)


def take_saved_parts(made: Conversion, name: str) -> set[str]:
    """Return which of `tower` and `projector` are listed in PEFT's `modules_to_save`, and so are fully fine-tuned.

    `name` is the other tool's name for `modules_to_save`.
    """
    saved = adapters.names_in(made.original(name))
    parts = parts_named(saved)
    if not parts:
        return parts
    others = {module for module in saved if not parts_named([module])}
    made.accept(name)
    if "tower" in parts:
        made.lose(name, saved, _ALL_WITH_AN_ADAPTER)
    elif others and others != adapters.EMBEDDINGS:
        made.lose(name, saved, "the projector trains whole; method.embeddings trains the embeddings and the head")
    return parts


def carry_working_folder(made: Conversion) -> None:
    """Set `data.image_dir` for a tool that opens an image's path from the folder where the tool was started."""
    paths = media.data_paths(made) + media.data_paths(made, "data.eval_path")
    # A data path that is a folder needs no `data.image_dir`, because the image paths in the folder's metadata file are
    # relative to that file.
    if any(is_local(path) and not os.path.isdir(path) for path in paths):  # noqa: PTH112
        made.set("data.image_dir", ".")


def tokens_advice(pixels: float) -> str:
    """Return a clause that tells the user which `data.image_tokens` is close to a limit of `pixels` per image."""
    return (
        f"set data.image_tokens, to about {max(int(pixels // 32**2), 1)} if a token covers 32x32 pixels as in "
        f"Qwen3-VL, or {max(int(pixels // 28**2), 1)} if 28x28 as in Qwen2.5-VL"
    )


def settle_unused(made: Conversion) -> None:
    """Report the imported image, video and audio settings that no recipe key has taken.

    This is only for a job with images. In a text job, dropping these settings would change nothing.
    """
    made.ignore_matching(r"(video|audio)_\w+|use_audio_in_video", "the data has no video or audio")
    made.lose_matching(r"image_\w+|crop_to_patches", "the model's processor prepares each image as published")


def note_unseen_data(made: Conversion) -> None:
    """Warn that the tool may have trained the vision tower, for a job whose data may or may not hold images."""
    if made.get("method.name") == "full" or not _is_language_model_only(made.get("method.targets")):
        made.notes.append(
            f"If the data has images, {made.tool} does not freeze the vision tower. Here method.vision=all trains it."
        )


def _is_language_model_only(targets: Any) -> bool:
    listed = targets if isinstance(targets, list) else [targets]
    exclusions = [exclusion for target in listed for exclusion in _EXCLUSION.findall(str(target))]
    if any(_TOWER.search(exclusion) for exclusion in exclusions):
        return True
    return all(_LANGUAGE_MODEL.search(str(target)) for target in listed)
