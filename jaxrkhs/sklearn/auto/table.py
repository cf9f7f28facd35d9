"""X as named columns of plain values, whatever kind of table it came in."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from sklearn.utils import check_array

from ...core import Batch
from ...core.errors import TooLargeError, warn
from ...core.memory import densified, is_sparse
from ..tables.cells import Cells, decimal_mark
from ..tables.dates import Calendar, in_century, placed
from ..tables.layout import check_header
from ..tables.quantities import Notation
from ..tables.text import plain

MOST_COLUMNS = 2000  # Measuring their relevance costs the square of their number.
_RAN_TOGETHER = (
    "If a file's columns ran together, pass read_csv its separator as sep, or the number of lines above its "
    "header as skiprows."
)


class Column(NamedTuple):
    """How one is read. The fits of version 0.1.0 have only the first five fields, and read as they did."""

    name: Hashable
    kind: str
    day_first: bool | None = None
    zoned: bool | None = None
    exact: bool = False
    notation: Notation | None = None
    calendar: Calendar | None = None

    @classmethod
    def of(cls, name: Hashable, cells: Cells) -> "Column":
        if (kind := cells.kind()) == "date":
            calendar = cells.calendar()
            return cls(name, kind, cells.day_first(None), bool(calendar.offsets), calendar=calendar)
        if kind in ("number", "boolean"):
            return cls(name, kind, notation=cells.notation() if kind == "number" else Notation())
        return cls(name, kind, exact=cells.needs_exact_levels())

    def read(self, cells: Cells) -> np.ndarray:
        """Floats, with NaN for a blank; text, for categories; for dates, rows of (instant, local clock)."""
        if self.kind in ("identifier", "ignored"):
            return np.zeros(len(cells.series))
        if self.kind == "category":
            return cells.levels(self.exact)
        if self.kind == "date":
            return self._times(cells)
        if self.notation is None:
            return cells.plain_numbers(lenient=self.kind == "boolean")
        return cells.booleans() if self.kind == "boolean" else cells.numbers(self.notation)

    def _times(self, cells: Cells) -> np.ndarray:
        calendar = self.calendar
        clock, ahead, short = cells.times(self.day_first, calendar)
        offsets = set(ahead[~np.isnan(ahead)])
        if not np.isnan(clock).all() and bool(offsets) != self.zoned:
            warn(
                f"{cells.title} has {'no' if self.zoned else 'a'} time zone, unlike in fit, so the times "
                f"without one are taken as {'local' if calendar else 'UTC'}. If they are not, give them "
                "theirs with dt.tz_localize.",
                UserWarning,
            )
        if calendar is None:
            return np.column_stack(2 * [clock - np.nan_to_num(ahead) * cells.posix_signs()])
        converted = 0 not in calendar.offsets or cells.series.dtype.kind == "M"
        if calendar.offsets and not calendar.zones and offsets == {0} and converted:
            warn(
                f"{cells.title} is all in UTC, but was in several zones in fit, whose local times it learnt "
                "from. Give each time with its own offset, as text.",
                UserWarning,
            )
        return placed(in_century(clock, short, calendar.last_year), ahead, calendar)


def has_names(X: Batch) -> bool:
    records = isinstance(X, list) and bool(X) and all(isinstance(row, dict) for row in X)
    return records or hasattr(type(X), "columns") or (isinstance(X, dict) and not is_sparse(X))


def as_frame(X: Batch) -> pd.DataFrame:
    """An array's columns are numbered."""
    if not hasattr(type(X), "columns"):
        X = pd.DataFrame(X if has_names(X) else _as_array(X))
    elif not isinstance(X, pd.DataFrame):
        table = nw.from_native(X)
        table = table.collect() if isinstance(table, nw.LazyFrame) else table
        X = pd.DataFrame({name: as_series(table[name]) for name in table.columns})
    if not X.shape[1]:
        raise ValueError(f"X has no columns. {_RAN_TOGETHER}")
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
    own = nw.from_native(column, series_only=True, pass_through=True)
    if not isinstance(own, nw.Series):
        return pd.Series(np.asarray(column), name=getattr(column, "name", None))
    # By way of NumPy, since polars' to_pandas needs pyarrow.
    zone, declared = getattr(own.dtype, "time_zone", None), own.dtype in (nw.Categorical, nw.Enum)
    own = own.cast(nw.String) if declared else own  # Arrow's to_numpy would fill their blanks.
    values = (own.dt.convert_time_zone("UTC").dt.replace_time_zone(None) if zone else own).to_numpy()
    series = pd.Series(list(values) if values.ndim > 1 else values, name=own.name or None)
    if zone:
        return series.dt.tz_localize("UTC").dt.tz_convert(zone)
    return series.astype("category") if declared else series


