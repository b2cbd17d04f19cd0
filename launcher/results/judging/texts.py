"""Comparing an answer with the expected one as text."""

import re
import unicodedata

# Scripts that put no space between words, or that join particles to them: Thai, Lao, Myanmar, Khmer, Chinese, Japanese
# and Korean.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\ud7ff\uf900-\ufaff\U00020000-\U0003ffff"
_LETTER_OR_DIGIT = rf"[^\W_{_UNSPACED}]"
_NO_BREAK_SPACES = str.maketrans("\u00a0\u202f", "  ")
_CURLY_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def is_same_text(answer: str, expected: str) -> bool:
    """Return whether two texts differ only in ways that cannot be seen, such as spaces at the end of a line."""
    return _visible_lines(answer) == _visible_lines(expected)


def _visible_lines(text: str) -> list[str]:
    text = unicodedata.normalize("NFC", text).translate(_NO_BREAK_SPACES)
    return [line.rstrip() for line in text.strip().splitlines()]


def contains_text(answer: str, expected: str) -> bool:
    """Return whether `expected` is in `answer` as whole words, whatever the case and the spacing.

    So "safe" is not in "unsafe", and "7" is not in "72", "7.5" or "-7".
    """
    wanted = _folded(expected)
    wanted = wanted.removesuffix(".") or wanted
    pattern = re.escape(wanted)
    if re.match(_LETTER_OR_DIGIT, wanted[:1]):
        pattern = rf"(?<!{_LETTER_OR_DIGIT}){pattern}"
    if re.match(_LETTER_OR_DIGIT, wanted[-1:]):
        pattern = rf"{pattern}(?!{_LETTER_OR_DIGIT})"
    if wanted[:1].isdigit():
        pattern = rf"(?<!\d[.,])(?<!(?<!\w)[-\u2212]){pattern}"
    if wanted[-1:].isdigit():
        pattern = rf"{pattern}(?![.,]\d)"
    return bool(re.search(pattern, _folded(answer)))


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().translate(_CURLY_QUOTES).split())
