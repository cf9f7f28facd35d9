"""The columns of tables, matched by name. A name is never silently read as a position."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np

from ...core import Batch, is_traced, namespace
from ...core.batches import batch_length, has_fields, table_columns
from ...core.checks import as_rows, is_missing
from ...core.memory import densified
from ...core.times import TIMES, has_times

Names = tuple[Any, ...]


def column_names(X: Batch) -> Names | None:
    return tuple(X.columns) if hasattr(X, "columns") else None


def named_columns(keys: set[Any] | None, X: Batch, name: str) -> Any:
    """A table as a dict of the columns that a kernel reads, if its `keys` are all names."""
    if not keys or not hasattr(X, "columns") or not all(isinstance(key, str) for key in keys):
        return X
    columns = list(X.columns)
    if wrong := sorted(key for key in keys if columns.count(key) != 1):
        raise ValueError(f"kernel reads the columns {wrong}, but {name} has {columns}. It needs one of each.")
    return {key: X[key] for key in sorted(keys)}


def as_grid(X: Batch) -> Any:
    """A list of rows of single values as an array, in which numbers beside text stay numbers."""
    is_row = lambda row: isinstance(row, list | tuple | np.ndarray) and len(row) == len(X[0])
    if isinstance(X, list) and X and all(map(is_row, X)) and not any(map(np.ndim, X[0])):
        return np.array(X, object)
    return X


def with_others_blank(X: Batch, read: Callable[[int], set[int]], name: str) -> Any:
    """X with zeros in all but the columns that are read, given their number. The others may hold anything."""
    if has_fields(X):
        kept, blank = read(len(X)), np.zeros(batch_length(X, name), bool)
        fields = [own if j in kept or is_numeric(own) else blank for j, own in enumerate(X)]
        return X._make(fields) if hasattr(X, "_make") else tuple(fields)
    if is_traced(X) or len(getattr(X := as_grid(X), "shape", ())) != 2:
        return X
    if not (others := sorted(set(range(X.shape[1])) - read(X.shape[1]))):
        return X
    if hasattr(X, "columns"):
        labelled = enumerate(zip(X.columns, table_columns(X), strict=True))
        blank = np.zeros(len(X), bool)
        return np.stack(
            [blank if j in others else as_rows(own, f"{name}[{key!r}]", TIMES) for j, (key, own) in labelled],
            1,
        )
    X = np.array(densified(X, name))
    X[:, others] = 0
    return X


def require_plain_positions(keys: set[Hashable] | None, X: Batch, name: str) -> None:
    for position, label in enumerate(getattr(X, "columns", ())):
        if not isinstance(label, str) and label in (keys or ()) and label != position:
            raise ValueError(
                f"kernel reads column {label}, which may be that position in {name} or the column so named. "
                f"Pass {name}.to_numpy() for positions, or dict({name}) for names."
            )


def in_order_of(X: Batch, other: Batch) -> Any:
    """X in the other's order, if both are tables with the same columns, or dicts with the same keys."""
    if type(X) is type(other) is dict and _is_reordering(X, other):
        return {key: X[key] for key in other}
    if hasattr(X, "columns") and hasattr(other, "columns") and _is_reordering(X.columns, other.columns):
        return X[list(other.columns)]
    return X


def in_form_of(X: Batch, keys: Collection[Hashable], columns: Names | None, name: str) -> Any:
    """A table with just these `keys` as a dict, and a dict with just these `columns` as an array."""
    if hasattr(X, "columns") and keys and _is_reordering(X.columns, keys):
        return dict(zip(X.columns, table_columns(X), strict=True))
    if isinstance(X, Mapping) and has_fields(X) and columns and _is_reordering(X, columns):
        fields = as_rows(X, name, TIMES)
        if all(getattr(field, "ndim", None) == 1 for field in fields.values()):
            return namespace(fields).stack([fields[key] for key in columns], 1)
    return X


def is_numeric(column: Batch) -> bool:
    """Whether it has numbers, or times with none missing."""
    if is_traced(column) or has_fields(column):
        return True
    return not is_missing(column).any() if has_times(column) else np.asarray(column).dtype.kind in "biuf"


def without_text(X: Batch) -> Any:
    """The numeric columns of a table or a dict."""
    if hasattr(X, "columns"):
        return X[[key for key, own in zip(X.columns, table_columns(X), strict=True) if is_numeric(own)]]
    return {key: own for key, own in X.items() if is_numeric(own)} if isinstance(X, dict) else X


def matched(X: Batch, columns: Names | None, name: str, other: str) -> Any:
    """X with these columns in this order, if it or its rows have names."""
    if columns is None:
        return X
    if hasattr(X, "to_frame") and (len(columns) > 1 or X.name not in (None, *columns)):
        raise ValueError(
            f"{name} is a Series named {X.name!r}, but {other} has the columns {list(columns)}. Pass a "
            "table; for one row of it, table.iloc[[i]]."
        )
    if isinstance(X, list):
        return [_matched_row(row, columns, name, other) for row in X]
    if not hasattr(X, "columns") or tuple(X.columns) == columns:
        return X
    if not _is_reordering(X.columns, columns):
        raise ValueError(
            f"{name} has the columns {list(X.columns)}, but {other} has {list(columns)}. "
            "Select the same ones; repeated names need the same order too."
        )
    return X[list(columns)]


def _matched_row(row: Batch, columns: Names, name: str, other: str) -> Any:
    if hasattr(row, "to_frame"):
        return matched(row.to_frame().T, columns, name, other).iloc[0]
    if _is_reordering(getattr(row, "_fields", ()), columns):
        return [getattr(row, column) for column in columns]
    return row


def _is_reordering(names: Collection[Hashable], others: Collection[Hashable]) -> bool:
    return len(names) == len(others) == len(set(names)) and set(names) == set(others)
