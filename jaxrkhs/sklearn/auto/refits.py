"""What a fit would predict had it not seen some of its rows, and how far a point lies from those it saw.

Any fit f = Kα + b is also that of least squares to the targets t = f + σ²α. With G = (K + σ²)⁻¹, leaving out
the rows T subtracts G[:, T] G[T, T]⁻¹ α[T] from α. That is exact for the squared loss, and a stand-in for any
other.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from ...core import in_precision
from ...kernels import Kernel
from ...operators.gram import gram, gram_diag
from ...problem import Solution
from .task import Rows

_BLOCK = 512  # Points that meet the rows at once. One size, since each is compiled anew.
_INTERCEPT = 100.0  # Its prior variance, over the kernel's.


class Horizon:
    """The distance of a point from some rows: the standard deviation of its y, if f is a Gaussian process."""

    def __init__(self, kernel: Kernel, rows: Rows, noise: float) -> None:
        self.kernel, self.X, self.noise, self.noises = kernel, rows.X, noise, noise / rows.weights
        self.intercept = _INTERCEPT * (float(self.variances(rows.X).mean()) or 1)

    def __getstate__(self) -> dict[str, Any]:
        """Without the whitener, which has n² numbers."""
        return {name: value for name, value in vars(self).items() if name != "_whitener"}

    def blocks(self, X: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """The covariances of these points with the rows."""
        for first in range(0, len(X), _BLOCK):
            own = X[rows := slice(first, first + _BLOCK)]
            with in_precision(np.float64):
                K = np.asarray(gram(self.kernel, np.resize(own, (_BLOCK, X.shape[1])), self.X))
            yield rows, K[: len(own)] + self.intercept

    @cached_property
    def _whitener(self) -> np.ndarray:
        K = np.vstack([block for _, block in self.blocks(self.X)])
        # The last term is more than rounding can take from an eigenvalue.
        K[np.diag_indices_from(K)] += self.noises + 1e-15 * len(K) * K.diagonal()
        factor = scipy.linalg.cholesky(K.T, lower=True, overwrite_a=True, check_finite=False)
        return scipy.linalg.lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]

    def precision(self) -> np.ndarray:
        return self._whitener.T @ self._whitener

    def variances(self, X: np.ndarray) -> np.ndarray:
        with in_precision(np.float64):
            return np.asarray(gram_diag(self.kernel, X))

    def __call__(self, X: np.ndarray) -> np.ndarray:
        variances = self.variances(X) + self.intercept
        for rows, K in self.blocks(X):
            variances[rows] -= np.sum(scipy.linalg.blas.dtrmm(1, self._whitener, K.T, lower=True) ** 2, 0)
        return np.sqrt(np.maximum(variances, 0) + self.noise)


class Refit(NamedTuple):
    alpha: np.ndarray
    residuals: np.ndarray  # t − f at the rows that were left out.
    distances: np.ndarray  # Of those rows from the rest.


class Refits:
    """The first axis of an array counts `rows`, and any last one counts outputs."""

    def __init__(self, solution: Solution, rows: Rows, noise: float, stand_ins: np.ndarray) -> None:
        """`stand_ins` marks rows that each speak for a level. Leaving one out would mislead."""
        self.stand_ins = stand_ins
        self.rows, self.horizon = rows, Horizon(solution.kernel, rows, noise)
        self.alpha = np.asarray(solution.alpha, float).reshape(rows.size, -1)
        self.precision = self.horizon.precision()
        self.targets = self.evaluate(rows.X, self.alpha[None], np.zeros(rows.size, int))
        self.targets += self.horizon.noises[:, None] * self.alpha

    def without(self, out: np.ndarray) -> Refit:
        G = self.precision[out]
        covariance = np.linalg.inv(G[:, out])
        residuals, horizon = covariance @ self.alpha[out], self.horizon
        variances = np.maximum(covariance.diagonal() - horizon.noises[out], 0)
        return Refit(self.alpha - G.T @ residuals, residuals, np.sqrt(variances + horizon.noise))

    def evaluate(self, X: np.ndarray, alphas: np.ndarray, which: np.ndarray) -> np.ndarray:
        """At each point, the function that has one of several α. Like `targets`, it lacks b."""
        f, columns = np.empty((len(X), alphas.shape[2])), np.hstack(list(alphas))
        for rows, K in self.horizon.blocks(X):
            f[rows] = (K @ columns).reshape(len(K), len(alphas), -1)[np.arange(len(K)), which[rows]]
        return f
