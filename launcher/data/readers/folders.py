"""Choosing which files of a folder or a glob to read.

If any file holds rows of examples, as a CSV or JSON Lines file does, the plain text files beside it are skipped.
The pictures beside it are skipped without a warning, because the rows may name them.
"""

import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from launcher.data.images.columns import METADATA_FILE, image_columns
from launcher.data.images.files import IMAGE_SUFFIXES
from launcher.data.images.values import listed_images
from launcher.data.readers.formats import Format, format_of, is_one_json_object
from launcher.data.readers.opening import suffix_of
from launcher.data.readers.record import Note, Record, Score
from launcher.data.readers.text_files import is_text
from launcher.errors import BadInput
from launcher.recipe.schema import Source
from launcher.utils.units import counted

_SPLITS = {"train": "train", "test": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation")
# Maps a word in a file's name to the data set split that the file holds. These words count only if the rest of the name
# consists of numbers and `_FILLER_WORDS`. So training_data.csv is the train split, but dog-training.csv is not.
_LONG_SPLITS = {"training": "train", "testing": "test", "holdout": "test", "heldout": "test"}
_LONG_SPLITS |= {"evaluation": "validation"} | {f"{word}set": split for word, split in _SPLITS.items()}
_FILLER_WORDS = {"data", "dataset", "set", "split", "examples", "part", "of"}
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|notice|citation)\b.*|dataset_infos?\.json|desktop\.ini|thumbs\.db|~\$.*", re.IGNORECASE
)
# The suffixes of data files. When a folder is read, a file with any other suffix, such as .py, is probably source code.
# That file is read as plain text even if its lines look like a table, unless it has the columns of a known data format,
# such as `prompt` and `completion`.
_DATA_SUFFIXES = ("", ".txt", ".dat", ".data", ".tab", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_TEXT = Format("text")


def choose_files(files: list[Path], source: Source, score: Score, note: Note) -> dict[Path, Format]:
    """Return the files to read, in order, each with its format."""
    pictures = [file for file in files if _is_a_picture(file)]
    files = [file for file in files if not _is_a_picture(file)]
    formats = {file: _format_in_a_folder(file, score) for file in files}
    about = {file for file in files if _is_about_the_data(file, formats[file])}
    with_rows = [file for file in files if file not in about and _holds_rows(file, formats[file], source, score)]
    others = [file for file in files if file not in about and file not in with_rows] if with_rows else files
    texts = [file for file in others if formats[file].kind not in ("binary", "workbook", "parquet")]
    if not with_rows:
        if pictures:
            advice = "To train on pictures, list them in a metadata.csv with the columns file_name and text."
            note(f"{_left_out(pictures, 'being named by no file of examples')} {advice}")
        return _as_texts(files, texts, formats, note)
    if texts and not any(formats[file].has_known_columns or not formats[file].is_unclear for file in with_rows):
        raise BadInput(_rows_or_text(source, with_rows[0], texts[0]))
    held_out = _of_other_splits(with_rows, source)
    if held_out:
        note(_left_out(held_out, f"not being of data.split={source.split}"))
    beside = [file for file in files if file not in with_rows]
    if beside:
        note(_left_out(beside, "being no file of examples"))
    return {file: formats[file] for file in with_rows if file not in held_out}


def _is_a_picture(file: Path) -> bool:
    return file.name.lower().endswith(IMAGE_SUFFIXES)


def rows_of_the_split(records: Iterable[Record], file: Path, source: Source, note: Note) -> Iterator[Record]:
    """Drop the rows whose images are in the folder of another split, such as test/ when the wanted split is train.

    This applies only if `file` is a metadata file, such as metadata.csv, directly inside the folder `source.path`, and
    that folder also has a subfolder for the wanted split.
    """
    wanted = split_named(str(source.split))
    is_shared = METADATA_FILE.fullmatch(str(file)) and file.parent == Path(source.path)
    folders = [entry.name for entry in file.parent.iterdir() if entry.name.lower() in _SPLITS] if is_shared else []
    others = [name for name in folders if _SPLITS[name.lower()] != wanted]
    if len(others) in (0, len(folders)):
        yield from records
        return
    in_another_split = re.compile(rf"(\.[/\\])?({'|'.join(others)})[/\\]")
    count = 0
    for record in records:
        names = [name for column in image_columns(record, source) for name in listed_images(record.fields[column])]
        if any(isinstance(name, str) and in_another_split.match(name.strip()) for name in names):
            count += 1
        else:
            yield record
    if count:
        note(f"{counted(count, 'row')} of {file} left out as not being of data.split={source.split}.")


def _is_about_the_data(file: Path, found: Format) -> bool:
    """Return whether a file is a README, a licence or a similar file that holds no examples.

    Such files are recognised by name. But a data file such as license-questions.jsonl still counts as examples if it
    has the columns of a known data format, such as `prompt` and `completion`.
    """
    if not _ABOUT_THE_DATA.fullmatch(file.name):
        return False
    # An Excel file with a name like notice.xlsx or license.xlsx is still read as data. Skip only a README, and the lock
    # file (~$name.xlsx) that Excel keeps beside an open workbook.
    if found.kind == "workbook":
        return file.name.lower().startswith(("~$", "readme"))
    has_data_suffix = suffix_of(file) in _DATA_SUFFIXES and suffix_of(file) not in ("", ".txt")
    return not (found.has_known_columns and has_data_suffix)


def _format_in_a_folder(file: Path, score: Score) -> Format:
    suffix = suffix_of(file)
    try:
        found = format_of(file, score)
    except BadInput:
        # An unreadable file is an error only if it has the suffix of a data file. Other unreadable files are skipped.
        if suffix in _DATA_SUFFIXES[1:]:
            raise
        return Format("binary")
    if found.kind == "pointer":
        return found if suffix in (*_DATA_SUFFIXES, ".md", ".xlsx") else Format("binary")
    return _TEXT if found.is_unclear and suffix not in _DATA_SUFFIXES else found


def _holds_rows(file: Path, found: Format, source: Source, score: Score) -> bool:
    # Treat a Git LFS pointer to a data file as data, so that reading it tells the user to run `git lfs pull`.
    if found.kind == "pointer":
        return suffix_of(file) not in ("", ".txt", ".md")
    if source.format == "text":
        return found.has_known_columns and suffix_of(file) != ".txt"
    if found.kind == "json" and not found.has_known_columns and suffix_of(file) not in (".jsonl", ".ndjson"):
        return not is_one_json_object(file, score)
    return found.has_rows


def _as_texts(files: list[Path], texts: list[Path], formats: dict[Path, Format], note: Note) -> dict[Path, Format]:
    chosen = {file: formats[file] if formats[file].kind == "pointer" else _TEXT for file in texts if is_text(file)}
    if left_out := [file for file in files if file not in chosen]:
        note(_left_out(left_out, "being empty or binary"))
    return chosen


def _rows_or_text(source: Source, with_rows: Path, text: Path) -> str:
    return (
        f"in {source.path}, {with_rows.name} looks like rows whose columns are not known, and {text.name} like plain "
        f"text. To read every file as plain text, add data.format=text. To read the rows, name their columns, as in "
        f"{shlex.quote('data.columns.prompt=<column>')}."
    )


def _of_other_splits(files: list[Path], source: Source) -> list[Path]:
    """List the files to skip because they are named for a split other than `source.split`, such as test.csv.

    This applies only to a source that is a folder. No file that matches a glob is skipped.
    """
    wanted = split_named(str(source.split))
    if not Path(source.path).is_dir() or wanted is None:
        return []
    others = [file for file in files if split_named(str(file.relative_to(source.path))) not in (wanted, None)]
    # If every file is named for some other split, as in a folder that holds only test.csv, the user must have meant
    # those files. So skip none.
    return others if len(others) < len(files) else []


def split_named(name: str) -> str | None:
    """Return `train`, `test` or `validation` if a word in a file's or sheet's name stands for that split."""
    for word in re.findall("[a-z]+", name.lower()):
        if word in _SPLITS:
            return _SPLITS[word]
    for part in Path(name.lower()).parts:
        words = [word for word in re.findall("[a-z]+", part.partition(".")[0]) if word not in _FILLER_WORDS]
        if split := _LONG_SPLITS.get("".join(words)):
            return split
    return None


def _left_out(files: list[Path], reason: str) -> str:
    names = ", ".join(map(str, files[:3])) + (", ..." if len(files) > 3 else "")
    return f"{counted(len(files), 'file')} left out as {reason}: {names}."
