"""Reading the rows of a pandas DataFrame. pandas is imported only if the caller has given one."""

import sys
from collections import Counter
from collections.abc import Iterator
from datetime import date, time
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from launcher.errors import BadInput

if TYPE_CHECKING:
    import pandas as pd

# float64 holds every whole number up to this one exactly.
_LARGEST_EXACT_FLOAT = 2**53


def is_pandas(value: Any, class_name: str) -> bool:
    """Return whether `value` is a pandas "DataFrame" or "Series". A program that has one has imported pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, getattr(pandas, class_name))


def frame_rows(frame: "pd.DataFrame", argument: str) -> Iterator[dict[str, Any]]:
    """Yield each row as a dict, in the frame's order. A missing cell (None, NaN, NA or NaT) is left out of its row.

    A named index is a column too, as after `set_index("question")`. An index without a name only labels the rows, so it
    is left out. `argument` names the frame in error messages.
    """
    if frame.columns.nlevels > 1:
        raise BadInput(
            f"the columns of {argument} have {frame.columns.nlevels} levels. Give each column one name, as in "
            "frame.columns = frame.columns.get_level_values(-1)."
        )
    names = [str(name) for name in frame.columns]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise BadInput(f"{argument} has several columns named {repeated[0]!r}. Rename or drop all but one.")
    columns = {}
    for level, name in enumerate(frame.index.names):
        if name is not None and str(name) not in names:
            columns[str(name)] = frame.index.get_level_values(level).to_series()
    columns |= {name: frame.iloc[:, position] for position, name in enumerate(names)}
    for cells in zip(*map(series_values, columns.values()), strict=True):
        yield {name: cell for name, cell in zip(columns, cells, strict=True) if cell is not None}


def series_values(column: "pd.Series") -> Iterator[Any]:
    """Yield a column's cells as plain Python values, with None for a missing cell."""
    if column.dtype.kind != "f":
        return map(_plain, column)
    present = column.dropna().astype("float64")
    # One missing cell makes pandas store a column of whole numbers as floats. Undo that, or the answer 42 would be
    # trained on as "42.0".
    if column.hasnans and (present % 1 == 0).all() and (present.abs() <= _LARGEST_EXACT_FLOAT).all():
        return map(_plain, column.astype("Int64"))
    # Iterating over the column itself would widen float32's 0.1 to 0.10000000149. Its array keeps the cells' type.
    return map(_plain, column.array)


def _plain(value: Any) -> Any:
    """Convert a cell to what a JSON file of the same table would hold. Images and bytes are returned as they are."""
    import numpy as np
    import pandas as pd

    if isinstance(value, str):
        return str(value)
    if isinstance(value, dict):
        entries = ((name, _plain(child)) for name, child in value.items())
        return {name: child for name, child in entries if child is not None}
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.tolist()
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_plain, value))
    if pd.isna(value) is True:
        return None
    if isinstance(value, np.floating):
        return float(str(value))
    if isinstance(value, date | time):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, Decimal):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value
