"""X as named columns of plain values, whatever kind of table it came in."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from ...core import Batch
from ...core.errors import TooLargeError, warn
from ...core.memory import densified, is_sparse
from .cells import Cells, plain

MOST_COLUMNS = 2000  # Measuring their relevance costs the square of their number.


class Column(NamedTuple):
    """How one is read."""

    name: Hashable
    kind: str
    day_first: bool | None = None
    zoned: bool | None = None
    exact: bool = False

    @classmethod
    def of(cls, name: Hashable, cells: Cells) -> "Column":
        if (kind := cells.kind()) == "date":
            return cls(name, kind, cells.day_first(None), cells.has_zone())
        return cls(name, kind, exact=cells.needs_exact_levels())

    def read(self, cells: Cells) -> np.ndarray:
        """Floats, with NaN for a blank; text, for categories; for dates, (instant, local clock) in seconds."""
        if self.kind in ("identifier", "ignored"):
            return np.zeros(len(cells.series))
        if self.kind == "category":
            return cells.levels(self.exact)
        if self.kind != "date":
            return cells.numbers(lenient=self.kind == "boolean")
        times = cells.times(self.day_first)
        if cells.has_zone() not in (None, self.zoned):
            warn(
                f"{cells.title} has {'no' if self.zoned else 'a'} time zone, unlike in fit, so the times "
                "without one are taken as UTC. If they are local, give them theirs with dt.tz_localize.",
                UserWarning,
            )
        return np.column_stack([times, times])


def has_names(X: Batch) -> bool:
    records = isinstance(X, list) and bool(X) and all(isinstance(row, dict) for row in X)
    return records or hasattr(X, "columns") or (isinstance(X, dict) and not is_sparse(X))


def as_frame(X: Batch) -> pd.DataFrame:
    """An array's columns are numbered."""
    if not hasattr(X, "columns"):
        X = pd.DataFrame(X if has_names(X) else _as_array(X))
    elif not isinstance(X, pd.DataFrame):
        X = pd.DataFrame({name: as_series(X[name]) for name in getattr(X, "column_names", X.columns)})
    if not X.shape[1]:
        raise ValueError("X has no columns. If a file's ran together, pass its separator to read_csv as sep.")
    if not len(X):
        raise ValueError("X has no rows. Pass at least one.")
    if repeated := [name for name, count in Counter(X.columns).items() if count > 1]:
        raise ValueError(f"X has more than one column named {repeated[0]!r}. Rename or drop the others.")
    return X


def _as_array(X: Batch) -> np.ndarray:
    X = np.array(X, object) if isinstance(X, list | tuple) else densified(X, "X")
    X = np.where(X.mask, np.nan, X.data.astype(object)) if np.ma.isMaskedArray(X) else X
    return check_array(X, dtype=None, ensure_all_finite=False, input_name="X")


def as_series(column: Batch) -> pd.Series:
    """From pandas, polars or Arrow."""
    if isinstance(column, pd.Series):
        return column
    values, dtype = np.asarray(column), str(getattr(column, "dtype", ""))
    series = pd.Series(list(values) if values.ndim > 1 else values, name=getattr(column, "name", None))
    return series.astype("category") if dtype.startswith(("Categorical", "Enum")) else series


def survey(frame: pd.DataFrame) -> tuple[list[Column], list[np.ndarray]]:
    """How to read each column, and its values."""
    if frame.shape[1] > MOST_COLUMNS:
        raise TooLargeError(
            f"X has {frame.shape[1]} columns, and the limit is {MOST_COLUMNS}. Put PCA or SelectKBest first "
            "in a Pipeline, or use KernelRegressor or KernelClassifier."
        )
    if sum(str(name).startswith("Unnamed: ") for name in frame.columns) > max(frame.shape[1] / 2, 1):
        warn(
            "Most columns of X are unnamed. If a title lies above the names, pass read_csv "
            "their row as header.",
            UserWarning,
        )
    columns, values = [], []
    for place, name in enumerate(frame.columns):
        columns.append(Column.of(name, cells := _cells(frame, place)))
        values.append(columns[-1].read(cells))
    return columns, values


def read(columns: list[Column], frame: pd.DataFrame, by_name: bool) -> list[np.ndarray]:
    """The values of the fit's columns in another table."""
    places = _places([column.name for column in columns], frame) if by_name else range(len(columns))
    return [column.read(_cells(frame, place)) for column, place in zip(columns, places, strict=True)]


def standard_order(columns: list[Column]) -> list[int]:
    """By name, so that their order in the table does not affect a fit."""
    return sorted(range(len(columns)), key=lambda j: plain(columns[j].name))


def _cells(frame: pd.DataFrame, place: int) -> Cells:
    (name,) = frame.columns[place : place + 1].tolist()  # As a Python value, whose repr is plain.
    return Cells(frame.iloc[:, place], f"Column {name!r} of X")


def _places(names: list[Hashable], frame: pd.DataFrame) -> list[int]:
    """A name matches itself; or else the only other one that differs just in case or spaces."""
    exact, wanted = {name: place for place, name in enumerate(frame.columns)}, set(names)
    others = [(plain(name), place) for name, place in exact.items() if name not in wanted]
    counts = Counter(key for key, _ in others), Counter(plain(name) for name in wanted - set(exact))
    close = {key: place for key, place in others if counts[0][key] == counts[1][key] == 1}
    if missing := [name for name in names if name not in exact and plain(name) not in close]:
        raise ValueError(
            f"X lacks the column{'s' * (len(missing) > 1)} {str(missing)[1:-1]:.300}, which it had in fit; "
            f"it has {list(exact)!s:.300}. Add what is missing, filled with NaN if it is not known."
        )
    return [exact[name] if name in exact else close[plain(name)] for name in names]
