"""The penalty to first order round a fit: smooth there, at a corner, or at a jump."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import epsilon, safe_divide
from ..core.capture import Captured
from ..objectives.penalties import Ball, Penalty, Ridge
from ..problem import Iterate, RidgeProblem

_NEAR = 1e-3  # Q is read at this share of the norm to either side.
_PRESSING, _ABOVE_GAP = 0.1, 100  # A pull counts if Q's slope leaves this share of it, and beside the gap.
_STRETCHES = 10  # In which a jump is sought, up to twice the norm.
_SHORT_OF_BALL = 0.01  # A loose fit can stop this far short of a radius that it presses on.


def _near(r: Array) -> Array:
    return r * jnp.array([1 - _NEAR, 1 + _NEAR], r.dtype)


def penalty_slope(Q: Penalty, r: Array, order: int = 1) -> Array:
    """Forward mode ignores a NaN in the unused branch of a jnp.where, but cannot pass a custom_vjp."""
    below = Q if order == 1 else partial(penalty_slope, Q, order=order - 1)
    parts = jax.tree.leaves(Q, is_leaf=lambda node: isinstance(node, Captured))
    if any(isinstance(part, Captured) and "vjp" in part.program.rules for part in parts):
        return jax.grad(lambda r: jnp.sum(below(r)))(r)
    return jax.jvp(below, (r,), (jnp.ones_like(r),))[1]


def tension(Q: Penalty, r: Array, lam: Array) -> Array:
    """The derivative of the objective in the position of a corner that the fit sits on."""
    return penalty_slope(Q, _near(r)[0]) - 2 * lam * r


def _turn(Q: Penalty, r: Array, lam: Array) -> Array:
    """The jump in Q's slope near r; or 0, if its curvature accounts for the change."""
    (change,), (width,) = jnp.diff(penalty_slope(Q, _near(r))), jnp.diff(_near(r))
    smooth = 2 * width * jnp.max(jnp.abs(penalty_slope(Q, _near(r), 2)))
    return jnp.where(change > smooth + 2 * _NEAR * lam * r, change, 0)


def find_corner(Q: Penalty, problem: RidgeProblem, best: Iterate) -> tuple[Array, Array]:
    """Whether Q has a corner at the fit's norm; and whether it has a jump."""
    r = jnp.sqrt(best.norm2)
    pull = 2 * problem.lam * r  # Of the loss, on the norm.
    if isinstance(Q, Ball):
        presses = pull * r > _NEAR * (problem.survey.start - best.loss)
        return (r > 0) & (r >= (1 - jnp.where(presses, _SHORT_OF_BALL, _NEAR)) * Q.radius), r < 0
    slope = jnp.max(penalty_slope(Q, _near(r)))
    # A fit that presses on a jump has met it, even if it stopped short. The fit of a slight Q can press too.
    presses = (pull - slope) * r > _PRESSING * pull * r + _ABOVE_GAP * best.gap
    ahead = _jumps(Q, r * (1 + np.geomspace(_NEAR, 1, _STRETCHES + 1)).astype(r.dtype), 0 * r)
    return (r > 0) & (_turn(Q, r, problem.lam) > 0), (r > 0) & (_jumps(Q, _near(r), pull) | (presses & ahead))


def _jumps(Q: Penalty, radii: Array, spare: Array) -> Array:
    """Whether Q rises between two of these radii by more than its slopes, and a `spare` one, explain."""
    values, slopes = Q(radii), jnp.nan_to_num(penalty_slope(Q, radii))
    most = 2 * jnp.diff(radii) * (jnp.maximum(slopes[:-1], slopes[1:]) + spare)
    return ~jnp.all(jnp.diff(values) <= most + 8 * epsilon(radii) * jnp.abs(values[:-1]))


class PenaltyTerms(NamedTuple):
    """Each is right up to a constant, so its derivative in Q's parameters is the true one."""

    origin: Array  # Q(0).
    cost: Array  # Q(r) − Q(0).
    slope: Array  # Q′(r); for a ridge, λ.
    radius: Array  # Where the corner lies.


def penalty_terms(Q: Penalty, r: Array, lam: Array) -> PenaltyTerms:
    if isinstance(Q, Ridge):
        return PenaltyTerms(0 * r, Q(r), Q.lam, 0 * r)
    if isinstance(Q, Ball):
        return PenaltyTerms(0 * r, 0 * r, 0 * r, Q.radius)
    values, jump = Q(jnp.concatenate([0 * r[None], _near(r)])), _turn(jax.lax.stop_gradient(Q), r, lam)
    # Each side's tangent carries its piece of Q to r, where the two pieces cross.
    below, above = values[1:] + penalty_slope(Q, _near(r)) * (r - _near(r))
    cost = jnp.where(jump > 0, below, Q(r)) - values[0]
    return PenaltyTerms(values[0], cost, penalty_slope(Q, r), safe_divide(below - above, jump))
