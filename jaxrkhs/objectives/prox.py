"""Proximal points of any convex loss, found by bisection on its slope, and line searches through them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Scalar, T, epsilon, safe_divide
from .term import DataTerm, nudge

_NEWTON_STEPS = 8


class Cut(NamedTuple):
    """For each row, a line that touches ℓ_i at `point`.

    For any s from `low` to `high`, and any f:  ℓ_i(f) ≥ value + s (f − point) − |s − tangent| · width.
    """

    point: Array
    value: Array
    slope: Array
    tangent: Array
    low: Array
    high: Array
    width: Array
    curvature: Array  # Infinite at a kink.
    wall: Array  # +1 where the loss's domain ends just above the point, −1 just below, else 0.
    undefined: Array  # Whether the loss is NaN beyond that wall, rather than infinite.


def prox(
    loss: DataTerm, z: Array, slope: Array, rho: Array, slope_scale: Array, smooth: Scalar = False
) -> Cut:
    """Solve ℓ_i′(p) + rho (p − z) = slope for p, with rho ≥ 0.

    This is the prox of ℓ_i / rho at z + slope / rho, in a form that does not cancel for small rho. If the
    loss seems `smooth`, Newton's method has a few tries before bisection.
    """
    at_zero = loss(jnp.zeros_like(z)).value

    def excess_at(p: Array) -> Array:
        """ℓ′(p) + rho (p − z) − slope, or a number of that sign."""
        value, own, _ = loss(p)
        # Far out, autodiff can lose a slope to cancellation, as it does in log_ndtr. A convex loss that
        # has risen since 0 is at least as steep as its secant.
        rise, run, pull = value - at_zero, 2 * jnp.abs(p), rho * (p - z)
        lost = (run > 2) & (rise > jnp.abs(at_zero) + 1) & (jnp.abs(own) * run < rise)
        excess = jnp.where(lost, jnp.where(p > 0, rise, -rise) + run * (pull - slope), (own - slope) + pull)
        # The domain contains 0, so outside it the loss rises away from 0.
        return jnp.where(jnp.isfinite(value) & jnp.isfinite(own), excess, jnp.where(p > 0, jnp.inf, -jnp.inf))

    def newton(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        p, _, count = state
        value, own, curvature = loss(p)
        excess, rate = (own - slope) + rho * (p - z), jnp.maximum(curvature, 0) + rho
        # A slope may be a difference of larger terms, as in exp(f) − y.
        sizes = jnp.abs(own) + jnp.abs(slope) + rate * jnp.abs(p) + jnp.clip(curvature, 0, 16 * slope_scale)
        rounding = 2 * epsilon(z) * sizes + rate * nudge(0 * p)
        found = (jnp.abs(excess) <= rounding) & jnp.isfinite(value + rounding) & (rate > 0)
        p = jnp.where(found, p, p - excess / rate)
        return p, found.all(), jnp.where(jnp.isfinite(p).all(), count + 1, _NEWTON_STEPS)

    def halve(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Each root lies within two strides above its rank."""
        (rank,), stride = state
        excess = excess_at(p := _from_rank(rank + stride, z.dtype))
        below = (excess > 0) | ((excess == 0) & (p > z))
        # Without the further axis, XLA's loop on a CPU takes four times as long.
        return (rank + stride * ~below)[None], (stride + 1) >> 1

    going = lambda state: smooth & ~state[1] & (state[2] < _NEWTON_STEPS)
    near, found, _ = jax.lax.while_loop(going, newton, (z + nudge(z), jnp.bool(False), jnp.int32(0)))
    # Bisecting on the ranks of floats needs no bracket, and one pass for each bit reaches the last digit
    # at any scale. The irregular ends keep the trial points off round numbers, where kinks tend to be.
    bits, far = z.dtype.itemsize * 8, farthest(z)
    ends = np.array([far * 0.7310586, far * 0.0173205], z.dtype).view(f"int{bits}")
    first = jnp.full((1, len(z)), -ends[0]), (ends >> 1).sum(dtype=ends.dtype)
    (rank,), _ = jax.lax.fori_loop(0, bits * ~found, halve, first)
    lo, hi = (jnp.where(found, near, _from_rank(rank + k, z.dtype)) for k in (0, 1))

    # The bracket may end exactly on a kink, so read the slopes a little outside it.
    points = jnp.stack([lo - nudge(lo), hi + nudge(hi)])
    at = jax.vmap(loss)(points)
    outside = ~(jnp.isfinite(at.value) & jnp.isfinite(at.slope))
    pick = lambda pair: jnp.where(outside[0], pair[1], pair[0])
    point, tangent, width = pick(points), pick(at.slope), points[1] - points[0]
    low = jnp.where(outside[0], -jnp.inf, at.slope[0])
    high = jnp.where(outside[1], jnp.inf, jnp.maximum(at.slope[1], low))

    curvature = jnp.maximum(jnp.max(jnp.where(outside | jnp.isnan(at.curvature), 0, at.curvature), 0), 0)
    rounding = 256 * epsilon(z) * (slope_scale + jnp.abs(tangent))
    kink = ~(high - low <= 2 * curvature * width + rounding)
    wanted = slope - rho * (lo - z)
    blended = tangent + safe_divide(curvature, curvature + rho) * (slope - rho * (point - z) - tangent)
    found = jnp.clip(jnp.where(kink | jnp.isinf(curvature), wanted, blended), low, high)
    wall = outside[1].astype(z.dtype) - outside[0].astype(z.dtype)
    undefined = jnp.any(jnp.isnan(at.value) | jnp.isnan(at.slope), 0)
    curvature = jnp.where(kink, jnp.inf, curvature)
    return Cut(point, pick(at.value), found, tangent, low, high, width, curvature, wall, undefined)


