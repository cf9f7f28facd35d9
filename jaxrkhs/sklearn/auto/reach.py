"""How a fit fares far from its rows: on a new subject, at a later date, or beyond the range of a number.

Each is a distance. Rows are held out so that they lie at such distances from the rest, and their errors show
how much of a trend to carry on, and how much larger the error of a new row will be.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from .encoding import Encoding, Numbers
from .learning import Learnt
from .refits import Horizon
from .trends import Beyond, Ranges, positions, range_of
from .trials import Trials, backtests, by_fold, by_value, with_neighbours

_COLUMNS, _RELEVANT = 12, 0.002  # The most columns that are tried, and the least share of the relevance.
_LEVEL = 0.9  # The quantile that measures errors.
_BIN, _ALIKE = 40, 1.4  # The least trials that are pooled; and distances within this factor always are.
# The growth in error over one range that no trial shows, since the kernel has seen its rows.
_HINDSIGHT = 0.5
_NOTABLE = 1.15  # The least ratio of errors that is worth a distance.

Errors = Callable[[np.ndarray, np.ndarray], np.ndarray]  # Of some rows, given their predictions.


class Outlook(NamedTuple):
    """New rows, as the fit sees them. Predictions have a column for each output."""

    features: np.ndarray  # Of the nearest points within the columns' ranges.
    within: np.ndarray  # The predictions at those.
    f: np.ndarray  # With as much of the trends beyond as is trusted.
    bold: np.ndarray  # And with all of them.
    ratios: Callable[[], np.ndarray]  # Of each one's error to the usual one.


class Growth(NamedTuple):
    """Errors over those of ordinary held-out rows, by distance."""

    distances: np.ndarray
    ratios: np.ndarray

    @classmethod
    def of(cls, distances: np.ndarray, errors: np.ndarray, units: np.ndarray) -> "Growth":
        if not len(errors):
            return cls(np.ones(1), np.ones(1))
        bins = _bins(distances)
        sizes = [np.quantile(errors[own], raised(_LEVEL, int(np.median(units[own])))) for own in bins]
        ratios = np.maximum(np.exp(isotonic_regression(np.log(np.maximum(sizes, 1e-3))).x), 1)
        return cls(np.array([np.median(distances[own]) for own in bins]), ratios)

    def at(self, distances: np.ndarray) -> np.ndarray:
        """Past the last trials, the part of the error that is due to distance grows in proportion."""
        ratios, further = np.interp(distances, *self), np.maximum(distances / self.distances[-1], 1)
        return np.sqrt(1 + (ratios**2 - 1) * further**2)


def _bins(distances: np.ndarray) -> list[np.ndarray]:
    """Nearest first. Cutting more finely would leave each with the errors of just a few subjects."""
    order, cuts = np.argsort(distances), [len(distances)]
    ordered = distances[order]
    while cuts[-1] >= 2 * _BIN:
        cuts.append(int(np.searchsorted(ordered, ordered[cuts[-1] - _BIN] / _ALIKE)))
    return np.split(order, [cut for cut in cuts[:0:-1] if cut >= _BIN])


class Reach(NamedTuple):
    encoding: Encoding
    ranges: Ranges
    trust: np.ndarray  # (columns, sides): the share of its trend that goes on.
    horizon: Horizon | None  # Unless errors do not depend on it.
    growths: list[Growth]

    def look(
        self, X: np.ndarray, values: list[np.ndarray], predict: Callable[[np.ndarray], np.ndarray]
    ) -> Outlook:
        points = Beyond.of(self.encoding, X, dict(enumerate(values)), self.ranges)
        rises = points.rises(lambda own, _: predict(own), f := predict(points.X))

        def ratios() -> np.ndarray:
            own = self.horizon(points.X) if self.horizon else np.zeros(len(X))
            return self.ratios(np.column_stack([own, points.distances(self.ranges)]))

        return Outlook(points.X, f, f + np.tensordot(rises, self.trust, 2), f + rises.sum((2, 3)), ratios)

    def ratios(self, distances: np.ndarray) -> np.ndarray:
        """The size of the error over the usual one. There is a column for each kind of distance."""
        ratios = np.ones(len(distances))
        for own, growth in zip(distances.T, self.growths, strict=True):
            ratios = np.maximum(ratios, np.where(own > 0, growth.at(own), 1))
        return ratios * (1 + _HINDSIGHT * distances[:, 1:].max(1, initial=0))


class Far(NamedTuple):
    """The trials, for a caller that scores them itself."""

    rows: np.ndarray
    f: np.ndarray
    ratios: np.ndarray  # Of the error to the usual one, as expected at their distance.


def learn_reach(
    learnt: Learnt, encoding: Encoding, values: list[np.ndarray], held: np.ndarray, errors: Errors
) -> tuple[Reach, Far]:
    """`held` has each row's prediction without its fold. A trial moves that as least squares would move."""
    assert learnt.bars
    refits, effects, rng = learnt.refits, learnt.relevance, np.random.default_rng(0)
    columns = sorted((j for j in effects if effects[j] > _RELEVANT * sum(effects.values())), key=effects.get)
    columns = sorted(columns[::-1], key=lambda j: values[j].ndim == 1)[:_COLUMNS]  # Dates come first.
    ordered = [j for j in columns if isinstance(own := encoding.encoders[j], Numbers) and own.distinct > 2]
    ranges = {j: range_of(positions(values[j])) for j in ordered}
    chosen = refits.rows.chosen
    known = {j: values[j][chosen] for j in columns}

    usual = Trials.joined(by_fold(refits, np.asarray(learnt.bars._fold)[chosen], learnt.units))
    targets = held[chosen] + usual.residuals[np.argsort(usual.rows)]
    trust, tails = backtests(refits, encoding, known, ranges)
    levels = (trials for own in known.values() for trials in by_value(refits, own, rng))
    trials = Trials.joined([usual, *levels, *with_neighbours(refits, rng), *tails])

    rows, f = chosen[trials.rows], targets[trials.rows] - trials.residuals
    size = np.quantile(errors(np.arange(len(held)), held), raised(_LEVEL, learnt.units))
    ratios = errors(rows, f) / size if size else np.zeros(len(rows))
    kinds = trials.kinds[:, None] == np.arange(1 + trust.size)[None]
    growths = [Growth.of(trials.distances[own], ratios[own], trials.units[own]) for own in kinds.T]
    horizon = refits.horizon if growths[0].ratios[-1] > _NOTABLE else None
    reach = Reach(encoding, ranges, trust, horizon, growths)
    kinds[:, 0] &= horizon is not None
    return reach, Far(rows, f, reach.ratios(kinds * trials.distances[:, None]))


def raised(level: float, n: int) -> float:
    """The level plus one standard error of the coverage, as far as n independent rows or groups allow.

    The held-out rows helped to learn the kernel, so their errors are a little too small. On a few hundred
    rows, that was measured to cost up to about this much coverage.
    """
    return max(level, min(level + (level * (1 - level) / max(n, 1)) ** 0.5, n / (n + 1)))
