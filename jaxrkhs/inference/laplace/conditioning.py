"""What the data take from the prior's covariance, for outputs that the loss ties together."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...core import Tensor
from ...kernels import Points
from ...operators.observed.functionals import Functionals
from .curvature import Blocks, require_dense
from .prior import Prior
from .systems import Direct, Iterative

DIRECT = 4096  # Up to this many numbers, factorising is quick and exact.


class Reduction(NamedTuple):
    """The covariance is the prior's less leftᵀright. Every field has a column for each value."""

    left: np.ndarray
    right: np.ndarray
    gross: np.ndarray  # What the predictor's variance would be if its terms were independent.
    excess: np.ndarray  # The most by which an iterative solve has left the variance too high.


# Of the queries; the unpenalised functions there; the prior variances; and a tolerance for the excess.
Reduce = Callable[[Sequence[Points], np.ndarray, np.ndarray, float], Reduction]


class AtPoints(NamedTuple):
    """For an exact fit. The covariance is that of the errors of a linear predictor, as in kriging."""

    curvature: Blocks
    basis: Tensor  # The unpenalised functions, as the loss sees them.
    observed: Functionals | None  # Unless it sees the values at the function's own centres.

    def prepare(self, prior: Prior) -> tuple[Prior, Reduce]:
        if self.observed is not None:
            prior = prior._replace(points=self.observed.sites, weights=self.observed.weights)
        values, V = self.curvature.eigh()
        S_transpose, signs = V.scaled(np.sqrt(np.abs(values))), np.where(values < 0, -1, 1)
        S, coupled = Blocks(tuple(own.mT for own in S_transpose.stacks)), V.stacks[0].shape[1] > prior.outputs
        system: Direct | Iterative
        if len(signs) <= DIRECT or np.any(signs < 0) or (coupled and self.observed is None):
            require_dense(len(signs), "A loss that is not convex", "Pass centers")
            system = Direct(prior := prior.widest(), S, signs)
        else:
            system = Iterative(prior, values, V)
        B = S.times(np.asarray(self.basis, float))
        along = system.solve(B, np.zeros(B.shape[1]), prior.epsilon**0.8) if B.size else None
        if along:
            np.linalg.cholesky(information := B.T @ along.x)  # It raises unless that is definite.

        def reduce(
            queries: Sequence[Points], basis: np.ndarray, variance: np.ndarray, tol: float
        ) -> Reduction:
            x, residual, excess = system.solve(b := S.times(prior.cross(queries)), variance, tol)
            if along:  # The predictor must be exact for the unpenalised functions.
                shift = np.linalg.solve(information, basis - B.T @ x)
                x, residual = x + along.x @ shift, residual - (B - along.residual) @ shift
            gross = system.diagonal @ S_transpose.times(x) ** 2
            return Reduction(np.vstack([x, residual]), np.vstack([b, x]), gross, excess)

        return prior, reduce


class OnCentres(NamedTuple):
    """For a fit on centres. What they cannot express keeps its prior variance (the DTC approximation)."""

    whitening: tuple[Tensor, ...]  # From k at the centres to features: for each output, or for all at once.
    root: Tensor  # T with TᵀT the covariance of the features' weights and the unpenalised coefficients.

    def prepare(self, prior: Prior) -> tuple[Prior, Reduce]:
        prior = prior.widest()
        whitening, root = [np.asarray(T, float) for T in self.whitening], np.asarray(self.root, float)
        diagonal, c = prior.diagonal(), len(whitening)

        def reduce(
            queries: Sequence[Points], basis: np.ndarray, variance: np.ndarray, tol: float
        ) -> Reduction:
            k = prior.cross(queries)
            features = [T @ k[a::c] for a, T in enumerate(whitening)]
            gross = np.sum([diagonal[a::c] @ (T.T @ features[a]) ** 2 for a, T in enumerate(whitening)], 0)
            unknown = root @ np.vstack([*features, basis])
            return Reduction(
                np.vstack([*features, unknown]), np.vstack([*features, -unknown]), gross, 0 * gross
            )

        return prior, reduce


class Group(NamedTuple):
    """Outputs whose posterior is independent of the others'."""

    copies: tuple[tuple[int, ...], ...]  # Sets of outputs that all have this covariance.
    transform: Tensor  # (1 + p, outputs, P): from 1 and the user's basis to the unpenalised functions.
    data: AtPoints | OnCentres
