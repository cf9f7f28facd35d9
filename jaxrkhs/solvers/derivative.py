"""Derivatives of a fit, from its optimality condition.

A row away from kinks has α_i + C_i ℓ_i′(z_i) = 0, and a row at a kink has z_i on it. Differentiating those
gives one linear system, with the matrix of a Newton step. No step of the solver is stored or retraced.
"""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from ..core.arithmetic import safe_divide
from ..core.arrays import epsilon, is_traced, to_device, with_leaves
from ..core.capture import Captured
from ..core.compiling import jit, jit_briefly
from ..core.control import fetch
from ..linalg.lowrank import Factor
from ..linalg.nystrom import Restricted, weights
from ..objectives.linearised import Linearised, linearise
from ..objectives.penalties import Ball, Penalty, Ridge
from ..objectives.rowloss import Rows, by_row
from .iterate import Iterate, predictions
from .loop import Outcome
from .problem import Data
from .response import mean_diagonals, responder
from .space import Space


class Model(NamedTuple):
    """Everything that a fit can be differentiated in."""

    space: Space
    loss: Rows
    penalty: Penalty


class Fitted(NamedTuple):
    alpha: Array
    intercept: Array
    lam: Array
    norm: Array
    objective: Array


def summarise(outcome: Outcome) -> Fitted:
    best, (xp, norm2) = outcome.best, fetch(outcome.best.norm2)
    return Fitted(
        best.alpha, best.intercept, to_device(outcome.lam), to_device(xp.sqrt(norm2)), best.objective
    )


@jit
def without_lift(fitted: Fitted, loss: Array, Q: Penalty, operators: tuple[Restricted, ...]) -> Fitted:
    """The true norm and objective of a fit on centres."""
    columns = jnp.split(fitted.alpha.reshape(len(fitted.alpha), -1), len(operators), 1)
    added = sum(K.lifted(weights(K, own)) for K, own in zip(operators, columns, strict=True))
    norm = jnp.sqrt(jnp.maximum(fitted.norm**2 - added, 0))
    return fitted._replace(norm=norm, objective=loss + Q(norm))


class Anchor(eqx.Module):
    """The optimum round which to differentiate."""

    data: Data
    factors: tuple[Factor, ...] | None
    optimum: Iterate
    separable: bool = eqx.field(static=True)

    @property
    def multiplier(self) -> Array:
        """Each row's slope: the gap's, or the one that α implies where there is no gap."""
        return jnp.where(
            jnp.isnan(self.optimum.slope), self.data.slopes(self.optimum.alpha), self.optimum.slope
        )


@jax.custom_jvp
def attach(model: Model, anchor: Anchor, fitted: Fitted) -> Fitted:
    """`fitted`, as a function of `model` that can be differentiated once."""
    return fitted


@partial(attach.defjvp, symbolic_zeros=True)
def _attach_jvp(primals: Any, tangents: Any) -> tuple[Fitted, Fitted]:
    model, anchor, fitted = primals
    leaves, structure = jax.tree.flatten(model)
    dots = [None if isinstance(dot, SymbolicZero) else dot for dot in jax.tree.leaves(tangents[0])]
    model = jax.tree.unflatten(
        structure, [x if d is None else _once(x) for x, d in zip(leaves, dots, strict=True)]
    )
    rows, corner, at_jump, at_wall = examine(model.loss, model.penalty, anchor)
    moving = jax.tree.leaves(eqx.tree_at(lambda loss: loss.share, tangents[0].loss, None))
    at_wall = at_wall if any(not isinstance(dot, SymbolicZero) for dot in moving) else False
    if not is_traced(at_jump) and at_jump:
        raise ValueError(
            f"The fit's norm, {float(fitted.norm):.6g}, lies at a jump of penalty, and autodiff cannot see "
            "how a jump moves. For a constraint, use rk.penalties.Ball(radius); otherwise smooth the jump."
        )
    if not is_traced(at_wall) and at_wall:
        raise ValueError(
            "Some predictions lie where loss becomes infinite, and autodiff cannot see how that point moves "
            "with y or the loss's parameters. Replace jnp.inf by a steep slope."
        )
    return fitted, _push(model, dots, anchor, rows, corner, at_jump | at_wall)


