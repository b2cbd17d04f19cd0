"""A first pass over the data, which validates and hashes every example without tokenizing it."""

import bisect
import hashlib
import json
import logging
import shlex
import textwrap
from array import array
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, fields
from pathlib import Path

from launcher.data.examples import Conversation, Example, Pair, Text, Tokens, image_columns_in, parse_shape, shape_of
from launcher.data.images.digests import remembered_digests
from launcher.data.images.files import PLACEHOLDER
from launcher.data.images.placing import count_mismatch
from launcher.data.keys import example_keys
from launcher.data.labels import Votes
from launcher.data.messages import opens_with_a_question, reply_turns
from launcher.data.readers import Reader
from launcher.data.readers.record import Record
from launcher.data.unread import UnreadColumns
from launcher.errors import BadInput
from launcher.recipe.objectives import SINGLE
from launcher.recipe.schema import Source
from launcher.utils.terminal import Counting
from launcher.utils.units import number_ranges

log = logging.getLogger(__name__)

_MOST_NOTES = 10
_MOST_LINES = 1000
# How many images are downloaded at once.
_DOWNLOADS = 8
# For each class of example, the names of the fields that are hashed into the data's fingerprint.
_STATED = {
    kind: [part.name for part in fields(kind) if part.compare and part.name != "images"]
    for kind in (Text, Conversation, Tokens)
}
_AS_JSON = json.JSONEncoder(sort_keys=True, default=str).encode


@dataclass
class Places:
    """The file and line that each example came from.

    This is not stored in the token cache, because copies of the data at other paths share one cache entry.
    """

    files: list[str] = field(default_factory=list)
    first_examples: list[int] = field(default_factory=list)
    lines: "array[int]" = field(default_factory=lambda: array("I"))

    # For each data source, its path and the index of its first example.
    sources: list[tuple[str, int]] = field(default_factory=list)

    def add(self, file: str, line: int) -> None:
        if self.files[-1:] != [file]:
            self.files.append(file)
            self.first_examples.append(len(self.lines))
        self.lines.append(line)

    def of(self, example: int) -> str:
        return f"{self.files[bisect.bisect(self.first_examples, example) - 1]}:{self.lines[example]}"


@dataclass(frozen=True)
class Survey:
    """The results of validating and hashing every example, before any tokenizing."""

    # A hash of the examples' content. It does not depend on the files' location, format or encoding.
    fingerprint: str
    # A second hash, of the tool calls' arguments exactly as they are written in the data. Unlike `fingerprint`, it
    # changes with their spacing. The token cache's key needs it, because some chat templates copy the arguments
    # verbatim, so that their spacing changes the tokens.
    spelling: str
    shapes: frozenset[type]
    places: Places
    characters: int
    # Two hashes per example, interleaved: the hash of the example's prompt, then the hash of the whole example.
    keys: "array[int]"
    # An error message about the first unused column that seems to matter, such as a rating that marks replies as bad.
    # If there is such a message, a new run refuses to start.
    problem: str | None
    # The file of each distinct image, keyed by the image's digest.
    image_files: dict[str, Path] = field(default_factory=dict)

    @classmethod
    def of(cls, reader: Reader, vocabulary: int) -> "Survey":
        """Read, check and hash every example. Raises BadInput for the first that is broken."""
        content, spelling = hashlib.sha256(), hashlib.sha256()
        characters = 0
        places = Places()
        keys = array("Q")
        remarks = _Remarks()
        shapes: set[type] = set()
        last_source = None
        with (
            Counting("Checking examples", None) as progress,
            remembered_digests(reader.name) as image_paths,
            closing(_parsed_rows(reader, vocabulary)) as rows,
        ):
            images = _Images(image_paths)
            for source, record, shape, columns, example in rows:
                if source is not last_source:
                    places.sources.append((source.path, len(places.lines)))
                    last_source = source
                    votes = Votes()
                if isinstance(example, Pair) and not reader.kind.sums_replies:
                    raise BadInput(_not_for_pairs(record, source))
                if isinstance(example, Conversation | Tokens) and example.is_desirable is not None:
                    votes.add(record, columns["label"])
                    content.update(b"desirable" if example.is_desirable else b"undesirable")
                shapes.add(type(example))
                sides = (example.chosen, example.rejected) if isinstance(example, Pair) else (example,)
                for side in sides:
                    written = _AS_JSON({name: getattr(side, name) for name in _STATED[type(side)]}).encode()
                    content.update(written)
                    characters += len(written)
                    if not isinstance(side, Tokens):
                        for image in side.images:
                            content.update(image.digest.encode())
                        images.add(side, record)
                    shapes.add(type(side))
                    if isinstance(side, Conversation):
                        spelling.update(_AS_JSON(side.written_arguments).encode() if side.written_arguments else b"[]")
                        if side.has_weights and not remarks.first_weighted:
                            remarks.first_weighted = record.place
                keys.extend(example_keys(example))
                remarks.add(source, record, shape, columns, has_images=bool(getattr(sides[0], "images", ())))
                places.add(record.file, record.line)
                progress.add(1)
        if reader.limit is None:
            check_columns_used(reader.sources, remarks.parts)
        problem = remarks.problem()
        remarks.tell(reader.notes, lists_unread=not problem)
        return cls(
            fingerprint=content.hexdigest(),
            spelling=spelling.hexdigest(),
            shapes=frozenset(shapes),
            places=places,
            characters=characters,
            keys=keys,
            problem=problem,
            image_files=images.files,
        )


