"""A run's replies/ folder, which holds the replies to the held-out questions at each evaluation."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.utils.disk import delete_drafts, replace_file

_FILE_NAME = re.compile(r"step-(0|[1-9][0-9]*)\.jsonl")
_KEYS = {"place", "prompt", "expected", "reply", "is_cut", "scores"}


@dataclass(frozen=True)
class ReplyFolder:
    """Has a file `step-<N>.jsonl` for each evaluation, with a line for each question. Step 0 is the base model."""

    path: Path

    def of_step(self, step: int) -> Path:
        return self.path / f"step-{step}.jsonl"

    def write(self, step: int, lines: Iterable[dict[str, Any]]) -> None:
        self.path.mkdir(exist_ok=True)
        text = "".join(json.dumps(line, ensure_ascii=False, allow_nan=False) + "\n" for line in lines)
        replace_file(self.of_step(step), text)

    def rewind(self, steps_done: int) -> None:
        """Delete the replies that a run which goes on after `steps_done` steps has not reached yet."""
        delete_drafts(self.path / "step-*.jsonl")
        stale = [file for step, file in self._by_step().items() if step > steps_done or not steps_done]
        for file in filter(_was_written_by_a_run, stale):
            file.unlink()
            with suppress(OSError):  # The folder goes with its last file.
                self.path.rmdir()

    def foreign_file(self) -> Path | None:
        """Return a file of the user's that is in the way of a run's replies, if there is one."""
        if self.path.exists() and not self.path.is_dir():
            return self.path
        return next((file for file in self._by_step().values() if not _was_written_by_a_run(file)), None)

    def _by_step(self) -> dict[int, Path]:
        files = self.path.glob("step-*.jsonl")
        return {int(match[1]): file for file in files if (match := _FILE_NAME.fullmatch(file.name))}


def _was_written_by_a_run(file: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError), file.open("rb") as stream:
        return bool(json.loads(stream.readline()).keys() == _KEYS)
    return False
