"""Reading the images of a `datasets` data set as the files that they are, and not as decoded pixels."""

import re
from collections.abc import Iterable
from typing import Any

# Matches the path that `datasets` gives an image that is on the Hub, or inside an archive that is local or on the Hub.
_NOT_A_PLAIN_FILE = re.compile(r"hf://.*|(zip|tar)://.*::(hf://|/)((?!::).)*")


def undecoded_rows(data_set: Any) -> Iterable[dict[str, Any]]:
    """Return the rows of a `Dataset` or an `IterableDataset`, with each image as `{"bytes": ..., "path": ...}`.

    `datasets` would otherwise decode every image on every pass, and the file's own bytes would be lost.
    """
    if not _image_features(getattr(data_set, "features", None)):
        return data_set
    data_set = data_set.with_format(None)  # This makes a copy, so the caller's data set still decodes its images.
    for feature in _image_features(data_set.info.features):
        feature.decode = False
    return map(_with_bytes, data_set)


def _image_features(feature: Any) -> list[Any]:
    """List the `Image` features in a data set's features, at any depth."""
    import datasets

    if isinstance(feature, datasets.Image):
        return [feature]
    if isinstance(feature, dict):
        return [image for child in feature.values() for image in _image_features(child)]
    return _image_features(feature.feature) if hasattr(feature, "feature") else []


def _with_bytes(value: Any) -> Any:
    """Fill in `bytes` for each of a row's images that has only a path to the Hub or into a zip or tar archive."""
    if isinstance(value, list):
        return list(map(_with_bytes, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"bytes", "path"} and not value["bytes"] and _NOT_A_PLAIN_FILE.fullmatch(value["path"] or ""):
        import fsspec

        with fsspec.open(value["path"], "rb", expand=False) as file:
            return value | {"bytes": file.read()}
    return {key: _with_bytes(child) for key, child in value.items()}
