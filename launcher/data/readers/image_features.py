"""Reading the images of a `datasets` data set as the files that they are, and not as decoded pixels."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from launcher.data.images.confining import check_may_read
from launcher.errors import BadInput
from launcher.recipe.schema import Source

# Matches the path that `datasets` gives an image that is on the Hub, or inside an archive that is local or on the Hub.
# fsspec opens each link of a chain such as `a::b::c` by its own protocol, which may be HTTP. So no link may hold `::`.
_LINK = r"(?:(?!::).)*"
_NOT_A_PLAIN_FILE = re.compile(rf"hf://{_LINK}|(zip|tar)://{_LINK}::(hf://{_LINK}|(?P<archive>/{_LINK}))")


def undecoded_rows(data_set: Any, source: Source | None = None) -> Iterable[dict[str, Any]]:
    """Return the rows of a `Dataset` or an `IterableDataset`, with each image as `{"bytes": ..., "path": ...}`.

    `datasets` would otherwise decode every image on every pass, and the file's own bytes would be lost. For a data set
    on the Hub, give its `source`, which limits the local archives that its rows may name.
    """
    if not _image_features(getattr(data_set, "features", None)):
        return data_set
    data_set = data_set.with_format(None)  # This makes a copy, so the caller's data set still decodes its images.
    for feature in _image_features(data_set.info.features):
        feature.decode = False
    return (_with_bytes(row, source) for row in data_set)


def _image_features(feature: Any) -> list[Any]:
    """List the `Image` features in a data set's features, at any depth."""
    import datasets

    if isinstance(feature, datasets.Image):
        return [feature]
    if isinstance(feature, dict):
        return [image for child in feature.values() for image in _image_features(child)]
    return _image_features(feature.feature) if hasattr(feature, "feature") else []


def _with_bytes(value: Any, source: Source | None) -> Any:
    """Fill in `bytes` for each of a row's images that has only a path to the Hub or into a zip or tar archive."""
    if isinstance(value, list):
        return [_with_bytes(child, source) for child in value]
    if not isinstance(value, dict):
        return value
    has_only_a_path = value.keys() == {"bytes", "path"} and not value["bytes"]
    if has_only_a_path and (found := _NOT_A_PLAIN_FILE.fullmatch(value["path"] or "")):
        import fsspec

        if source and found["archive"]:
            try:
                check_may_read(Path(found["archive"]), source)
            except ValueError as error:
                raise BadInput(f"{source.path}: {error}.") from None
        with fsspec.open(value["path"], "rb", expand=False) as file:
            return value | {"bytes": file.read()}
    return {key: _with_bytes(child, source) for key, child in value.items()}
