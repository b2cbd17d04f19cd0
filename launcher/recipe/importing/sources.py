"""Converting the arguments that other tools pass to `datasets.load_dataset` into entries of `data.path`."""

import os
import re
from typing import Any

from launcher.errors import BadInput
from launcher.recipe.importing.conversion import Conversion

# When `load_dataset` gets one of these format names in place of a data set's name, it reads local files.
_BUILDERS = ("json", "csv", "parquet", "text", "arrow")
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|txt|arrow|xlsx|gz|zst)$")


def is_local(path: str) -> bool:
    return path.startswith(("/", ".", "~")) or bool(_DATA_FILE.search(path)) or os.path.exists(path)  # noqa: PTH110


def load_dataset_sources(
    made: Conversion,
    name: str,
    path: str,
    *,
    files: Any = None,
    split: Any = None,
    revision: Any = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Convert the arguments of one `load_dataset` call to entries of `data.path`.

    `files` is the call's `data_files` or `data_dir`. `options` are added to every entry.
    """
    if files and path not in _BUILDERS and not is_local(path):
        raise BadInput(
            f"{name} in the {made.tool} settings reads only {files!r:.120} of {path} on the Hub, and data.path would "
            f"read all of it. Download that part with `hf download {path} FILE --repo-type dataset --local-dir data`, "
            "name the local file there in its place, and import again."
        )
    if isinstance(files, dict):
        wanted = str(split or "train").partition("[")[0]
        if wanted not in files:
            raise BadInput(f"{name} in the {made.tool} settings has no files for the split {wanted!r}. Add them.")
        files = files[wanted]
    if (files or is_local(path)) and "[" in str(split):
        made.lose(f"{name}.split", split, "local data is read whole; a source's limit takes its first examples")
        split = str(split).partition("[")[0]
    if revision and not files and not is_local(path):
        path = f"{path}@{revision}"
    given = {key: value for key, value in ({"split": split} | options).items() if value}
    return [{"path": file} | given for file in (files if isinstance(files, list) else [files or path])]


def entries_of(made: Conversion, name: str, path_key: str = "path") -> dict[str, dict[str, Any]]:
    """Return the entries of a list of data sets in another tool's config, keyed by labels such as `datasets[0]`.

    `name` is the config key that holds the list, such as `datasets`. The key is marked as converted, so that the user
    is not told that it was dropped.
    """
    entries = made.take(name, default=[])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) and entry.get(path_key) for entry in entries):
        raise BadInput(f"{name} in the {made.tool} settings should be a list of entries, each with a {path_key}.")
    return {f"{name}[{at}]": dict(entry) for at, entry in enumerate(entries)}


def carry_held_out(made: Conversion, name: str) -> None:
    """Import the size of the validation split as `data.eval_fraction`.

    A value of 1 or more is a number of examples. shardfit takes only a fraction, so such a value is reported as
    dropped.
    """
    held_out = made.number(name, default=0)
    if held_out and made.get("data.eval_path"):
        made.ignore(name, held_out, "data.eval_path is evaluated")
    elif held_out >= 1:
        made.lose(name, held_out, "no example is held out; set data.eval_fraction, as a fraction")
    elif held_out:
        made.set("data.eval_fraction", held_out)
