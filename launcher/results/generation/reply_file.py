"""The file that `generate --to` writes: each row of the input with its reply, in order, and resumable.

The file is JSON Lines, and grows by appending. A hidden file beside it records the settings that the replies were made
with. A command resumes the file only if those settings are its own, and every line is of the row at that position.
"""

import fcntl
import hashlib
import io
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from launcher.errors import BadInput, Refusal, RunFailed
from launcher.results.generation.json_lines import json_line
from launcher.results.generation.prompt_files import PromptRow
from launcher.results.generation.prompt_images import images_of
from launcher.results.generation.prompts import as_plain
from launcher.utils.disk import explaining_no_room, replace_json

log = logging.getLogger(__name__)

_SUFFIXES = (".jsonl", ".ndjson")
# What a row without a prompt gets. Training leaves out a row whose reply is empty.
_NO_REPLY = {"reply": "", "is_cut": False}
_START_AGAIN = "Choose another --to, or delete that file to start again."


class _Line(NamedTuple):
    """What a line of the file has from the input."""

    columns: dict[str, Any]
    has_prompt: bool


class ReplyFile:
    """Appends each row's reply to a file, after any replies that an earlier command wrote there.

    The first call of `done` or `add` locks the file until `close`, or the end of a `with` block. A copy that is pickled
    after that writes under the original's lock, so one process can check the file and another can fill it.
    """

    def __init__(self, path: Path, rows: Sequence[PromptRow], settings: dict[str, Any]) -> None:
        """`settings` has whatever decides the replies, such as the model's identity and the temperature."""
        self.path = Path(path).absolute()
        self._input = rows[0].file
        if os.path.exists(self.path) and os.path.exists(self._input) and self.path.samefile(self._input):  # noqa: PTH110
            raise BadInput(f"--to {path} is the file of prompts itself. Choose another name.")
        if self.path.suffix.lower() not in _SUFFIXES:
            raise BadInput(f"--to writes JSON Lines, so its name should end in .jsonl, unlike {path}.")
        self._record_path = self.path.with_name(f".{self.path.name}.settings")
        self._settings = json.loads(json_line(settings))
        # Equal rows give other prompts if other columns are read, which the first prompt is enough to show.
        first = {"prompt": as_plain(rows[0].prompt), "images": [image.digest for image in images_of(rows[0].prompt)]}
        self._first_prompt = hashlib.sha256(json_line(first)).hexdigest()
        self._lines: list[_Line] = []
        for row in rows:
            self._lines += [_Line(columns, has_prompt=False) for columns in row.unasked_before]
            self._lines.append(_Line(row.columns, has_prompt=True))
            self._lines += [_Line(columns, has_prompt=False) for columns in row.unasked_after]
        self._column_names = {name for line in self._lines for name in line.columns}

        self._lock: io.FileIO | None = None
        self._is_locked = False
        self._was_created = False
        # The rest describes the file, and is set by `done`: the names of the fields that were added to its rows, how
        # many lines it has, and how many bytes.
        self._field_names: list[str] = []
        self._count = 0
        self._size: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None, "_size": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the lock. If this object created the file and no reply was added, also remove the file."""
        if not self._lock:
            return
        with suppress(OSError):
            if self._was_created and not self.path.stat().st_size:
                self.path.unlink()
        self._lock.close()
        self._lock = None
        self._is_locked = False
        self._size = None

    def done(self) -> list[dict[str, Any]]:
        """Return the fields that the file has for the first rows, as they were given to `add`.

        A last line that a killed command left unfinished is removed. If the file is not the start of what this command
        would write, this raises BadInput and changes nothing.
        """
        try:
            self._take_lock()
            with self.path.open("r+b") as file:
                replies = self._read(file)
                self._size = file.seek(0, os.SEEK_END)
        except OSError as error:
            raise BadInput(f"cannot write to {self.path}: {error.strerror}. Choose another --to.") from None
        if self._count:
            self._append_unasked()
        return replies

    def add(self, fields: dict[str, Any]) -> None:
        """Append the line of the next row that has a prompt: the row's columns, and then `fields`."""
        if self._size is None:
            self.done()
        if not self._count or fields.keys() - set(self._field_names):
            self._write_record(fields)
        self._append_unasked()
        self._append(fields)
        self._append_unasked()

    def _take_lock(self) -> None:
        if self._is_locked:
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._was_created = not os.path.lexists(self.path)
        if self.path.exists() and not self.path.is_file():
            raise BadInput(f"--to {self.path} is not a plain file. Choose another name.")
        lock = io.FileIO(self.path, "a")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise Refusal(
                "duplicate-job", f"another command is writing {self.path}.\n  Wait for it, or choose another --to."
            ) from None
        except OSError:
            pass  # Some shared file systems have no flock. There, `_append` notices another writer.
        self._lock = lock
        self._is_locked = True

    def _read(self, file: io.BufferedRandom) -> list[dict[str, Any]]:
        """Check every line, mend the last if it lacks its end, and return the fields of the rows with a prompt."""
        self._count = 0
        self._field_names = []
        if not file.peek(1):
            return []
        self._check_record()
        replies = []
        for written in file:
            fields = self._fields_in(written)
            if fields is None and self._is_torn(written):
                file.truncate(file.tell() - len(written))
                break
            if fields is None:
                raise BadInput(
                    f"{self.path}, line {self._count + 1} is not row {self._count + 1} of {self._input} with a reply, "
                    f"so one of the files has changed. {_START_AGAIN}"
                )
            if self._lines[self._count].has_prompt:
                replies.append(fields)
            self._count += 1
            if not written.endswith(b"\n"):
                file.write(b"\n")
        return replies

    def _fields_in(self, written: bytes) -> dict[str, Any] | None:
        """Return the fields that a line adds to the next row, or None if it is not that row's line."""
        try:
            fields = json.loads(written)
        except (ValueError, RecursionError):
            return None
        if not isinstance(fields, dict) or self._count == len(self._lines):
            return None
        for name, value in json.loads(json_line(self._lines[self._count].columns)).items():
            was_renamed = name in self._field_names and self._spare_name(name) in fields
            key = self._spare_name(name) if was_renamed else name
            if key not in fields or fields.pop(key) != value:
                return None
        return fields if fields and fields.keys() <= {*self._field_names, *_NO_REPLY} else None

    def _is_torn(self, written: bytes) -> bool:
        """Return whether an unfinished line begins as the next row's line does, and so is none of the user's text."""
        if written.endswith(b"\n") or self._count == len(self._lines):
            return False
        written = written.rstrip(b"\0")  # A file system may pad a file with zeros after a power cut.
        start = json_line(self._kept_columns(self._lines[self._count].columns)).removesuffix(b"}\n")
        return written.startswith(start) or start.startswith(written)

    def _kept_columns(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Return a row's columns, with another name for each that a field would overwrite."""
        return {self._spare_name(name) if name in self._field_names else name: value for name, value in columns.items()}

    def _spare_name(self, name: str) -> str:
        while name in self._column_names:
            name = f"input_{name}"
        return name

    def _check_record(self) -> None:
        try:
            record = json.loads(self._record_path.read_bytes())
            settings, first_prompt, self._field_names = dict(record["settings"]), record["prompt"], record["fields"]
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            raise BadInput(
                f"{self.path} exists, and has no record beside it that shardfit wrote it. {_START_AGAIN}"
            ) from None
        for name in self._settings | settings:
            if settings.get(name) != self._settings.get(name):
                raise BadInput(
                    f"{self.path} has replies made with {name}={settings.get(name)!r:.200}, and this command has "
                    f"{self._settings.get(name)!r:.200}. {_START_AGAIN}"
                )
        if first_prompt != self._first_prompt:
            raise BadInput(f"{self.path} has replies to other prompts than those of {self._input}. {_START_AGAIN}")

    def _write_record(self, fields: dict[str, Any]) -> None:
        names = list(dict.fromkeys([*self._field_names, *_NO_REPLY, *fields]))
        for name in names:
            if name in self._column_names and name not in self._field_names:
                log.info("The input's column %s is written as %s.", name, self._spare_name(name))
        self._field_names = names
        with self._writing():
            replace_json(self._record_path, {"settings": self._settings, "prompt": self._first_prompt, "fields": names})

    def _append_unasked(self) -> None:
        while self._count < len(self._lines) and not self._lines[self._count].has_prompt:
            self._append(_NO_REPLY)

    def _append(self, fields: dict[str, Any]) -> None:
        line = json_line(self._kept_columns(self._lines[self._count].columns) | fields)
        with self._writing(), self.path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) != self._size:
                raise RunFailed(f"{self.path} was changed by another program while replies were written to it.")
            file.write(line)
            self._size = file.tell()
        self._count += 1

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with explaining_no_room(self.path, "Make room, and run the same command to go on."):
                yield
        except OSError as error:
            raise RunFailed(f"cannot write to {error.filename or self.path}: {error.strerror}.") from None
