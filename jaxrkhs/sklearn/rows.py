"""Rows in a standard order, without repeats."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax
import numpy as np

from ..core import Batch
from ..core.errors import TooLargeError
from ..core.padding import padded_size


class Distinct(NamedTuple):
    """The rows that have weight, with equal ones merged; then repeats of weight 0, up to a padded size."""

    chosen: np.ndarray  # Into the user's rows.
    weights: np.ndarray
    group: np.ndarray  # For each of the user's rows, its place in `chosen`.
    share: np.ndarray  # And its share of the weight there.

    @property
    def size(self) -> int:
        """Without the padding."""
        return int(np.count_nonzero(self.weights))

    def spread(self, alpha: np.ndarray) -> np.ndarray:
        """The coefficients of the same function on the user's rows."""
        merged = np.zeros((self.size, *alpha.shape[1:]))
        np.add.at(merged, np.arange(len(alpha)) % self.size, alpha)
        return (merged[self.group].T * self.share).T


def distinct(X: Batch, y: Batch, weights: np.ndarray) -> Distinct:
    """Arrays of numbers are sorted and merged, so that neither their order nor repeats affect a fit.

    Otherwise a row of weight 2 and a repeated row would round differently, and draw different centres.
    """
    live = np.flatnonzero(weights)
    first = inverse = np.arange(len(live))
    if isinstance(X, np.ndarray) and X.dtype.kind in "biuf":
        fields = (np.ascontiguousarray(a[live].reshape(len(live), -1)) for a in jax.tree.leaves((X, y)))
        table = np.hstack([field.view(np.uint8) for field in fields])
        _, first, inverse = np.unique(table.view(f"V{table.shape[1]}")[:, 0], True, True)
    size, group = padded_size(max(len(first), 256)), np.zeros(len(weights), int)
    group[live] = inverse
    merged = np.bincount(inverse, weights[live], size)
    return Distinct(np.resize(live[first], size), merged, group, weights / merged[group])


@contextmanager
def in_users_order(again: Callable[[], object]) -> Iterator[None]:
    """An error on the distinct rows would misnumber them. `again` meets the same one on the user's own."""
    try:
        yield
    except TooLargeError:
        raise
    except (TypeError, ValueError):
        try:
            again()
        except (TypeError, ValueError) as error:
            raise error from None
        raise