# A row's source, its record, its data format, the column of each of the format's fields, and its example.
_ParsedRow = tuple[Source, Record, str, dict[str, str], Example]


def _parsed_rows(reader: Reader, vocabulary: int) -> Generator[_ParsedRow, None, None]:
    """Parse every row, in order. Rows whose images may have to be downloaded are parsed several at a time."""

    def parsed(source: Source, record: Record) -> _ParsedRow:
        shape, columns = shape_of(record, source, reader.kind)
        return source, record, shape, columns, parse_shape(record, source, shape, columns, vocabulary)

    if not any(source.fetch_images for source in reader.sources):
        yield from (parsed(source, record) for source, record in reader)
        return
    pool = ThreadPoolExecutor(_DOWNLOADS)
    pending: deque[Future[_ParsedRow]] = deque()
    try:
        for source, record in reader:
            pending.append(pool.submit(parsed, source, record))
            if len(pending) > 2 * _DOWNLOADS:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        pool.shutdown(cancel_futures=True)


class _Images:
    """Collects the examples' image files. If there are any, it rejects a row that has `<image>` but no image."""

    def __init__(self, paths: set[str]) -> None:
        self.files: dict[str, Path] = {}
        self._paths = paths  # Every image's path, even if another file has the same bytes.
        # The error for the first row that has a placeholder but no image. It is raised only if another row has an
        # image, because `<image>` is ordinary text in data without images.
        self._first_lack: str | None = None

    def add(self, example: Text | Conversation, record: Record) -> None:
        for image in example.images:
            self.files.setdefault(image.digest, image.path)
            self._paths.add(str(image.path))
        if not example.images and not self._first_lack:
            texts = [example.text] if isinstance(example, Text) else [turn["content"] for turn in example.messages]
            if placeholders := sum(text.count(PLACEHOLDER) for text in texts):
                self._first_lack = f"{record.place}: {count_mismatch(placeholders, 0)}."
        if self.files and self._first_lack:
            raise BadInput(self._first_lack)


