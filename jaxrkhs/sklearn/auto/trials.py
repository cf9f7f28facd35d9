"""Rows held out so that they lie far from the rest: with their subject, their neighbours, or a whole tail."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import lsq_linear

from .encoding import Encoding
from .ranges import positions
from .refits import Refits
from .trends import Beyond, Ranges

_FURTHER = 1.15
_PARTS, _TIED = 5, 0.75  # Folds by a column's value, if it has at most this many values for each row.
_BUFFERS, _BUFFERED_ROWS = (4, 16, 64), 128  # Rows that are left out round one; and how many such ones.
_CUTS, _TAIL_ROWS = (0.6, 0.7, 0.8, 0.9), 96  # Shares of the rows to fit; and the most to predict for each.
_STRETCHES = 32  # Neighbours in a tail err alike, so its rows count as only this many.


class Trials(NamedTuple):
    """A row may be held out in several."""

    rows: np.ndarray
    residuals: np.ndarray
    kinds: np.ndarray  # Of distance: 0 from all the rows, and then below and above each range.
    distances: np.ndarray
    units: np.ndarray  # How many independent ones there are of its sort, such as subjects.

    @classmethod
    def joined(cls, each: Iterable["Trials"]) -> "Trials":
        return cls(*map(np.concatenate, zip(*each, strict=True)))

    def take(self, index: np.ndarray | slice) -> "Trials":
        return Trials(*(own[index] for own in self))


def apart(
    refits: Refits, folds: np.ndarray, units: int, values: dict[int, np.ndarray]
) -> tuple[Trials, Trials]:
    """Each row in turn without its fold; and trials that put rows further than that from all the rest."""
    usual, rng = Trials.joined(_by_fold(refits, folds, units)), np.random.default_rng(0)
    usual = usual.take(np.argsort(usual.rows))
    levels = (trials for own in values.values() for trials in _by_value(refits, own, rng))
    others = Trials.joined([usual, *levels, *_with_neighbours(refits, rng)])
    return usual, others.take(others.distances > _FURTHER * usual.distances[others.rows])


def _left_out(refits: Refits, out: np.ndarray, units: int) -> Trials:
    _, residuals, distances = refits.without(out)
    return Trials(out, residuals, np.zeros(len(out), int), distances, np.full(len(out), units))


def _by_fold(refits: Refits, folds: np.ndarray, units: int) -> Iterator[Trials]:
    return (_left_out(refits, np.flatnonzero(folds == k), units) for k in np.unique(folds))


def _by_value(refits: Refits, values: np.ndarray, rng: np.random.Generator) -> Iterator[Trials]:
    """With all the rows that share its value in a column."""
    levels, codes = np.unique(positions(values), return_inverse=True)
    if 2 < len(levels) < _TIED * len(codes):
        yield from _by_fold(refits, rng.permutation(len(levels))[codes] % _PARTS, len(levels))


def _with_neighbours(refits: Refits, rng: np.random.Generator) -> Iterator[Trials]:
    X, horizon = refits.rows.X, refits.horizon
    rows = rng.permutation(len(X))[:_BUFFERED_ROWS]
    ((_, K),) = horizon.blocks(X[rows])
    gaps = horizon.variances(X)[None] - 2 * K
    gaps[np.arange(len(rows)), rows] = -np.inf
    sizes = [k for k in _BUFFERS if k < len(X) / 3]
    for order in np.argsort(gaps, 1):
        yield from (_left_out(refits, order[:k], len(X) // k).take(slice(1)) for k in sizes)


def backtests(
    refits: Refits, encoding: Encoding, values: dict[int, np.ndarray], ranges: Ranges
) -> tuple[np.ndarray, list[Trials]]:
    """The share of each trend that the tails bear out, by column and side; and the trials, with it."""
    if not (tails := list(_tails({j: positions(values[j]) for j in ranges}, ranges))):
        return np.zeros((len(ranges), 2)), []
    outs, each, ends, sides = zip(*tails, strict=True)
    alphas = np.array([refits.without(out).alpha for out in outs])
    rows, which = np.concatenate(each), np.repeat(np.arange(len(each)), list(map(len, each)))
    seen = dict(zip(ranges, np.array(ends)[which].swapaxes(0, 1), strict=True))
    points = Beyond.of(encoding, refits.rows.X[rows], {j: values[j][rows] for j in ranges}, seen)

    predict = lambda X, own: refits.evaluate(X, alphas, which[own])
    f = predict(points.X, every := np.arange(len(rows)))
    residuals, rises = refits.targets[rows] - f, points.rises(predict, f)
    trust = lsq_linear(rises.reshape(f.size, -1), residuals.ravel(), (0, 1), "bvls").x.reshape(-1, 2)
    residuals -= np.tensordot(rises, trust, 2)
    side, units = np.array(sides)[which], np.full(len(rows), _STRETCHES)
    return trust, [Trials(rows, residuals, 1 + side, points.distances(ranges)[every, side], units)]


def _tails(x: dict[int, np.ndarray], ranges: Ranges) -> Iterator[tuple[Any, ...]]:
    """The rows past a cut; those of them to predict; the ranges of the rest; and the number of the side."""
    for side, (column, sign) in enumerate(itertools.product(x, (-1, 1))):
        own = sign * x[column]
        ends = np.sort(sign * ranges[column])
        levels = np.unique(known := own[(ends[0] <= own) & (own <= ends[1])])
        if len(levels) < 2 or set(np.abs(levels)) == {0, 1}:  # Nothing lies beyond true and false.
            continue
        cuts = np.unique(np.quantile(known, _CUTS, method="lower"))
        for cut in cuts[(levels[0] < cuts) & (cuts < levels[-1])].tolist() or [levels[-2]]:
            out, rest = np.flatnonzero(own > cut), {j: x[j][~(own > cut)] for j in x}
            seen = [np.clip([np.fmin.reduce(v), np.fmax.reduce(v)], *ranges[j]) for j, v in rest.items()]
            count = int(np.sum(known > cut))  # Any strays come after these.
            places = np.linspace(0, count - 1, min(count, _TAIL_ROWS), dtype=int)
            yield out, out[np.argsort(own[out])][places], seen, side
