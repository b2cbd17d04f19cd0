"""start/: what a run fixed as it began. Each checkpoint has it too, so no later edit elsewhere changes the result."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from launcher.utils.disk import sync

NAME = "start"


@dataclass(frozen=True)
class Start:
    path: Path

    @classmethod
    def within(cls, run_or_checkpoint: Path) -> "Start":
        return cls(run_or_checkpoint / NAME)

    @property
    def result(self) -> Path:
        """The result's record, tokenizer and other files that training does not change."""
        return self.path / "result"

    @property
    def adapter(self) -> Path:
        """A copy of `model.adapter`."""
        return self.path / "adapter"

    @property
    def template(self) -> Path:
        """A copy of the file that `data.chat_template` names."""
        return self.path / "chat_template.jinja"

    def link_into(self, checkpoint: Path) -> None:
        copy = shutil.copytree(self.path, checkpoint / NAME, copy_function=_link)
        for written in [*copy.rglob("*"), copy]:
            sync(written)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # It is on another disk, or one without hard links.
        shutil.copyfile(source, target)
