"""Conformal intervals and sets, for a kernel that was learnt on the same rows."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...inference.conformal.conformal import Conformal, as_level

_ROWS_PER_BIN, _MOST_BINS = 100, 10
_USUAL = 0.98  # Errors above this quantile count as that, so that one outlier does not widen its bin.
_LEAST_SIZE = 0.1  # Of the mean error. A bin that happens to have none must not rule errors out.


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

    @classmethod
    def of(cls, conformal: Conformal, X: np.ndarray) -> "Intervals":
        """X holds the rows that it was fitted to."""
        residuals = conformal._residuals
        assert residuals is not None
        f, scores = conformal._held_out(X, np.arange(len(X))).mean(1), np.asarray(residuals.scores, float)
        spread = Spread.of(f, np.abs(scores[:, 0]))
        normalised = residuals._replace(scores=scores / spread.at(f)[:, None])
        return cls(dataclasses.replace(conformal, _residuals=normalised), spread)

    def __call__(self, X: np.ndarray, level: float) -> np.ndarray:
        ends = self.conformal._interval(X, raised(level, self.conformal), self.spread.at)
        return np.column_stack(ends).astype(float)


def raised(level: float, conformal: Conformal) -> float:
    """The level plus one standard error of the coverage, as far as the rows allow.

    The held-out rows helped to learn the kernel, so their errors are a little too small. On a few hundred
    rows, that was measured to cost up to about this much coverage.
    """
    level, n = as_level(level), len(conformal._fold)
    return max(level, min(level + (level * (1 - level) / n) ** 0.5, n / (n + 1)))