def farthest(like: Array) -> float:
    """The largest |f| that is searched."""
    return float(jnp.finfo(like.dtype).max) ** 0.75


def _from_rank(rank: Array, dtype: np.dtype) -> Array:
    size = jax.lax.bitcast_convert_type(jnp.abs(rank), dtype)
    return jnp.where(rank < 0, -size, size)


def stiffness(cut: Cut, rho: Array) -> Array:
    """The derivative of the cut's slope in z."""
    return jnp.where(jnp.isinf(cut.curvature), rho, cut.curvature * safe_divide(rho, cut.curvature + rho))


class Line(NamedTuple):
    """The equation  Σ share_i slope_i(z + t direction) direction_i + offset + t quadratic = 0  for t."""

    direction: Array
    offset: Array
    quadratic: Array
    tolerance: Array
    start: Array
    low: Array
    high: Array
    reach: Array  # A sensible first move.


def shift_line(direction: Array, reach: Array | float) -> Line:
    """The shift along `direction` that makes the weighted slopes orthogonal to it."""
    number = lambda value: jnp.asarray(value).astype(direction.dtype)
    zero, inf = number(0), number(jnp.inf)
    return Line(direction, zero, zero, zero, zero, -inf, inf, number(reach))


def still(zeros: Array) -> Line:
    """The line of no move, on the host. Its search is one prox."""
    return Line(zeros, *np.array([0, 0, 0, 0, -np.inf, np.inf, 0], zeros.dtype))


class _Search(NamedTuple):
    t: Array
    next: Array
    low: Array
    high: Array
    moves: Array  # The last two.
    steps: Array
    done: Array
    found: Any


def solve_line(line: Line, at: Callable[[Array], tuple[Array, T]], blank: T) -> tuple[Array, T]:
    """By Newton's method inside a bracket.

    at(t) gives the equation's sum, the size of its terms and its derivative; and what is to be returned.
    """
    eps = epsilon(line.direction)
    # Steps enough to find a bracket, and to halve it down to the last digit.
    most = 27 + jnp.finfo(line.direction.dtype).nmant

    def refine(s: _Search) -> _Search:
        t = s.next
        (pull, size, rate), found = at(t)
        residual, rate = pull + line.offset + t * line.quadratic, rate + line.quadratic
        rounding = 2 * eps * size
        low, high = jnp.where(residual < 0, t, s.low), jnp.where(residual < 0, s.high, t)

        limit = jnp.maximum(line.reach, 8 * jnp.abs(t))
        move = jnp.clip(-residual / rate, -limit, limit)
        open_ended, tiny = jnp.isinf(high - low), jnp.abs(move) <= 2 * eps * jnp.abs(t)
        trusted = (t + move > low) & (t + move < high) & (jnp.abs(move) < s.moves[0] / 2) & ~tiny
        # Towards an open end, a move that did not shrink fast enough grows instead.
        onward = -jnp.sign(residual) * jnp.minimum(jnp.maximum(jnp.abs(move), 2 * s.moves[1]), limit)
        following = jnp.where(trusted, t + move, jnp.where(open_ended, t + onward, (low + high) / 2))
        settled = ~(jnp.abs(residual) > line.tolerance + rounding)
        # With a tolerance still unmet, a tiny move means a stiff row, not a root.
        settled |= tiny & (line.tolerance == 0)
        settled |= (following <= low) | (following >= high) | (s.steps >= most)
        moves = jnp.stack([s.moves[1], jnp.abs(following - t)])
        return _Search(t, following, low, high, moves, s.steps + 1, settled, found)

    moves = jnp.full(2, jnp.inf, line.direction.dtype)
    first = _Search(line.start, line.start, line.low, line.high, moves, jnp.int32(0), jnp.bool(False), blank)
    last = jax.lax.while_loop(lambda s: ~s.done, refine, first)
    return last.t, last.found
