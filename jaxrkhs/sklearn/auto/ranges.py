"""Where a column of numbers or dates begins and ends."""

import numpy as np

_STRAYS, _GAP = 0.002, 10.0  # Their share of the rows; and their gap, in those that come before it.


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


def may_be_time(values: np.ndarray) -> bool:
    """Whether these are dates, or numbers in even steps that are about equally common, as years are."""
    if values.ndim > 1 or values.dtype == object:
        return values.ndim > 1
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    steps, level = np.diff(levels), counts.max(initial=0) * len(counts) <= 2 * counts.sum()
    return level and len(steps) > 1 and np.mean(np.abs(steps / np.median(steps) - 1) < 0.15) > 0.9


def without_stray_times(values: np.ndarray) -> np.ndarray:
    """They become blanks. Otherwise each would pull f towards its own y, just where a forecast begins."""
    if not may_be_time(values) or np.isnan(x := positions(values)).all():
        return values
    low, high = range_of(x)
    return np.where((x < low) | (x > high), np.nan, values.T).T
