"""Rows that repeat: their standard order, and which of them are copies of one observation."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from .aliases import PyTree

_MEASURED = 20  # A column with more distinct numbers than this is a measurement.
_REPLICATED = 5  # Otherwise, rows that come this often on average are draws from a few cases.
_SPARSE = 5  # Places on a grid for each value.


class Repeats(NamedTuple):
    """Among the rows that have any weight. A rank counts the rows that sort before, so equal ones tie."""

    X: PyTree
    y: PyTree
    live: np.ndarray
    x_rank: np.ndarray
    rank: np.ndarray  # By x and then y.

    @classmethod
    def of(cls, X: PyTree, y: PyTree, weights: np.ndarray) -> "Repeats":
        """X and y are trees of arrays, of numbers or text."""
        live = np.flatnonzero(weights)
        x_rank = _refined(np.zeros(len(live), int), X, live)
        return cls(X, y, live, x_rank, _refined(x_rank, y, live))

    def observations(self) -> np.ndarray:
        """Ranks that tie only for copies, which would give away each other's target if one were held out.

        Where rows repeat by chance, new ones will too, and those are kept apart: in a table with few
        possible rows, and wherever equal x have unequal y. A y with many digits never does.
        """
        n, first = len(self.live), np.unique(self.rank, return_index=True)[1]
        if len(first) == n:
            return self.rank
        if any(_has_digits(column[self.live[first]]) for column in _columns(self.y)):
            return self.rank
        one_target = np.bincount(self.x_rank[first], minlength=n)[self.x_rank] == 1
        copied = one_target & self._has_room(self.live[first], len(np.unique(self.x_rank)))
        return np.where(copied, self.rank, np.argsort(np.argsort(self.rank, kind="stable")))

    def _has_room(self, rows: np.ndarray, cases: int) -> bool:
        """Whether x has so many possible values that it would seldom repeat."""
        possible = 0.0
        for column in _columns(self.X):
            if (count := len(np.unique(column[rows]))) > _MEASURED and column.dtype.kind in "iuf":
                return True
            possible += np.log(count)
        # By the birthday bound, m rows seldom meet among m² possible ones.
        return bool(possible > 2 * np.log(cases) and len(self.live) < _REPLICATED * len(rows))


def _has_digits(column: np.ndarray) -> bool:
    """Whether its values fill only a small part of the finest grid that they show."""
    gaps = np.diff(np.unique(column.astype(float))) if column.dtype.kind in "iuf" else np.zeros(0)
    # Gaps that are only rounding show no grid.
    gaps = gaps[gaps > 1e-6 * gaps.sum() / max(len(gaps), 1)]
    return len(gaps) > _MEASURED and np.median(gaps) > _SPARSE * gaps.min()


def _columns(tree: PyTree) -> Iterator[np.ndarray]:
    for leaf in jax.tree.leaves(tree):
        yield from np.asarray(leaf).reshape(len(leaf), -1).T


def _refined(rank: np.ndarray, tree: PyTree, rows: np.ndarray) -> np.ndarray:
    """Each column breaks some of the ties that are left, so usually the first few are all that is read."""
    rank, n, tied = rank.copy(), len(rank), np.arange(len(rank))
    for column in _columns(tree):
        if not len(tied := tied[np.bincount(rank[tied])[rank[tied]] > 1]):
            break
        if ((values := column[rows[tied]]) != values[0]).any():
            keys = rank[tied] * n + np.unique(values, return_inverse=True)[1]
            ordered = np.sort(keys)
            rank[tied] += np.searchsorted(ordered, keys) - np.searchsorted(ordered, rank[tied] * n)
    return rank
