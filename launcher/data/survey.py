"""A pass over the examples that checks each one, without tokenizing."""

import bisect
import hashlib
import json
import logging
import shlex
import textwrap
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

from launcher.data.examples import Conversation, Pair, for_pairs, parse_example, shape_of, unseen_media
from launcher.data.messages import opens_with_a_question, reply_turns
from launcher.data.readers import Reader
from launcher.data.readers.record import Record
from launcher.errors import BadInput
from launcher.recipe.schema import Source
from launcher.reporting.terminal import Counting
from launcher.units import number_ranges

log = logging.getLogger(__name__)

_MOST_NOTES = 10
_MOST_LINES = 1000


@dataclass
class Places:
    """Where each example is. It is not cached with the tokens, which a copy of the data elsewhere shares."""

    files: list[str] = field(default_factory=list)
    first_examples: list[int] = field(default_factory=list)
    lines: "array[int]" = field(default_factory=lambda: array("I"))

    # Each source's path, and the number of its first example.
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
    # Of the examples alone: the same for a copy elsewhere, or in another format or encoding.
    fingerprint: str
    # Of what the fingerprint leaves out, and some templates show.
    spelling: str
    shapes: frozenset[type]
    places: Places
    characters: int
    # About the first conversation that stands beside an image or a sound.
    media_problem: str | None

    @classmethod
    def of(cls, reader: Reader, vocabulary: int, takes_pairs: bool = False) -> "Survey":
        """Check the examples. For an objective that `takes_pairs` they all have to be pairs, and otherwise none."""
        content, places, characters = hashlib.sha256(), Places(), 0
        shapes: set[type] = set()
        parts: set[str] = set()
        unread: dict[str, None] = {}
        spelling, media_problem, first_weighted, last_source = hashlib.sha256(), None, None, None
        with_instructions: set[str] = set()
        without_instruction: dict[str, list[int]] = {}
        with Counting("Checking examples", None) as progress:
            for source, record in reader:
                read_as = for_pairs(source) if takes_pairs else source
                example = parse_example(record, read_as, vocabulary)
                if isinstance(example, Pair) and not takes_pairs:
                    raise BadInput(_not_for_pairs(record, source))
                shapes.add(type(example))
                for one in (example.chosen, example.rejected) if isinstance(example, Pair) else (example,):
                    stated = {part.name: getattr(one, part.name) for part in fields(one) if part.compare}
                    written = json.dumps(stated, sort_keys=True, default=str).encode()
                    content.update(written)
                    characters += len(written)
                    shapes.add(type(one))
                    if isinstance(one, Conversation):
                        spelling.update(json.dumps(one.written_arguments).encode())
                        first_weighted = first_weighted or (record.place if one.has_weights else None)
                shape, columns = shape_of(record, read_as)
                if shape == "alpaca":
                    with_instructions.add(record.file)
                elif columns.get("prompt", "").casefold() == "input":
                    lines_without = without_instruction.setdefault(record.file, [])
                    lines_without += [record.line] if len(lines_without) < _MOST_LINES else []
                parts.update(columns)
                media_problem = media_problem or unseen_media(record, source, shape, columns)
                if len(record.fields) > len(columns) and len(unread) < _MOST_NOTES:
                    unread |= {
                        name: None for name, value in record.fields.items() if value and name not in columns.values()
                    }
                if source is not last_source:
                    places.sources.append((source.path, len(places.lines)))
                    last_source = source
                places.add(record.file, record.line)
                progress.add(1)
        if reader.limit is None:
            check_columns_used(reader.sources, parts)
        if unread:
            log.info(
                "Columns that are not read: %s.", ", ".join(f"{name!r:.40}" for name in list(unread)[:_MOST_NOTES])
            )
        for file in sorted(with_instructions & without_instruction.keys())[:_MOST_NOTES]:
            lines = textwrap.shorten(number_ranges(without_instruction[file]), 80, placeholder=" ...")
            log.warning("%s: no instruction on line %s, unlike the others, so the input alone is asked.", file, lines)
        if first_weighted:
            log.warning("a turn's weight is read as 0 or as 1, and no other; the first other is in %s.", first_weighted)
        for note in reader.notes[:_MOST_NOTES]:
            log.warning("%s", note)
        if len(reader.notes) > _MOST_NOTES:
            log.warning("and %d more such notes.", len(reader.notes) - _MOST_NOTES)
        return cls(content.hexdigest(), spelling.hexdigest(), frozenset(shapes), places, characters, media_problem)


def check_columns_used(sources: Sequence[Source], parts: set[str]) -> None:
    """Check that every part that `data.columns` names is among those that some example had."""
    for part, column in (pair for source in sources for pair in source.columns.items()):
        if part not in parts:
            raise BadInput(
                f"data.columns.{part}={column} has no effect: no example has that column, in a shape with that "
                f"part. The parts that were read are {', '.join(sorted(parts))}."
            )


def _not_for_pairs(record: Record, source: Source) -> str:
    columns = shape_of(record, source)[1]
    advice = f"{record.place} is a pair of a chosen and a rejected reply, so add objective=dpo (or simpo, or orpo)."
    if "chosen" not in columns:
        return advice
    chosen = reply_turns(record.fields[columns["chosen"]], "", has_prompt=True)
    part = "messages" if isinstance(chosen, list) and opens_with_a_question(chosen) else "completion"
    override = shlex.quote(f"data.columns.{part}={columns['chosen']}")
    return f"{advice} To train on the chosen replies alone, add {override}."
