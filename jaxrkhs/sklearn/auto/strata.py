"""Probabilities and sets for rows that lie far from a classifier's own, from trials that lay as far."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...inference.conformal.scores import Level, Margins
from .calibration import Calibration
from .reach import Far, Outlook, raised

_RATIOS = 1.25, 2.5, 10.0  # Of the error to the usual one, from which each stratum begins.
_LEAST_ROWS = 40


class Stratum(NamedTuple):
    ratio: float
    calibration: Calibration
    margins: Margins
    units: int

    def sets(self, f: np.ndarray, level: float) -> np.ndarray:
        aim = aim_for(level, self.units, len(self.margins.scores))
        return self.margins.sets(f[:, None], np.zeros(len(self.margins.scores), int), aim)


def aim_for(level: float, units: int, rows: int) -> Level:
    """The level for a class of n rows, which has its share of the independent units."""
    return lambda n: raised(level, n, n * units / rows)


def strata_of(trials: Far, margins: Margins, classes: np.ndarray, weights: np.ndarray) -> tuple[Stratum, ...]:
    """Nearest first. One with too few rows joins the next nearer. A row counts once, at its farthest."""
    order, strata, end = np.argsort(-trials.ratios, kind="stable"), [], np.inf
    for ratio in _RATIOS[::-1]:
        own = order[(trials.ratios[order] >= ratio) & (trials.ratios[order] < end)]
        rows, first = np.unique(trials.rows[own], return_index=True)
        if len(rows) >= _LEAST_ROWS:
            f, end = trials.f[own[first]], ratio
            calibration = Calibration.of(f, classes[rows], weights[rows])
            scored = margins.scored(f, np.asarray(margins.classes)[rows])
            strata.append(Stratum(ratio, calibration, scored, int(np.median(trials.units[own[first]]))))
    return tuple(strata[::-1])


def far_rows(strata: tuple[Stratum, ...], outlook: Outlook) -> Iterator[tuple[Stratum, np.ndarray]]:
    places = np.searchsorted([own.ratio for own in strata], outlook.ratios(), "right") if strata else 0
    for place, stratum in enumerate(strata, 1):
        if len(rows := np.flatnonzero(places == place)):
            yield stratum, rows
