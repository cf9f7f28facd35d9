"""The columns of tables, matched by name. A name is never silently read as a position."""

from collections.abc import Collection, Hashable
from typing import Any

from ...core import Batch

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


def require_plain_positions(keys: set[Hashable] | None, X: Batch, name: str) -> None:
    for position, label in enumerate(getattr(X, "columns", ())):
        if not isinstance(label, str) and label in (keys or ()) and label != position:
            raise ValueError(
                f"kernel reads column {label}, which may be that position in {name} or the column so named. "
                f"Pass {name}.to_numpy() for positions, or dict({name}) for names."
            )


def in_order_of(X: Batch, other: Batch) -> Any:
    """X in the other's order, if both are tables with the same columns."""
    if hasattr(X, "columns") and hasattr(other, "columns") and _is_reordering(X.columns, other.columns):
        return X[list(other.columns)]
    return X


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
