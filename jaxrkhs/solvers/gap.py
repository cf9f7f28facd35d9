"""The duality gap of any convex loss, without its conjugate.

Take a line below each loss, ℓ_i(f) ≥ c_i + s_i f, and let a_i = −C_i s_i. Putting the lines in place of the
losses gives a quadratic whose minimum is known, and that minimum is a lower bound on the optimum:

    J(α, b) − J* ≤ Σ share_i (ℓ_i(z_i) − c_i − s_i z_i) + λ (α − a)ᵀ K (α − a),    z = Kα + b.

With an intercept the minimum is finite only if Σ a_i = 0.
"""

import jax.numpy as jnp
from jax import Array

from ..core.arithmetic import dot, norm, safe_divide, sums
from ..core.arrays import epsilon
from ..core.compiling import jit, jit_pass
from ..linalg.operators import Operator, Product
from ..objectives.prox import Cut, Line, intercept_line, search
from ..objectives.rowloss import Sides, evaluate
from .iterate import CAUTION, Iterate, prediction_error, unbounded, with_gap
from .problem import Data, Problem


def certify(problem: Problem, alpha: Array, intercept: Array, dual: Array | None = None) -> Iterate:
    """Bound the excess of (α, b). The bound always holds, and it is tight where dual ≈ −C ℓ′.

    By default `dual` is α. It differs where α weights centres.
    """
    loss, data = problem
    # Recomputed, because a running product drifts by more than tol in float32.
    product = _multiply(data.operator, alpha)
    z, slope, rho, line = _predict(data, product.Kv, intercept, alpha if dual is None else dual)
    _, cut = search(loss, z, slope, rho, data.survey.slope, line)
    slope, balanced, move = _balance(data, alpha, cut)
    at, cut = evaluate(loss, z, product.blur), cut._replace(slope=slope)
    return _bound(data, alpha, intercept, product, at, cut, balanced, _multiply(data.operator, move))


@jit
def _multiply(operator: Operator, v: Array) -> Product:
    return operator.multiply(v, sparse=True)


@jit_pass
def _predict(data: Data, Ka: Array, intercept: Array, dual: Array) -> tuple[Array, Array, Array, Line]:
    # With this rho the prox is a gradient step on the dual from α, short enough that it cannot do harm.
    natural = data.survey.slope / data.survey.span
    rho = safe_divide(1, data.C * data.operator.trace)
    rho = jnp.where(rho > 0, jnp.minimum(rho, natural), natural)
    if m := data.operator.extra:  # Weights on the centres say nothing of the slopes, so ask the loss itself.
        rho = jnp.where(jnp.any(dual[-m:] != 0) & jnp.all(dual[:-m] == 0), 1e6 * natural, rho)
    line = intercept_line(Ka, data.survey.slope / dot(data.share, rho), data.intercept)
    return Ka + intercept, data.slopes(dual), rho, line


@jit_pass
def _bound(
    data: Data,
    alpha: Array,
    intercept: Array,
    product: Product,
    at: Sides,
    cut: Cut,
    balanced: Array,
    difference: Product,
) -> Iterate:
    (Ka, _, error), (apart, _, apart_error) = product, difference
    blur = prediction_error(product, intercept)
    share, eps, z = data.share, epsilon(alpha), Ka + intercept
    slope, a = cut.slope, -data.C * cut.slope

    # How far each loss lies above its line. Slopes bound this without cancellation, even if the loss
    # carries a large constant; the values correct that bound wherever they can tell better.
    away = z - cut.point
    by_value = at.value - cut.value - slope * away
    by_slope = jnp.nan_to_num((jnp.where(away > 0, at.above, at.below) - slope) * away, nan=jnp.inf)
    doubt = 2 * eps * (jnp.abs(at.value) + jnp.abs(cut.value) + jnp.abs(slope * away))
    above = jnp.clip(by_slope, by_value - doubt, by_value + doubt) + jnp.abs(slope - cut.tangent) * cut.width

    # z is known only to within `blur`. The errors in the rows cancel to first order, except at kinks.
    turn = jnp.nan_to_num(jnp.abs(at.above - at.below), nan=0, posinf=0)
    slopes = jnp.stack([slope, data.slopes(alpha), jnp.fmin(jnp.abs(at.above), jnp.abs(at.below))])
    pull = share * jnp.max(jnp.nan_to_num(jnp.abs(slopes), posinf=0), 0) * blur
    excess, at_kinks, kinks, misfit = sums(
        share * jnp.maximum(above, 0),
        share * turn * blur / 4,
        share * jnp.isinf(cut.curvature),
        (alpha - a) * apart,
    )
    iterate = unbounded(data, alpha, intercept, product, at.value)
    spread = jnp.maximum(norm(pull), 2 * data.lam * error)
    gap = jnp.where(balanced, excess + data.lam * jnp.abs(misfit), jnp.inf)
    undefined = (cut.wall != 0) & cut.undefined & (-cut.wall * away < 0.05 * data.survey.span)
    undefined &= jnp.abs(slope - cut.tangent) > 1e-3 * data.survey.slope
    iterate = iterate._replace(kinked=kinks > 0, undefined=undefined)
    iterate = iterate._replace(slope=slope) if data.operator.extra else iterate
    both = at_kinks + jnp.hypot(spread, data.lam * apart_error)
    iterate = with_gap(data, iterate, gap, a, Ka - apart, at_kinks + spread, both)
    # The kinks' term is twice its mean, which is ample unless they are few.
    cautious = at_kinks / 2 + jnp.hypot(CAUTION * norm(pull), norm(share * turn * blur))
    return iterate._replace(margin=jnp.maximum(cautious - (at_kinks + spread), 0))


@jit_pass
def _balance(data: Data, alpha: Array, cut: Cut) -> tuple[Array, Array, Array]:
    """Spread what is left of Σ a_i over the slopes that each cut allows. Also whether it went; and α − a."""
    surplus, size = sums(data.share * cut.slope * data.intercept, data.share * jnp.abs(cut.slope))
    room = jnp.where(surplus > 0, cut.slope - cut.low, cut.high - cut.slope)
    room = jnp.minimum(room, jnp.abs(cut.slope) + size)
    slope = cut.slope - room * jnp.clip(safe_divide(surplus, dot(data.share, room)), -1, 1)
    balanced = jnp.abs(jnp.sum(data.share * slope)) <= 8 * epsilon(size) * size
    return slope, balanced | ~data.intercept, alpha + data.C * slope
