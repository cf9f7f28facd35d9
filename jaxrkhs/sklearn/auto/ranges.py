"""Where a column of numbers or dates begins and ends."""

import numpy as np

_STRAYS, _GAP = 0.01, 10.0  # Their share of the rows; and their gap, in those that come before it.


def positions(values: np.ndarray) -> np.ndarray:
    """Numbers themselves, or the instants of dates."""
    return values[:, 0] if values.ndim > 1 else values


def range_of(x: np.ndarray) -> np.ndarray:
    """Without a few values that lie far past a gap, as a mistyped year does."""
    levels, counts = np.unique(x[~np.isnan(x)], return_counts=True)
    return np.array([-_end(-levels[::-1], counts[::-1]), _end(levels, counts)])


def _end(levels: np.ndarray, counts: np.ndarray) -> float:
    gaps, above = np.diff(levels), np.cumsum(counts[::-1])[::-1][1:]
    for i in np.flatnonzero(above <= max(2, _STRAYS * counts.sum())):
        if i >= 3 and gaps[i] > max(_GAP * np.mean(gaps[max(i - 10, 0) : i]), 0.05 * (levels[i] - levels[0])):
            return levels[i]
    return levels[-1]
