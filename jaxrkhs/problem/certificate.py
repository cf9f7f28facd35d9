"""The duality gap of any convex loss, without its conjugate. docs/method.md derives it.

Take a line below each loss, ℓ_i(f) ≥ c_i + s_i f, and let a_i = −C_i s_i. Putting the lines in place of the
losses gives a quadratic whose minimum is known, and that minimum is a lower bound on the optimum:

    J(α, β) − J* ≤ Σ share_i (ℓ_i(z_i) − c_i − s_i z_i) + λ (α − a)ᵀ K (α − a),    z = Kα + Bβ.

The minimum is finite only if Bᵀa = 0.
"""

import jax.numpy as jnp
from jax import Array

from ..core import dot, jit_pass, select
from ..operators.span import Evaluation
from .iterate import CAUTION, Iterate, evaluate, without_gap
from .minorants import Minorant, minorant
from .ridge import Point, RidgeProblem


def certify(problem: RidgeProblem, alpha: Array, beta: Array, dual: Array | None = None) -> Iterate:
    """(α, β) as an iterate, with a bound on its excess over the optimum.

    The bound always holds, and it is tight where dual ≈ −C ℓ′. By default `dual` is α, which will do unless
    α weights centres.
    """
    bare, sparse = problem.bare, alpha.ndim == 1
    # Recomputed, because a running product drifts by more than tol in float32.
    product = evaluate(bare, alpha, sparse=sparse)
    below = minorant(problem.loss, bare, (alpha, beta), product, alpha if dual is None else dual)
    return _bound(bare, (alpha, beta), product, below, evaluate(bare, below.misfit, sparse=sparse))


@jit_pass
def _bound(
    problem: RidgeProblem, point: Point, product: Evaluation, below: Minorant, apart: Evaluation
) -> Iterate:
    """`apart` is K(α − a)."""
    iterate, lam = without_gap(problem, point, product, below.values), problem.lam
    a = problem.dual(below.slope)
    gap = below.excess + lam * jnp.abs(jnp.sum(below.misfit * apart.Kv))
    dual2 = jnp.maximum(dot(a.ravel(), (product.Kv - apart.Kv).ravel()), 0)
    dual2_error = jnp.maximum(iterate.norm2_error, problem.norm2_error(a, dual2))

    # Rounding in K moves the objective by `own`, and the objective and the lower bound together by `both`.
    smooth = jnp.maximum(below.noise, 2 * lam * product.norm2_error)
    at_kinks = below.kinks.noise if below.kinks else 0
    own, both = at_kinks + smooth, at_kinks + jnp.hypot(smooth, lam * apart.norm2_error)

    # The mean of inf ℓ_i is a lower bound too, with a = 0. The tighter of the two counts.
    by_floor = jnp.maximum(iterate.objective - problem.survey.floor, 0) + iterate.rounding
    by_lines, zero = gap + both <= by_floor + own, jnp.zeros_like(gap)
    gap, noise = select(by_lines, (gap, both), (by_floor, own))
    dual2, dual2_error = select(by_lines, (dual2, dual2_error), (zero, zero))
    gap = jnp.nan_to_num(noise + gap, nan=jnp.inf, posinf=jnp.inf)
    iterate = iterate._replace(gap=gap, noise=noise, dual2=dual2, dual2_error=dual2_error)
    if not (kinks := below.kinks):
        return iterate._replace(margin=(CAUTION - 1) * noise)
    margin, slope = jnp.maximum(kinks.cautious - own, 0), iterate.slope if problem.span.exact else below.slope
    return iterate._replace(margin=margin, kinked=kinks.present, undefined=kinks.undefined, slope=slope)
