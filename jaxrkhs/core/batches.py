"""Rows of users' data, chosen and joined in the user's own containers, before any kernel encodes them."""

import itertools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from .checks import has_fields
from .memory import densified, is_sparse


def _map_fields(fn: Any, *batches: Any) -> Any:
    first = batches[0]
    if has_fields(first) and isinstance(first, Mapping):
        return {key: _map_fields(fn, *(batch[key] for batch in batches)) for key in first}
    if has_fields(first):
        fields = [_map_fields(fn, *field) for field in zip(*batches, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    return fn(*batches)


def batch_length(batch: Any, name: str) -> int:
    lengths: set[int] = set()
    try:
        _map_fields(
            lambda field: lengths.add(field.shape[0] if hasattr(field, "shape") else len(field)), batch
        )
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


def take_batch(batch: Any, index: np.ndarray) -> Any:
    def take(field: Any) -> Any:
        if hasattr(field, "iloc"):
            return field.iloc[index]
        if is_sparse(field):  # Not every format can be indexed.
            return field.tocsr()[index] if field.ndim == 2 else densified(field, "X")[index]
        if isinstance(field, np.memmap):
            return np.asarray(field)[index]
        return field[index] if hasattr(field, "shape") else [field[i] for i in index.tolist()]

    return _map_fields(take, batch)


def join_batches(batches: list[Any]) -> Any:
    def join(*fields: Any) -> Any:
        if hasattr(fields[0], "iloc"):
            return sys.modules["pandas"].concat(fields)
        if isinstance(fields[0], list | tuple):
            return list(itertools.chain(*fields))
        return None if fields[0] is None else np.concatenate([densified(f, "X") for f in fields])

    return _map_fields(join, *batches)
