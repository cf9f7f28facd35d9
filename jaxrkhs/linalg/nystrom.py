"""The kernel of the span of some centres Z, as an operator.

That span is itself a kernel's space, with the features Φ(x) = T k(Z, x) where TᵀT inverts K_ZZ. So a fit
within it is an exact fit with the matrix ΦΦᵀ, and every method and bound applies. The operator's rows are the
n points followed by the centres. Weights on those m extra rows express a function of the span directly, and
avoid the rounding that T magnifies.

Rounding hides K_ZZ's smallest eigenvalues. So a centre that the others explain to near that level is left
out, and the diagonal of the rest is lifted to just above it. What the lift adds to ‖f‖² counts as an error of
the product, and so it enters the gap.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ..core.arithmetic import dot, norm, safe_divide, safe_sqrt
from ..core.arrays import epsilon, working_dtype
from ..core.compiling import jit
from ..kernels.base import Kernel
from ..kernels.points import Points
from .blocks import Visit, keep_rows, make_grid, times_transpose
from .layout import Layout
from .lowrank import Factor, factorise
from .operators import Operator, Product, Stored, root_mean_squares
from .slabs import Rows, Slab, make_slab, times
from .symmetry import whole


class Restricted(Operator):
    """Its `diagonal` and `row_size` are estimates: the true ones would cost n m² operations."""

    slab: Slab  # k(X, Z).
    inner: Array  # k(Z, Z), with the lift.
    lift: Array
    kept: Array
    T: Array  # The features come in order of importance.
    F: Array  # The features of the centres.

    @property
    def extra(self) -> int:
        return len(self.inner)

    def sweep(self, visit: Visit, *vectors: Array) -> Any:
        """visit(K, *vectors), where K is the kernel between all the rows and the centres."""
        rows, total = self.slab.sweep(visit, *(v[: -self.extra] for v in vectors))
        more, rest = visit(self.inner, *(v[-self.extra :] for v in vectors))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), rows, more), jax.tree.map(
            jnp.add, total, rest
        )

    def pull(self, v: Array) -> Array:
        """Φᵀv, for a v on the points alone."""
        return dot(self.T, self.slab.sweep(lambda K, v: (None, times_transpose(K, v)), v)[1])

    def coefficients(self, v: Array) -> Array:
        """The function Σ v_i k(x_i, ·), projected on the span, as weights on the centres."""
        v, own = v[: -self.extra], v[-self.extra :]
        c = times_transpose(self.T, self.pull(v)) + keep_rows(self.kept, own)
        # T has no derivative of its own. This term is 0, and carries the derivative of K_ZZ⁻¹.
        change = dot(self.inner - jax.lax.stop_gradient(self.inner), c)
        return c - times_transpose(self.T, dot(self.T, change))

    def evaluate(self, c: Array) -> Array:
        # The centres' own rows serve only to form inner products with c, whose derivative has K_ZZ's in it.
        own = keep_rows(self.kept, dot(jax.lax.stop_gradient(self.inner), c))
        return jnp.concatenate([times(self.slab, c), own])

    def matvec(self, v: Array) -> Array:
        return self.evaluate(self.coefficients(v))

    def multiply(self, v: Array, sparse: bool = False) -> Product:
        # The weights on the centres can be far larger than v, and their terms then cancel.
        c = weights(self, v)
        sizes = 2 * epsilon(v) * jnp.sqrt(jnp.sum(c**2, 0))
        Kv, blur = self.evaluate(c), jnp.tensordot(self.row_size, sizes, 0, precision="highest")
        own = 2 * epsilon(v) * _scale_rows(self.diagonal[-self.extra :], jnp.abs(c))
        errors = jnp.concatenate([v * blur, c * jnp.maximum(blur[-self.extra :], own)])
        pulled = self.form_error(v.at[-self.extra :].set(0), jnp.sum(c * Kv[-self.extra :]))
        error = jnp.hypot(norm(errors.ravel()), pulled) + self.lifted(c)
        return Product(Kv, jnp.maximum(blur, self.rounding(v)), error)

    def form_error(self, v: Array, value: Array) -> Array:
        # vᵀKv = ‖Φᵀv‖², so rounding that is large beside Φᵀv counts only by its square.
        slip = 2 * epsilon(v) * norm(self.T.ravel()) * norm(_scale_rows(self.row_size, v).ravel())
        return jnp.fmin(Operator.form_error(self, v, value), slip * (2 * safe_sqrt(value) + slip))

    def lifted(self, c: Array) -> Array:
        """What the lift adds to the squared norm of the function with these weights."""
        return jnp.sum(dot(self.lift, c**2))

    def rows(self, index: Array) -> Array:
        n = len(self.diagonal) - self.extra
        near = jnp.where(
            (index < n)[:, None], self.slab.take(jnp.minimum(index, n - 1)), self.inner[index - n]
        )
        return self.evaluate(times_transpose(self.T, dot(self.T, near.T))).T

    def among_centres(self) -> Stored:
        return Stored(
            self.diagonal[-self.extra :], self.row_size[-self.extra :], self.inner - jnp.diag(self.lift)
        )

    def over(self, kernel: Kernel, X: Rows, Z: Points, layout: Layout | None) -> "Restricted":
        """The same operator, recomputed at each use so that it has derivatives in the arguments."""
        inner = whole(make_grid(kernel, Z, None)) + jnp.diag(self.lift)
        return dataclasses.replace(self, slab=make_slab(kernel, X, Z, False, layout), inner=inner)


def _scale_rows(factors: Array, v: Array) -> Array:
    return jnp.expand_dims(factors, range(1, v.ndim)) * v


@jit
def restrict(
    kernel: Kernel, X: Rows, Z: Points, noise: Array, layout: Layout | None, *, store: bool
) -> Restricted:
    """`noise` holds a standard exponential variate for each centre."""
    inner = whole(make_grid(kernel, Z, None))
    own = jnp.diagonal(inner)

    def measure(own: Array, K: Array) -> tuple[tuple[Array, Array], None]:
        size, nearest = root_mean_squares(K), jnp.max(K * K * safe_divide(1, own)[None], 1)
        return (jnp.maximum(nearest, size), size), None

    lift, kept, T, F = _whiten(Stored(own, own, inner), noise)
    operator = Restricted(
        own, own, make_slab(kernel, X, Z, store, layout), inner + jnp.diag(lift), lift, kept, T, F
    )
    diagonal, row_size = operator.sweep(Partial(measure, own))[0]
    return dataclasses.replace(operator, diagonal=diagonal, row_size=row_size)


@jit
def weights(operator: Restricted, v: Array) -> Array:
    """The value of operator.coefficients(v). It spares the pass over the points if v is 0 there."""
    m = operator.extra
    return jax.lax.cond(
        jnp.any(v[:-m] != 0), lambda: operator.coefficients(v), lambda: keep_rows(operator.kept, v[-m:])
    )


def resolution(m: int) -> float:
    """The least part of a centre's k(z, z) that must be its own, if it is to be one of m."""
    return float(np.finfo(working_dtype()).eps) * max(2 * m**0.5, 64)


