"""Planes below the losses, with weighted slopes that are orthogonal to the basis. The gap rests on them.

They are those of the smoothed loss at its best β, which Newton's method finds.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, by_row, dot, epsilon, fetch, jit_pass, norm, safe_divide, sums, while_loop
from ..linalg.small import pseudo_inverse
from ..objectives.pieces import STIFF, bend_all, gather, typical_curvature
from ..objectives.prox import Line, shift_line
from ..objectives.search import Found, search
from ..objectives.term import row_sums
from ..operators.span import Evaluation
from .iterate import CAUTION, prediction_error
from .ridge import Point, RidgeProblem

_STEPS = 30
_DAMPING = 1e-2  # Over rho, and times the imbalance. It keeps a step finite where the loss is linear.
_SLACK = 0.1  # Of a step's descent, what its line search may leave.
_ROUNDINGS = 16  # An imbalance within this many counts as none.
# A row presses on the end of its domain if it lies within this share of a typical distance, and that end
# gives this share of a typical slope.
_NEAR, _PRESSING = 0.05, 1e-3


class Minorant(NamedTuple):
    values: Array  # ℓ_i(z_i).
    slope: Array
    excess: Array  # The mean height of the losses above the planes at z. Infinite if none were found.
    misfit: Array  # α − a.
    noise: Array  # The likely error in the mean loss from that in z, to first order.
    at_kinks: Array  # The same from rows at kinks, where errors do not cancel.
    cautious: Array  # A high estimate of both together.
    kinked: Array
    undefined: Array  # As in `Iterate`.


class _State(NamedTuple):
    move: Array  # Of the predictions, by the change in β so far.
    line: Line  # Along Newton's next direction for β.
    going: Array
    below: Minorant


def minorant(problem: RidgeProblem, point: Point, product: Evaluation, dual: Array) -> Minorant:
    """`product` is Kα, and the slopes are sought near those that `dual` implies."""
    z, u, rho, still, first = _start(problem.bare, product.Kv, point[1], dual)
    pieces, shared = problem.survey.pieces, problem.shared._replace(spans=())

    def advance(move: Array, line: Line) -> _State:
        found = search(problem.loss, pieces, z, move, u, rho, line)._replace(cut=None)
        return _after_search(shared, point, product, found, rho, move, line.direction)

    going = lambda carry: fetch(carry[0].going)[1] & (carry[1] < _STEPS)
    step = lambda carry: (advance(*carry[0][:2]), carry[1] + 1)
    return while_loop(going, step, (advance(still, first), np.int32(1)))[0].below


@jit_pass
def _start(problem: RidgeProblem, Ka: Array, beta: Array, dual: Array) -> PyTree:
    pieces, z = problem.survey.pieces, problem.predictions(Ka, beta)
    natural, diagonal = typical_curvature(pieces, z.shape), problem.span.diagonal
    # With this rho the prox is a gradient step on the dual, short enough that it cannot do harm. A prox of
    # several outputs would have to search too far for it.
    short = by_row(
        safe_divide(1, problem.C * (diagonal * len(z) if problem.survey.assembled else problem.span.trace)), z
    )
    separable = gather(pieces, z.shape, lambda piece: piece.is_diagonal) > 0
    rho = jnp.where((short > 0) & separable, jnp.minimum(short, natural), natural)
    if not problem.survey.assembled:  # Weights on centres say nothing of the slopes.
        rho = jnp.where(problem.span.is_primal(dual), STIFF * natural, rho)
    line = shift_line(problem.level, jnp.max(problem.survey.slope) / dot(problem.share, row_sums(rho)))
    return z, problem.slopes(dual), rho, jnp.zeros_like(z), line


@jit_pass
def _after_search(
    problem: RidgeProblem,
    point: Point,
    product: Evaluation,
    found: Found,
    rho: Array,
    move: Array,
    direction: Array,
) -> _State:
    line, slope, doubt, balanced = _newton(problem, found, rho)
    below = _heights(problem, point, product, found._replace(at=found.at._replace(slope=slope)))
    excess = jnp.nan_to_num(below.excess + jnp.where(balanced, doubt, jnp.inf), nan=jnp.inf, posinf=jnp.inf)
    going = ~balanced & (doubt < jnp.inf)
    return _State(move + found.length * direction, line, going, below._replace(excess=excess))


def _newton(problem: RidgeProblem, found: Found, rho: Array) -> tuple[Line, Array, Array, Any]:
    """The next search; the slopes; what they may add to the heights; and whether they are balanced.

    If Newton's step is very short, the slopes follow it to first order, and no search is needed.
    """
    basis, pieces, eps, at = problem.basis, problem.survey.pieces, epsilon(rho), found.at
    share, bend = by_row(problem.share, rho), lambda v: bend_all(problem.loss, pieces, at, v)
    typical = gather(pieces, rho.shape, lambda piece: piece.slope)
    pulls = basis.transpose(share * at.slope)
    sizes = abs(basis).transpose(share * (jnp.abs(at.slope) + eps**0.5 * typical))
    imbalance = jnp.max(safe_divide(jnp.abs(pulls), sizes))
    # Where the slopes have faded, as for a class with no rows, the usual damping would swamp the curvature.
    sharp = gather(pieces, rho.shape, lambda piece: piece.sharp)
    fading = jnp.minimum(jnp.abs(at.slope) / typical + eps + sharp, 1)
    natural = jnp.minimum(rho, typical_curvature(pieces, rho.shape))
    damping = (_DAMPING * imbalance + 64 * eps) * fading * natural

    def column(e: Array) -> Array:
        v = basis(e.reshape(pulls.shape))
        return basis.transpose(share * (bend(v) + damping * v)).ravel()

    identity = jnp.eye(pulls.size, dtype=rho.dtype)
    hessian = jax.lax.map(column, identity) if pulls.size > 1 else column(identity[0])[None]
    step = -dot(pseudo_inverse((hessian + hessian.T) / 2), pulls.ravel()).reshape(pulls.shape)
    direction, gain = basis(step), jnp.abs(jnp.sum(pulls * step))
    slope, level = at.slope + bend(direction), imbalance <= _ROUNDINGS * eps
    left = jnp.abs(basis.transpose(share * slope))
    energy = jnp.sum(share * jnp.abs(at.slope) * gather(pieces, rho.shape, lambda piece: piece.distance))
    short = (gain <= eps * energy) & jnp.all(left <= _ROUNDINGS * eps * sizes)
    one = jnp.ones_like(gain)
    line = Line(direction, 0 * one, 0 * one, _SLACK * gain, one, 0 * one, jnp.inf * one, one)
    return line, jnp.where(short, slope, at.slope), jnp.where(level & ~short, 0, gain), level | short


def _heights(problem: RidgeProblem, point: Point, product: Evaluation, found: Found) -> Minorant:
    (alpha, beta), (_, at, touching, value, slope, _), pieces = point, found, problem.survey.pieces
    z, share, eps = problem.predictions(product.Kv, beta), by_row(problem.share, alpha), epsilon(alpha)
    away = z - at.point
    # Slopes bound the heights without cancellation, even if the loss carries a large constant. The values
    # correct that wherever they can tell better.
    by_value = value - touching - row_sums(at.slope * away)
    by_slope = jnp.nan_to_num(
        row_sums(jnp.where(away == 0, 0, jnp.abs((slope - at.slope) * away))), nan=jnp.inf
    )
    rounding = 2 * eps * (jnp.abs(value) + jnp.abs(touching) + row_sums(jnp.abs(at.slope * away)))
    if problem.survey.assembled:  # Its values need not belong to single rows.
        by_value, by_slope, rounding = sums(*(problem.share * v for v in (by_value, by_slope, rounding)))
    height = jnp.maximum(jnp.clip(by_slope, by_value - rounding, by_value + rounding), 0)
    excess = (dot(problem.share, height) if height.ndim else height) + dot(problem.share, row_sums(at.slack))

    # z is known only to within `error`. The errors in the rows cancel to first order, except at kinks.
    error = prediction_error(problem.basis, product, beta)
    slopes = jnp.nan_to_num(jnp.maximum(jnp.abs(at.slope), jnp.abs(problem.slopes(alpha))), posinf=0)
    noise, turn = norm((share * slopes * error).ravel()), (share * at.jump * error).ravel()
    at_kinks = jnp.sum(turn) / 4
    # The kinks' term is twice its mean, which is ample unless they are few.
    cautious = at_kinks / 2 + jnp.hypot(CAUTION * noise, norm(turn))

    typical, distance = (gather(pieces, z.shape, read) for read in (lambda p: p.slope, lambda p: p.distance))
    near = -jnp.sign(at.pressure) * away < _NEAR * distance
    undefined = (
        (at.undefined & near & (jnp.abs(at.pressure) > _PRESSING * typical)).reshape(len(z), -1).any(1)
    )
    kinked = jnp.any(share * (at.jump + jnp.abs(at.pressure)) > 0)
    misfit = alpha - problem.dual(at.slope)
    return Minorant(value, at.slope, excess, misfit, noise, at_kinks, cautious, kinked, undefined)
