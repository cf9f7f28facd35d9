"""The y of a picture: numbers, or the names of classes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core.batches import has_fields
from ..core.checks import as_numeric
from .canvas import literal


class Classes(NamedTuple):
    codes: np.ndarray  # Each row's place in `names`, or −1 if its label is missing.
    names: list[str]


def read_targets(y: Any, n: int, outputs: int) -> np.ndarray | Classes:
    """Numbers of shape (n,) or (n, outputs); or labels, in sorted order."""
    if isinstance(y, Mapping) or has_fields(y):
        raise TypeError("y has several fields. Pass the one to draw, such as y['count'].")
    array = np.asarray(y)
    array = array[:, 0] if array.shape == (n, 1) else array
    if array.shape not in ((n,), (n, outputs)):
        shapes = f"({n},)" + f" or ({n}, {outputs})" * (outputs > 1)
        raise ValueError(f"y has shape {array.shape}, but X has {n} rows. Pass an array of shape {shapes}.")
    if hasattr(categorical := getattr(y, "cat", y), "categories"):
        if not categorical.categories.is_monotonic_increasing:
            raise ValueError(
                f"y has the unsorted categories {list(categorical.categories)}, whose outputs are unclear. "
                "Pass y.cat.codes if you fitted those, or np.asarray(y) for a KernelClassifier, which sorts."
            )
        return Classes(np.asarray(categorical.codes), list(map(literal, categorical.categories)))
    if array.ndim == 1 and array.dtype.kind in "OSTU":
        named = np.array([isinstance(label, str | bytes) for label in array])
        if named.any():
            codes = np.full(n, -1)
            names, codes[named] = np.unique(np.array(array[named].tolist(), str), return_inverse=True)
            return Classes(codes, list(map(literal, names)))
    return np.asarray(as_numeric(y, "y"), float).reshape(array.shape)


def as_classes(y: np.ndarray | Classes, outputs: int) -> Classes:
    """Labels for a function whose output j is the score of class j."""
    if isinstance(y, Classes):
        if len(y.names) != outputs:
            raise ValueError(
                f"y has {len(y.names)} labels, but the model has {outputs} outputs. Pass class numbers, or a "
                "pandas Categorical with one category for each output."
            )
        return y
    if y.ndim == 2 and np.all(np.sum(y == y.max(1, keepdims=True), 1) == 1) and len(np.unique(y)) == 2:
        y = y.argmax(1)
    if y.ndim == 2 or not np.isin(y, np.arange(outputs)).all():
        raise ValueError(
            f"The model has {outputs} outputs, so y must hold labels, one-hot rows or class numbers from 0 "
            f"to {outputs - 1}. To draw one output, pass apply=lambda f: f[:, 0]."
        )
    return Classes(y.astype(int), list(map(str, range(outputs))))
