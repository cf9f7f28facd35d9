"""Points of unequal lengths, such as strings and graphs."""

from collections.abc import Mapping, Sequence, Set, Sized
from typing import Any, NamedTuple

import jax
import numpy as np

from ...core import Batch, PyTree, row_spec, show_shapes
from ...core.padding import rearrange


class Padded(NamedTuple):
    """An array whose second axis ends in zeros that mean nothing, so each batch has a length of its own.

    The entries are whole numbers below 2²⁴, which both precisions hold exactly.
    """

    values: Any


def pad(rows: Sequence[np.ndarray]) -> Padded:
    longest = max(8, *map(len, rows))
    step = 2 ** (longest.bit_length() - 2)  # Each length compiles anew, so there are two to an octave.
    values = np.zeros((len(rows), longest + -longest % step, *rows[0].shape[1:]), np.float32)
    for target, row in zip(values, rows, strict=True):
        target[: len(row)] = row
    return Padded(values)


def is_padded(node: object) -> bool:
    return isinstance(node, Padded)


def point_shapes(points: PyTree) -> str:
    """The shapes on which two batches for one kernel must agree."""
    free = lambda node: np.empty(0) if is_padded(node) else node
    return show_shapes(jax.tree.map(free, row_spec(points), is_leaf=is_padded))


def join(first: PyTree, second: PyTree) -> PyTree:
    """One batch after the other."""

    def both(*nodes: PyTree) -> Any:
        if not is_padded(nodes[0]):
            return rearrange(lambda xp, *each: xp.concatenate(each), *nodes)
        length = max(node.values.shape[1] for node in nodes)
        widen = lambda xp, a: xp.pad(a, [(0, 0), (0, length - a.shape[1])] + [(0, 0)] * (a.ndim - 2))
        return Padded(both(*(rearrange(widen, node.values) for node in nodes)))

    return jax.tree.map(both, first, second, is_leaf=is_padded)


def as_items(X: Batch, noun: str) -> list[Any]:
    """A list, a 1-D array or a table of one column as a list of its strings or graphs."""
    if len(getattr(X, "shape", ())) == 2 and X.shape[1] == 1:
        X = np.asarray(X, object)[:, 0]
    odd_shape = len(getattr(X, "shape", (0,))) != 1
    if odd_shape or not isinstance(X, Sized) or isinstance(X, str | bytes | Mapping | Set | Padded):
        raise TypeError(
            f"The points are a {type(X).__name__}, but this kernel takes a list of {noun}s. Wrap a single "
            f"{noun} in a list. For several fields, pass a dict and choose one with kernel.on(key)."
        )
    if not len(X):
        raise ValueError(f"The list of {noun}s is empty. Pass at least one.")
    return list(X)  # type: ignore[call-overload]
