"""Dates and durations as days in float64. Dates count from 1970-01-01 in UTC, as matplotlib's do."""

import datetime
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .aliases import Batch, P, T
from .arrays import in_precision
from .batches import has_fields, named_fields
from .dtypes import retyped
from .tracing import is_untraced

DATE, DURATION = "M", "m"  # NumPy's kinds.
TIMES = DATE + DURATION
_DAY, _EPOCH = datetime.timedelta(1), datetime.datetime(1970, 1, 1)


def kind_of(value: object) -> str:
    """DATE or DURATION, or "" for any other single value."""
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return DURATION
    return DATE * (isinstance(value, datetime.date | np.datetime64) or type(value).__name__ == "Period")


def kinds_in(array: np.ndarray) -> set[str]:
    if array.dtype != object:
        return set(TIMES) & {array.dtype.kind}
    return set(map(kind_of, {type(value): value for value in array.flat}.values())) - {""}


def has_times(data: Batch, kinds: str = TIMES) -> bool:
    """Whether any column of the user's data has them, to judge by its type and its first row."""
    is_number = lambda dtype: getattr(dtype, "kind", "O") in "biuf"
    if hasattr(data, "columns") and all(map(is_number, getattr(data, "dtypes", ()))):
        return False
    if has_fields(data) or hasattr(data, "columns"):
        return any(has_times(field, kinds) for field in named_fields(data, "").values())
    if isinstance(data, list | tuple):
        row = data[0] if data and isinstance(data[0], list | tuple | np.ndarray) else data[:1]
        return np.iterable(row) and bool(set(map(kind_of, row)) & set(kinds))
    if isinstance(data, jax.Array | np.generic) or is_number(getattr(data, "dtype", None)):
        return False
    is_column = hasattr(data, "__array__") and hasattr(data, "__getitem__") and getattr(data, "ndim", 1) > 0
    return is_column and bool(kinds_in(np.asarray(data[:1])) & set(kinds))


def keeping_times(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn` in float64 if it is given times. From any origin, float32 blurs the minutes of a year."""

    @functools.wraps(fn)
    def call(*args: Any, **named: Any) -> T:
        if not (is_untraced() and any(map(has_times, (*args, *named.values())))):
            return fn(*args, **named)
        with in_precision(np.float64):
            result = fn(*args, **named)
        if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result)):
            return result  # Rows of the user's, in their own types and order.
        return retyped(result)

    return call


def as_array(value: Batch) -> np.ndarray:
    """`np.asarray`, which would make an object of each date in a zoned column of pandas."""
    dtype: Any = getattr(value, "dtype", None)
    return np.asarray(value, dtype.base if hasattr(dtype, "tz") else None)


def in_days(array: np.ndarray) -> np.ndarray:
    """Of an array of objects, the other entries stay as they are. NaT becomes nan."""
    if array.dtype == object:
        return np.asarray(np.frompyfunc(_in_days, 1, 1)(array), object)
    # Nanoseconds span only the years 1678 to 2262.
    unit = "ns" if np.datetime_data(array.dtype)[0] in ("ns", "ps", "fs", "as") else "us"
    ticks = array.astype(f"{array.dtype.kind}8[{unit}]").astype(np.int64)
    whole, rest = np.divmod(np.abs(ticks), day := 86400 * 10 ** (9 if unit == "ns" else 6))
    return np.where(np.isnat(array), np.nan, np.sign(ticks) * (whole + rest / day))


def _in_days(value: Any) -> Any:
    if not kind_of(value):
        return value
    if value != value:
        return np.nan
    value = getattr(value, "start_time", value)  # Of a period.
    if isinstance(value, np.generic):
        return float(in_days(np.asarray(value)))
    if isinstance(value, datetime.datetime):
        return (value - _EPOCH.replace(tzinfo=None if value.utcoffset() is None else datetime.UTC)) / _DAY
    return (value - _EPOCH.date() if isinstance(value, datetime.date) else value) / _DAY