class _Remarks:
    """Collects warnings while the examples are checked.

    The warnings are about unused columns, rows that lack an instruction, and per-turn weights other than 0 or 1.
    """

    def __init__(self) -> None:
        self.parts: set[str] = set()
        self.first_weighted: str | None = None
        self._has_images = False
        self._image_columns: set[str] = set()
        # The `id` of each source that has images.
        self._sources_with_images: set[int] = set()
        # The image columns of the first row that has several.
        self._several_image_columns: list[str] = []
        self._unread: dict[tuple[int, str], UnreadColumns] = {}
        self._with_instructions: set[str] = set()
        self._without_instruction: dict[str, list[int]] = {}

    def add(self, source: Source, record: Record, shape: str, columns: dict[str, str], has_images: bool) -> None:
        if has_images:
            self._has_images = True
            self._sources_with_images.add(id(source))
            image_columns = image_columns_in(columns)
            self._image_columns.update(image_columns)
            if len(image_columns) > 1 and not self._several_image_columns:
                self._several_image_columns = image_columns
        self.parts.update(columns)
        if shape == "alpaca":
            self._with_instructions.add(record.file)
        elif columns.get("prompt", "").casefold() == "input":
            lines = self._without_instruction.setdefault(record.file, [])
            if len(lines) < _MOST_LINES:
                lines.append(record.line)
        if len(record.fields) > len(columns):
            key = id(source), shape
            if key not in self._unread:
                self._unread[key] = UnreadColumns(source, shape, columns)
            self._unread[key].add(record, columns, has_images)

    def problem(self) -> str | None:
        problems = [unread.problem(self._image_columns, self._has_images) for unread in self._unread.values()]
        for (source_id, _), unread in self._unread.items():
            if source_id in self._sources_with_images:
                problems.append(unread.question_problem())
        return next(filter(None, problems), None)

    def tell(self, notes: list[str], lists_unread: bool) -> None:
        names = list(dict.fromkeys(name for unread in self._unread.values() for name in unread.names))
        if self._several_image_columns:
            listed = ", ".join(f"{name!r:.40}" for name in self._several_image_columns[:_MOST_NOTES])
            log.info("Images are read from the columns %s. To read only one, name it in data.columns.images.", listed)
        if names and lists_unread:
            log.info("Columns that are not read: %s.", ", ".join(f"{name!r:.40}" for name in names[:_MOST_NOTES]))
        for file in sorted(self._with_instructions & self._without_instruction.keys())[:_MOST_NOTES]:
            lines = textwrap.shorten(number_ranges(self._without_instruction[file]), 80, placeholder=" ...")
            log.warning("%s: no instruction on line %s, unlike the others, so the input alone is asked.", file, lines)
        if place := self.first_weighted:
            log.warning("a turn's weight is read as 0 or as 1, and no other; the first other is in %s.", place)
        tell_notes(notes)


def tell_notes(notes: list[str]) -> None:
    """Log a reader's notes about the files and rows that it skipped."""
    for note in notes[:_MOST_NOTES]:
        log.warning("%s", note)
    if len(notes) > _MOST_NOTES:
        log.warning("and %d more such notes.", len(notes) - _MOST_NOTES)


def check_columns_used(sources: Sequence[Source], parts: set[str]) -> None:
    """Raise BadInput if `data.columns` maps a field, such as `prompt`, that was not read from any example.

    `parts` holds the names of the fields that were read from at least one example.
    """
    for part, column in (pair for source in sources for pair in source.columns.items()):
        if part not in parts:
            raise BadInput(
                f"data.columns.{part}={column} has no effect: no example has that column, in a shape with that "
                f"part. The parts that were read are {', '.join(sorted(parts))}."
            )


def _not_for_pairs(record: Record, source: Source) -> str:
    """Return the error message for when `record` is a preference pair but the objective, such as SFT, takes none."""
    columns = shape_of(record, source, SINGLE)[1]
    advice = f"{record.place} is a pair of a chosen and a rejected reply, so add objective=dpo (or simpo, or orpo)."
    if "chosen" not in columns:
        return advice
    chosen = reply_turns(record.fields[columns["chosen"]], "")
    part = "messages" if isinstance(chosen, list) and opens_with_a_question(chosen) else "completion"
    override = shlex.quote(f"data.columns.{part}={columns['chosen']}")
    return f"{advice} To train on the chosen replies alone, add {override}."
