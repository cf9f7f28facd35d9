"""f beyond the range of a column of numbers, where its features stand still."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .encoding import Encoding
from .ranges import positions

_NEAR = 1 / 3  # Of the range: the stretch at its end whose slope must agree with that of the whole.
_FARTHEST = 4.0  # In ranges. A value beyond this is more likely a mistake, and f stays level.

Predictor = Callable[[np.ndarray, np.ndarray], np.ndarray]  # Of features, and the rows that they stand for.
Ranges = dict[int, np.ndarray]  # By column, a low and a high end: one pair, or one for each row.


class Beyond(NamedTuple):
    """Points as seen from the ends of some ranges. The last axis of `excess` counts those."""

    X: np.ndarray  # The features of the nearest points within them all.
    excess: np.ndarray  # In the units of the column. It is negative below a range, and 0 for a blank.
    encoding: Encoding
    values: dict[int, np.ndarray]
    ranges: Ranges

    @classmethod
    def of(cls, encoding: Encoding, X: np.ndarray, values: dict[int, np.ndarray], ranges: Ranges) -> "Beyond":
        self = cls(X.copy(), np.zeros((len(X), len(ranges))), encoding, values, ranges)
        for place, (j, ends) in enumerate(ranges.items()):
            nearest = np.clip(x := positions(values[j]), *ends.T)
            self.excess[:, place] = np.nan_to_num(x - nearest)
            if len(rows := np.flatnonzero(self.excess[:, place])):
                self.X[rows] = self._moved(j, rows, nearest[rows])
        return self

    def _moved(self, column: int, rows: np.ndarray, to: np.ndarray) -> np.ndarray:
        """A date keeps its place in the year, the week and the day."""
        X, values = self.X[rows], self.values[column][rows]
        positions(values)[:] = to
        X[:, self.encoding.features_of(column)] = self.encoding.encode(column, values)
        return X

    def distances(self, units: Ranges) -> np.ndarray:
        """Below and above each range, in the widths of `units`."""
        excess = self.excess / np.array([np.ptp(ends) for ends in units.values()])[None]
        return np.maximum(np.stack([-excess, excess], 2), 0).reshape(len(excess), -1)

    def rises(self, predict: Predictor, f: np.ndarray) -> np.ndarray:
        """What f would gain on the way out along each column, in shape (points, outputs, columns, sides).

        The slope is the lesser of those over the whole range and near its end, and 0 if their signs differ.
        """
        found = np.zeros((*f.shape, len(self.ranges), 2))
        for place, (j, ends) in enumerate(self.ranges.items()):
            if not len(rows := np.flatnonzero(self.excess[:, place])):
                continue
            excess, (low, high) = self.excess[rows, place], np.broadcast_to(ends, (len(f), 2))[rows].T
            end, other = np.where(excess > 0, [high, low], [low, high])
            anchors = np.concatenate([other, end + _NEAR * (other - end)])
            back = predict(self._moved(j, twice := np.tile(rows, 2), anchors), twice)
            whole, near = np.split(f[twice] - back, 2)
            ranges = np.minimum(np.abs(excess) / np.where(low < high, high - low, np.inf), _FARTHEST)
            slope = np.median([whole, near / _NEAR, np.zeros_like(near)], 0)
            found[rows, :, place, (excess > 0) * 1] = slope * ranges[:, None]
        return found
