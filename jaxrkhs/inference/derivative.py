"""Derivatives of a fit, from its optimality condition.

A row away from kinks has α_i + C_i ℓ_i′(z_i) = 0, and a row at a kink has z_i on it. Differentiating those
gives one linear system, with the matrix of a Newton step. No step of the solver is stored or retraced.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from ..core import (
    PyTree,
    T,
    by_row,
    fetch,
    frozen,
    jit,
    jit_briefly,
    poisoned,
    safe_divide,
    surely,
    with_leaves,
)
from ..linalg.blocks import keep_rows
from ..objectives.penalties import Ball, Penalty, Ridge
from ..objectives.term import DataTerm
from ..objectives.terms import Bounds
from ..problem import Point, Problem, RidgeProblem
from .corners import find_corner, penalty_slope, penalty_terms, tension
from .linearised import Linearised, linearise
from .optimum import Fitted, Optimum
from .response import Parts, live_basis, mean_diagonals, responder


@jax.custom_jvp
def attach(problem: Problem, optimum: Optimum, fitted: Fitted) -> Fitted:
    """`fitted`, as a function of the problem's variables that can be differentiated."""
    return fitted


@partial(attach.defjvp, symbolic_zeros=True)
def _attach_jvp(primals: PyTree, tangents: PyTree) -> tuple[Fitted, Fitted]:
    problem, optimum, fitted = primals
    is_moving = lambda dot: not isinstance(dot, SymbolicZero)
    dots = {i: dot for i, dot in enumerate(jax.tree.leaves(tangents[0])) if is_moving(dot)}
    rows, corner, at_jump, at_wall = examine(*frozen((problem.loss, problem.penalty)), optimum)
    if surely(at_jump):
        raise ValueError(
            f"The fit's norm, {float(fitted.norm):.6g}, lies at a jump of penalty, and autodiff cannot see "
            "how a jump moves. For a constraint, use rk.penalties.Ball(radius); otherwise smooth the jump."
        )
    # Neither the weights nor the constraints can move the end of the loss's domain.
    data = [
        eqx.tree_at(lambda own: own.share, term, None)
        for term in tangents[0].loss.terms
        if not isinstance(term, Bounds)
    ]
    if surely(at_wall := any(map(is_moving, jax.tree.leaves(data))) and at_wall):
        raise ValueError(
            "Some predictions lie where loss becomes infinite, and autodiff cannot see how that point moves "
            "with y or the loss's parameters. Replace jnp.inf by a steep slope, or use constraints=."
        )
    # A second derivative differentiates this rule, in which the fit must then move too.
    fitted = attach(problem, optimum, fitted)
    _, (smooth, bent) = fetch((rows.smooth, corner))
    moved = _if_smooth(_change(fitted), smooth & (~bent | isinstance(problem.penalty, Ball)))
    return fitted, _tangent(problem, dots, optimum, moved, rows, corner, at_jump | at_wall)


@jax.custom_jvp
def _change(tree: T) -> T:
    """Zeros with the tree's derivatives. A first derivative then has no need of its values."""
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), tree)


_change.defjvp(lambda primals, tangents: (_change(*primals), tangents[0]))


@jax.custom_jvp
def _if_smooth(tree: T, smooth: Array) -> T:
    return tree


@_if_smooth.defjvp
def _refuse(primals: PyTree, tangents: PyTree) -> Any:
    if surely(~primals[1]):
        raise NotImplementedError(
            "This fit lies at a kink of its loss or its penalty, and has first derivatives only. For a "
            "Hessian, use a smooth loss such as Huber's, or take finite differences of them."
        )
    return _if_smooth(*primals), jax.tree.map(lambda dot: poisoned(dot, ~primals[1]), tangents[0])


@jit_briefly
def examine(loss: DataTerm, Q: Penalty, optimum: Optimum) -> tuple[Linearised, Array, Array, Array]:
    """The losses round the fit; whether Q has a corner there; a jump; and whether a row is at a wall."""
    problem, best = optimum.problem, optimum.best
    z = problem.predictions(best.Ka, best.beta)
    rows = linearise(loss, problem.survey, z, optimum.multiplier, optimum.separable)
    return rows, *find_corner(Q, problem, best), jnp.any(jnp.isinf(rows.jump))


