"""Conformal intervals and sets, for a kernel that was learnt on the same rows."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...inference.conformal.conformal import Conformal, as_level
from ...inference.conformal.scores import LINKS, Link
from .reach import Outlook, raised

_ROWS_PER_BIN, _MOST_BINS = 100, 10
_USUAL = 0.98  # Errors above this quantile count as that, so that one outlier does not widen its bin.
_LEAST_SIZE = 0.1  # Of the mean error. A bin that happens to have none must not rule errors out.
_PRESSING = 3


class Spread(NamedTuple):
    """The usual size of an error, as a function of the prediction."""

    predictions: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, f: np.ndarray, errors: np.ndarray) -> "Spread":
        errors = np.minimum(errors, np.quantile(errors, _USUAL))
        bins = np.array_split(np.argsort(f, kind="stable"), np.clip(len(f) // _ROWS_PER_BIN, 1, _MOST_BINS))
        sizes = np.array([errors[own].mean() for own in bins]) / (errors.mean() or 1)
        return cls(np.array([np.median(f[own]) for own in bins]), np.maximum(sizes, _LEAST_SIZE))

    def at(self, f: np.ndarray) -> np.ndarray:
        return np.interp(f, self.predictions, self.sizes)


class Intervals(NamedTuple):
    """CV+ on normalised residuals (Lei et al., 2018), so that the width follows the prediction."""

    conformal: Conformal
    spread: Spread
    units: int | None = None  # How many of the rows are independent; by default all.
    sizes: np.ndarray = np.zeros(1)  # The rows' `errors`.

    @classmethod
    def of(cls, conformal: Conformal, y: np.ndarray, held: np.ndarray, units: int) -> "Intervals":
        """`held` has each row's prediction without its fold."""
        residuals = conformal._residuals
        assert residuals is not None
        f, scores = held.mean(1), np.asarray(residuals.scores, float)
        spread = Spread.of(f, np.abs(scores[:, 0]))
        normalised = residuals._replace(scores=scores / spread.at(f)[:, None])
        self = cls(dataclasses.replace(conformal, _residuals=normalised), spread, units)
        return self._replace(sizes=self.errors(y, held))

    def errors(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return np.abs(self._link.to_scale(y) - self._middle(f)) / self.spread.at(f.mean(1))

    def __call__(self, outlook: Outlook, level: float) -> np.ndarray:
        """Those of the nearest points within the ranges, moved by the trend and widened by the distance."""
        n, link = len(self.conformal._fold), self._link
        level = raised(as_level(level), n, self.units or n)
        ends = self.conformal._interval(outlook.features, level, self.spread.at)
        low, high = link.to_scale(np.array(ends, float))
        usual = np.quantile(self.sizes, level) * self.spread.at(outlook.f.mean(1))
        ratios = outlook.ratios()
        more = (ratios - 1) * np.where(ratios < 1, np.minimum(usual, (high - low) / 2), usual)
        within, *further = (self._middle(f) for f in (outlook.within, outlook.f, outlook.bold))
        # The part of a trend that is not trusted may come all the same.
        shifts = np.sort(np.column_stack(further) - within[:, None], 1)
        return link.from_scale(np.column_stack([low - more, high + more]) + shifts)

    @property
    def _link(self) -> Link:
        assert self.conformal._residuals
        return LINKS[self.conformal._residuals.link]

    def _middle(self, f: np.ndarray) -> np.ndarray:
        assert self.conformal._residuals
        return np.mean(self.conformal._residuals.ends(f), 0)[:, 0]


def bounds_of(y: np.ndarray, predicted: np.ndarray) -> tuple[float, float]:
    """0 for counts; and 0, 1 or 100 where y presses against one of them, as amounts and shares do.

    It presses if it is that value, or would pass it if its errors had the other sign, in several rows.
    """
    usual, counts = np.quantile(np.abs(y - predicted), 0.9), y.min() >= 0 and not np.any(y % 1)
    mirrored = predicted - np.clip(y - predicted, -usual, usual)
    presses = lambda sign, end: (
        np.all(sign * (y - end) <= 0)
        and (np.count_nonzero((y == end) | (sign * (mirrored - end) > 0)) >= _PRESSING)
    )
    high = next((end for end in (0, 1, 100) if presses(1, end)), np.inf)
    return 0 if counts or presses(-1, 0) else -np.inf, high
