"""The duality gap of any convex loss, without its conjugate. docs/method.md derives it.

Take a line below each loss, ℓ_i(f) ≥ c_i + s_i f, and let a_i = −C_i s_i. Putting the lines in place of the
losses gives a quadratic whose minimum is known, and that minimum is a lower bound on the optimum:

    J(α, β) − J* ≤ Σ share_i (ℓ_i(z_i) − c_i − s_i z_i) + λ (α − a)ᵀ K (α − a),    z = Kα + Bβ.

The minimum is finite only if Bᵀa = 0.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import dot, is_eager, jit, jit_pass, safe_sqrt, select, surely, to_device
from ..operators.nystrom import CentreSpan
from ..operators.span import Evaluation
from .iterate import Iterate, evaluate, without_gap
from .minorant import Minorant, minorant
from .ridge import Point, RidgeProblem

_COSTLY = 2**23  # With more entries in K than this, a product is worth sparing.
_SYSTEMATIC = 16  # Roundings of Kα that may have one sign in all the rows, as in copies of a row.
_NEGLIGIBLE = 0.01  # A term that is surely below this share of the gap need not be computed.


class _Form(NamedTuple):
    """vᵀKv, or a bound on it."""

    value: Array
    error: Array


def certify(
    problem: RidgeProblem, alpha: Array, beta: Array, dual: Array | None = None, sparse: bool = True
) -> Iterate:
    """(α, β) as an iterate, with a bound on its excess over the optimum.

    The bound always holds, and it is tight where dual ≈ −C ℓ′. By default `dual` is α, which will do unless
    α weights centres. `sparse` lets the products skip zeros, which does not pay under vmap.
    """
    bare, sparse = problem.bare, sparse and alpha.ndim == 1
    # Recomputed, because a running product drifts by more than tol in float32.
    product = evaluate(bare, alpha, sparse=sparse)
    below = minorant(problem, (alpha, beta), product, alpha if dual is None else dual)
    if _is_costly(problem):
        if isinstance(span := problem.span, CentreSpan):
            return _bound(bare, (alpha, beta), product, below, _on_centres(span, below.misfit))
        apart2, negligible = _at_most(bare, below, to_device(np.zeros(len(alpha))), to_device(0))
        if surely(negligible):
            return _bound(bare, (alpha, beta), product, below, apart2)
    return _bound(bare, (alpha, beta), product, below, evaluate(bare, below.misfit, sparse=sparse))


def certify_known(problem: RidgeProblem, point: Point, product: Evaluation, v: Array, far: Array) -> Iterate:
    """`certify` with dual = α − v and no product, on an exact span. It takes Kα, and a bound on vᵀKv."""
    bare, dual = problem.bare, to_device(np.asarray(point[0]) - np.asarray(v))
    below = minorant(problem, point, product, dual)
    return _bound(bare, point, product, below, _at_most(bare, below, v, far)[0])


def certify_zero(problem: RidgeProblem) -> Iterate:
    """f = 0 as an iterate. Where products are costly, it takes none."""
    return certify_by_floor(problem, problem.zero) if _is_costly(problem) else certify(problem, *problem.zero)


def certify_by_floor(problem: RidgeProblem, point: Point) -> Iterate:
    """A concrete start as an iterate whose only lower bound is the floor, which spares a product."""
    bare, alpha, zero = problem.bare, point[0], to_device(0)
    product = (
        evaluate(bare, alpha, sparse=True) if np.asarray(alpha).any() else Evaluation(alpha, alpha, zero)
    )
    below = minorant(problem, point, product, alpha)
    return _bound(bare, point, product, below._replace(excess=to_device(np.inf)), _Form(zero, zero))


def _is_costly(problem: RidgeProblem) -> bool:
    return problem.span.entries > _COSTLY and len(problem.loss.shape) == 1 and is_eager(problem)


@jit_pass
def _at_most(problem: RidgeProblem, below: Minorant, v: Array, far: Array) -> tuple[_Form, Array]:
    """A bound on (α − a)ᵀK(α − a) by the triangle inequality, and whether the gap would barely feel it."""
    rest = dot(jnp.abs(below.misfit - v), safe_sqrt(problem.span.diagonal))
    bound = (jnp.sqrt(far) + rest) ** 2
    return _Form(bound, jnp.zeros_like(bound)), problem.lam * bound <= _NEGLIGIBLE * below.excess


@jit
def _on_centres(span: CentreSpan, v: Array) -> _Form:
    return _Form(*span.norm2(v))


@jit_pass
def _bound(
    problem: RidgeProblem, point: Point, product: Evaluation, below: Minorant, apart: Evaluation | _Form
) -> Iterate:
    """`apart` is K(α − a), or only its inner product with α − a."""
    iterate, lam = without_gap(problem, point, product, below.values), problem.lam
    a = problem.dual(below.slope)
    if isinstance(apart, Evaluation):
        apart2, apart2_error = jnp.abs(jnp.sum(below.misfit * apart.Kv)), apart.norm2_error
        dual2 = dot(a.ravel(), (product.Kv - apart.Kv).ravel())
    else:
        (apart2, apart2_error), dual2 = apart, dot(a - below.misfit, product.Kv) + apart.value
    gap, dual2 = below.excess + lam * apart2, jnp.maximum(dual2, 0)
    dual2_error = jnp.maximum(iterate.norm2_error, problem.norm2_error(a, dual2))

    # Rounding in K moves the objective by `own`, and the objective and the lower bound together by `both`.
    smooth = jnp.maximum(below.noise, 2 * lam * product.norm2_error)
    own, both = below.at_kinks + smooth, below.at_kinks + jnp.hypot(smooth, lam * apart2_error)

    # The mean of inf ℓ_i is a lower bound too, with a = 0. The tighter of the two counts.
    by_floor = jnp.maximum(iterate.objective - problem.survey.floor, 0) + iterate.rounding
    by_lines, zero = gap + both <= by_floor + own, jnp.zeros_like(gap)
    gap, noise = select(by_lines, (gap, both), (by_floor, own))
    dual2, dual2_error = select(by_lines, (dual2, dual2_error), (zero, zero))
    gap = jnp.nan_to_num(noise + gap, nan=jnp.inf, posinf=jnp.inf)
    iterate = iterate._replace(gap=gap, noise=noise, dual2=dual2, dual2_error=dual2_error)
    margin = jnp.maximum(below.cautious - own, 0) + _SYSTEMATIC * problem.span.epsilon * lam * iterate.norm2
    slope = iterate.slope if problem.span.exact else below.slope
    return iterate._replace(margin=margin, kinked=below.kinked, undefined=below.undefined, slope=slope)
