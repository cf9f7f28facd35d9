"""Users' data as checked arrays.

Concrete data are handled with NumPy, because each eager JAX operation costs a compilation.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from .aliases import Batch, Key, Numbers, PyTree, Scalar, Tensor
from .arrays import to_device, working_dtype
from .batches import has_fields, table_columns
from .errors import ENABLE_FLOAT64, PrecisionWarning, Refusal, warn
from .memory import densified, require_room_for
from .times import as_array, has_times, in_days, kinds_in
from .tracing import eagerly, if_concrete, is_traced


def as_numeric(value: Batch, name: str, times: str = "") -> Any:
    """`value` as a real NumPy array in its own precision. Traced values pass through.

    `times` has the kinds of time that may count in days. Others are refused.
    """
    if is_traced(value):
        return jnp.asarray(value)
    require_room_for(value, name)
    value = densified(value, name)
    if np.ma.is_masked(value):
        value = value.astype(float).filled(np.nan)
    if hasattr(value, "columns"):
        return _table_as_numeric(value, name, times)
    with _rectangular(name):
        array = as_array(value)
    if kinds := kinds_in(array):
        array = _as_days(array, name, kinds <= set(times))
    with _rectangular(name):
        if array.dtype == object:
            array = np.where(is_missing(array), np.nan, array)
        # float("007") is a number, but a column of such codes is not.
        text = next((v for v in array.flat if isinstance(v, str | bytes)), None) if _is_loose(array) else None
        if text is None and (array.dtype == object or jnp.issubdtype(array.dtype, jnp.bfloat16)):
            array = array.astype(float)
    if text is not None:
        raise TypeError(
            f"{name} has text, such as {str(text)[:40]!r}. Encode it as numbers (pandas.get_dummies, or "
            "astype(float) for digits), or leave it out. In X, rk.Categorical().on(column) reads levels, if "
            "each other part of the kernel chooses its columns with on() too."
        )
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} has dtype {array.dtype}. Convert it to real numbers.")
    return array


@contextmanager
def _rectangular(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} is not a rectangular array of numbers ({error}). "
            "Give every row the same length, and fill missing values."
        ) from None


def _as_days(array: np.ndarray, name: str, allowed: bool) -> np.ndarray:
    if not allowed:
        raise TypeError(f"{name} has times. Convert them to numbers: (t - start) / np.timedelta64(1, 'D').")
    if (row := first_bad_row(is_missing(array))) is not None:
        raise ValueError(f"{name} has a missing value (NaT) in row {row}. Drop that row, or fill it in.")
    return in_days(array)


def is_missing(array: np.ndarray) -> np.ndarray:
    """Which entries are masked, None, nan, NaT or pandas' NA."""
    values = np.asarray(array)
    if values.dtype.kind in "OT":
        absent = lambda v: type(v).__name__ in ("NoneType", "NAType", "NaTType")
        odd = [absent(v) or (isinstance(v, float | np.generic) and v != v) for v in values.flat]
        return np.array(odd, bool).reshape(values.shape) | np.ma.getmask(array)
    return (values != values) | np.ma.getmask(array)


def _is_loose(array: np.ndarray) -> bool:
    return array.dtype.kind in "OSUT"


def _table_as_numeric(table: Batch, name: str, times: str) -> np.ndarray:
    # polars would give the times of a mixed table as bare numbers, each in its own unit.
    if not has_times(table):
        array = np.asarray(table)
        if array.size == 0 or (array.dtype.kind in "biuf" and np.isfinite(array).all()):
            return array if array.size else np.zeros(array.shape)
    # One column at a time, so that an error can name it.
    columns = []
    for key, column in zip(table.columns, table_columns(table), strict=True):
        columns.append(as_numeric(column, label := f"{name}[{key!r}]", times))
        require_finite(columns[-1], label)
    return np.stack(columns, 1)


