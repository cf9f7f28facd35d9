"""How a fit fares far from its rows: on a new subject, at a later date, or beyond the range of a number.

Each is a distance. Rows are held out so that they lie at such distances from the rest, and their errors show
how much of a trend to carry on, and how much larger the error of a new row will be.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from .encoding import Encoding, Numbers
from .learning import Learnt
from .refits import Horizon
from .trends import Beyond, Ranges, positions, range_of
from .trials import Trials, apart, backtests

_COLUMNS, _RELEVANT = 12, 0.002  # The most columns that are tried, and the least share of the relevance.
_LEVEL = 0.9  # The quantile that measures errors.
_BIN, _ALIKE = 40, 1.4  # The least trials that are pooled; and distances within this factor always are.
# The growth in error over one range that no trial shows, since the kernel has seen its rows.
_HINDSIGHT = 0.5
_NOTABLE, _OUTLYING = 1.15, 2.0  # Ratios of errors: the least that is worth a distance; an outlier's.
_LEAST = 0.1  # Of a ratio of errors. Trials that happen to have none must not rule errors out.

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
            return cls(np.ones(2), np.ones(2))
        bins = _bins(distances)
        sizes = [np.quantile(errors[own], raised(_LEVEL, int(np.median(units[own])))) for own in bins]
        ratios = np.exp(isotonic_regression(np.log(np.maximum(sizes, _LEAST))).x)
        return cls(np.ravel([np.quantile(distances[own], [0.1, 0.9]) for own in bins]), np.repeat(ratios, 2))

    def from_zero(self) -> "Growth":
        """For a distance that is 0 for ordinary rows. The error then grows over the first trials."""
        first = np.mean(self.distances[:2])
        return Growth(np.r_[0, first, self.distances[1:]], np.maximum(np.r_[1, self.ratios], 1))

    def at(self, distances: np.ndarray) -> np.ndarray:
        """Past the last trials, the part of the error that is due to distance grows in proportion."""
        ratios, further = np.interp(distances, *self), np.maximum(distances / self.distances[-1], 1)
        return np.sqrt(ratios**2 + np.maximum(ratios**2 - 1, 0) * (further**2 - 1))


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
        ratios = np.where(distances[:, 0] > 0, self.growths[0].at(distances[:, 0]), 1)
        for own, growth in zip(distances.T[1:], self.growths[1:], strict=True):
            ratios = np.where(own > 0, np.maximum(ratios, growth.at(own)), ratios)
        return ratios * (1 + _HINDSIGHT * distances[:, 1:].max(1, initial=0))


class Far(NamedTuple):
    """The trials, for a caller that scores them itself."""

    rows: np.ndarray
    f: np.ndarray
    ratios: np.ndarray  # Of the error to the usual one, as expected at their distance.
    units: np.ndarray


def learn_reach(
    learnt: Learnt, encoding: Encoding, values: list[np.ndarray], held: np.ndarray, errors: Errors
) -> tuple[Reach, Far]:
    """`held` has each row's prediction without its fold. A trial moves that as least squares would move."""
    chosen, columns = learnt.refits.rows.chosen, _worth_trying(learnt.relevance, values)
    ordered = [j for j in columns if isinstance(e := encoding.encoders[j], Numbers) and e.distinct > 2]
    ranges, known = (
        {j: range_of(positions(values[j])) for j in ordered},
        {j: values[j][chosen] for j in columns},
    )
    assert learnt.bars
    usual, others = apart(learnt.refits, np.asarray(learnt.bars._fold)[chosen], learnt.units, known)
    trust, tails = backtests(learnt.refits, encoding, known, ranges)
    trials = Trials.joined([usual, others, *tails])
    rows = chosen[trials.rows]
    f = held[rows] + usual.residuals[trials.rows] - trials.residuals

    # An outlier is one at any distance, and says nothing of how errors grow.
    ordinary, size = errors(np.arange(len(held)), held), partial(np.quantile, q=raised(_LEVEL, learnt.units))
    sizes = errors(rows, f) - np.maximum(ordinary[rows] - _OUTLYING * size(ordinary), 0)
    ratios = sizes / size(ordinary) if size(ordinary) else np.zeros(len(rows))
    kinds = trials.kinds[:, None] == np.arange(1 + trust.size)[None]
    joint, *sides = (Growth.of(trials.distances[own], ratios[own], trials.units[own]) for own in kinds.T)
    # Where distance tells of larger errors, ordinary rows must still be covered just as often.
    if size(near := ratios[: len(chosen)]):
        joint.ratios[:] *= size(near / joint.at(usual.distances)) / size(near)
    horizon = learnt.refits.horizon if joint.ratios[-1] > _NOTABLE else None
    reach = Reach(encoding, ranges, trust, horizon, [joint, *map(Growth.from_zero, sides)])
    kinds[:, 0] &= horizon is not None
    return reach, Far(rows, f, reach.ratios(kinds * trials.distances[:, None]), trials.units)


def _worth_trying(relevance: dict[int, float], values: list[np.ndarray]) -> list[int]:
    """Dates, and then the most relevant columns."""
    columns = (j for j, effect in relevance.items() if effect > _RELEVANT * sum(relevance.values()))
    return sorted(columns, key=lambda j: (values[j].ndim == 1, -relevance[j]))[:_COLUMNS]


def raised(level: float, n: int) -> float:
    """The level plus one standard error of the coverage, as far as n independent rows or groups allow.

    The held-out rows helped to learn the kernel, so their errors are a little too small. On a few hundred
    rows, that was measured to cost up to about this much coverage.
    """
    return max(level, min(level + (level * (1 - level) / max(n, 1)) ** 0.5, n / (n + 1)))
