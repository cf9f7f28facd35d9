"""Rows of a file that are not data: a title, a second header, units."""

import re

import numpy as np
import pandas as pd

from ...core.errors import warn

_HEAD, _BODY = (
    8,
    20,
)  # The rows that could be a header, and those after each that show what the data are like.


def check_header(frame: pd.DataFrame) -> None:
    """Refuse a table that has words in one of its first rows wherever the later ones have numbers."""
    if re.fullmatch("sep=.?", str(frame.columns[0])):
        raise ValueError(
            "X is headed by the line in which a file names its separator. Pass read_csv skiprows=1."
        )
    unnamed = sum(str(name).startswith("Unnamed: ") for name in frame.columns)
    text = np.array([dtype.kind in "OU" for dtype in frame.dtypes])
    head = frame.iloc[: _HEAD + _BODY, text].to_numpy(object)
    holds = lambda pattern: pd.DataFrame(head).map(lambda cell: _matches(pattern, cell)).to_numpy(bool)
    numbers, words = holds(r"\W*\d"), holds(r"(?!(n/?a|nan|null|none)$)\W*[^\W\d]")
    for row in range(min(_HEAD, len(head) - 3)):
        if frame.iloc[row, ~text].notna().any():  # The data have begun.
            break
        later = slice(row + 1, row + 1 + _BODY)
        numeric = numbers[later].any(0) & ~words[later].any(0)
        # Stray words such as "unknown" repeat along a row, and names do not.
        names = set(head[row, numeric & words[row]])
        if len(names) == numeric.sum() >= (1 if unnamed > 1 else 2) and not numbers[: row + 1, numeric].any():
            raise ValueError(
                f"Row {row} of X holds the words {sorted(names)!s:.100} above columns of numbers, so it is a "
                "header. If a title or another row lies above the names, pass read_csv their line as header, "
                "or leave out the other lines with skiprows."
            )
    if unnamed > max(frame.shape[1] / 2, 1):
        warn(
            "Most columns of X are unnamed. If a title lies above the names, pass read_csv "
            "their row as header.",
            UserWarning,
        )


def row_advice(row: int, rows: int) -> str:
    """For a cell at fault that could be in a row of another sort."""
    if row == 0 < rows - 1:
        return " If that row holds units or a second header, leave it out with read_csv's skiprows."
    return " If that row holds totals or a note, drop it." if row == rows - 1 > 0 else ""


def _matches(pattern: str, cell: object) -> bool:
    return isinstance(cell, str) and bool(re.match(pattern, cell, re.IGNORECASE))
