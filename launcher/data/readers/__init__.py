"""Reading users' data as records, each with the place that it came from."""

import glob
import gzip
import itertools
import re
import shlex
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from launcher.data.columns import header_score
from launcher.data.readers.arrow import hub_records, is_saved_data_set, parquet_records, saved_records
from launcher.data.readers.json_files import json_records
from launcher.data.readers.record import Record, check_is_no_pointer, kind_of
from launcher.data.readers.sniffing import examples_in_text
from launcher.data.readers.tables import table_records
from launcher.data.readers.text_files import is_text, text_records
from launcher.errors import BadInput, did_you_mean
from launcher.recipe.schema import Source
from launcher.units import counted

_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv")
# Among source files, a .json or a .csv is text like any other. These never are.
_ALWAYS_EXAMPLES = (".jsonl", ".ndjson", ".parquet")
_NOT_READ = dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "Save it as CSV in UTF-8")
_NOT_READ |= dict.fromkeys((".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst"), "Unpack it")
_NOT_READ |= {".arrow": "Name the folder that save_to_disk wrote"}
_SPLITS = {"train": "train", "test": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev", "eval"), "validation"
)
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|notice|citation)\b.*|dataset_infos?\.json|desktop\.ini|thumbs\.db|~\$.*", re.IGNORECASE
)


class Reader:
    """The records of several sources in turn. After a pass, `notes` says what was passed over."""

    def __init__(self, sources: Sequence[Source], limit: int | None = None) -> None:
        self.sources, self.limit = sources, limit
        self.name = ", ".join(source.path for source in sources)
        self.notes: list[str] = []

    def __iter__(self) -> Iterator[tuple[Source, Record]]:
        self.notes = []
        return itertools.islice(self._each_source(), self.limit)

    def _each_source(self) -> Iterator[tuple[Source, Record]]:
        for source in self.sources:
            is_empty = True
            for record in itertools.islice(self._records(source), source.limit):
                is_empty = False
                yield source, record
            if is_empty:
                raise BadInput(" ".join([f"{source.path} holds no examples.", *self.notes]))

    def _records(self, source: Source) -> Iterator[Record]:
        path = Path(source.path)
        try:
            if not source.is_local:
                yield from hub_records(source, min(filter(None, (source.limit, self.limit)), default=None))
            elif path.is_file():
                check_is_no_pointer(path)
                yield from self._file(path, source, self._kind(path, source))
            elif is_saved_data_set(path):
                yield from saved_records(path, str(source.split))
            else:
                yield from self._files(list(_files_under(path)) if path.is_dir() else _matches(path), source)
        except OSError as error:
            raise BadInput(f"cannot read {error.filename or path}: {error.strerror}.") from None

    def _files(self, files: list[Path], source: Source) -> Iterator[Record]:
        beside = [file for file in files if _ABOUT_THE_DATA.fullmatch(file.name) or kind_of(file) in _NOT_READ]
        others = [file for file in files if file not in beside] if beside else files
        kinds = {file: self._kind(file, source) for file in others}
        of_examples = [file for file in others if kinds[file] in (*_JSON, *_TABLES, *_ALWAYS_EXAMPLES)]
        is_data_set = 0 < len(of_examples) == len(others)
        held_out = self._of_other_splits(of_examples, source, is_data_set)
        files = [file for file in (others if is_data_set else files) if file not in held_out]
        if is_data_set:
            if beside:
                self._note_left_out(beside, "being no file of examples")
        elif of_examples:
            pattern = of_examples[0].with_name(f"*{of_examples[0].suffix}")
            self.notes.append(
                f"{source.path} mixes kinds of file, so all but JSON Lines and Parquet are read as plain text. For "
                f"only its examples, name them, as in {shlex.quote(f'data.path={pattern}')}."
            )
        left_out = []
        for file in files:
            if is_data_set or kind_of(file) in (*_ALWAYS_EXAMPLES, ".txt", ".md"):
                check_is_no_pointer(file)
            if is_data_set or kind_of(file) in _ALWAYS_EXAMPLES:
                yield from self._file(file, source, kinds.get(file) or kind_of(file))
            elif _is_readable_text(file):
                yield from text_records(file)
            else:
                left_out.append(file)
        if left_out:
            self._note_left_out(left_out, "being empty, binary or not UTF-8")

    def _of_other_splits(self, examples: list[Path], source: Source, is_data_set: bool) -> set[Path]:
        """Find a folder's files of other splits than the wanted one, as test.csv. A glob's files are all wanted."""
        wanted = _split_named(str(source.split))
        if not Path(source.path).is_dir() or wanted is None:
            return set()
        splits = {file: _split_named(str(file.relative_to(source.path))) for file in examples}
        others = [file for file in examples if splits[file] not in (wanted, None)]
        # Among source files, a test's JSON is text like the rest.
        if not is_data_set and wanted not in splits.values():
            others = [file for file in others if kind_of(file) in _ALWAYS_EXAMPLES]
        if not others or len(others) == len(examples):  # A folder of nothing else is named for those.
            return set()
        self._note_left_out(others, f"not being of data.split={source.split}")
        return set(others)

    def _note_left_out(self, files: list[Path], reason: str) -> None:
        names = ", ".join(map(str, files[:3])) + (", ..." if len(files) > 3 else "")
        self.notes.append(f"{counted(len(files), 'file')} left out as {reason}: {names}.")

    def _kind(self, file: Path, source: Source) -> str:
        """Give a file's suffix, or for a .txt that holds examples, the suffix that it might have had."""
        if (kind := kind_of(file)) != ".txt" or source.format == "text" or not _is_readable_text(file):
            return kind
        likeness, is_known = examples_in_text(file, partial(header_score, source)) or (kind, True)
        if not is_known:
            self.notes.append(
                f"{file} looks like a {likeness} file, and is read as one text. To read its rows, name their columns "
                "with data.columns. To say that it is text, add data.format=text."
            )
        return likeness if is_known else kind

    def _file(self, file: Path, source: Source, kind: str) -> Iterator[Record]:
        if kind in _NOT_READ:
            raise BadInput(f"{file}: {kind} files are not read. {_NOT_READ[kind]}.")
        try:
            if kind in _JSON:
                yield from json_records(file, partial(header_score, source))
            elif kind in _TABLES:
                yield from table_records(file, partial(header_score, source), self.notes.append)
            else:
                yield from parquet_records(file) if kind == ".parquet" else text_records(file)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise BadInput(f"{file} is not a whole gzip file ({error}). Fetch it again.") from None


def is_at_hand(sources: Sequence[Source]) -> bool:
    """Say whether reading the sources would need no download, and find something."""
    return bool(sources) and all(
        source.is_local and (Path(source.path).exists() or next(glob.iglob(source.path, recursive=True), None))  # noqa: PTH207
        for source in sources
    )


def _split_named(name: str) -> str | None:
    return next((_SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLITS), None)


def _is_readable_text(file: Path) -> bool:
    try:
        return is_text(file)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        return False


def _matches(pattern: Path) -> list[Path]:
    matches = [Path(name) for name in sorted(glob.glob(str(pattern), recursive=True))]  # noqa: PTH207
    if not matches:
        beside = [path.name for path in itertools.islice(pattern.parent.glob("*"), 1000)]
        hint = did_you_mean(pattern.name, beside)
        raise BadInput(f"there is no data at {pattern}. {hint if hint.endswith('?') else 'Name a file or a folder.'}")
    return [match for match in matches if match.is_file()]


def _files_under(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if entry.is_dir() and not folder.resolve().is_relative_to(entry.resolve()):
            yield from _files_under(entry)
        elif entry.is_file():
            yield entry
