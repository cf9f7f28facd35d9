"""Rows that a user's function may read by name, as row["age"] or row.age."""

from collections.abc import Callable, Hashable
from typing import Any

import jax

from .aliases import PyTree

Columns = tuple[Any, ...] | None  # The names of a table's columns; None if the rows came from no table.


class _Row(dict[Any, Any]):
    """A dict whose keys are attributes too. `_read` says whether anything was asked of it by name."""

    _read = False

    def __getitem__(self, key: Hashable) -> Any:
        self._read |= isinstance(key, str)
        return super().__getitem__(key)

    def __missing__(self, key: Hashable) -> Any:
        raise KeyError(f"A row has no field {key!r}. Its fields are {list(self)}.")

    def __getattribute__(self, name: str) -> Any:
        return self[name] if name in self else super().__getattribute__(name)  # A field may be "values".

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"A row has no field {name!r}. Its fields are {list(self)}.")


jax.tree_util.register_pytree_node(
    _Row,
    lambda row: (tuple(dict.values(row)), tuple(row)),
    lambda keys, values: _Row(zip(keys, values, strict=True)),
)


def call_on_rows(fn: Callable[..., PyTree], columns: Columns, /, *rows: PyTree, **options: PyTree) -> Any:
    """fn(*rows), on traced rows. They come as plain vectors or dicts, unless `fn` needs their names."""
    try:
        return fn(*rows, **options)
    except (TypeError, IndexError, AttributeError) as error:
        named = [_with_names(row, columns) for row in rows]
        if not any(isinstance(row, _Row) for row in named):
            raise
        plain = error
    try:
        return fn(*named, **options)
    except Exception as error:
        # A function that took no interest in the names has its true fault in the first attempt.
        by_name = isinstance(getattr(error, "obj", None), _Row) and isinstance(plain, AttributeError)
        if by_name or any(getattr(row, "_read", False) for row in named):
            raise
    raise plain


def _with_names(row: PyTree, columns: Columns) -> PyTree:
    if isinstance(row, dict):
        return _Row({key: _with_names(field, None) for key, field in row.items()})
    # A label that is a number would be confused with a position.
    names = [name for name in columns or () if isinstance(name, str) and (columns or ()).count(name) == 1]
    if columns and names and getattr(row, "shape", None) == (len(columns),):
        return _Row({name: row[columns.index(name)] for name in names})
    return row
