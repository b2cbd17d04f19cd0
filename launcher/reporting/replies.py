"""Streaming generated replies to standard output."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from launcher.errors import printable

log = logging.getLogger(__name__)


def last_words(prompt: str | list[dict[str, Any]]) -> str:
    return prompt if isinstance(prompt, str) else str(prompt[-1]["content"])


class ReplyPrinter:
    """Prints generated replies to standard output.

    With `repeats_prompts`, each reply is preceded by its prompt. Otherwise only the reply is printed, so that it can be
    piped.
    """

    def __init__(self, repeats_prompts: bool) -> None:
        self._repeats_prompts = repeats_prompts
        self._has_printed = False

    def begin(self, prompt: str | list[dict[str, Any]], base_reply: str | None) -> Callable[[str], None]:
        """Start printing a reply, and return a function that prints each piece of the reply's text.

        This first prints the prompt if `repeats_prompts` is set, and the base model's reply if `base_reply` is given.
        """
        if self._repeats_prompts:
            gap = "\n" if self._has_printed else ""
            self._write(f"{gap}> {last_words(prompt)}\n")
        if base_reply is not None:
            self._write(f"Base:  {base_reply}\nTuned: ")
        self._has_printed = True
        return self._write

    def end(self, is_cut: bool) -> None:
        self._write("\n")
        if is_cut:
            log.info("That reply reached --max-new-tokens.")

    def _write(self, text: str) -> None:
        text = text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)
        print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
