"""The evidence of least squares with several outputs: Gaussian processes that share one covariance.

One factor of B = I + S K S gives it in closed form, so no trial needs a fit.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, dot, epsilon, safe_sqrt, to_device
from ..objectives.penalties import Ridge
from ..objectives.probe.reading import is_quadratic
from ..objectives.term import RowTerm, row_derivatives
from ..operators.design import Design
from ..problem import Problem, Status
from .criterion import Bias, Criterion, Reading, Schedule, Setup, differentiate
from .curvature import factorise
from .dense import profiled, refuse, require_dense
from .optimisers import resilient
from .prior import Prior


def has_several_outputs(problem: Problem) -> bool:
    return isinstance(problem.loss, RowTerm) and len(problem.loss.shape) > 1


class SharedEvidence(Criterion):
    """The sum of the outputs' `Evidence`, but with one variance for them all."""

    def __init__(self, setup: Setup, prior: Prior) -> None:
        super().__init__(setup)
        require_dense(setup, "evidence")
        design, loss = (problem := self.learnt.problem).design, problem.loss
        if type(design) is not Design or design.centers or design.layout or len(design.kernels) > 1:
            refuse("evidence", "a single output; or several that share one kernel, without centers or a mesh")
        _, slope, H = map(np.asarray, row_derivatives(loss, to_device(np.zeros(loss.shape))))
        h = H[:, 0, 0]
        spherical = np.allclose(H, h[:, None, None] * np.eye(H.shape[1]), 1e-5, 0) and h.min() >= 0
        if not (spherical and is_quadratic(loss)):
            refuse("evidence", "a single output; or for several, the plain sum of their squared errors")
        self._data = tuple(map(to_device, (-slope / np.where(h > 0, h, 1)[:, None], h)))
        self._prior = prior

    def __call__(self, theta: np.ndarray, bias: Bias) -> Reading:
        problem = self.problem_at(theta, bias)
        held = problem.loss.share, to_device(self.setup.part), bias.caution
        numbers, gradients = differentiate(problem, held, self._data, fn=_evidence, moving=self.learnt.moving)
        (value, score), gradient = map(float, numbers), self.learnt.pull_back(theta, gradients)
        if not np.isfinite([value, score, *gradient]).all():
            return Reading(np.inf, np.inf, np.inf, np.zeros(len(theta)), Status.PRECISION)
        return self._prior.added_to(Reading(value, score, self.rows / 2, gradient), theta)

    def default(self, theta: np.ndarray, steps: int) -> Schedule:
        # With dozens of lengthscales, whose curvatures differ widely, L-BFGS is slow to start.
        return Schedule(resilient(self.learnt, theta), 6)

    def is_perfect(self, reading: Reading) -> bool:
        return False  # The evidence has no least value.


def _evidence(problem: Problem, data: PyTree) -> tuple[Array, Array]:
    assert isinstance(problem.penalty, Ridge)
    (targets, curvature), lam = data, problem.penalty.lam
    S = safe_sqrt(problem.loss.share * curvature / 2)[:, None] / jnp.sqrt(lam)
    A, p = S * problem.design.matrix() * S.T, problem.basis.columns.shape[1]
    _, logdet, solved = factorise(A, sides := S * jnp.hstack([problem.basis.columns, targets]))
    products = dot(sides.T, solved)
    level, cross = products[:p, :p] + jnp.diag(~problem.basis.used), products[:p, p:]
    excess = lam * (jnp.trace(products[p:, p:]) - jnp.sum(cross * jnp.linalg.solve(level, cross)))
    # Beyond this, rounding in A would swamp the identity. Its entries round independently.
    sound = jnp.where(epsilon(A) * jnp.sqrt(jnp.max(jnp.sum(A**2, 1))) < 0.03, 1, jnp.nan)
    c = targets.shape[1]
    return c * sound * profiled(problem, lam, excess / c, curvature, logdet, level), c * logdet
