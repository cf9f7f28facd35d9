"""How the optimum responds to small forces on its rows: one linear solve, in either mode of autodiff.

The changes δ in α, b in β and dz in the predictions satisfy a symmetric system:

    Kδ + B b − dz = −w,    Bᵀδ = h,    −δ − D dz = g.

With centres, K is their `saddle` matrix. Their own rows have no dz, and their δ is the change in f's weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from ..core import PyTree, by_row, dot, epsilon, in_precision_of, retyped, safe_divide
from ..linalg.blocks import keep_rows
from ..linalg.cg import Map
from ..linalg.lowrank import Factor
from ..linalg.minres import minres
from ..linalg.small import pseudo_inverse
from ..objectives.pieces import gather, times, typical_curvature
from ..objectives.terms import join, split
from ..problem import Basis, Point, RidgeProblem
from ..problem.system import Rotation, eigenvectors, system_in
from .linearised import Linearised
from .optimum import Optimum
from .primal import Triple, primal_solver

# A kink is infinitely stiff. Stopping at eps to minus this power keeps the system regular when rows repeat.
_STIFFEST = 2 / 3
_STIFFEST_PRIMAL = 0.4  # In features, where multipliers take up the rest.
_FINEST = 1e-10  # Of a residual.
_MOST_STEPS = 500  # For a loss that ties rows together.


class Parts(NamedTuple):
    """Those of the system, with their own derivatives. Only a second derivative of the fit reads those."""

    K: Map
    basis: Basis
    D: Map  # Away from kinks.


def live_basis(basis: Basis, problem: RidgeProblem) -> Basis:
    """The rows of centres have no loss, so their weights play no part in the balance Bᵀα = 0."""
    return Basis(basis.columns * ~problem.span.is_centre[:, None])


def mean_diagonals(problem: RidgeProblem) -> Array:
    return jnp.stack([jnp.mean(span.diagonal) for span in problem.spans])


def responder(
    problem: RidgeProblem, optimum: Optimum, rows: Linearised, parts: Parts
) -> Callable[[Array, Array, Array], Point]:
    """The linear map from (g, w, h) to δ and b. Without `factors` the loss is convex, and it is direct."""
    problem = problem._replace(basis=live_basis(problem.basis, problem))
    solver = partial(_solver, sharp=optimum.sharp)
    own, stiffest = in_precision_of(
        problem.span.dtype, solver, problem, optimum.best.alpha, optimum.factors, rows
    )
    solve = lambda right: retyped(in_precision_of(problem.span.dtype, own, right))

    at_points = partial(keep_rows, ~problem.span.is_centre)

    def matrix(x: Triple) -> Triple:
        delta, b, dz = x
        pull = jnp.where(rows.jump > 0, stiffest * dz, parts.D(dz))
        moved = parts.K(delta) + parts.basis(b) - at_points(dz)
        return moved, parts.basis.transpose(delta), -at_points(delta) - pull

    def missed(dz: Array) -> Array:
        own = split(dz, [H.shape[:2] for H in rows.curvature])
        return parts.D(dz) - by_row(problem.C, dz) * join(list(map(times, rows.curvature, own)), dz.shape)

    inverse = partial(_corrected, solve, missed, problem.span.epsilon) if rows.is_whole else solve

    def respond(g: Array, w: Array, h: Array) -> Point:
        # As one vector, since a solve cannot be transposed if some of its right sides are constant.
        right, unravel = ravel_pytree((-w, h, g))
        flat = lambda fn: lambda x: ravel_pytree(fn(unravel(x)))[0]
        x = jax.lax.custom_linear_solve(flat(matrix), right, lambda _, b: flat(inverse)(b), symmetric=True)
        return unravel(x)[:2]

    return respond


def _solver(
    problem: RidgeProblem, alpha: Array, factors: tuple[Factor, ...] | None, rows: Linearised, sharp: bool
) -> PyTree:
    """The inverse of the system with the rows' own curvatures; and the D of a kink."""
    shape = rows.slope.shape
    curvature, V = eigenvectors(rows.curvature, shape)
    smooth = by_row(problem.C, curvature) * (curvature if factors else jnp.maximum(curvature, 0))
    sizes = mean_diagonals(problem)[None] if len(shape) > 1 else mean_diagonals(problem)
    if problem.survey.assembled and len(shape) == 1:  # Each term has its own units.
        sizes = V.mixed(problem.span.diagonal)
    sizes, kink = jnp.where(sizes > 0, sizes, jnp.mean(sizes)), rows.jump > 0
    if problem.span.exact:
        stiffest = epsilon(curvature) ** -_STIFFEST / sizes
    else:
        stiffest = (
            epsilon(curvature) ** -_STIFFEST_PRIMAL * (1 + _load(problem, alpha, smooth, sizes)) / sizes
        )
    D = jnp.where(kink, stiffest, jnp.minimum(smooth, stiffest))
    # A smooth row that is stiffer still has its force scaled down with its stiffness.
    ratio = jnp.where(kink, 1, stiffest / jnp.maximum(smooth, stiffest))
    if problem.span.exact:
        own = _dual_solver(problem, factors, V, D, ratio.ravel())
        return own, stiffest
    assert factors
    own = primal_solver(problem, factors, V, D, kink, rows.smooth, sharp)
    return lambda right: own((right[0], right[1], ratio * V.apply(right[2]))), stiffest


