"""Whether a file named as plain text holds examples. Excel saves tab-delimited tables as .txt, and editors add it."""

import csv
import itertools
import json
import math
from contextlib import suppress
from pathlib import Path

from launcher.data.readers.json_layouts import Score
from launcher.data.readers.record import open_text

_LONGEST_LINE = 2**22


def examples_in_text(file: Path, score: Score) -> tuple[str, bool] | None:
    """Give the suffix that the file's first lines look like, and whether their columns make a known shape."""
    with open_text(file) as stream:
        first_lines = itertools.islice(iter(lambda: stream.readline(_LONGEST_LINE), ""), 30)
        lines = [line for line in first_lines if line.strip()]
    with suppress(ValueError, RecursionError):
        first = json.JSONDecoder().raw_decode("".join(lines).lstrip().removeprefix("[").lstrip())[0]
        if isinstance(first, dict) and first:
            return ".jsonl", score(list(first)) == math.inf
    for delimiter in "\t,;" if len(lines) > 1 else "":
        try:
            names = [cell.strip() for cell in next(csv.reader(lines[:1], delimiter=delimiter))]
        except csv.Error:
            return None
        known = sum(score([name]) > 0 for name in names)
        if len(names) > 1 and score(names) == math.inf and (known > 1 or delimiter == "\t"):
            return ".tsv" if delimiter == "\t" else ".csv", True
    is_aligned = len(lines) > 2 and len({line.strip().count("\t") for line in lines[:5]}) == 1
    return (".tsv", False) if is_aligned and "\t" in lines[0].strip() else None
