"""Rows of users' data in the user's own containers: chosen, joined, and checked for alignment."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .aliases import Batch
from .errors import warn
from .memory import densified, is_sparse

_NEARLY_ALL = 0.9  # A shuffled training set whose index was reset keeps its share of the labels, often 0.8.


def _map_fields(fn: Callable[..., Batch], *batches: Batch) -> Any:
    first = batches[0]
    if has_fields(first) and isinstance(first, Mapping):
        return {key: _map_fields(fn, *(batch[key] for batch in batches)) for key in first}
    if has_fields(first):
        fields = [_map_fields(fn, *field) for field in zip(*batches, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    return fn(*batches)


def batch_length(batch: Batch, name: str) -> int:
    lengths: set[int] = set()
    try:
        _map_fields(lambda v: lengths.add(v.shape[0] if hasattr(v, "shape") else len(v)), batch)
    except (TypeError, IndexError):
        raise TypeError(f"{name} is {batch!r:.80}. Pass an array or a list with one entry per row.") from None
    if len(lengths) > 1:
        raise ValueError(
            f"The fields of {name} differ in length: {sorted(lengths)}. Give each one entry per row. A tuple "
            "is read as fields; pass rows as a list."
        )
    if not any(lengths):
        raise ValueError(f"{name} has no rows. Pass at least one.")
    return lengths.pop()


def take_batch(batch: Batch, index: np.ndarray) -> Any:
    def take(field: Batch) -> Any:
        if hasattr(field, "iloc"):
            return field.iloc[index]
        if is_sparse(field):  # Not every format can be indexed.
            return field.tocsr()[index] if field.ndim == 2 else densified(field, "X")[index]
        if isinstance(field, np.memmap):
            return np.asarray(field)[index]
        if hasattr(field, "shape"):
            return field[index]
        return field.take(index) if hasattr(field, "take") else [field[i] for i in index.tolist()]

    return _map_fields(take, batch)


def join_batches(batches: list[Batch]) -> Any:
    def join(*fields: Batch) -> Any:
        if hasattr(fields[0], "iloc"):
            return sys.modules["pandas"].concat(fields)
        if isinstance(fields[0], list | tuple):
            return list(itertools.chain(*fields))
        return None if fields[0] is None else np.concatenate([densified(f, "X") for f in fields])

    return _map_fields(join, *batches)


def has_fields(data: Batch) -> bool:
    """Whether this is a dict or a tuple of columns, and not of rows."""
    if isinstance(data, Mapping):
        return not is_sparse(data)  # One sparse format is a dict.
    return isinstance(data, tuple) and any(map(_is_column, data))


def table_columns(table: Batch) -> list[Any]:
    """By position, since names may repeat."""
    return [table.iloc[:, j] if hasattr(table, "iloc") else table[key] for j, key in enumerate(table.columns)]


def named_fields(data: Batch, name: str) -> dict[str, Any]:
    """The fields of a dict or a tuple, or the columns of a table, by the names that an error gives them."""
    if isinstance(data, tuple):
        return {f"{name}[{i}]": field for i, field in enumerate(data)}
    pairs = data.items() if isinstance(data, Mapping) else zip(data.columns, table_columns(data), strict=True)
    return {f"{name}[{key!r}]": field for key, field in pairs}


def _is_column(item: Batch) -> bool:
    """Whether an item of a tuple has an entry for each row. A number, plain tuple or object is a row."""
    if type(item) is tuple or np.isscalar(item):
        return False
    if hasattr(item, "shape"):
        return bool(item.shape)
    if isinstance(item, Mapping | tuple):
        fields = item.values() if isinstance(item, Mapping) else item
        return any(type(field) is tuple or _is_column(field) for field in fields)
    return isinstance(item, Sequence) or hasattr(item, "__array__")


def without_index(batch: Batch) -> Any:
    """The batch with fields that can only be matched by position."""
    reset = lambda field: field.reset_index(drop=True) if hasattr(field, "iloc") else field
    return _map_fields(reset, batch) if has_fields(batch) else batch


def require_aligned(**arguments: Batch) -> None:
    """Raise if two of the arguments, or of their fields, hold nearly the same index in different orders."""
    for message in _misalignments(arguments):
        raise ValueError(message)


def warn_if_misaligned(**arguments: Batch) -> None:
    """The same as a warning, for the estimators: scikit-learn's rule is to match rows by position."""
    for message in _misalignments(arguments):
        warn(f"{message} They were matched by position.", UserWarning)


def _misalignments(arguments: Mapping[str, Batch]) -> Iterator[str]:
    seen: list[tuple[str, Any]] = []
    for name, index in (pair for key, data in arguments.items() for pair in _indexes(data, key)):
        if any(index.equals(known) for _, known in seen):
            continue
        for other, known in seen:
            if shared := _count_reordered(index, known):
                labels, remedy = "the same labels", f"pass {name}.loc[{other}.index]"
                if shared < len(index):
                    labels = f"{shared} of the same {len(index)} labels"
                    remedy = f"keep those that both have, with {other}.align({name}, join='inner', axis=0)"
                yield (
                    f"The indexes of {other} and {name} differ: they hold {labels} in another order. To "
                    f"match the rows by label, {remedy}; if the positions are right, pass {name}.to_numpy()."
                )
                break
        seen.append((name, index))


def _indexes(data: Batch, name: str) -> Iterator[tuple[str, Any]]:
    if hasattr(data, "iloc"):
        yield name, data.index
    elif has_fields(data):
        for key, field in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from _indexes(field, f"{name}[{key!r}]")


def _count_reordered(index: Any, other: Any) -> int:
    """How many labels they share, if that is nearly all and their order differs; otherwise 0.

    Fewer say nothing, since one index was reset. Nor do labels in the same order, as those of a lag are.
    """
    if (n := len(index)) != len(other):
        return 0

    def numbered(codes: np.ndarray) -> np.ndarray:
        """The second copy of a label can only match another second copy."""
        order, copy = np.argsort(codes, kind="stable"), np.empty(n, int)
        copy[order] = np.arange(n) - np.searchsorted(codes[order], codes[order])
        return codes * n + copy

    codes = index.to_flat_index().append(other.to_flat_index()).factorize()[0]
    mine, theirs = map(numbered, np.split(codes, 2))
    mine, theirs = mine[np.isin(mine, theirs)], theirs[np.isin(theirs, mine)]
    return len(mine) * (len(mine) >= round(_NEARLY_ALL * n) and not np.array_equal(mine, theirs))
