"""Leave-one-out and the evidence. Both factorise B = I + √D K √D, where D = C ℓ″ at the fit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, dot, epsilon, safe_divide, safe_sqrt, to_device
from ..core.errors import TooLargeError
from ..core.memory import available_bytes, show_bytes
from ..inference.derivative import attach, examine
from ..inference.optimum import Fitted, Optimum
from ..linalg.small import inverse_and_logdet
from ..objectives.penalties import Ridge
from ..objectives.probe.diagnosis import Kind
from ..objectives.term import DataTerm, ScalarTerm, mean_loss, nudge, row_derivatives
from ..operators.matrix import matrix
from ..problem import Problem, Status
from .criterion import Bias, Criterion, Fitter, Reading, Schedule, Setup, with_share
from .optimisers import quasi_newton


def require_dense(setup: Setup, name: str) -> None:
    problem = setup.learnt.problem
    if not isinstance(problem.penalty, Ridge):
        raise ValueError(
            f'criterion="{name}" needs penalty to be a number λ. Use criterion="cv" for any other.'
        )
    n = problem.design.count
    need = 8 * problem.design.size**2 * problem.loss.share.dtype.itemsize * len(problem.design.kernels)
    if need > (free := available_bytes() if setup.settings.memory is None else setup.settings.memory):
        raise TooLargeError(
            f'criterion="{name}" on {n} rows needs about {show_bytes(need)}, and memory allows '
            f'{show_bytes(free)}. Pass subset=2000, or use criterion="cv".'
        )


class _Smooth(Criterion):
    name: str
    undefined = Status.PRECISION  # Rounding has swamped the identity in B.

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        require_dense(setup, self.name)
        if not isinstance(self.learnt.problem.loss, ScalarTerm):
            self._refuse("a single output")
        self.fitter = Fitter(setup)
        if self.fitter.diagnosis.kind != Kind.CONVEX:
            self._refuse("a convex loss")

    def default(self, theta: np.ndarray, steps: int) -> Schedule:
        return Schedule(quasi_newton(self.learnt, theta), 4)

    def inspect(self, optimum: Optimum, fitter: Fitter) -> None:
        rows = examine(fitter.diagnosis.loss, Ridge(optimum.problem.lam), optimum)[0]
        if np.any(np.asarray(rows.jump)):
            self._refuse("a loss without kinks, since it rests on the loss's curvature")

    def _refuse(self, need: str) -> None:
        raise ValueError(f'criterion="{self.name}" needs {need}. Use criterion="cv", which takes any loss.')


class LeaveOneOut(_Smooth):
    """One Newton step towards each fit without one row. For the squared loss that is exact."""

    name = "loo"

    def __call__(self, theta: np.ndarray, bias: Bias) -> Reading:
        return self.fitted(theta, bias, _left_out, [(self.fitter, self.setup.score)])


class Evidence(_Smooth):
    """Minus the log marginal likelihood, with a flat prior on any intercept.

    A quadratic loss stands for normal noise, whose variance is profiled out. Any other is read as a
    negative log-likelihood, under the prior K / (2λΣw), and gets Laplace's approximation.
    """

    name = "evidence"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        loss, _, survey, *_ = self.fitter.diagnosis
        if setup.weight < np.count_nonzero(np.asarray(loss.share)) / 2:
            self._refuse("weights that count repeats of each row, but their mean is below ½: rescale them")
        places = float(survey.constant) + float(survey.distance) * np.array([0.013, -1.7, 2.9, -1e3, 1e3])
        curvatures = [row_derivatives(loss, to_device(np.full(loss.shape, f))).curvature for f in places]
        self._fn = _gaussian if np.allclose(np.array(curvatures), curvatures[0], 1e-5, 0) else _laplace

    def __call__(self, theta: np.ndarray, bias: Bias) -> Reading:
        reading = self.fitted(theta, bias, self._fn, [(self.fitter, to_device(self.setup.weight))])
        return reading._replace(scale=self.setup.weight / 2)

    def is_perfect(self, reading: Reading) -> bool:
        return False  # The evidence has no least value.


@jax.custom_jvp
def _factorise(A: Array, S: Array) -> tuple[Array, Array, Array]:
    """For B = I + A: the diagonal of B⁻¹, log det B, and B⁻¹S."""
    return _factorise_jvp((A, S), (A, S))[0]


@_factorise.defjvp
def _factorise_jvp(primals: PyTree, tangents: PyTree) -> Any:
    # Several times faster than differentiating through the Cholesky factor.
    (A, S), (A_dot, S_dot) = primals, tangents
    inverse, logdet = inverse_and_logdet(A)
    v = dot(inverse, S)
    values = jnp.diagonal(inverse), logdet, v
    by_diagonal = -jnp.sum(dot(inverse, A_dot) * inverse, 1)
    return values, (by_diagonal, jnp.sum(inverse * A_dot), dot(inverse, S_dot - dot(A_dot, v)))


def _curved(problem: Problem, optimum: Optimum, fitted: Fitted, least: float) -> tuple[Array, ...]:
    """At the fit: z, ℓ″, D, the diagonal of B⁻¹ with the intercept allowed for, log det B, and SᵀB⁻¹S."""
    K, loss = matrix(*problem.design.pairs[0], None), problem.loss
    z = dot(K, fitted.alpha) + problem.basis(fitted.beta)
    curvature = loss(z + nudge(jax.lax.stop_gradient(z))).curvature
    size = jnp.mean(jnp.diagonal(K), where=problem.design.real)
    D = jnp.maximum(loss.share * curvature / (2 * fitted.lam), least / size)
    A = (S := safe_sqrt(D) * problem.design.real)[:, None] * K * S[None]
    diagonal, logdet, v = _factorise(A, S)
    # Beyond this, rounding in A would swamp the identity.
    sound = jnp.where(epsilon(A) * jnp.max(jnp.sum(jnp.abs(A), 1)) < 0.1, 1, jnp.nan)
    level = dot(S, v)
    return z, curvature, D, sound * (diagonal - problem.basis.intercept * v**2 / level), sound * logdet, level


def _left_out(problem: Problem, optimum: Optimum, fitted: Fitted, score: DataTerm | None) -> PyTree:
    fitted = attach(problem, optimum, fitted)
    z, _, D, kept, *_ = _curved(problem, optimum, fitted, epsilon(fitted.lam) ** 0.5)
    score = with_share(score or problem.loss, problem.loss.share)
    held = mean_loss(score, z - fitted.alpha * safe_divide(1 - kept, D * kept))
    return held, held - mean_loss(score, z)


def _laplace(problem: Problem, optimum: Optimum, fitted: Fitted, weight: Array) -> tuple[Array, Array]:
    fitted = attach(problem, optimum, fitted)
    *_, logdet, level = _curved(problem, optimum, fitted, 0.0)
    volume = logdet + problem.basis.intercept * jnp.log(fitted.lam * weight * level / np.pi)
    return weight * fitted.objective + volume / 2, logdet


def _gaussian(problem: Problem, optimum: Optimum, fitted: Fitted, weight: Array) -> tuple[Array, Array]:
    fitted, intercept = attach(problem, optimum, fitted), problem.basis.intercept
    _, curvature, _, _, logdet, level = _curved(problem, optimum, fitted, 0.0)
    unit, freedom = dot(problem.loss.share, curvature) / 2, weight - intercept
    variance = weight * (fitted.objective - optimum.problem.survey.floor) / unit / freedom
    volume = logdet + intercept * jnp.log(fitted.lam * weight * level / unit)
    score = (freedom * (jnp.log(2 * np.pi * variance) + 1) + volume) / 2
    return score, logdet