@jax.custom_jvp
def _once(x: Array) -> Array:
    return x


@_once.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "fit has first derivatives only. For a Hessian, take finite differences of them."
    )


def _near(r: Array) -> Array:
    return r * jnp.array([1 - 1e-3, 1 + 1e-3], r.dtype)


def _slope(Q: Penalty, r: Array, order: int = 1) -> Array:
    """Forward mode ignores a NaN in the unused branch of a jnp.where, but cannot pass a custom_vjp."""
    below = Q if order == 1 else partial(_slope, Q, order=order - 1)
    parts = jax.tree.leaves(Q, is_leaf=lambda node: isinstance(node, Captured))
    if any(isinstance(part, Captured) and "vjp" in part.program.rules for part in parts):
        return jax.grad(lambda r: jnp.sum(below(r)))(r)
    return jax.jvp(below, (r,), (jnp.ones_like(r),))[1]


def _turn(Q: Penalty, r: Array, lam: Array) -> Array:
    """The jump in Q's slope near r; or 0, if its curvature accounts for the change."""
    (change,), (width,) = jnp.diff(_slope(Q, _near(r))), jnp.diff(_near(r))
    smooth = 2 * width * jnp.max(jnp.abs(_slope(Q, _near(r), 2)))
    return jnp.where(change > smooth + 2e-3 * lam * r, change, 0)


@jit_briefly
def examine(loss: Rows, Q: Penalty, anchor: Anchor) -> tuple[Linearised, Array, Array, Array]:
    """The losses round the fit; whether Q has a corner there; a jump; and whether a row is at a wall."""
    data, best = anchor.data, anchor.optimum
    rows = linearise(
        loss, data.survey, predictions(best.Ka, best.intercept), anchor.multiplier, anchor.separable
    )
    r = jnp.sqrt(best.norm2)
    pull, (rise,), slopes = 2 * data.lam * r, jnp.diff(Q(_near(r))), _slope(Q, _near(r))
    corner = _turn(Q, r, data.lam) > 0
    # A fit that presses on a rise in Q that no slope explains has met a jump, even if it stopped short of it.
    rounding = 8 * epsilon(r) * jnp.abs(Q(r))
    presses = (pull - jnp.max(slopes)) * r > 0.1 * pull * r + 100 * best.gap
    jump = (r > 0) & (~(rise <= 4e-3 * r * (jnp.max(slopes) + pull) + rounding) | presses & (Q(2 * r) > Q(r)))
    if isinstance(Q, Ball):
        # A loose fit can stop a little short of a radius that it presses on.
        pressing = pull * r > 1e-3 * (data.survey.start - best.loss)
        corner, jump = r >= jnp.where(pressing, 0.99, 0.999) * Q.radius, r < 0
    return rows, corner & (r > 0), jump, jnp.any(jnp.isinf(rows.jump))


