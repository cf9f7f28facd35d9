"""What is fitted without a penalty."""

from typing import NamedTuple

import equinox as eqx
import numpy as np
from jax import Array

from ..core import Module, by_row, dot, fetch, to_device
from ..core.padding import rearrange
from ..linalg.small import pseudo_inverse
from ..space.trend import Trend


class Basis(NamedTuple):
    """An n × p matrix B, which adds Bβ to the predictions. β has shape (p,), or (p, c) for c outputs.

    Unless the loss is assembled from terms, the first column is the intercept's.
    A column of zeros stands for no function at all, and its β stays 0.
    So fits with and without an intercept share their compiled code.
    """

    columns: Array

    @classmethod
    def constant(cls, n: int, intercept: bool) -> "Basis":
        return cls(to_device(np.full((n, 1), intercept)))

    @property
    def intercept(self) -> Array:
        """Whether there is one."""
        return fetch(self.columns)[1][0, 0] != 0

    @property
    def used(self) -> Array:
        """Which columns are not zeros."""
        return (self.columns != 0).any(0)

    def take(self, rows: np.ndarray) -> "Basis":
        """On the host, so that a concrete basis stays concrete inside jit."""
        return Basis(to_device(fetch(self.columns)[1][rows]))

    def __abs__(self) -> "Basis":
        return Basis(abs(self.columns))

    def __call__(self, beta: Array) -> Array:
        """Bβ."""
        _, (B, beta) = fetch((self.columns, beta))
        return (by_row(B, beta[None]) * beta[None]).sum(1)

    def transpose(self, v: Array) -> Array:
        """Bᵀv."""
        return dot(self.columns.T, v)

    def gram(self, weights: Array) -> Array:
        """BᵀWB. Each row's weight is a number; or a c × c matrix, and then the result acts on β.ravel()."""
        (n, p), c = self.columns.shape, weights.shape[-1] if weights.ndim > 1 else 1
        pairs = (self.columns[:, :, None] * self.columns[:, None]).reshape(n, p * p)
        blocks = dot(pairs.T, weights.reshape(n, c * c)).reshape(p, p, c, c)
        return blocks.transpose(0, 2, 1, 3).reshape(p * c, p * c)

    def solve(self, weights: Array, v: Array) -> Array:
        """β with BᵀWBβ = Bᵀv. For v = Wz, that is the regression of z on the basis."""
        right = self.transpose(v)
        flat = right.ravel() if weights.ndim > 1 else right
        return dot(pseudo_inverse(self.gram(weights)), flat).reshape(right.shape)


class Frame(Module):
    """How the solver's β gives the user's intercept and the coefficients of their basis."""

    transform: Array
    trend: Trend | None  # Without its coefficients.
    sizes: Array  # Of what each of the user's coefficients multiplies, in each row.
    outputs: tuple[int, ...] = eqx.field(static=True)
    level: bool = eqx.field(static=True)  # Whether B's first column is all ones.

    def coefficients(self, beta: Array) -> Array:
        """The intercept, and then one row for each function of the basis."""
        product = lambda xp, T, beta: (dot if xp is not np else np.dot)(T, beta).reshape(-1, *self.outputs)
        return rearrange(product, self.transform, beta)