@jit
def _tangent(problem: Problem, dots: dict[int, Array], optimum: Optimum, moved: Fitted, *rest: Any) -> Fitted:
    """`dots` has the tangents of the problem's moving leaves, by position. x_dot is the change in x.

    `moved` is 0, and carries the derivatives of the fit itself.
    """
    (rows, corner, broken), best, Q = rest, optimum.best, problem.penalty
    ridge, multiplier, kink, zero = optimum.problem, optimum.multiplier, rows.jump > 0, optimum.is_zero
    if not isinstance(Q, Ridge):
        ridge, multiplier = _at_zero(optimum, rows)
    alpha, beta, r = best.alpha + moved.alpha, best.beta + moved.beta, jnp.sqrt(best.norm2) + moved.norm
    lam, radius = ridge.lam + moved.lam, jnp.where(zero, 1, r)
    live = lambda own: live_basis(own.basis, ridge)

    def changes(fn: Callable[[Problem], PyTree]) -> PyTree:
        moving = [jax.tree.leaves(problem)[i] for i in dots]
        return jax.jvp(
            lambda *values: fn(with_leaves(problem, list(dots), values)), moving, list(dots.values())
        )

    # 1. How K, B, the losses and Q change while α and β stay fixed.
    def model(own: Problem) -> tuple[Array, ...]:
        return *own.design.products(alpha, ridge.spans), live(own)(beta), live(own).transpose(alpha)

    (Ka, Kw, level, _), (Ka_dot, Kw_dot, level_dot, balance_dot) = changes(model)
    weighted = ridge.span.is_centre | ridge.span.exact  # The rows whose α makes up f.
    Kw, dz = keep_rows(weighted, best.Ka) + _change(Kw), _change(Ka + level)
    terms = lambda own: (rows.terms(own.loss, dz), penalty_terms(own.penalty, radius, lam))
    (loss_dot, pull_dot, away_dot), Q_dot = changes(terms)[1]
    norm2_dot = jnp.sum(alpha * Kw_dot)
    norm_change = lambda alpha_dot, own: safe_divide(jnp.sum(Kw * alpha_dot) + own / 2, r)

    # 2. How α and β respond to that.
    K = lambda v: problem.design.products(v, ridge.spans)[0]
    D = lambda v: rows.bend(problem.loss, dz, v) / (2 * lam)
    parts = Parts(K, live(problem), D)
    respond = responder(ridge, optimum, rows, parts)
    force, shift = jnp.where(kink, 0, pull_dot / (2 * lam)), Ka_dot + level_dot + away_dot

    def response(force: Array, shift: Array, balance: Array, rate: Array) -> Point:
        """As log λ changes at this rate too."""
        if ridge.span.exact:
            return respond(force + jnp.where(kink, 0, alpha) * rate, shift, balance)
        # The points' α shrinks with 1 / λ. Its terms would cancel in a sum that the centres have already.
        delta, b = respond(force, shift - Kw * rate, balance)
        return delta - keep_rows(~weighted, alpha) * rate, b

    if isinstance(Q, Ridge):
        lam_dot, cost_dot = Q_dot.slope, Q_dot.cost
        alpha_dot, beta_dot = response(force, shift, -balance_dot, lam_dot / lam)
    else:
        # λ moves too: so that 2λr stays equal to Q′(r), or so that r stays at Q's corner.
        alpha_dot, beta_dot = respond(force, shift, -balance_dot)
        still = jnp.zeros_like(alpha)
        alpha_by_lam, beta_by_lam = response(still, still, jnp.zeros_like(beta), 1 / lam)
        r_dot, r_by_lam = norm_change(alpha_dot, norm2_dot), norm_change(alpha_by_lam, 0)
        bend = penalty_slope(Q, radius, 2) - 2 * lam
        lam_dot = jnp.where(corner, Q_dot.radius - r_dot, Q_dot.slope + bend * r_dot)
        lam_dot *= jnp.where(zero, 0, 1 / jnp.where(corner, r_by_lam, 2 * r - bend * r_by_lam))
        alpha_dot = jnp.where(zero, 0, alpha_dot + alpha_by_lam * lam_dot)
        beta_dot += beta_by_lam * lam_dot
        cost_dot = Q_dot.cost + jnp.where(corner, tension(Q, r, lam), 0) * Q_dot.radius
        cost_dot = Q_dot.origin + jnp.where(zero, 0, cost_dot)

    # 3. By the envelope theorem, the objective needs no response.
    share = by_row(ridge.share, kink)
    pull = share * multiplier - _change(2 * lam * alpha)
    by_rows = jnp.sum(pull * level_dot + (pull - share * rows.slope) * kink * away_dot)
    objective_dot = loss_dot + by_rows - jnp.where(zero, 0, lam) * jnp.sum(alpha * Ka_dot) + cost_dot
    found = alpha_dot, beta_dot, lam_dot, norm_change(alpha_dot, norm2_dot), objective_dot
    return Fitted(*(poisoned(change, broken) for change in found))


def _at_zero(optimum: Optimum, rows: Linearised) -> tuple[RidgeProblem, Array]:
    """The ridge problem and the multipliers, for a penalty that can hold f at 0.

    Only β moves then. A very large λ gives its derivative, and the rows at kinks balance it.
    """
    ridge, zero, kink = optimum.problem, optimum.is_zero, rows.jump > 0
    stiffest = jnp.max(ridge.survey.curvature) * jnp.max(mean_diagonals(ridge))

    def balanced(kink: Array, slope: Array) -> Array:
        found = -ridge.basis(ridge.basis.solve(ridge.share * kink, ridge.share * ~kink * slope))
        return jnp.where(kink, found, slope)

    slopes = (balanced if kink.ndim == 1 else jax.vmap(balanced, 1, 1))(kink, rows.slope)
    lam = jnp.where(zero, stiffest / ridge.span.epsilon, ridge.lam)
    return ridge._replace(lam=lam), jnp.where(zero, slopes, optimum.multiplier)
