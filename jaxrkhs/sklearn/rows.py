"""Rows in a standard order, without repeats."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ..core import Batch
from ..core.copies import Repeats
from ..core.errors import TooLargeError


class Distinct(NamedTuple):
    """The rows that have weight, sorted, with equal ones merged."""

    chosen: np.ndarray  # Into the user's rows.
    weights: np.ndarray
    group: np.ndarray  # For each of the user's rows, its place in `chosen`.
    share: np.ndarray  # And its share of the weight there.

    @classmethod
    def of(cls, ranks: np.ndarray, weights: np.ndarray) -> "Distinct":
        """Those of the rows with weight are merged whose ranks tie."""
        live, group = np.flatnonzero(weights), np.zeros(len(weights), int)
        _, first, group[live] = np.unique(ranks, return_index=True, return_inverse=True)
        merged = np.bincount(group, weights)
        return cls(live[first], merged, group, weights / merged[group])

    @property
    def size(self) -> int:
        return len(self.chosen)

    def spread(self, alpha: np.ndarray) -> np.ndarray:
        """The coefficients of the same function on the user's rows."""
        return (alpha[self.group].T * self.share).T


def distinct(X: Batch, y: Batch, weights: np.ndarray) -> Distinct:
    """Arrays of numbers are sorted and merged, so that neither their order nor repeats affect a fit.

    Otherwise a row of weight 2 and a repeated row would round differently, and draw different centres.
    """
    plain = isinstance(X, np.ndarray) and X.dtype.kind in "biuf"
    return Distinct.of(Repeats.of(X, y, weights).rank if plain else np.flatnonzero(weights), weights)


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
