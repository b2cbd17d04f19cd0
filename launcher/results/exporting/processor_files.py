"""Editing the processor files of a trained model, so that they prepare images as training did."""

from pathlib import Path
from typing import Any

from launcher.model.result_record import ImageRecord
from launcher.model.spec import ModelSpec
from launcher.recipe.schema import DataSection
from launcher.results.exporting.tokenizer_files import editing_json

# Qwen's older processor files limit an image by these keys, which override the corresponding entries of `size`.
_OLDER_NAMES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


def write_image_settings(folder: Path, spec: ModelSpec, data: DataSection, earlier: ImageRecord | None) -> ImageRecord:
    """Apply `data.image_tokens` to the processor files that were copied into `folder`, and return a record of that.

    Only the settings that the budget changes are written. `earlier` is the record of the model or adapter that training
    starts from, if it has one.
    """
    earlier = earlier or ImageRecord()
    processor = spec.processor(data)
    stored = spec.processor().settings
    changed = {name: value for name, value in processor.settings.items() if stored.get(name) != value}
    for name in ("preprocessor_config.json", "processor_config.json"):
        if not (folder / name).exists():
            continue
        with editing_json(folder / name) as content:
            # Newer models keep the image processor's settings in a section of processor_config.json.
            section = content.get("image_processor") if name == "processor_config.json" else content
            if section is not None:
                _update(section, changed)
            if spec.adapter:  # An adapter has no config.json, from which `AutoProcessor` could infer the class.
                content.setdefault("processor_class", type(processor.stock).__name__)
    return ImageRecord(
        tokens=processor.budget or earlier.tokens,
        backend=processor.backend,
        base_settings={name: stored.get(name) for name in changed} | earlier.base_settings,
    )


def _update(section: dict[str, Any], changed: dict[str, Any]) -> None:
    section |= changed
    for older_name, edge in _OLDER_NAMES.items():
        if section.get(older_name) is not None and edge in changed.get("size", {}):
            section[older_name] = changed["size"][edge]
