"""Importing the data settings of TRL's scripts and of Hugging Face's alignment handbook.

These settings cover mixtures of data sets, the test split, and which tokens are trained on.
"""

from typing import Any

from launcher.errors import BadInput
from launcher.recipe.importing import jobs
from launcher.recipe.importing.conversion import Conversion
from launcher.recipe.importing.dropped import is_off
from launcher.recipe.importing.sources import carry_held_out, entries_of, is_local, load_dataset_sources
from launcher.recipe.importing.training_arguments import EVAL_STRATEGY

# Maps each `data.format` to the columns that it requires. TRL's config can list the columns to keep from each data set.
# The importer compares that list with this table to choose the format.
_SHAPES = {
    "preference": {"chosen", "rejected"},
    "prompt_completion": {"prompt", "completion"},
    "messages": {"messages"},
    "text": {"text"},
}


def carry_data(made: Conversion) -> None:
    """Import the data settings that are specific to TRL's scripts and to Hugging Face's alignment handbook."""
    if made.is_on("dataset_mixture"):
        _handbook_mixture(made)
    elif made.is_on("dataset_mixer"):
        _handbook_mixer(made)
    elif made.is_on("datasets"):
        _trl_mixture(made)
    elif isinstance(made.get("data.path"), str) and not made.get("data.eval_path") and _evaluates(made):
        split = made.take("dataset_test_split", default="test")
        made.set("data.eval_path", [{"path": made.get("data.path"), "split": split}], "dataset_test_split")
    if not made.get("objective.name"):
        _targets(made)


def _evaluates(made: Conversion) -> bool:
    return not is_off(made.peek(*EVAL_STRATEGY))


def _targets(made: Conversion) -> None:
    is_replies_only = made.take("assistant_only_loss")
    is_completion_only = made.take("completion_only_loss")
    if is_completion_only is False and not is_replies_only:
        made.set("data.train_on", "all")
    elif not is_replies_only:
        made.notes.append(
            "Without assistant_only_loss, TRL trains on every token of a conversation in `messages`. Here only the "
            "replies are targets; data.train_on=all does as TRL does."
        )


def _handbook_mixture(made: Conversion) -> None:
    sources = []
    for name, entry in entries_of(made, "dataset_mixture.datasets", path_key="id").items():
        path = str(entry.pop("id"))
        share = _share(made, f"{name}.weight", entry.pop("weight", None))
        if not share:
            continue
        split = _part_of_split(made, f"{name}.weight", path, entry.pop("split", None) or "train", share)
        sources += _sources(made, name, path, entry, split=split, subset=entry.pop("config", None))
    made.set("data.path", sources or None, "dataset_mixture")
    made.ignore_matching(r"dataset_mixture\.seed", "train.seed orders the examples")
    carry_held_out(made, "dataset_mixture.test_split_size")


def _handbook_mixer(made: Conversion) -> None:
    """Import the mixture of data sets from a config in the format of Hugging Face's alignment handbook.

    The config's `dataset_mixer` maps each data set to the fraction of it to use. Its `dataset_splits` lists the splits
    to read from each.
    """
    shares = made.take("dataset_mixer")
    splits = made.take("dataset_splits", default=["train", "test"])
    if not isinstance(shares, dict) or not isinstance(splits, list):
        raise BadInput("dataset_mixer should give each data set a fraction, and dataset_splits should be a list.")
    train: list[dict[str, Any]] = []
    test: list[dict[str, Any]] = []
    for path, written in shares.items():
        name = f"dataset_mixer.{path}"
        share = _share(made, name, written)
        for split in map(str, splits):
            if "train" not in split:
                test.append({"path": path, "split": split})
            elif share:
                train.append({"path": path, "split": _part_of_split(made, name, path, split, share)})
    made.set("data.path", train or None, "dataset_mixer")
    made.set("data.eval_path", test if test and _evaluates(made) else None, "dataset_test_split")


def _trl_mixture(made: Conversion) -> None:
    sources = []
    for name, entry in entries_of(made, "datasets").items():
        fraction = entry.pop("fraction", None)
        if fraction == 0:
            continue
        if fraction:
            made.lose(f"{name}.fraction", fraction, "the share is kept by repeating small sources, not cutting large")
        sources += _sources(
            made,
            name,
            str(entry.pop("path")),
            entry,
            files=entry.pop("data_files", None) or entry.pop("data_dir", None),
            split=entry.pop("split", None) or "train",
            subset=entry.pop("name", None),
            weight=fraction,
        )
    made.set("data.path", sources or None, "datasets")
    carry_held_out(made, "test_split_size")


def _sources(made: Conversion, name: str, path: str, entry: dict[str, Any], **options: Any) -> list[dict[str, Any]]:
    written = entry.pop("columns", None) or []
    columns = set(map(str, written if isinstance(written, list) else [written]))
    if media := columns & {"video", "videos", "audio"}:
        raise jobs.refusal(jobs.VIDEO_OR_AUDIO, f"{name} has the column {min(media)}")
    if "chat_template_kwargs" in columns:
        made.lose("columns", "chat_template_kwargs", "data.template_args gives the template the same for every row")
    made.leave(name, entry)
    shape = next((shape for shape, needed in _SHAPES.items() if needed <= columns), None)
    images = next(({"images": column} for column in ("images", "image") if column in columns), None)
    return load_dataset_sources(made, name, path, format=shape, columns=images, **options)


def _share(made: Conversion, name: str, written: Any) -> float:
    if written is None:
        return 1
    if not isinstance(written, int | float) or not 0 <= written <= 1:
        raise BadInput(f"{name} is {written!r:.60} in the {made.tool} settings, and should be from 0 to 1.")
    return written


def _part_of_split(made: Conversion, name: str, path: str, split: str, share: float) -> str:
    """Return a split expression, such as `train[:25%]`, that selects the fraction `share` of a split.

    In the alignment handbook, a weight of 0.25 means "use a quarter of this data set". It does not mean that the data
    set is a quarter of the mixture.
    """
    if share == 1:
        return split
    percent = round(share * 100, 6)
    if percent != int(percent) or is_local(path) or "[" in str(split):
        made.lose(name, share, f"all of {path} is used; give its source a limit")
        return split
    made.lose(name, share, f"the first {percent:g}% of the split is used, and not a random {percent:g}%")
    return f"{split}[:{percent:g}%]"
