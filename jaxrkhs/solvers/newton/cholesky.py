"""The direction of a small problem, by one Cholesky factor."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ...core import dot, epsilon
from ...linalg.small import pseudo_inverse
from .linear import Direction, Quadratic
from .system import System

_MOST_LIFT = 1e4  # In roundings. A matrix that needs more than this has no digits left.


def cholesky_direction(system: System, model: Quadratic) -> Direction:
    S, (stiff, start, left) = jnp.sqrt(model.D), system.split(model.D, model.a - model.alpha)
    imbalance = dot(system.basis, jnp.where(stiff, model.alpha, model.a))
    u, beta = saddle_solver(system, S, 1.0)(left - S * system.matvec(start), -imbalance)
    delta = start + S * u
    return Direction(delta, system.matvec(delta), beta, model.alpha + delta)


def saddle_solver(system: System, S: Array, lift: float) -> Callable[[Array, Array], tuple[Array, Array]]:
    """The map from (g, h) to the u and b with  (I + S K S) u + Nᵀb = g  and  N u = h,  where N = BᵀS.

    Rounding can make K slightly indefinite. So its diagonal rises by `lift` times that rounding, and then
    by more for as long as the factorisation fails.
    """
    K, normal = system.matrix(), system.basis * S[None]
    rounding = epsilon(S) * len(S) ** 0.5 * S**2 * system.diagonal

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        B = jnp.where(jnp.eye(len(S), dtype=bool), 1 + state[0] * rounding[None], 0) + jnp.outer(S, S) * K
        # LAPACK works by columns, and the transposes spare two copies.
        return jnp.maximum(4 * state[0], 1), jax.lax.linalg.cholesky(B.T, symmetrize_input=False).T

    failed = lambda state: jnp.isnan(state[1][-1, -1]) & (state[0] < _MOST_LIFT)
    _, upper = jax.lax.while_loop(failed, attempt, (jnp.asarray(lift, S.dtype), jnp.full_like(K, jnp.nan)))

    def solve(g: Array, h: Array) -> tuple[Array, Array]:
        solved = jax.scipy.linalg.cho_solve((upper.T, True), jnp.concatenate([g[None], normal]).T).T
        moved = dot(normal, solved.T)
        b = dot(pseudo_inverse(moved[:, 1:]), moved[:, 0] - h)
        return solved[0] - dot(b, solved[1:]), b

    return solve