def _load(problem: RidgeProblem, alpha: Array, D: Array, sizes: Array) -> Array:
    """How hard all the rows pull on f, beside the penalty. A few kinks may have to hold that much."""
    pieces, live = problem.survey.pieces, problem.share > 0
    usual = jnp.minimum(jnp.abs(D), by_row(problem.C, D) * typical_curvature(pieces, D.shape))
    pull = jnp.abs(alpha) / gather(pieces, D.shape, lambda piece: piece.distance)
    return jnp.sum(keep_rows(live, (usual + pull) * sizes)) / D[0].size


def _dual_solver(
    problem: RidgeProblem, factors: tuple[Factor, ...] | None, V: Rotation, D: Array, ratio: Array
) -> Callable[[Triple], Triple]:
    system, D = system_in(problem.spans, problem.basis.columns, factors, V, jnp.abs(D)), D.ravel()
    S, sign, size = jnp.sqrt(jnp.abs(D)), jnp.where(D < 0, -1, 1).astype(D.dtype), len(D)
    normal = system.basis * S[None]

    def matrix(x: Array) -> Array:
        u, beta = x[:size], x[size:]
        return jnp.concatenate(
            [sign * u + S * system.sparse_matvec(S * u) + dot(beta, normal), dot(normal, u)]
        )

    reduced: Any
    if factors:
        level = pseudo_inverse(dot(system.precondition_rows(normal), normal.T))
        inverse = lambda x: jnp.concatenate([system.precondition(x[:size]), dot(level, x[size:])])
        # The right side can be thousands of times dz, so this needs every digit of float32.
        whole = partial(minres, matrix, inverse, tol=max(epsilon(D), _FINEST))
        reduced = lambda *right: jnp.split(whole(jnp.concatenate(right)), [size])
    else:
        reduced = system.saddle_solver(S, 0.0)

    def solve(right: Triple) -> Triple:
        w, h, g = -system.inward(right[0]), right[1].ravel(), ratio * system.inward(right[2])
        stiff, start, left = system.split(D, -g)
        u, b = reduced(left - S * (system.matvec(start) + w), h - dot(system.basis, start))
        delta = start + S * u
        # In a stiff row the sum would cancel.
        dz = jnp.where(
            stiff, -ratio * safe_divide(delta + g, D), system.matvec(delta) + dot(b, system.basis) + w
        )
        return system.outward(delta), b.reshape(right[1].shape), system.outward(dz)

    return solve


def _corrected(solve: Callable[[Triple], Triple], missed: Map, eps: float, right: Triple) -> Triple:
    """The solution with D larger by `missed`, or NaN. Conjugate gradients find the force that this adds."""
    w, h, _ = jax.tree.map(jnp.zeros_like, right)
    plus = lambda p, t, q: jax.tree.map(lambda a, b: a + t * b, p, q)

    def step(state: PyTree) -> PyTree:
        x, residual, search, before, first, steps = state
        y = solve((w, h, residual))
        size = -jnp.sum(residual * y[2])
        force, move = search = plus((residual, y), safe_divide(size, before), search)
        image, first = force - missed(move[2]), jnp.maximum(first, size)
        done = ~(size > eps**1.2 * first)
        length = safe_divide(size, -jnp.sum(move[2] * image))
        x = jax.tree.map(lambda a, b, c: a + jnp.where(done, b, length * c), x, y, move)
        return x, residual - length * image, search, jnp.where(done, 0, size), first, steps + 1

    x, zero = solve(right), jnp.zeros((), w.dtype)
    first = x, missed(x[2]), (w, (w, h, w)), zero + 1, zero, jnp.int32(0)
    x, _, _, size, top, _ = jax.lax.while_loop(lambda s: (s[3] > 0) & (s[5] < _MOST_STEPS), step, first)
    return jax.tree.map(lambda own: jnp.where(size <= 1e-4 * top, own, jnp.nan), x)
