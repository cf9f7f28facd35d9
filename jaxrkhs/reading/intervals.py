"""Interval arithmetic on NumPy arrays. An infinite end is a limit, so 0 · ∞ = 0."""

import dataclasses
from functools import reduce
from typing import Any

import numpy as np


@dataclasses.dataclass(slots=True)
class Interval:
    lo: Any
    hi: Any

    def __add__(self, other: "Interval") -> "Interval":
        return Interval(np.fmax(self.lo + other.lo, -np.inf), np.fmin(self.hi + other.hi, np.inf))

    def __neg__(self) -> "Interval":
        return Interval(-self.hi, -self.lo)

    def __sub__(self, other: "Interval") -> "Interval":
        return self + -other

    def __mul__(self, other: "Interval") -> "Interval":
        corners = (a * b for a in (self.lo, self.hi) for b in (other.lo, other.hi))
        return spanning(*(np.where(own == own, own, 0) for own in corners))

    def __or__(self, other: "Interval") -> "Interval":
        return Interval(np.minimum(self.lo, other.lo), np.maximum(self.hi, other.hi))

    def __abs__(self) -> "Interval":
        return Interval(np.maximum(np.maximum(self.lo, -self.hi), 0), np.maximum(-self.lo, self.hi))

    def __pow__(self, p: "Interval") -> "Interval":
        """Of the part at or above 0, unless p is one whole number."""
        lo, hi = (np.where(p.is_whole, end, np.maximum(end, 0)) + 0.0 for end in (self.lo, self.hi))
        bases = lo, hi, np.minimum(np.maximum(lo, 0), hi)
        powers = spanning(*(base**own for base in bases for own in (p.lo, p.hi)))
        return either((p.lo < 0) & (lo < 0) & (hi >= 0), LINE, powers)

    @property
    def is_whole(self) -> Any:
        return (self.lo == self.hi) & (self.lo % 1 == 0)

    @property
    def is_zero(self) -> Any:
        return (self.lo == 0) & (self.hi == 0)

    def squared(self) -> "Interval":
        size = abs(self)
        return Interval(size.lo**2, size.hi**2)


def spanning(*values: Any) -> Interval:
    values = values if len(values) > 1 else (np.asarray(values[0], float),)
    return Interval(reduce(np.minimum, values), reduce(np.maximum, values))


def either(condition: Any, a: Any, b: Any) -> Any:
    """`np.where`, for intervals too."""
    if isinstance(a, Interval):
        return Interval(np.where(condition, a.lo, b.lo), np.where(condition, a.hi, b.hi))
    return np.where(condition, a, b)


ZERO, ONE = spanning(0), spanning(1)
LINE, POSITIVE = spanning(-np.inf, np.inf), spanning(0.0, np.inf)