def as_rows(data: Batch, name: str, times: str = "") -> PyTree:
    """An array, or a dict or tuple of arrays, as finite arrays with one common, nonzero length."""
    tree = _as_fields(data, name, times)
    fields = {name + jax.tree_util.keystr(path): v for path, v in jax.tree_util.tree_leaves_with_path(tree)}
    if not fields:
        raise ValueError(f"{name} is empty. Pass at least one row.")
    for label, leaf in fields.items():
        if leaf.ndim == 0:
            raise ValueError(
                f"{label} is a single number, but its first axis must count rows. Wrap it in a list."
            )
        if leaf.size == 0:
            missing = "columns" if len(leaf) else "rows"
            raise ValueError(f"{label} has no {missing} (shape {leaf.shape}). Pass at least one.")
        require_finite(leaf, label)
    lengths = {label: len(leaf) for label, leaf in fields.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The fields of {name} differ in length: {lengths}. Give each one entry per row.")
    return tree


def _as_fields(data: Batch, name: str, times: str) -> PyTree:
    if has_fields(data) and isinstance(data, Mapping):
        return {key: _as_fields(field, f"{name}[{key!r}]", times) for key, field in data.items()}
    if has_fields(data):
        fields = [_as_fields(field, f"{name}[{i}]", times) for i, field in enumerate(data)]
        return type(data)(*fields) if hasattr(data, "_fields") else tuple(fields)
    if data is None:
        raise TypeError(f"{name} is None. Pass an array with one entry per row.")
    return as_numeric(data, name, times)


@if_concrete
def first_bad_row(bad: np.ndarray) -> int | None:
    """The first row in which any entry of `bad` is true."""
    return int(np.argwhere(np.atleast_1d(bad))[0, 0]) if bad.any() else None


@if_concrete
def first_nonfinite_row(array: Tensor) -> int | None:
    return first_bad_row(~np.isfinite(array))


@if_concrete
def require_finite(array: Tensor, name: str) -> None:
    """Raise unless every entry is finite in the working precision."""
    if array.dtype.kind != "f" or array.size == 0:
        return
    limit = float(np.finfo(working_dtype()).max)
    if -limit <= float(array.min()) and float(array.max()) <= limit:
        return
    bad = ~(np.abs(array.astype(float)) <= limit)
    value, row = array[bad][0], first_bad_row(bad)
    if np.isfinite(value):
        raise ValueError(f"{name} has {value} in row {row}, which overflows {working_dtype()}. Rescale it.")
    raise ValueError(f"{name} has {value} in row {row}. Drop that row or fill in a finite value.")


def warn_if_underflowed(rows: PyTree, name: str, squared: bool = False) -> None:
    """Warn of a column so small that the working precision, which has no denormals, loses 0.1% of it.

    With `squared`, that goes for the squares of a thousandth of it, which a loss may take.
    """
    least = 1e3 * float(np.finfo(working_dtype()).tiny) ** (0.5 if squared else 1) * (30 if squared else 1)
    begins_small = if_concrete(lambda array: not np.all(np.abs(array[0], dtype=float) >= least))
    what = "such values or their squares" if squared else "such values"
    for path, array in jax.tree_util.tree_leaves_with_path(rows):
        # The usual case needs no pass over the rows.
        if array.dtype.kind != "f" or not array.size or not begins_small(array):
            continue
        size = np.maximum(-array.min(0), array.max(0)).astype(float).ravel()
        if (lost := np.flatnonzero((size > 0) & (size < least))).size:
            where = f"Column {lost[0]} of " * (size.size > 1) + name + jax.tree_util.keystr(path)
            warn(
                f"{where} is at most {size[lost[0]]:.3g} in size, and {what} underflow to 0 in "
                f"{working_dtype()}. Scale it to about unit size.",
                PrecisionWarning,
            )


@if_concrete
def is_coarse(array: Tensor) -> Scalar:
    """Whether the working precision moves some column of `array` by over 0.1% of its range."""
    if array.dtype.kind == "b":
        return False
    low, high, dtype = array.min(0), array.max(0), working_dtype()
    size = np.maximum(np.abs(low.astype(float)), np.abs(high.astype(float)))
    spread = np.maximum((high - low).astype(float), high.astype(float) - low)
    suspect = (spread > 0) & (np.finfo(dtype).eps * size > 2e-3 * spread)
    with np.errstate(invalid="ignore"):
        return suspect.any() and (suspect & (array.astype(dtype).astype(array.dtype) != array)).any()


def as_parameter(
    value: Numbers, name: str, *, sign: str = "positive", vector: bool = False, times: str = ""
) -> Array:
    """A checked parameter. `sign` is "positive", "nonnegative" or "finite"."""
    array = as_numeric(value, name, times)
    if array.ndim and not vector:
        raise ValueError(f"{name} has shape {array.shape}. Pass a single number.")
    require_sign(array, name, sign)
    return to_device(array)


@if_concrete
def require_sign(array: Numbers, name: str, sign: str) -> None:
    given = np.asarray(array)
    limits = np.finfo(working_dtype())
    lowest = {"positive": float(limits.tiny), "nonnegative": 0.0, "finite": -float(limits.max)}[sign]
    bad = ~((given.astype(float) >= lowest) & (given.astype(float) <= float(limits.max)))
    if bad.any():
        where = f" at index {first_bad_row(bad)}" if given.ndim else ""
        raise ValueError(
            f"{name} is {given[bad][0]!s}{where}. It must be a {sign} number in the range of {limits.dtype}."
        )


def as_count(value: Any, name: str, least: int = 1, most: float = np.inf) -> int:
    whole = isinstance(value, int | np.integer) or (isinstance(value, float) and value.is_integer())
    if not whole or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} is {value!r}. It must be an integer, at least {least}.")
    if value > most:
        raise ValueError(f"{name} is too large. It must be an integer, at most {most}.")
    return int(value)


def require_precision(dtype: DTypeLike, name: str) -> None:
    """Raise if a model of this dtype would be rounded."""
    if np.dtype(dtype).itemsize > working_dtype().itemsize:
        raise Refusal(
            f"{name} is a float64 model, and rounding it to float32 could ruin its predictions. To use it, "
            f"{ENABLE_FLOAT64}."
        )


def require_optimiser(value: object, name: str) -> None:
    if value is not None and not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(f"{name} is {value!r}. Pass None, or an optax optimiser such as optax.adam(0.05).")


@eagerly
def make_rng(key: Key) -> np.random.Generator:
    """A traced key cannot reach the host, and gives the default."""
    if key is None or is_traced(key):
        key = 0
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    if (seed := np.ravel(np.asarray(key))).dtype.kind not in "iu":
        raise TypeError(f"key is {key!r}. Pass jax.random.key(0) or an integer.")
    return np.random.default_rng(seed.astype(np.uint64))
