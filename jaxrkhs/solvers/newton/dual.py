"""The direction by conjugate gradients on I + S K S, preconditioned by a low-rank factor of K."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ...core import PyTree, dot, epsilon, jit, safe_divide
from ...linalg.cg import ConjugateGradients, Estimate, Progress
from ...linalg.lowrank import Factor, Preconditioner, precondition
from ...linalg.small import pseudo_inverse
from ...problem import RidgeProblem
from .linear import Direction, Quadratic, Stage, in_stages
from .system import System, scalar_system


class DualCG(NamedTuple):
    factor: Factor

    def blank(self, problem: RidgeProblem) -> Preconditioner:
        zeros = jnp.zeros_like(problem.share)
        return Preconditioner(zeros - 1, zeros, jnp.zeros((len(self.factor.F),) * 2, zeros.dtype))

    def solve(self, problem: RidgeProblem, model: Quadratic, old: Preconditioner) -> tuple[Direction, PyTree]:
        return in_stages(problem, partial(_stage, self, problem, model, old))


@jit
def _stage(linear: DualCG, problem: RidgeProblem, model: Quadratic, old: PyTree, stage: Stage) -> PyTree:
    factor, S = linear.factor, jnp.sqrt(model.D)
    new = stage.renew(old, S, lambda: precondition(factor, problem.span.diagonal, S))
    system = scalar_system(problem, partial(new.apply, factor))
    direction, progress = dual_direction(system, problem.lam, model, stage)
    return direction, new, progress


def dual_direction(system: System, lam: Array, model: Quadratic, stage: Stage) -> tuple[Direction, Progress]:
    """The unknowns that ride along are δ, Kδ and δβ."""
    alpha, a, D, accuracy, _ = model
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
