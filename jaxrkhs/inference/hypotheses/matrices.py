"""The symmetric matrices whose inner product is a test's statistic. They are never stored.

HSIC is ⟨HKH, HLH⟩ / n², where H centres the rows. The unbiased estimate of MMD² is ⟨HKH, W⟩.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import count_rows, take_rows, to_device
from ...core.padding import repeat_rows, size_for, with_zeros
from ...kernels import Kernel, Points
from ...operators.gram import diagonal, matvec
from ...operators.matrix import matrix


class Centred(NamedTuple):
    """H K H."""

    kernel: Kernel
    points: Points
    means: Array  # Of each row of K, less half the mean of all.
    unit: Array  # The size of K's entries. A block comes in this unit.

    @classmethod
    @np.errstate(invalid="ignore")
    def of(cls, kernel: Kernel, points: Points) -> "Centred":
        n, size = count_rows(points), size_for(points)
        means = np.asarray(matvec(kernel, points, None, to_device(np.full(n, 1 / n))), float)
        unit = np.mean(np.abs(np.asarray(diagonal(kernel, points), float))) or 1
        halved = with_zeros(to_device(means - means.mean() / 2), size)
        return cls(kernel, repeat_rows(points, size), halved, to_device(unit))

    def block(self, rows: Array, columns: Array) -> Array:
        K = matrix(self.kernel, take_rows(self.points, rows), take_rows(self.points, columns))
        return (K - self.means[rows, None] - self.means[None, columns]) / self.unit


class Contrast(NamedTuple):
    """W, which takes the mean within each of two samples, without the diagonal, less twice that across."""

    first: Array  # The size of the first sample.
    weights: Array  # For a pair that has 0, 1 or 2 rows in it.
    unit: Array

    @classmethod
    def of(cls, n: int, m: int) -> "Contrast":
        weights = np.array([1 / (m * (m - 1)), -1 / (n * m), 1 / (n * (n - 1))])
        return cls(to_device(n, np.int32), to_device(weights / weights.max()), to_device(weights.max()))

    def block(self, rows: Array, columns: Array) -> Array:
        left, right = rows[:, None] < self.first, columns[None] < self.first
        W = jnp.where(left == right, jnp.where(left, self.weights[2], self.weights[0]), self.weights[1])
        return jnp.where(rows[:, None] == columns[None], 0, W)


Matrix = Centred | Contrast
