"""Finding the number that a text gives as its answer, and comparing two such numbers."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

# A decimal counts as a fraction such as 1/3 if it is right to at least this many places.
_FEWEST_PLACES = 3
# Floats in data carry rounding errors, as in 0.30000000000000004.
_FLOAT_ERROR = Fraction(1, 10**14)
# Longer runs of digits are not read as numbers, because arithmetic on them is slow.
_MOST_CHARACTERS = 1000

_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![0-9A-Za-z)%-]) - )? [$€£¥]?
    (?:
        (?: (?P<whole>\d+) [ ] )? (?P<numerator>\d+) [ ]?/[ ]? (?P<denominator>\d+) (?![.,]?\d)   # 3/4 or 1 1/2
      | (?P<decimal>
            [1-9]\d{0,2} (?:,\d{2,3})* ,\d{3} (?!\d) (?:\.\d+)?                                   # 1,234.50
          | (?<!\d,) (?P<has_decimal_comma> (?:[1-9]\d{0,2} (?:\.\d{3})+ | \d+) ,\d+ ) (?![.,]?\d)  # 1.234,5
          | \d+ (?:\.\d+)?
          | (?<![\w.]) \.\d+
        )
        (?: [eE] (?P<exponent>[-+]?\d{1,3}) (?!\d) )?
    )
    """,
    re.VERBOSE,
)
# Each pattern is replaced in turn, to write LaTeX and typographic forms in the way that `_NUMBER` reads.
_PLAIN_FORMS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"[\u2212\u2013]", "-"),
        (r"\{,\}|,\\!", ","),
        (r"(?<=\d)(?<!\d{4})(?:\\,|[ '\u00a0\u2009\u2019\u202f])(?=\d{3}(?![\d/]))", ""),
        (r"\\\$", "$"),
        (r"\\ |~", " "),
        (r"\\(?:textbf|mathbf|boldsymbol)\{([^{}]*)\}", r"\1"),
        (r"\^\{?\\circ\}?|\\[!,;%]|\\left|\\right|\*\*", ""),
        (r"(?<=\d) ?(?:\\times|\\cdot|[×x*]) ?10\^\{?([-+]?\d+)\}?", r"e\1"),
        (r"(?<=\d)(?=\\[dt]?frac)", " "),
        (r"\\[dt]?frac ?(?:\{ ?(-?\d+) ?\}|(\d)) ?(?:\{ ?(\d+) ?\}|(\d))", r"\1\2/\3\4"),
        (r"\\(?:text|mathrm|mbox)\{([^{}]*)\}(?:\^\{?[23]\}?)?", r" \1 "),
        (r"\b([cmk]?m|ft|in)\^[23]", r"\1"),
    )
]
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
# GSM8K's last line. It holds nothing but the number, unlike a Markdown heading such as "#### 1. Add them".
_AFTER_HASHES = re.compile(r"####[ \t]*([^\sA-Za-z#]+)[ \t\r]*$", re.MULTILINE)
# A numbered list that follows "the answer:" explains it, and is not it.
_SAYS_ANSWER = re.compile(r"\banswer(?: is\b:?+|:| =)(?![ \t\r]*\n\s*1[.)][ \t]+\S)\s*", re.IGNORECASE)
# A calculation has an operator after its first number. In "6 (6 * 7 = 42)", the brackets hold only an aside.
_CALCULATION = re.compile(r"(?![-$\d.,]+ +[($\d])(?:[-+*/×x÷^()$., \d]|\\times|\\cdot|\\div){1,200}=")
# A number beside one of these is only a part of a formula, as in 2\sqrt{3}, 2^5 or 3\pi.
_FORMULA_BEFORE = re.compile(r"(?:\^\{?|\\sqrt\{?|√|\\[dt]?frac\{|\}\{|(?:\\pi|π|\})/)$")
_FORMULA_AFTER = re.compile(r"\^| ?(?:\\sqrt|\\pi|√|π)")


@dataclass(frozen=True)
class Number:
    value: Fraction
    # The digits after the decimal point, or None for a number that was written as a fraction.
    places: int | None

    def equals(self, other: "Number") -> bool:
        """Return whether two numbers have the same value, or one is a fraction and the other is its rounded decimal."""
        if self.value == other.value:
            return True
        if self.value.denominator == other.value.denominator == 1:
            return False
        error = abs(self.value - other.value)
        for fraction, decimal in ((self, other), (other, self)):
            if fraction.places is None and decimal.places is not None and decimal.places >= _FEWEST_PLACES:
                return error <= max(Fraction(1, 2 * 10**decimal.places), _FLOAT_ERROR * abs(self.value))
        return error <= _FLOAT_ERROR * abs(self.value)


def final_number(text: str) -> Number | None:
    """Return the number that a text gives as its answer, or None if it gives none.

    That is the number after `####`, or else in the last `\\boxed{}`, or else after the last "answer is" or "Answer:",
    or else the last number of the text.
    """
    for pattern, replacement in _PLAIN_FORMS:
        text = pattern.sub(replacement, text)
    for marked in reversed(_AFTER_HASHES.findall(text)):
        if found := _NUMBER.search(marked):
            return _number(found)
    if (boxed := _last_box(text)) is not None:
        return _only_number(boxed.rpartition("=")[2])
    _, *statements = _SAYS_ANSWER.split(text)
    if statements and (found := _NUMBER.search(line := statements[-1].partition("\n")[0])):
        while calculation := _CALCULATION.match(line, found.start()):  # As in "The answer is 8 * 9 = 72".
            if not (result := _NUMBER.search(line, calculation.end())):
                break
            found = result
        return _number(found)
    every = list(_NUMBER.finditer(text))
    return _number(every[-1]) if every else None


def _last_box(text: str) -> str | None:
    """Return what is in a text's last `\\boxed{}`, or None if there is no such box or it is never closed."""
    _, *boxes = _BOX.split(text)
    depth = 1
    for position, character in enumerate(boxes[-1] if boxes else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return boxes[-1][:position]
    return None


def _only_number(text: str) -> Number | None:
    """Return the number in a text that holds only that and perhaps a unit, unlike `x + 1`, `2x` or `(1, 2)`."""
    found = _NUMBER.search(text)
    if not found or text[: found.start()].strip(" ${+"):
        return None
    return _number(found) if re.fullmatch(r"[%°}.]*(?: [^\d+\\-]*)?", text[found.end() :]) else None


def _number(found: re.Match[str]) -> Number | None:
    text = found.string
    is_in_a_formula = _FORMULA_BEFORE.search(text[max(0, found.start() - 8) : found.start()])
    if is_in_a_formula or _FORMULA_AFTER.match(text, found.end()) or len(found[0]) > _MOST_CHARACTERS:
        return None
    sign = -1 if found["minus"] else 1
    if found["denominator"]:
        if not int(found["denominator"]):
            return None
        fraction = Fraction(int(found["numerator"]), int(found["denominator"]))
        return Number(sign * (int(found["whole"] or 0) + fraction), places=None)
    if found["has_decimal_comma"]:
        digits = found["decimal"].replace(".", "").replace(",", ".")
    else:
        digits = found["decimal"].replace(",", "")
    exponent = int(found["exponent"] or 0)
    value = Fraction(Decimal(digits)) * Fraction(10) ** exponent
    return Number(sign * value, places=len(digits.partition(".")[2]) - exponent)
