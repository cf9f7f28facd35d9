"""Planes below a loss that has pieces, with weighted slopes that are orthogonal to the basis.

They are those of the rounded loss at its best β, which Newton's method finds.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, by_row, dot, epsilon, fetch, jit_briefly, jit_pass, norm, safe_divide, while_loop
from ..linalg.small import pseudo_inverse
from ..objectives.pieces import Rounded, bend_all, gather, search, typical_curvature
from ..objectives.prox import Line, shift_line
from ..objectives.term import row_sums
from ..operators.span import Evaluation
from .iterate import CAUTION, prediction_error
from .minorants import Kinks, Minorant
from .ridge import Point, RidgeProblem

_STEPS = 30
_DAMPING = 1e-2  # Over rho, and times the imbalance. It keeps a step finite where the loss is linear.
_SLACK = 0.1  # Of a step's descent, what its line search may leave.
_ROUNDINGS = 16  # An imbalance within this many counts as none.
_PRESSING = 1e-3  # A row presses on the end of its domain if that gives this share of a typical slope.


class _Step(NamedTuple):
    line: Line  # Along Newton's direction for β.
    slope: Array  # After that step, to first order.
    gain: Array  # Twice the decrease that it promises.
    balanced: Array  # Whether it is so short that the first order will do.


class _State(NamedTuple):
    move: Array
    found: Rounded
    step: _Step
    count: Any


def balance(problem: RidgeProblem, z: Array, u: Array, rho: Array) -> tuple[Rounded, Array]:
    """The planes, and what their last step may have added to their heights: infinity, if they failed."""

    def advance(move: Array, line: Line, count: Any) -> _State:
        length, found = search(problem.loss, problem.survey.pieces, z, move, u, rho, line)
        move, step = _newton(problem._replace(spans=()), found, rho, move, length, line)
        return _State(move, found, step, count + 1)

    def going(state: _State) -> Array:
        _, (balanced, gain) = fetch((state.step.balanced, state.step.gain))
        return ~balanced & (gain < np.inf) & (state.count < _STEPS)

    line = _still(z)
    last = while_loop(
        going, lambda s: advance(s.move, s.step.line, s.count), advance(line.direction, line, np.int32(0))
    )
    xp, (balanced, gain) = fetch((last.step.balanced, last.step.gain))
    return last.found._replace(slope=last.step.slope), xp.where(balanced, gain, np.inf).astype(z.dtype)


@jit_pass
def _still(z: Array) -> Line:
    return shift_line(jnp.zeros_like(z), 0)


@jit_briefly
def _newton(problem: RidgeProblem, at: Rounded, rho: Array, move: Array, length: Array, line: Line) -> PyTree:
    basis, pieces, eps = problem.basis, problem.survey.pieces, epsilon(rho)
    share, bend = by_row(problem.share, rho), lambda v: bend_all(problem.loss, pieces, at, v)
    typical = gather(pieces, rho.shape, lambda piece: piece.slope)
    pulls = basis.transpose(share * at.slope)
    sizes = abs(basis).transpose(share * (jnp.abs(at.slope) + eps**0.5 * typical))
    imbalance = jnp.max(safe_divide(jnp.abs(pulls), sizes))
    damping = (_DAMPING * imbalance + 64 * eps) * jnp.minimum(rho, typical_curvature(pieces, rho.shape))

    def column(e: Array) -> Array:
        v = basis(e.reshape(pulls.shape))
        return basis.transpose(share * (bend(v) + damping * v)).ravel()

    hessian = jax.lax.map(column, jnp.eye(pulls.size, dtype=rho.dtype))
    step = -dot(pseudo_inverse((hessian + hessian.T) / 2), pulls.ravel()).reshape(pulls.shape)
    direction, gain = basis(step), jnp.abs(jnp.sum(pulls * step))
    slope, level = at.slope + bend(direction), imbalance <= _ROUNDINGS * eps
    left = jnp.abs(basis.transpose(share * slope))
    energy = jnp.sum(share * jnp.abs(at.slope) * gather(pieces, rho.shape, lambda piece: piece.distance))
    short = (gain <= eps * energy) & jnp.all(left <= _ROUNDINGS * eps * sizes)
    one = jnp.ones_like(gain)
    following = Line(
        direction, 0 * one, 0 * one, _SLACK * gain, start=one, low=0 * one, high=jnp.inf * one, reach=one
    )
    found = _Step(
        following, jnp.where(short, slope, at.slope), jnp.where(level & ~short, 0, gain), level | short
    )
    return move + length * line.direction, found


def planes(problem: RidgeProblem, point: Point, product: Evaluation, dual: Array) -> Minorant:
    """As `minorant`."""
    found, doubt = balance(problem, *_start(problem.bare, product.Kv, point[1], dual))
    return _heights(problem._replace(spans=()), point, product, found._replace(stiffness=()), doubt)


@jit_pass
def _start(problem: RidgeProblem, Ka: Array, beta: Array, dual: Array) -> tuple[Array, Array, Array]:
    pieces, z = problem.survey.pieces, problem.predictions(Ka, beta)
    natural, diagonal = typical_curvature(pieces, z.shape), problem.span.diagonal
    # With this rho the prox is a gradient step on the dual, short enough that it cannot do harm. A prox of
    # several outputs would have to search too far for it.
    short = by_row(safe_divide(1, problem.C * diagonal * len(z)), z)
    rho = jnp.where(
        (short > 0) & (gather(pieces, z.shape, lambda piece: piece.is_diagonal) > 0), short, natural
    )
    return z, problem.slopes(dual), jnp.minimum(rho, natural)


@jit_briefly
def _heights(
    problem: RidgeProblem, point: Point, product: Evaluation, found: Rounded, doubt: Array
) -> Minorant:
    (alpha, beta), loss = point, problem.loss
    z, share, eps = problem.predictions(product.Kv, beta), by_row(problem.share, alpha), epsilon(alpha)
    (value, touching), (slope, _), _ = jax.vmap(loss)(jnp.stack([z, found.point]))
    mean, away = lambda v: dot(problem.share, row_sums(v)), z - found.point
    # Slopes bound the heights without cancellation. The values correct that wherever they can tell better.
    by_value = mean(value - touching) - mean(found.slope * away)
    by_slope = jnp.nan_to_num(
        mean(jnp.where(away == 0, 0, jnp.abs((slope - found.slope) * away))), nan=jnp.inf
    )
    rounding = 2 * eps * (mean(jnp.abs(value) + jnp.abs(touching)) + mean(jnp.abs(found.slope * away)))
    excess = jnp.maximum(jnp.clip(by_slope, by_value - rounding, by_value + rounding) + mean(found.slack), 0)
    # z is known only to within `error`. The errors in the rows cancel to first order, except at kinks.
    error = share * prediction_error(problem.basis, product, beta)
    slopes = jnp.nan_to_num(jnp.maximum(jnp.abs(found.slope), jnp.abs(problem.slopes(alpha))), posinf=0)
    noise, turn = norm((slopes * error).ravel()), (found.jump * error).ravel()
    typical = gather(problem.survey.pieces, z.shape, lambda piece: piece.slope)
    undefined = row_sums(found.undefined & (jnp.abs(found.pressure) > _PRESSING * typical)) > 0
    at_kinks = jnp.sum(turn) / 4
    kinks = Kinks(
        at_kinks, at_kinks / 2 + jnp.hypot(CAUTION * noise, norm(turn)), jnp.any(found.jump > 0), undefined
    )
    excess = jnp.nan_to_num(excess + doubt, nan=jnp.inf, posinf=jnp.inf)
    return Minorant(value, found.slope, excess, alpha - problem.dual(found.slope), noise, kinks)