@jit
def _push(
    model: Model, dots: list[Any], anchor: Anchor, rows: Linearised, corner: Array, broken: Array
) -> Fitted:
    data, best = anchor.data, anchor.optimum
    alpha, r, zero = best.alpha, jnp.sqrt(best.norm2), best.norm2 == 0
    share, kink = by_row(data.share, alpha), rows.jump > 0
    multiplier = anchor.multiplier
    if not isinstance(model.penalty, Ridge):
        # At f = 0 only the intercept moves. A very large λ gives its derivative, and the kinks balance it.
        stiffest = jnp.max(data.survey.slope / data.survey.span) * jnp.max(mean_diagonals(data))
        data = data._replace(lam=jnp.where(zero, stiffest / epsilon(r), data.lam))
        balance = -safe_divide(jnp.sum(share * ~kink * rows.slope, 0), jnp.sum(share * kink, 0))
        multiplier = jnp.where(zero, (data.intercept * balance)[None], multiplier)
    leaves = jax.tree.leaves(model)
    moving = [i for i, dot in enumerate(dots) if dot is not None]

    def terms(*values: Array) -> Any:
        space, loss, Q = with_leaves(model, moving, values)
        Ka = space.matvec(alpha, data.operator)
        return Ka, rows.terms(loss), _penalty_terms(Q, jnp.where(zero, 1, r), data.lam)

    _, changes = jax.jvp(terms, [leaves[i] for i in moving], [dots[i] for i in moving])
    Ka_dot, (loss_dot, pull_dot, away_dot), (cost_dot, slope_dot, radius_dot) = changes
    respond, lam = responder(data, anchor.factors, rows), data.lam
    direct = jnp.sum(alpha * Ka_dot)
    by_lam = jnp.where(kink, 0, alpha / lam)
    force, shift = jnp.where(kink, 0, pull_dot / (2 * lam)), Ka_dot + away_dot
    if isinstance(model.penalty, Ridge):
        lam_dot = slope_dot
        alpha_dot, b_dot = respond(force + by_lam * lam_dot, shift)
    else:
        # λ moves too: so that 2λr stays equal to Q′(r), or so that r stays at Q's corner.
        (alpha_dot, b_dot), (alpha_lam, b_lam) = respond(force, shift), respond(by_lam, jnp.zeros_like(alpha))
        r_dot, r_lam = (
            safe_divide(v, r)
            for v in (jnp.sum(best.Ka * alpha_dot) + direct / 2, jnp.sum(best.Ka * alpha_lam))
        )
        bend = _slope(model.penalty, jnp.where(zero, 1, r), 2) - 2 * lam
        lam_dot = jnp.where(corner, radius_dot - r_dot, slope_dot + bend * r_dot)
        lam_dot *= jnp.where(zero, 0, 1 / jnp.where(corner, r_lam, 2 * r - bend * r_lam))
        alpha_dot, b_dot = jnp.where(zero, 0, alpha_dot + alpha_lam * lam_dot), b_dot + b_lam * lam_dot
        tension = _slope(model.penalty, _near(r)[0]) - 2 * lam * r
        cost_dot = jnp.where(zero, 0, cost_dot[1] + jnp.where(corner, tension, 0) * radius_dot) + cost_dot[0]
    # By the envelope theorem, the objective needs none of the above.
    at_kinks = jnp.sum(share * (multiplier - rows.slope) * kink * away_dot)
    objective_dot = loss_dot + at_kinks - jnp.where(zero, 0, lam) * direct + cost_dot
    norm_dot = safe_divide(jnp.sum(best.Ka * alpha_dot) + direct / 2, r)
    sound = jnp.where(broken, jnp.nan, jnp.ones_like(r))
    return Fitted(*(sound * v for v in (alpha_dot, b_dot, lam_dot, norm_dot, objective_dot)))


def _penalty_terms(Q: Penalty, r: Array, lam: Array) -> tuple[Array, Array, Array]:
    """Q's value, its slope (for a ridge, λ) and the position of its corner, all up to constants."""
    if isinstance(Q, Ridge):
        return Q(r), Q.lam, 0 * r
    origin, below, above = Q(jnp.concatenate([0 * r[None], _near(r)]))
    if isinstance(Q, Ball):
        return jnp.zeros(2, r.dtype), 0 * r, Q.radius
    jump = _turn(jax.lax.stop_gradient(Q), r, lam)
    # Each side's tangent carries its piece of Q to r, where the two pieces cross.
    below, above = jnp.stack([below, above]) + _slope(Q, _near(r)) * (r - _near(r))
    return (
        jnp.stack([origin, jnp.where(jump > 0, below, Q(r)) - origin]),
        _slope(Q, r),
        safe_divide(below - above, jump),
    )
