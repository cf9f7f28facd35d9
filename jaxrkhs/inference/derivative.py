"""Derivatives of a fit, from its optimality condition.

A row away from kinks has α_i + C_i ℓ_i′(z_i) = 0, and a row at a kink has z_i on it. Differentiating those
gives one linear system, with the matrix of a Newton step. No step of the solver is stored or retraced.
"""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from ..core import PyTree, by_row, epsilon, jit, jit_briefly, poisoned, safe_divide, surely, with_leaves
from ..objectives.penalties import Penalty, Ridge
from ..objectives.term import DataTerm
from ..problem import Problem, RidgeProblem
from .corners import find_corner, penalty_slope, penalty_terms, tension
from .linearised import Linearised, linearise
from .optimum import Fitted, Optimum
from .response import mean_diagonals, responder


@jax.custom_jvp
def attach(problem: Problem, optimum: Optimum, fitted: Fitted) -> Fitted:
    """`fitted`, as a function of the problem's variables that can be differentiated once."""
    return fitted


@partial(attach.defjvp, symbolic_zeros=True)
def _attach_jvp(primals: PyTree, tangents: PyTree) -> tuple[Fitted, Fitted]:
    problem, optimum, fitted = primals
    is_moving = lambda dot: not isinstance(dot, SymbolicZero)
    dots = {i: dot for i, dot in enumerate(jax.tree.leaves(tangents[0])) if is_moving(dot)}
    problem = with_leaves(problem, list(dots), [_once(jax.tree.leaves(problem)[i]) for i in dots])
    rows, corner, at_jump, at_wall = examine(problem.loss, problem.penalty, optimum)
    if surely(at_jump):
        raise ValueError(
            f"The fit's norm, {float(fitted.norm):.6g}, lies at a jump of penalty, and autodiff cannot see "
            "how a jump moves. For a constraint, use rk.penalties.Ball(radius); otherwise smooth the jump."
        )
    # The weights alone cannot move the end of the loss's domain.
    data = jax.tree.leaves(eqx.tree_at(lambda loss: loss.share, tangents[0].loss, None))
    if surely(at_wall := any(map(is_moving, data)) and at_wall):
        raise ValueError(
            "Some predictions lie where loss becomes infinite, and autodiff cannot see how that point moves "
            "with y or the loss's parameters. Replace jnp.inf by a steep slope."
        )
    return fitted, _tangent(problem, dots, optimum, rows, corner, at_jump | at_wall)


@jax.custom_jvp
def _once(x: Array) -> Array:
    return x


@_once.defjvp
def _refuse(primals: PyTree, tangents: PyTree) -> Any:
    raise NotImplementedError(
        "fit has first derivatives only. For a Hessian, take finite differences of them."
    )


@jit_briefly
def examine(loss: DataTerm, Q: Penalty, optimum: Optimum) -> tuple[Linearised, Array, Array, Array]:
    """The losses round the fit; whether Q has a corner there; a jump; and whether a row is at a wall."""
    problem, best = optimum.problem, optimum.best
    z = problem.predictions(best.Ka, best.beta)
    rows = linearise(loss, problem.survey, z, optimum.multiplier, optimum.separable)
    return rows, *find_corner(Q, problem, best), jnp.any(jnp.isinf(rows.jump))


@jit
def _tangent(
    problem: Problem, dots: dict[int, Array], optimum: Optimum, rows: Linearised, corner: Array, broken: Array
) -> Fitted:
    """`dots` has the tangents of the problem's moving leaves, by position. x_dot is the change in x."""
    best, Q, kink = optimum.best, problem.penalty, rows.jump > 0
    r, zero = jnp.sqrt(best.norm2), best.norm2 == 0
    ridge, multiplier = optimum.problem, optimum.multiplier
    if not isinstance(Q, Ridge):
        ridge, multiplier = _at_zero(optimum, rows)
    lam, radius = ridge.lam, jnp.where(zero, 1, r)

    # 1. How K, the losses and Q change while α stays fixed.
    def terms(*values: Array) -> PyTree:
        moved = with_leaves(problem, list(dots), values)
        Ka = moved.design.matvec(best.alpha, ridge.spans)
        return Ka, rows.terms(moved.loss), penalty_terms(moved.penalty, radius, lam)

    moving = [jax.tree.leaves(problem)[i] for i in dots]
    Ka_dot, (loss_dot, pull_dot, away_dot), Q_dot = jax.jvp(terms, moving, list(dots.values()))[1]
    norm2_dot = jnp.sum(best.alpha * Ka_dot)
    norm_change = lambda alpha_dot, own: safe_divide(jnp.sum(best.Ka * alpha_dot) + own / 2, r)

    # 2. How α and β respond to that.
    respond, by_lam = responder(ridge, optimum.factors, rows), jnp.where(kink, 0, best.alpha / lam)
    force, shift = jnp.where(kink, 0, pull_dot / (2 * lam)), Ka_dot + away_dot
    if isinstance(Q, Ridge):
        lam_dot, cost_dot = Q_dot.slope, Q_dot.cost
        alpha_dot, beta_dot = respond(force + by_lam * lam_dot, shift)
    else:
        # λ moves too: so that 2λr stays equal to Q′(r), or so that r stays at Q's corner.
        alpha_dot, beta_dot = respond(force, shift)
        alpha_by_lam, beta_by_lam = respond(by_lam, jnp.zeros_like(shift))
        r_dot, r_by_lam = norm_change(alpha_dot, norm2_dot), norm_change(alpha_by_lam, 0)
        bend = penalty_slope(Q, radius, 2) - 2 * lam
        lam_dot = jnp.where(corner, Q_dot.radius - r_dot, Q_dot.slope + bend * r_dot)
        lam_dot *= jnp.where(zero, 0, 1 / jnp.where(corner, r_by_lam, 2 * r - bend * r_by_lam))
        alpha_dot = jnp.where(zero, 0, alpha_dot + alpha_by_lam * lam_dot)
        beta_dot += beta_by_lam * lam_dot
        cost_dot = Q_dot.cost + jnp.where(corner, tension(Q, r, lam), 0) * Q_dot.radius
        cost_dot = Q_dot.origin + jnp.where(zero, 0, cost_dot)

    # 3. By the envelope theorem, the objective needs no response.
    at_kinks = jnp.sum(by_row(ridge.share, kink) * (multiplier - rows.slope) * kink * away_dot)
    objective_dot = loss_dot + at_kinks - jnp.where(zero, 0, lam) * norm2_dot + cost_dot
    changes = alpha_dot, beta_dot, lam_dot, norm_change(alpha_dot, norm2_dot), objective_dot
    return Fitted(*(poisoned(change, broken) for change in changes))


def _at_zero(optimum: Optimum, rows: Linearised) -> tuple[RidgeProblem, Array]:
    """The ridge problem and the multipliers, for a penalty that can hold f at 0.

    Only the intercept moves then. A very large λ gives its derivative, and the rows at kinks balance it.
    """
    ridge, zero, kink = optimum.problem, optimum.best.norm2 == 0, rows.jump > 0
    share = by_row(ridge.share, kink)
    stiffest = jnp.max(ridge.survey.curvature) * jnp.max(mean_diagonals(ridge))
    balance = -safe_divide(jnp.sum(share * ~kink * rows.slope, 0), jnp.sum(share * kink, 0))
    multiplier = jnp.where(zero, (ridge.basis.intercept * balance)[None], optimum.multiplier)
    return ridge._replace(lam=jnp.where(zero, stiffest / epsilon(share), ridge.lam)), multiplier
