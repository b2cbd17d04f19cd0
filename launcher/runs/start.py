"""The folder start/, a snapshot of the tokenizer, chat template and adapter that a run began with.

Each checkpoint has hard links to the snapshot's files. So later edits to the original files cannot change the model
that the run produces.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from launcher.utils.disk import sync

NAME = "start"


@dataclass(frozen=True)
class Start:
    """The paths within a start/ folder, which is a snapshot of the files that a run began with."""

    path: Path

    @classmethod
    def within(cls, run_or_checkpoint: Path) -> "Start":
        return cls(run_or_checkpoint / NAME)

    @property
    def result(self) -> Path:
        """The subfolder with files, such as the tokenizer's, that are later copied into the trained model's folder."""
        return self.path / "result"

    @property
    def adapter(self) -> Path:
        """The path of the run's own copy of the adapter given in `model.adapter`."""
        return self.path / "adapter"

    @property
    def template(self) -> Path:
        """The path of the run's own copy of the template file given in `data.chat_template`."""
        return self.path / "chat_template.jinja"

    def link_into(self, checkpoint: Path) -> None:
        """Copy this start/ folder into a checkpoint's folder, using hard links where possible."""
        copy = shutil.copytree(self.path, checkpoint / NAME, copy_function=_link)
        for written in [*copy.rglob("*"), copy]:
            sync(written)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # The target is on another file system, or the file system has no hard links.
        shutil.copyfile(source, target)
