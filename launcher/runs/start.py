"""The folder start/, a snapshot of the tokenizer, chat template and adapter that a run began with.

Each checkpoint has hard links to it, so later edits to the original files cannot change the run's result.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from launcher.utils.disk import sync

NAME = "start"


@dataclass(frozen=True)
class Start:
    """The paths within a start/ folder."""

    path: Path

    @classmethod
    def within(cls, run_or_checkpoint: Path) -> "Start":
        return cls(run_or_checkpoint / NAME)

    @property
    def result(self) -> Path:
        """The folder with the files of model/ that training does not change, such as the tokenizer's."""
        return self.path / "result"

    @property
    def adapter(self) -> Path:
        """The copy of the adapter that `model.adapter` names."""
        return self.path / "adapter"

    @property
    def template(self) -> Path:
        """A copy of the file that `data.chat_template` names."""
        return self.path / "chat_template.jinja"

    def link_into(self, checkpoint: Path) -> None:
        """Recreate start/ inside a checkpoint's folder, with hard links where possible."""
        copy = shutil.copytree(self.path, checkpoint / NAME, copy_function=_link)
        for written in [*copy.rglob("*"), copy]:
            sync(written)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # The target is on another file system, or the file system has no hard links.
        shutil.copyfile(source, target)