def _whiten(inner: Stored, noise: Array) -> tuple[Array, Array, Array, Array]:
    """The lift; which centres are kept; and, on those, F with FᵀF = K + diag(lift) and T = F⁻ᵀ."""
    # Nearly greedy pivots leave the kept centres better conditioned.
    m, pivots = (
        len(noise),
        factorise(inner, noise**0.1, rank=len(noise), down_to=resolution(len(noise))).pivots,
    )
    assert pivots is not None
    steps = jnp.arange(m, dtype=jnp.int32)
    places = jnp.full_like(steps, m).at[jnp.where(pivots < 0, m, pivots)].set(steps, mode="drop")
    order, kept = jnp.argsort(places), places < m
    scale = kept * safe_sqrt(inner.diagonal)
    shrink, identity = safe_divide(1, scale), jnp.eye(m, dtype=scale.dtype)
    unit = (shrink[:, None] * inner.K * shrink[None])[order][:, order]
    root = lambda lift: jax.lax.linalg.cholesky(unit + lift * identity, symmetrize_input=False)

    # The margin over a lift that just makes the matrix definite keeps T from magnifying its error.
    least = jnp.asarray(epsilon(scale) * 0.5 * max(m**0.5, 4), scale.dtype)
    lift = 1.5 * jax.lax.while_loop(
        lambda lift: jnp.isnan(root(lift)[-1, -1]) & (lift < 1), lambda lift: 1.5 * lift, least
    )
    lower, back = root(lift), jnp.argsort(order)
    inverse = jax.scipy.linalg.solve_triangular(lower, identity, lower=True)
    return lift * scale**2, kept, inverse[:, back] * shrink[None], lower[back].T * scale[None]


@jit
def leading_features(operator: Restricted, *, rank: int) -> Factor:
    def split(T: Array, K: Array) -> tuple[tuple[Array, Array], None]:
        features = dot(K, T.T)
        return (features[:, :rank], jnp.sum(features[:, rank:] ** 2, 1)), None

    F, residual = operator.sweep(Partial(split, operator.T))[0]
    return Factor(F.T, residual, None)
