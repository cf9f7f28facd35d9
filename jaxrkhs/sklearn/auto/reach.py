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
from .ranges import may_be_time, positions, range_of
from .refits import Horizon
from .trends import Beyond, Ranges
from .trials import Trials, apart, backtests

_COLUMNS = 12  # The most that are tried.
_RELEVANT = 0.002  # The share of the relevance below which f hardly uses a column.
_LEVEL = 0.9  # The quantile that measures errors.
_BIN, _ALIKE = 40, 1.4  # The least trials that are pooled; and distances within this factor always are.
# The growth in error over one range that no trial shows, since the kernel has seen its rows.
_HINDSIGHT = 0.5
# Ratios of errors: the least that is worth the distance from all the rows; that chance does not give in a
# tail; and an outlier's.
_NOTABLE, _CLEAR, _OUTLYING = 1.15, 1.5, 2.0
_MOST_RAISE = 0.65  # Of the misses that a level allows. With few units, one outlier would decide beyond it.
_LEAST = 0.1  # Trials that happen to have no errors must not rule them out.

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
    hindsight: float = 0.0

    @classmethod
    def of(cls, trials: Trials, errors: np.ndarray, power: int, usual: float = 0) -> "Growth":
        """Among trials that are pooled, errors go as this power of the distance. The nearest are alike."""
        knots, sizes = list[np.ndarray](), list[np.ndarray]()
        for own in _bins(distances := trials.distances, usual):
            level = raised(_LEVEL, len(own), float(np.median(trials.units[own])))
            knots.append(np.quantile(distances[own], [0.1, 0.9]))
            p = power if sizes else 0
            sizes.append(np.quantile(errors[own] / distances[own] ** p, level) * knots[-1] ** p)
        logs = isotonic_regression(np.log(np.maximum(np.ravel(sizes), _LEAST))).x
        return cls(np.ravel(knots), np.exp(logs))

    @classmethod
    def beyond(cls, trials: Trials, errors: np.ndarray, relevant: bool) -> "Growth":
        """Past a range, from 1 at its end. A column that f hardly uses counts only if its trials say so."""
        distances, ratios, _ = cls.of(trials, errors, 0) if len(errors) else cls(np.ones(2), np.ones(2))
        if not relevant and ratios[-1] < _CLEAR:
            return cls(np.ones(1), np.ones(1))
        knots = np.r_[0, np.mean(distances[:2]), distances[1:]]
        return cls(knots, np.maximum(np.r_[1, ratios], 1), _HINDSIGHT)

    def at(self, distances: np.ndarray) -> np.ndarray:
        """Past the last trials, the part of the error that is due to distance grows in proportion."""
        ratios, further = np.interp(distances, *self[:2]), np.maximum(distances / self.distances[-1], 1)
        grown = np.sqrt(ratios**2 + np.maximum(ratios**2 - 1, 0) * (further**2 - 1))
        return grown + self.hindsight * distances * ratios


def _bins(distances: np.ndarray, usual: float) -> list[np.ndarray]:
    """Nearest first. Cutting more finely would leave each with the errors of just a few subjects.

    Ordinary rows, which lie within `usual`, are not pooled with trials beyond it.
    """
    order, cuts = np.argsort(distances), [len(distances)]
    ordered = distances[order]
    while cuts[-1] >= 2 * _BIN:
        last = ordered[cuts[-1] - _BIN]
        cuts.append(int(np.searchsorted(ordered, max(last / _ALIKE, usual * (last > usual)))))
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
        return ratios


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
    chosen, effects = learnt.refits.rows.chosen, learnt.relevance
    relevant = {j for j, effect in effects.items() if effect > _RELEVANT * sum(effects.values())}
    # Time may order the rows though f has no use for it.
    columns = [j for j in encoding.encoders if j in relevant or may_be_time(values[j])]
    columns = sorted(columns, key=lambda j: (values[j].ndim == 1, -effects.get(j, 0)))[:_COLUMNS]
    ordered = [j for j in columns if isinstance(e := encoding.encoders[j], Numbers) and e.distinct > 1]
    ranges = {j: range_of(positions(values[j])) for j in ordered}
    known = {j: values[j][chosen] for j in columns}
    assert learnt.bars
    usual, others = apart(learnt.refits, np.asarray(learnt.bars._fold)[chosen], learnt.units, known)
    trust, tails = backtests(learnt.refits, encoding, known, ranges)
    trials = Trials.joined([usual, others, *tails])
    trials = trials.take(~(stand_ins := learnt.refits.stand_ins)[trials.rows])
    rows = chosen[trials.rows]
    f = held[rows] + usual.residuals[trials.rows] - trials.residuals

    # An outlier is one at any distance, and says nothing of how errors grow.
    ordinary = errors(np.arange(len(held)), held)
    size = partial(np.quantile, q=raised(_LEVEL, len(held), learnt.units))
    unit = size(ordinary)
    sizes = errors(rows, f) - np.maximum(ordinary[rows] - _OUTLYING * unit, 0)
    ratios = sizes / unit if unit else np.zeros(len(rows))
    kinds = trials.kinds[:, None] == np.arange(1 + trust.size)[None]
    seen = usual.distances[~stand_ins]
    joint = Growth.of(trials.take(kinds[:, 0]), ratios[kinds[:, 0]], 1, np.quantile(seen, 0.99))
    pairs = zip(kinds.T[1:], np.repeat(list(ranges), 2), strict=True)
    sides = [Growth.beyond(trials.take(own), ratios[own], j in relevant) for own, j in pairs]
    # Where distance tells of larger errors, ordinary rows must still be covered just as often.
    if size(near := ratios[: np.sum(~stand_ins)]):
        joint.ratios[:] *= size(near / joint.at(seen)) / size(near)
    horizon = learnt.refits.horizon if joint.ratios[-1] > _NOTABLE else None
    reach = Reach(encoding, ranges, trust, horizon, [joint, *sides])
    kinds[:, 0] &= horizon is not None
    return reach, Far(rows, f, reach.ratios(kinds * trials.distances[:, None]), trials.units)


def raised(level: float, rows: int, units: float) -> float:
    """The level plus one standard error of the coverage on so many independent units, if the rows allow.

    The held-out rows helped to learn the kernel, so their errors are a little too small. On a few hundred
    rows, that was measured to cost up to about this much coverage.
    """
    error = min((level * (1 - level) / max(min(units, rows), 1)) ** 0.5, _MOST_RAISE * (1 - level))
    return max(level, min(level + error, rows / (rows + 1)))
