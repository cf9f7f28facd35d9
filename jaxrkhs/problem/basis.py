"""What is fitted without a penalty."""

from typing import NamedTuple

import numpy as np
from jax import Array

from ..core import by_row, dot, fetch, to_device
from ..linalg.small import pseudo_inverse


class Basis(NamedTuple):
    """An n × p matrix B, which adds Bβ to the predictions. β has shape (p,), or (p, c) for c outputs.

    The first column is the intercept's. A column of zeros stands for no function at all, and its β stays 0.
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