def survey(frame: pd.DataFrame) -> tuple[list[Column], list[np.ndarray]]:
    """How to read each column, and its values."""
    if frame.shape[1] > MOST_COLUMNS:
        raise TooLargeError(
            f"X has {frame.shape[1]} columns, and the limit is {MOST_COLUMNS}. Put PCA or SelectKBest first "
            "in a Pipeline, or use KernelRegressor or KernelClassifier."
        )
    columns, values, mark = [], [], decimal_mark(frame)
    for place, name in enumerate(frame.columns):
        columns.append(Column.of(name, cells := _cells(frame, place, name, mark)))
        values.append(cells.own_numbers() if columns[-1].kind == "number" else columns[-1].read(cells))
    ignored = [column.name for column in columns if column.kind == "identifier"]
    if ignored and len(frame) > 1 and all(len(pd.DataFrame(own).drop_duplicates()) == 1 for own in values):
        raise ValueError(
            f"X has nothing to learn from: no value repeats in {ignored!s:.300}, so they are ignored as "
            "identifiers, and no other column varies. If they hold numbers or dates, convert them with "
            f"pd.to_numeric or pd.to_datetime, under a name unlike id. {_RAN_TOGETHER * (len(columns) == 1)}"
        )
    return columns, values


def read(columns: list[Column], frame: pd.DataFrame, by_name: bool) -> list[np.ndarray]:
    """The values of the fit's columns in another table."""
    places = _places([column.name for column in columns], frame) if by_name else range(len(columns))
    mark = decimal_mark(frame)
    return [
        column.read(_cells(frame, place, column.name, mark))
        for column, place in zip(columns, places, strict=True)
    ]


def standard_order(columns: list[Column]) -> list[int]:
    """By name, so that their order in the table does not affect a fit."""
    return sorted(range(len(columns)), key=lambda j: plain(columns[j].name))


def _cells(frame: pd.DataFrame, place: int, name: Hashable, mark: Callable[[], str]) -> Cells:
    """`name` is the column's in fit, which an array lacks."""
    (own,) = frame.columns[place : place + 1].tolist()  # As a Python value, whose repr is plain.
    return Cells(frame.iloc[:, place].rename(name), f"Column {own!r} of X", mark)


def _places(names: list[Hashable], frame: pd.DataFrame) -> list[int]:
    """A name matches itself; or else the only other one that differs just in case or spaces."""
    exact, wanted = {name: place for place, name in enumerate(frame.columns)}, set(names)
    others = [(plain(name), place) for name, place in exact.items() if name not in wanted]
    counts = Counter(key for key, _ in others), Counter(plain(name) for name in wanted - set(exact))
    close = {key: place for key, place in others if counts[0][key] == counts[1][key] == 1}
    if missing := [name for name in names if name not in exact and plain(name) not in close]:
        check_header(frame)
        raise ValueError(
            f"X lacks the column{'s' * (len(missing) > 1)} {str(missing)[1:-1]:.300}, which it had in fit; "
            f"it has {list(exact)!s:.300}. Add what is missing, filled with NaN if it is not known."
            + f" {_RAN_TOGETHER}"
            * (len(exact) == 1 < len(missing))
        )
    return [exact[name] if name in exact else close[plain(name)] for name in names]
