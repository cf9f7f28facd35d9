"""One p-value from the statistics of many kernels.

The first axis of the statistics counts arrangements of the rows: the observed one, and then the permutations.
Every step treats them all alike, so the p-value is exact, whatever the steps are. They only decide the power.
"""

from typing import Any

import numpy as np
from scipy.special import logsumexp

from ...core import Module
from ...core.errors import PrecisionWarning, warn
from .candidates import Candidates
from .shifts import Permuted

_TAILS = 0.15, 0.02  # Between these, an exponential tail is fitted to each statistic.
_RESOLVED = 4  # A statistic counts if it varies by this many times its rounding.
_ENOUGH = 10  # Fewer arrangements could all be alike by chance.
_TIE, _ALIKE = 1e-6, 1e-2  # In log p: what breaks ties, and what could be rounding.
_WIDEST = 0.52  # The share of the widest rung. It sees a shift, where no contrast can win back what it loses.
_SECOND = 1.1  # Against another rung, for each side. It sees a change of scale.
_MIXED = 0.1  # The same for a pair of unlike fine rungs.


class Verdict(Module):
    """The result of a test. `statistic` is that of `kernel`, which gave the most evidence."""

    statistic: float
    pvalue: float
    kernel: Any


def judge(found: Permuted, *sides: Candidates) -> tuple[float, tuple[int, ...]]:
    """The p-value, and the kernel of each side that adds most to it."""
    shape, ties = [len(side.kernels) for side in sides], found.ties
    statistics, noise = found.statistics.reshape(-1, *shape), found.rounding.reshape(shape)
    if not np.isfinite(statistics).all():
        raise ValueError("The kernel is nan or inf on these rows. Scale them to about unit size.")
    parts = statistics - statistics.mean(0)
    for axis, side in enumerate(sides, 1):
        if side.ladder:
            parts, noise = _contrasts(parts, noise, axis)
    if not (live := parts.std(0) > _RESOLVED * noise).any():
        if (
            len(ties) >= _ENOUGH
            and not all(side.ladder for side in sides)
            and all(np.ptp(side.marks) for side in sides)
        ):
            warn(
                "The statistic is the same, to rounding, for every permutation, so the p-value is 1. The "
                "kernel may be far too wide or too narrow for these rows. Rescale it, or centre the rows.",
                PrecisionWarning,
            )
        return 1.0, (0,) * len(sides)
    parts = parts[:, live]
    low, high = np.quantile(parts, 1 - np.array(_TAILS), axis=0)
    rate = np.log(_TAILS[0] / _TAILS[1]) / np.maximum(high - low, 0.3 * parts.std(0))
    evidence = rate * (parts - low) + np.log(_shares(sides)[live])  # About log(share / p).
    total = logsumexp(evidence, 1) + _TIE * (ties - ties.mean()) / (ties.std() or 1)
    # A few rows have few arrangements, and the draw among ties must not make the best of them look rare.
    pvalue = np.mean(total >= min(total[0], total.max() - _ALIKE))
    return float(pvalue), tuple(np.argwhere(live)[np.argmax(evidence[0])].tolist())


def _shares(sides: tuple[Candidates, ...]) -> np.ndarray:
    """Of the test's level, for each choice of a kernel from every side. A user's kernels share alike."""
    rungs = np.array(np.meshgrid(*(np.arange(len(s.kernels)) * s.ladder for s in sides), indexing="ij"))
    fine, coarse = rungs.max(0), rungs.min(0)
    rest = np.where(fine == 1, _SECOND * len(sides), fine > 1)
    rest *= np.where((coarse > 0) & (coarse < fine), _MIXED, 1)
    return np.where(fine == 0, _WIDEST / np.sum(fine == 0), (1 - _WIDEST) * rest / (rest.sum() or 1))


def _contrasts(parts: np.ndarray, noise: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """What each rung adds to the next wider one. Coarse noise would otherwise hide fine detail."""
    parts, noise = np.moveaxis(parts, axis, -1), np.moveaxis(noise, axis - 1, -1)
    wider, size = parts[..., :-1], np.mean(parts[..., :-1] ** 2, 0)
    resolved = size > (_RESOLVED * noise[..., :-1]) ** 2
    slope = np.mean(wider * parts[..., 1:], 0) * resolved / np.where(resolved, size, 1)
    parts = np.concatenate([parts[..., :1], parts[..., 1:] - slope * wider], -1)
    noise = np.concatenate([noise[..., :1], np.hypot(noise[..., 1:], slope * noise[..., :-1])], -1)
    return np.moveaxis(parts, -1, axis), np.moveaxis(noise, -1, axis - 1)
