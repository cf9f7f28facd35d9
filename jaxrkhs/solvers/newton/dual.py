"""The direction from the system I + S K S: by a Cholesky factor, or by conjugate gradients.

Writing S = √D and δ = δ₀ + S u gives that system in u. In the eigenvectors of each row's Hessian the
curvature is diagonal. So a loss that ties several numbers together has the system of a loss of one number, on
that many more rows.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ...core import PyTree, dot, epsilon, jit, safe_divide
from ...linalg.cg import ConjugateGradients, Estimate, Progress
from ...linalg.lowrank import Factor, Preconditioner, precondition
from ...linalg.small import pseudo_inverse
from ...problem import RidgeProblem
from ...problem.system import System, system_in
from .linear import Direction, Quadratic, Stage, in_spans_precision, in_stages


class Dual(NamedTuple):
    factors: tuple[Factor, ...] | None  # Of K, to precondition conjugate gradients; None to solve directly.

    def blank(self, problem: RidgeProblem, tied: bool) -> Preconditioner | None:
        if tied or not self.factors:
            return None
        zeros = jnp.zeros_like(problem.span.diagonal)
        return Preconditioner(zeros - 1, zeros, jnp.zeros((len(self.factors[0].F),) * 2, zeros.dtype))

    def solve(self, problem: RidgeProblem, model: Quadratic, old: PyTree) -> tuple[Direction, PyTree]:
        direction, new = in_stages(problem, partial(_stage, self, problem, model, old))
        return direction, old and new


@jit
@in_spans_precision
def _stage(linear: Dual, problem: RidgeProblem, model: Quadratic, old: PyTree, stage: Stage) -> PyTree:
    known = stage.preconditioner
    if old and linear.factors:
        build = partial(precondition, linear.factors[0], problem.span.diagonal, S := jnp.sqrt(model.D))
        known = stage.renew(old, S, build)
    system = system_in(problem.spans, problem.basis.columns, linear.factors, model.V, model.D, known)
    accuracy = model.accuracy._replace(price=model.accuracy.price.ravel())
    flat = Quadratic(system.inward(model.alpha), system.inward(model.a), model.D.ravel(), accuracy)
    if linear.factors is None:
        found, progress = cholesky_direction(system, flat), None
    else:
        found, progress = dual_direction(system, problem.lam, flat, stage)
    delta, K_delta, dual = map(system.outward, (found.delta, found.K_delta, found.dual))
    return Direction(delta, K_delta, found.beta.reshape(-1, *model.D.shape[1:]), dual), system.root, progress


def cholesky_direction(system: System, model: Quadratic) -> Direction:
    S, (stiff, start, left) = jnp.sqrt(model.D), system.split(model.D, model.a - model.alpha)
    imbalance = dot(system.basis, jnp.where(stiff, model.alpha, model.a))
    u, beta = system.saddle_solver(S, 1.0)(left - S * system.matvec(start), -imbalance)
    delta = start + S * u
    return Direction(delta, system.matvec(delta), beta, model.alpha + delta)


def dual_direction(system: System, lam: Array, model: Quadratic, stage: Stage) -> tuple[Direction, Progress]:
    """The unknowns that ride along are δ, Kδ and δβ."""
    alpha, a, D, accuracy, *_ = model
    S, DK = jnp.sqrt(D), D * system.diagonal
    # Rounding can make K slightly indefinite. This much damping keeps the system definite.
    damping = 1 + epsilon(D) * jnp.sqrt(dot(DK, DK))
    # δβ is the multiplier of a constraint on BᵀS u, which projection maintains.
    normal, no_beta = system.basis * S[None], jnp.zeros(len(system.basis), S.dtype)
    pulled = system.precondition_rows(normal)
    pulled = dot(pseudo_inverse(dot(pulled, normal.T)), pulled)

    def apply(v: Array) -> tuple[Array, PyTree]:
        K_delta = system.sparse_matvec(S * v)
        return damping * v + S * K_delta, (S * v, K_delta, no_beta)

    def precondition(residual: Array) -> Array:
        v = system.precondition(residual)
        return v - dot(dot(normal, v), pulled)

    def project(estimate: Estimate) -> Estimate:
        (delta, K_delta, beta), shift = estimate.x, dot(pulled, estimate.residual)
        return Estimate((delta, K_delta, beta + shift), estimate.residual - dot(shift, normal))

    def is_enough(estimate: Estimate, right: Array) -> Array:
        (delta, K_delta, beta), residual = estimate
        level = dot(beta, system.basis)
        gains = 2 * level * a - (2 * (alpha - a) + delta) * K_delta - D * (K_delta + level) ** 2
        terms = [gains, residual**2, safe_divide(accuracy.price, S) * jnp.abs(residual), right**2]
        promised, forgone, at_kinks, initial = dot(jnp.stack(terms), jnp.ones_like(D))
        enough = forgone <= jnp.maximum(accuracy.relative * promised, (4 * epsilon(D)) ** 2 * initial)
        return enough | (lam * forgone + at_kinks <= accuracy.allowed(lam * promised)) & (promised > 0)

    stiff, start, left = system.split(D, a - alpha)
    u = -dot(dot(system.basis, jnp.where(stiff, alpha, a)), pulled)  # It meets the constraint.
    K_delta = system.sparse_matvec(delta := start + S * u)
    first = project(Estimate((delta, K_delta, no_beta), left - damping * u - S * K_delta))
    # The objective feels the plain residual, which smoothing makes smaller.
    progress = stage.run(ConjugateGradients(apply, precondition, is_enough, project, smooth=True), *first)
    delta, K_delta, beta = progress.best.x
    return Direction(delta, K_delta, beta, alpha + delta), progress
