"""Where fits fail or lose their digits, a search can end against that wall and not at an optimum."""

import functools
from collections.abc import Collection

import numpy as np

from ..core import working_dtype
from ..problem import Status
from .criterion import Bias, Criterion, Read, Reading

# In θ, the longest step of the default optimisers: a factor of e in a positive parameter.
_STEP = 1.0
# A gain matters if it is worth this much log-likelihood, and this share of the criterion's scale.
_LIKELIHOOD, _SHARE = 2.0, 0.01


class Reader:
    """The criterion as a function of θ. It remembers its last readings, and where any of them had a fault."""

    def __init__(self, criterion: Criterion, bias: Bias) -> None:
        self._criterion, self._bias = criterion, bias
        self._cached = functools.lru_cache(64)(self._read)
        self._faults: list[tuple[np.ndarray, Status]] = []

    def __call__(self, theta: np.ndarray) -> Reading:
        return self._cached(theta.astype(working_dtype()).tobytes())

    def _read(self, key: bytes) -> Reading:
        theta = np.frombuffer(key, working_dtype()).astype(float)
        if (reading := self._criterion(theta, self._bias)).fault is not None:
            self._faults.append((theta, reading.fault))
        return reading

    def walls(self, theta: np.ndarray, here: Reading) -> set[Status]:
        """The faults close to θ towards which the criterion still falls by enough to matter."""
        if not np.isfinite(here.value):
            return set()
        # For normal noise, the log-likelihood gains n/2 times the share by which the loss falls.
        matters = here.scale * max(2 * _LIKELIHOOD / self._criterion.rows, _SHARE)
        theta, found = theta.astype(working_dtype()), set()
        for there, fault in self._faults:
            steps = np.abs(there - theta).max() / _STEP
            if steps <= 2 and here.gradient @ (theta - there) > matters * steps:
                found.add(fault)
        return set() if found and self._criterion.is_perfect(here) else found


def approach(read: Read, sound: np.ndarray, failed: np.ndarray) -> np.ndarray:
    """Bisect from a sound θ towards one that failed, while the criterion falls, to a step from the wall."""
    while np.abs(sound - failed).max() > _STEP:
        middle = (sound + failed) / 2
        if not np.isfinite(read(middle).value):
            failed = middle
        elif read(middle).value < read(sound).value:
            sound = middle
        else:
            break
    return sound


def explain(faults: Collection[Status], tol: float | None) -> tuple[str, str]:
    """The cause of these faults, and the remedy."""
    limit = "hold the parameters back with bounds, such as a lower bound on the penalty"
    if Status.PRECISION not in faults:
        reasons = " ".join(fault.message for fault in sorted(faults) if fault != Status.DIVERGED)
        return "failing fits", f"{reasons or 'The score or its gradient was nan or inf.'} You can {limit}."
    further = " To go further, raise tol." * (tol is not None)
    return "rounding", f"The fits need more digits than float64 has.{further} To stop short of that, {limit}."
