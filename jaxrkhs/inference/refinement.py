"""One exact Newton step from the optimum of a fit on centres.

A derivative in the centres divides the residual of the optimality condition by the part of each centre that
is its own. The solver stops far too soon for that, since the objective no longer shows what is left.
"""

from functools import partial

import equinox as eqx
import jax.numpy as jnp

from ..core import Scalar, dot, jit, safe_divide, safe_sqrt, select
from ..linalg.blocks import keep_rows
from ..objectives.penalties import Penalty, Ridge
from ..objectives.term import DataTerm, row_values
from ..operators.nystrom import CentreSpan
from ..operators.span import by_kernel
from ..problem import Iterate, Point
from ..problem.iterate import evaluate
from ..solvers.loop import Outcome
from ..solvers.stopping import SMALL_MOVE, TOL
from .linearised import linearise
from .optimum import Optimum
from .response import Parts, live_basis, responder


def refined(outcome: Outcome, optimum: Optimum, loss: DataTerm, Q: Penalty) -> tuple[Outcome, Optimum]:
    """The user's fit moves too, since the derivatives of its predictions read its weights."""
    shown, best = _refine(optimum, loss, outcome.required, outcome.best, same_norm=not isinstance(Q, Ridge))
    return outcome._replace(best=shown), eqx.tree_at(lambda own: own.best, optimum, best)


@jit
def _refine(
    optimum: Optimum, loss: DataTerm, required: Scalar, shown: Iterate, *, same_norm: bool
) -> tuple[Iterate, Iterate]:
    """The user's iterate and the optimum's. Neither moves if that would take the gap beyond `required`."""
    ridge, (alpha, beta) = optimum.problem, _newton_step(optimum, loss)
    Ka = evaluate(ridge, weights := keep_rows(ridge.span.is_centre, alpha), sparse=False).Kv
    norm2 = jnp.sum(weights * Ka)
    if same_norm:  # So that Q need not be read, and may have a jump here.
        factor = safe_sqrt(safe_divide(shown.norm2, norm2))
        alpha, weights, Ka, norm2 = factor * alpha, factor * weights, factor * Ka, shown.norm2
    old, new = ridge.predictions(shown.Ka, shown.beta), ridge.predictions(Ka, beta)
    changes = row_values(loss, new) - row_values(loss, old)
    slight = jnp.max(jnp.abs(new - old)) <= SMALL_MOVE * jnp.max(jnp.abs(old))
    rise = dot(ridge.share, jnp.where(slight, jnp.nan_to_num(changes, posinf=0, neginf=0), changes))
    price = rise + (0 if same_norm else ridge.lam * (norm2 - shown.norm2))
    room = jnp.nan_to_num(required - shown.gap - shown.margin, nan=TOL * jnp.abs(shown.objective))
    point = {"beta": beta, "Ka": Ka, "norm2": norm2}
    values = {"loss": shown.loss + rise, "objective": shown.objective + price}
    moved = shown._replace(alpha=weights, gap=shown.gap + jnp.maximum(price, 0), **point, **values)
    both = moved, optimum.best._replace(alpha=alpha, **point)
    return select(price <= jnp.maximum(room, 0) / 2, both, (shown, optimum.best))


def _newton_step(optimum: Optimum, loss: DataTerm) -> Point:
    ridge, best = optimum.problem, optimum.best
    z = ridge.predictions(best.Ka, best.beta)
    rows = linearise(loss, ridge.survey, z, optimum.multiplier, optimum.separable)
    basis = live_basis(ridge.basis, ridge)
    K = partial(by_kernel, CentreSpan.saddle, ridge.spans)
    D = lambda v: rows.bend(loss, jnp.zeros_like(z), v) / (2 * ridge.lam)
    respond = responder(ridge, optimum, rows, Parts(K, basis, D))
    residual = keep_rows(ridge.span.is_centre, K(best.alpha))
    delta, b = respond(jnp.zeros_like(z), residual, -basis.transpose(best.alpha))
    return best.alpha + delta, best.beta + b
