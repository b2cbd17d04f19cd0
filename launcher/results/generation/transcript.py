"""Putting replies, which end in any order, back in the order of their prompts."""

import logging
import time
from typing import Any, Self

from launcher.reporting.replies import ReplyPrinter
from launcher.results.generation.decoding import Answers, Reply
from launcher.results.generation.prompt_images import images_of
from launcher.results.generation.prompts import Prompt, as_plain, as_shown
from launcher.results.generation.reply_file import ReplyFile
from launcher.utils.terminal import Counting
from launcher.utils.units import counted, format_seconds

log = logging.getLogger(__name__)


class Transcript:
    """Collects replies. Each is written to `file`, or else printed, as soon as all earlier replies have been.

    `results` has the replies in order, as `--json` prints them. It begins with the replies that `file` already has.
    """

    def __init__(
        self, prompts: list[Prompt], with_base: bool, file: ReplyFile | None, printer: ReplyPrinter | None
    ) -> None:
        self._prompts = prompts
        self._with_base = with_base
        self._file = file
        self._printer = None if file else printer
        self._waiting = Answers()
        earlier = file.done() if file else []
        self.results = [prompt_fields(prompt) | fields for prompt, fields in zip(prompts, earlier, strict=False)]
        self._new_replies = (len(prompts) - len(earlier)) * (2 if with_base else 1)
        self._progress = Counting("Replies", self._new_replies)
        self._started = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.__exit__(None, None, None)

    def add(self, index: int, of_base: bool, reply: Reply) -> None:
        waiting = self._waiting
        waiting.add(index, of_base, reply)
        if not self._printer:  # A progress bar would be drawn over printed replies.
            self._progress.add(1)
        while (first := len(self.results)) in waiting.tuned and (first in waiting.base or not self._with_base):
            self._record(self._prompts[first], waiting.tuned.pop(first), waiting.base.pop(first, None))

    def summarise(self) -> None:
        """Log how long the replies took and how many were cut off, unless they were printed."""
        if self._printer:
            return
        seconds = format_seconds(time.monotonic() - self._started)
        where = f" They are in {self._file.path}." if self._file else ""
        log.info("%s took %s.%s", counted(self._new_replies, "answer"), seconds, where)
        if cut := sum(result["is_cut"] for result in self.results):
            log.info("%s of %s reached --max-new-tokens, and have is_cut.", f"{cut:,}", f"{len(self.results):,}")

    def _record(self, prompt: Prompt, reply: Reply, base: Reply | None) -> None:
        fields = reply_fields(reply, base)
        if self._file:
            # Token ids would make the file several times as large, and mean nothing to another model.
            fields = {name: value for name, value in fields.items() if name not in ("tokens", "base_tokens")}
            self._file.add(fields)
        self.results.append(prompt_fields(prompt) | fields)
        if self._printer:
            self._printer.begin(as_shown(prompt), base.text if base else None)(reply.text)
            self._printer.end(reply.is_cut)


def prompt_fields(prompt: Prompt) -> dict[str, Any]:
    fields: dict[str, Any] = {"prompt": as_plain(prompt)}
    if images := images_of(prompt):
        fields["images"] = [str(image.path) for image in images]
    return fields


def reply_fields(reply: Reply, base: Reply | None) -> dict[str, Any]:
    fields = _fields_of(reply)
    if base:
        fields |= {f"base_{name}": value for name, value in _fields_of(base).items()}
    return fields


def _fields_of(reply: Reply) -> dict[str, Any]:
    return {"reply": reply.text, "tokens": reply.tokens, "is_cut": reply.is_cut}
