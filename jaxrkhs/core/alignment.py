"""Rows are matched by position. A pandas index can show that the user meant them otherwise."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .checks import has_fields
from .errors import warn


def warn_if_misaligned(**arguments: Any) -> None:
    """Warn if two of the arguments, or of their fields, hold the same index in different orders.

    Indexes with other labels say nothing: one of them was reset, or shifted on purpose.
    """
    seen: list[tuple[str, Any]] = []
    for name, index in (pair for key, data in arguments.items() for pair in _indexes(data, key)):
        if any(index.equals(known) for _, known in seen):
            continue
        for other, known in seen:
            if _is_reordering(index, known):
                warn(
                    f"The indexes of {other} and {name} differ: they hold the same labels in another order. "
                    f"Rows are matched by position. To match them by label, pass {name}.loc[{other}.index]; "
                    f"if the positions are right, pass {name}.to_numpy().",
                    UserWarning,
                )
                break
        seen.append((name, index))


def _indexes(data: Any, name: str) -> Iterator[tuple[str, Any]]:
    if hasattr(data, "iloc"):
        yield name, data.index
    elif has_fields(data):
        for key, field in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from _indexes(field, f"{name}[{key!r}]")


def _is_reordering(index: Any, other: Any) -> bool:
    if len(index) != len(other):
        return False
    mine, theirs = np.split(index.to_flat_index().append(other.to_flat_index()).factorize()[0], 2)
    return not np.array_equal(mine, theirs) and np.array_equal(np.sort(mine), np.sort(theirs))
