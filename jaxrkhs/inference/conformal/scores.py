"""How far a prediction lies from a target, and the targets that lie close enough to a new one.

Predictions have shape (points, members, outputs), with a member for each fold.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, logsumexp

from ...core import Tensor, working_dtype

Map = Callable[[np.ndarray], np.ndarray]
Level = Callable[[int], float]
_ENTRIES = 2**22  # That are compared at once.


class Link(NamedTuple):
    """How f stands for y. Residuals are taken on a scale where the usual noise has about one size."""

    of: Map  # The f that fits y best.
    inverse: Map
    to_scale: Map
    from_scale: Map


_same: Map = lambda v: v
# For numbers, counts, proportions, and sizes whose noise is relative. Files name a link by its place here.
LINKS = (
    Link(_same, _same, _same, _same),
    Link(np.log, np.exp, np.sqrt, lambda v: np.maximum(v, 0) ** 2),
    Link(logit, expit, lambda y: np.arcsin(np.sqrt(y)), lambda v: np.sin(np.clip(v, 0, np.pi / 2)) ** 2),
    Link(np.log, np.exp, np.log, np.exp),
)
COUNTS, SIZES = 1, 3


class Residuals(NamedTuple):
    """For numbers. A score is how far y lies beyond the lowest or the highest of its outputs."""

    link: int  # Its place in `LINKS`.
    outputs: tuple[tuple[int, ...], ...]  # For each number in a row of y, those that predict it.
    scores: Tensor  # (rows, numbers).

    @np.errstate(over="ignore")
    def ends(self, f: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        link = LINKS[self.link]
        own = link.to_scale(link.inverse(f[..., np.array(self.outputs)]))
        return own.min(-1), own.max(-1)

    def scored(self, f: np.ndarray, y: np.ndarray) -> "Residuals":
        (low, high), y = self.ends(f), LINKS[self.link].to_scale(y)
        return self._replace(scores=np.maximum(low - y, y - high))

    def interval(
        self, f: np.ndarray, fold: np.ndarray, rank: int, unit: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """`unit` is what a score of 1 stands for, at each point."""
        unit = unit[:, None]
        (lowest, highest), scores = self.ends(f), np.asarray(self.scores, float)
        each = lambda shifts: [
            _ranked(shifts[..., j] / unit, own, fold, rank) for j, own in enumerate(scores.T)
        ]
        low, high = -unit * np.stack(each(-lowest), 1), unit * np.stack(each(highest), 1)
        # Negative scores can leave nothing between the two ends.
        middle, back = (low + high) / 2, LINKS[self.link].from_scale
        return back(np.fmin(low, middle)), back(np.fmax(high, middle))


def _ranked(shifts: np.ndarray, scores: np.ndarray, fold: np.ndarray, rank: int) -> np.ndarray:
    """For each row of `shifts`, the rank-th smallest of shifts[fold] + scores."""
    order, found = np.argsort(scores), np.empty(len(shifts))
    scores, fold, spreads = scores[order], fold[order], np.nan_to_num(np.ptp(shifts, 1), nan=np.inf)
    for rows in _batches(np.argsort(spreads), len(scores)):
        # Only the scores within the shifts' spread of that rank can change places with it.
        first = np.searchsorted(scores, scores[rank - 1] - (spread := spreads[rows].max()), "left")
        near = slice(first, np.searchsorted(scores, scores[rank - 1] + spread, "right"))
        sums = shifts[rows][:, fold[near]] + scores[near]
        found[rows] = np.partition(sums, rank - 1 - first, 1)[:, rank - 1 - first]
    return found


def _batches(rows: np.ndarray, width: int) -> Iterator[np.ndarray]:
    step = max(_ENTRIES // width, 1)
    return (rows[first : first + step] for first in range(0, len(rows), step))


class Margins(NamedTuple):
    """For classes. A score is minus the log of the softmax at the class."""

    signs: tuple[int, ...]  # With one output, the side of `threshold` that each of the two classes lies on.
    threshold: float
    scores: Tensor  # (rows,).
    classes: Tensor | None = None  # Of those rows. Without them, as in format 2, one bar serves every class.

    def _each(self, f: np.ndarray) -> np.ndarray:
        if self.signs:
            return (self.threshold - f) * np.array(self.signs)  # They rank as that softmax would.
        return logsumexp(f, -1, keepdims=True) - f

    def scored(self, f: np.ndarray, classes: np.ndarray) -> "Margins":
        return self._replace(scores=self._each(f)[np.arange(len(f)), classes], classes=classes)

    def sets(self, f: np.ndarray, fold: np.ndarray, level: Level) -> np.ndarray:
        """A class is in unless it scores worse than most of its own rows did (Vovk, 2012).

        `level` is given a count of rows.
        """
        each, scores = self._each(f), np.asarray(self.scores, float)
        rounding = 4 * np.finfo(working_dtype()).eps
        each -= rounding * np.abs(f).max(-1, keepdims=True) * (1 if self.signs else np.minimum(each, 1))
        found = np.empty(each.shape[::2], bool)
        for own, rows in self._pools(each.shape[2], level):
            ordered = (np.sort(scores[rows & (fold == k)]) for k in range(f.shape[1]))
            beaten = sum(np.searchsorted(known, each[:, k, own]) for k, known in enumerate(ordered))
            found[:, own] = beaten < rank_of(level(int(rows.sum())), int(rows.sum()))
        if self.classes is not None:
            empty = ~found.any(1)
            found[empty, each[empty].mean(1).argmin(1)] = True
        return found

    def _pools(self, count: int, level: Level) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Masks of some classes, and of the rows that judge them.

        Classes with too few rows for the level share theirs. If those are still too few, they rule out
        nothing. A class with no rows is judged by all.
        """
        classes = np.full(len(self.scores), count) if self.classes is None else np.asarray(self.classes)
        sizes = np.bincount(classes, minlength=count)[:count]
        enough = np.array([rank_of(level(n), n) <= n for n in sizes.tolist()])
        pool = np.where(enough, np.arange(count), np.where(sizes, -1, -2))
        for own in (pool == name for name in np.unique(pool)):
            yield own, np.isin(classes, np.flatnonzero(own)) | (not sizes[own].any())


def rank_of(level: float, n: int) -> int:
    """Which of n sorted scores bounds a new one. It may be past the last."""
    return math.ceil(level * (n + 1) * (1 - 1e-12))
