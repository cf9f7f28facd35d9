"""How the optimum responds to small forces on its rows: one linear solve, in either mode of autodiff."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..core.arithmetic import dot, safe_divide
from ..core.arrays import epsilon
from ..linalg.lowrank import Factor, precondition
from ..linalg.minres import minres
from ..linalg.small import eigh_each, pseudo_inverse
from ..objectives.linearised import Linearised
from ..objectives.rowloss import by_row
from .dense import saddle_solver
from .problem import Data
from .systems import rotated_system, scalar_system


def mean_diagonals(data: Data) -> Array:
    return jnp.stack([jnp.mean(K.diagonal) for K in data.operator.parts])


def responder(
    data: Data, factors: tuple[Factor, ...] | None, rows: Linearised
) -> Callable[[Array, Array], Any]:
    """The linear map from (g, w) to the δ and δb with  δ + g + D (Kδ + δb + w) = 0  and Σ δ = 0.

    Without `factors` the loss is convex, and the system is solved directly.
    """
    shape, coupled = rows.point.shape, rows.curvature.ndim == 3
    curvature, V = eigh_each(rows.curvature) if coupled else (rows.curvature, None)
    curvature = curvature if factors else jnp.maximum(curvature, 0)
    # A kink is infinitely stiff. Stopping short of that keeps the system regular when rows repeat.
    stiffest = 1 / (epsilon(curvature) ** (2 / 3) * mean_diagonals(data))
    stiffest = stiffest[None] if len(shape) > 1 else stiffest
    D = jnp.where(rows.jump > 0, stiffest, jnp.minimum(by_row(data.C, curvature) * curvature, stiffest))
    # A smooth row that is stiffer still has its force scaled down with its stiffness.
    ratio = jnp.where(
        rows.jump > 0, 1, stiffest / jnp.maximum(by_row(data.C, curvature) * curvature, stiffest)
    )
    if len(shape) == 1:
        factor = factors[0] if factors else None
        root = jnp.abs(D) ** 0.5
        system = scalar_system(data, factor, factor and precondition(factor, data.operator.diagonal, root))
    else:
        V = jnp.broadcast_to(jnp.eye(shape[1], dtype=D.dtype), (*shape, shape[1])) if V is None else V
        system = rotated_system(data, factors, V, jnp.abs(D))
    D, E = D.ravel(), system.constants
    S, sign, stiff = (
        jnp.sqrt(jnp.abs(D)),
        jnp.where(D < 0, -1, 1).astype(D.dtype),
        jnp.abs(D) * system.trace > 1,
    )
    normal, size = E * S[None], len(D)

    def matrix(x: Array, matvec: Any = system.matvec) -> Array:
        u, b = x[:size], x[size:]
        return jnp.concatenate([sign * u + S * matvec(S * u) + dot(b, normal), dot(normal, u)])

    if factors:
        level = pseudo_inverse(dot(system.precondition_rows(normal), normal.T))
        inverse = lambda x: jnp.concatenate([system.precondition(x[:size]), dot(level, x[size:])])
        solve = lambda _, right: minres(partial(matrix, matvec=system.sparse_matvec), inverse, right)
    else:
        direct = saddle_solver(system, S, 0.0)
        solve = lambda _, right: jnp.concatenate(direct(right[:size], right[size:]))

    def respond(g: Array, w: Array) -> tuple[Array, Array]:
        g, w = ratio.ravel() * system.inward(g), system.inward(w)
        # A stiff row needs only a small part of −g, so starting it there would cancel.
        start = jnp.where(stiff, 0, -g)
        right = -S * (system.matvec(start) + w) - jnp.where(stiff, safe_divide(sign, S), 0) * g
        x = jax.lax.custom_linear_solve(
            matrix, jnp.concatenate([right, -dot(E, start)]), solve, symmetric=True
        )
        return system.outward(start + S * x[:size]), x[size:].reshape(shape[1:])

    return respond
