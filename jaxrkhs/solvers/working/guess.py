"""A cheap guess at which rows settle, and where: ADMM on a low-rank model of K.

The model is FᵀF plus the diagonal of what that leaves out. While rho stays the same, a step is a prox
and two products with F.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ...core import dot, fetch, jit, jit_briefly, safe_divide, to_device
from ...linalg.blocks import times_transpose
from ...linalg.lowrank import Factor, weighted_square
from ...linalg.small import inverse_root
from ...objectives.prox import Line, shift_line
from ...objectives.search import line_search
from ...problem import Iterate, RidgeProblem

RANK = 512
_STEPS = 12  # By then the model's own error rules.
_RHOS = 0.3, 1.5, 7.5  # In units of the survey's curvature. A larger one narrows the zones round the kinks.
_RELAXATION = 1.6
_BASIS_SCALE = 30  # At this scale, penalising β like the other coordinates changes little.


class Guess(NamedTuple):
    z: Array
    slope: Array
    beta: Array


class _Model(NamedTuple):
    F: Array
    B: Array  # The basis as further rows of F.
    units: Array  # Of those rows.
    residual: Array
    rho: Array
    core: Array
    still: Line
    balancing: Line


def guesses(problem: RidgeProblem, factor: Factor, start: Iterate) -> Iterator[tuple[Guess, float]]:
    """Ever sharper guesses, with slopes that are orthogonal to the intercept; and the model's objective."""
    loss, bare, scale = problem.loss, problem.bare._replace(spans=()), problem.survey.slope
    now = _first(bare, start)
    for rho in _RHOS:
        model = _prepare(bare, factor, to_device(rho))
        for _ in range(_STEPS):
            _, cut = line_search(loss, now.z, now.slope, model.rho, scale, model.still)
            now = _advance(bare, model, now, cut.point, start.beta)
        _, cut = line_search(loss, now.z, now.slope, model.rho, scale, model.balancing)
        # At the model's optimum, λ‖f‖² is −Σ share_i slope_i z_i / 2.
        _, (share, at) = fetch((problem.share, cut))
        yield now._replace(slope=cut.slope), float(share @ (at.value - at.slope * at.point / 2))


@jit_briefly
def _first(problem: RidgeProblem, start: Iterate) -> Guess:
    return Guess(problem.predictions(start.Ka, start.beta), problem.slopes(start.alpha), start.beta)


@jit
def _prepare(problem: RidgeProblem, factor: Factor, rho: Array) -> _Model:
    single = lambda v: v.astype(factor.F.dtype)
    zeros, residual = jnp.zeros_like(problem.share), jnp.maximum(factor.residual, 0)
    rho, B = rho * problem.survey.curvature + zeros, problem.basis.columns.T
    D = problem.C * rho / (1 + problem.C * rho * residual)
    units = safe_divide(_BASIS_SCALE, jnp.sqrt(dot(B**2, D)))
    B = units[:, None] * B
    side = dot(factor.F, single(B * D[None]).T)
    core = jnp.block(
        [[dot(B * D[None], B.T), side.T], [side, weighted_square(factor.F, single(jnp.sqrt(D)))]]
    )
    lines = (shift_line(v, problem.survey.distance) for v in (zeros, problem.basis.columns[:, 0]))
    return _Model(factor.F, B, units, residual, rho, inverse_root(core), *lines)


@jit
def _advance(problem: RidgeProblem, model: _Model, now: Guess, point: Array, origin: Array) -> Guess:
    """Solve α + D z = force for the model's z. β is measured from `origin`."""
    D, level, p = problem.C * model.rho, problem.basis(origin), len(model.B)
    force = problem.dual(now.slope) + D * (now.z - level + _RELAXATION * (point - now.z))
    soft = 1 + D * model.residual
    right = jnp.concatenate([dot(model.B, force / soft), dot(model.F, (force / soft).astype(model.F.dtype))])
    x = times_transpose(model.core, dot(model.core, right))
    f = dot(x[:p], model.B) + times_transpose(model.F, x[p:].astype(model.F.dtype))
    alpha = (force - D * f) / soft
    return Guess(level + f + model.residual * alpha, problem.slopes(alpha), origin + model.units * x[:p])
