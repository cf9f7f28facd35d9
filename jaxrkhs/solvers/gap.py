"""The duality gap of any convex loss, without its conjugate.

Take a line below each loss, ℓ_i(f) ≥ c_i + s_i f, and let a_i = −C_i s_i. Putting the lines in place of the
losses gives a quadratic whose minimum is known, and that minimum is a lower bound on the optimum:

    J(α, b) − J* ≤ Σ share_i (ℓ_i(z_i) − c_i − s_i z_i) + λ (α − a)ᵀ K (α − a),    z = Kα + b.

With an intercept the minimum is finite only if Σ a_i = 0.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core.arrays import dot, epsilon, safe_divide
from ..objectives.prox import Cut, Line, intercept_line, search
from ..objectives.rowloss import Sides, evaluate
from .problem import Data, Problem


class Iterate(NamedTuple):
    """A candidate solution and what is known of it."""

    alpha: Array
    intercept: Array
    Ka: Array
    objective: Array
    gap: Array
    noise: Array  # The part of the gap that allows for rounding in K.
    rounding: Array  # The rounding in the objective itself.
    kinked: Array  # Whether some row is at a kink.
    undefined: Array  # The rows that press on a point beyond which the loss is NaN.


def certify(problem: Problem, alpha: Array, intercept: Array) -> Iterate:
    """Bound the excess of (α, b). The bound always holds, and it is tight where α ≈ −C ℓ′."""
    loss, data = problem
    Ka, z, slope, rho, line = _predict(data, alpha, intercept)
    _, cut = search(loss, z, slope, rho, data.survey.slope, line)
    return _bound(data, alpha, intercept, Ka, evaluate(loss, z), cut)


@jax.jit
def _predict(data: Data, alpha: Array, intercept: Array) -> tuple[Array, Array, Array, Array, Line]:
    # Recomputed, because a running product drifts by more than tol in float32.
    Ka = data.operator.matvec(alpha)
    # With this rho the prox is a gradient step on the dual from α, short enough that it cannot do harm.
    natural = data.survey.slope / data.survey.span
    rho = safe_divide(1, data.C * jnp.sum(data.operator.diagonal))
    rho = jnp.where(rho > 0, jnp.minimum(rho, natural), natural)
    reach = data.survey.slope / jnp.sum(data.share * rho)
    return Ka, Ka + intercept, data.slopes(alpha), rho, intercept_line(Ka, reach, data.intercept)


@jax.jit
def _bound(data: Data, alpha: Array, intercept: Array, Ka: Array, at: Sides, cut: Cut) -> Iterate:
    share, eps, z = data.share, epsilon(alpha), Ka + intercept
    slope, balanced = _balance(data, cut)
    a = -data.C * slope

    # How far each loss lies above its line. Slopes bound this without cancellation, even if the loss
    # carries a large constant; the values correct that bound wherever they can tell better.
    away = z - cut.point
    by_value = at.value - cut.value - slope * away
    by_slope = jnp.nan_to_num((jnp.where(away > 0, at.above, at.below) - slope) * away, nan=jnp.inf)
    doubt = 2 * eps * (jnp.abs(at.value) + jnp.abs(cut.value) + jnp.abs(slope * away))
    above = jnp.clip(by_slope, by_value - doubt, by_value + doubt) + jnp.abs(slope - cut.tangent) * cut.width
    gap = jnp.sum(share * jnp.maximum(above, 0))
    gap += data.lam * jnp.abs(dot(alpha - a, data.operator.matvec(alpha - a)))

    penalty = data.lam * jnp.maximum(dot(alpha, Ka), 0)
    objective = jnp.sum(share * at.value) + penalty
    objective = jnp.where(jnp.isnan(objective), jnp.inf, objective)
    rounding = 2 * eps * (jnp.sum(share * jnp.abs(at.value)) + penalty)
    noise = rounding_noise(data, alpha)
    gap = jnp.where(balanced & ~jnp.isnan(gap), gap + rounding_noise(data, a) / 2 + noise / 2, jnp.inf)
    gap = jnp.fmin(gap, jnp.maximum(objective - data.survey.floor, 0) + rounding + noise)
    undefined = (cut.wall != 0) & cut.undefined & (jnp.abs(slope - cut.tangent) > 1e-3 * data.survey.slope)
    kinked = jnp.any(jnp.isinf(cut.curvature) & (share > 0))
    return Iterate(alpha, intercept, Ka, objective, gap, noise, rounding, kinked, undefined)


def rounding_noise(data: Data, alpha: Array) -> Array:
    """The size of λ αᵀEα, where E is the rounding in K's entries and in its products."""
    return jnp.sum((jnp.sqrt(2 * epsilon(alpha) * data.lam * data.operator.diagonal) * alpha) ** 2)


def _balance(data: Data, cut: Cut) -> tuple[Array, Array]:
    """Spread what is left of Σ a_i over the range of slopes that each cut allows."""
    surplus = jnp.where(data.intercept, jnp.sum(data.share * cut.slope), 0)
    size = jnp.sum(data.share * jnp.abs(cut.slope))
    room = jnp.where(surplus > 0, cut.slope - cut.low, cut.high - cut.slope)
    room = jnp.minimum(room, jnp.abs(cut.slope) + size)
    slope = cut.slope - room * jnp.clip(safe_divide(surplus, jnp.sum(data.share * room)), -1, 1)
    balanced = jnp.abs(jnp.sum(data.share * slope)) <= 8 * epsilon(size) * size
    return slope, balanced | ~data.intercept


@jax.jit
def tighten(iterate: Iterate, other: Iterate) -> Iterate:
    """`iterate`, with the gap that the lower bound of `other` gives it, if that is smaller."""
    slack = jnp.maximum(iterate.rounding, other.rounding) + jnp.maximum(iterate.noise - other.noise, 0)
    borrowed = (iterate.objective - other.objective) + other.gap + slack
    return iterate._replace(gap=jnp.fmin(iterate.gap, jnp.maximum(borrowed, iterate.noise)))


@jax.jit
def better(old: Iterate, new: Iterate) -> Iterate:
    """The iterate with the smaller gap, once each has had the benefit of the other's lower bound."""
    old, new = tighten(old, new), tighten(new, old)
    wins = jnp.where(new.gap == old.gap, new.objective < old.objective, new.gap < old.gap)
    return jax.tree.map(lambda a, b: jnp.where(wins, a, b), new, old)
