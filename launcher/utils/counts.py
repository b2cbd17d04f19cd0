"""Reading a number of tokens as people write it."""

import re
from decimal import Decimal

from launcher.errors import BadInput

_POWERS_OF_TEN = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_MOST_TOKENS = 10**15
# Digits, which may be in groups of three; then decimals, an exponent and a letter such as M, all optional.
_COUNT = re.compile(r"((?:\d{1,3}(?:[,_]\d{3}){1,5}|\d{1,18})(?:\.\d{1,18})?(?:e\+?\d{1,2})?)\s*([kmbgt]?)")


def parse_tokens(written: str | float) -> int:
    """Parse `--tokens`, such as 200M, 1.5B, 2e8 or 200,000,000. The letters are powers of ten, so 1k is 1,000."""
    match = _COUNT.fullmatch(str(written).strip().lower())
    # In "1,500M" the comma could be a decimal mark, so commas are allowed only without a letter.
    if match and not (match[2] and "," in match[1]):
        count = Decimal(match[1].replace(",", "")).scaleb(_POWERS_OF_TEN[match[2]])
        if 1 <= count <= _MOST_TOKENS and count == int(count):
            return int(count)
    raise BadInput(f"--tokens has {written!r}, which should be a whole number from 1 to 1000T, such as 200M or 1.5B.")
