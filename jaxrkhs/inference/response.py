"""How the optimum responds to small forces on its rows: one linear solve, in either mode of autodiff."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from ..core import by_row, dot, epsilon
from ..linalg.cg import Map
from ..linalg.lowrank import Factor, precondition
from ..linalg.minres import minres
from ..linalg.small import eigh_each, pseudo_inverse
from ..problem import Point, RidgeProblem
from ..solvers.newton.cholesky import saddle_solver
from ..solvers.newton.system import rotated_system, scalar_system
from .linearised import Linearised

# A kink is infinitely stiff. Stopping at eps to minus this power keeps the system regular when rows repeat.
_STIFFEST = 2 / 3


def mean_diagonals(problem: RidgeProblem) -> Array:
    return jnp.stack([jnp.mean(span.diagonal) for span in problem.spans])


def responder(
    problem: RidgeProblem, factors: tuple[Factor, ...] | None, rows: Linearised
) -> Callable[[Array, Array], Point]:
    """The linear map from (g, w) to the δ and δβ with  δ + g + D (Kδ + B δβ + w) = 0  and  Bᵀδ = 0.

    Without `factors` the loss is convex, and the system is solved directly.
    """
    shape, coupled = rows.point.shape, rows.curvature.ndim == 3
    curvature, V = eigh_each(rows.curvature) if coupled else (rows.curvature, None)
    smooth = by_row(problem.C, curvature) * (curvature if factors else jnp.maximum(curvature, 0))
    stiffest = 1 / (epsilon(curvature) ** _STIFFEST * mean_diagonals(problem))
    stiffest = stiffest[None] if len(shape) > 1 else stiffest
    D = jnp.where(rows.jump > 0, stiffest, jnp.minimum(smooth, stiffest))
    # A smooth row that is stiffer still has its force scaled down with its stiffness.
    ratio = jnp.where(rows.jump > 0, 1, stiffest / jnp.maximum(smooth, stiffest)).ravel()
    if len(shape) > 1:
        V = jnp.broadcast_to(jnp.eye(shape[1], dtype=D.dtype), (*shape, shape[1])) if V is None else V
        system = rotated_system(problem, factors, V, jnp.abs(D))
    elif factors:
        preconditioner = precondition(factors[0], problem.span.diagonal, jnp.abs(D) ** 0.5)
        system = scalar_system(problem, partial(preconditioner.apply, factors[0]))
    else:
        system = scalar_system(problem)
    D = D.ravel()
    S, sign, size = jnp.sqrt(jnp.abs(D)), jnp.where(D < 0, -1, 1).astype(D.dtype), len(D)
    normal = system.basis * S[None]

    def matrix(x: Array, matvec: Map = system.matvec) -> Array:
        u, beta = x[:size], x[size:]
        return jnp.concatenate([sign * u + S * matvec(S * u) + dot(beta, normal), dot(normal, u)])

    if factors:
        level = pseudo_inverse(dot(system.precondition_rows(normal), normal.T))
        inverse = lambda x: jnp.concatenate([system.precondition(x[:size]), dot(level, x[size:])])
        solve = lambda _, right: minres(partial(matrix, matvec=system.sparse_matvec), inverse, right)
    else:
        direct = saddle_solver(system, S, 0.0)
        solve = lambda _, right: jnp.concatenate(direct(right[:size], right[size:]))

    def respond(g: Array, w: Array) -> Point:
        _, start, left = system.split(D, -ratio * system.inward(g))
        left -= S * (system.matvec(start) + system.inward(w))
        right = jnp.concatenate([left, -dot(system.basis, start)])
        x = jax.lax.custom_linear_solve(matrix, right, solve, symmetric=True)
        return system.outward(start + S * x[:size]), x[size:].reshape(-1, *shape[1:])

    return respond
