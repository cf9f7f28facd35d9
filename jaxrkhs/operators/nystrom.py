"""The span of some centres Z: the Nyström method.

That span is itself a kernel's space, with the features Φ(x) = T k(Z, x) where TᵀT inverts K_ZZ. So a fit
within it is an exact fit with the matrix ΦΦᵀ, and every method and bound applies. The span's rows are the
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

from ..core import by_row, dot, epsilon, jit, jit_briefly, norm, safe_divide, safe_sqrt
from ..core.division import append_rows
from ..core.padding import take
from ..kernels import Kernel, Points
from ..linalg.blocks import Visit, keep_rows, times_transpose
from ..linalg.lowrank import Factor, factorise
from .grid import make_grid
from .layout import Layout
from .slabs import PointSet, Slab, make_slab, times
from .span import Evaluation, Span, Stored, by_kernel, in_own_precision, root_mean_squares
from .symmetry import whole


class CentreSpan(Span):
    """Its `diagonal` and `row_size` are estimates: the true ones would cost n m² operations."""

    slab: Slab  # k(X, Z).
    inner: Array  # k(Z, Z), with the lift.
    lift: Array
    kept: Array
    T: Array  # The features come in order of importance.
    F: Array  # The features of the centres.

    @property
    def centres(self) -> int:
        return len(self.inner)

    def sweep(self, visit: Visit, *vectors: Array) -> Any:
        """visit(K, *vectors), where K is the kernel between all the rows and the centres."""
        rows, total = self.slab.sweep(visit, *(v[: -self.centres] for v in vectors))
        more, rest = visit(self.inner, *(v[-self.centres :] for v in vectors))
        return jax.tree.map(append_rows, rows, more), jax.tree.map(jnp.add, total, rest)

    def pull(self, v: Array) -> Array:
        """Φᵀv, for a v on the points alone."""
        return dot(self.T, self.slab.sweep(lambda K, v: (None, times_transpose(K, v)), v)[1])

    @in_own_precision
    def coefficients(self, v: Array) -> Array:
        """The function Σ v_i k(x_i, ·), projected on the span, as weights on the centres."""
        v, own = v[: -self.centres], v[-self.centres :]
        return times_transpose(self.T, self.pull(v)) + keep_rows(self.kept, own)

    def at_centres(self, c: Array) -> Array:
        return keep_rows(self.kept, dot(self.inner, keep_rows(self.kept, c)))

    def at_rows(self, c: Array) -> Array:
        return append_rows(times(self.slab, c), self.at_centres(c))

    @in_own_precision
    def saddle(self, v: Array) -> Array:
        """[[0, K_XZ], [K_ZX, −K_ZZ]] v, where v has a dual variable a and then f's weights c.

        That is f at the points; and at the centres, how far Σ a_i k(x_i, ·) is from f.
        """
        a, c = v[: -self.centres], keep_rows(self.kept, v[-self.centres :])
        visit = Partial(lambda c, K, a: (dot(K, c), times_transpose(K, a)), c)
        values, pulled = self.slab.sweep(visit, a)
        return append_rows(values, keep_rows(self.kept, pulled) - self.at_centres(c))

    @in_own_precision
    def metric(self, v: Array) -> Array:
        """For the same v: what it multiplies to give ‖f‖²."""
        return append_rows(jnp.zeros_like(v[: -self.centres]), self.at_centres(v[-self.centres :]))

    @in_own_precision
    def matvec(self, v: Array) -> Array:
        return self.at_rows(self.coefficients(v))

    @in_own_precision
    def evaluate(self, v: Array, sparse: bool = False) -> Evaluation:
        Kv = self.at_rows(c := self.weights(v))
        return Evaluation(Kv, *self._errors(v, c, jnp.sum(c * Kv[-self.centres :])))

    @in_own_precision
    def norm2(self, v: Array) -> tuple[Array, Array]:
        """vᵀKv and its likely error, in one pass less than `evaluate` takes."""
        c = self.weights(v)
        return (value := jnp.abs(dot(c, dot(self.inner, c)))), self._errors(v, c, value)[1]

    def _errors(self, v: Array, c: Array, norm2: Array) -> tuple[Array, Array]:
        """In Kv and vᵀKv. The weights c on the centres can be far larger than v, and their terms cancel."""
        sizes = 2 * epsilon(v) * jnp.sqrt(jnp.sum(c**2, 0))
        entries = jnp.tensordot(self.row_size, sizes, 0, precision="highest")
        own = 2 * epsilon(v) * (by_row(self.diagonal[-self.centres :], c) * jnp.abs(c))
        errors = append_rows(v * entries, c * jnp.maximum(entries[-self.centres :], own))
        pulled = self.norm2_error(append_rows(v[: -self.centres], jnp.zeros_like(c)), norm2)
        error = jnp.hypot(norm(errors.ravel()), pulled) + self.lifted(c)
        return jnp.maximum(entries, self.rounding(v)), error

    @in_own_precision
    def norm2_error(self, v: Array, value: Array) -> Array:
        # vᵀKv = ‖Φᵀv‖², so rounding that is large beside Φᵀv counts only by its square.
        slip = 2 * epsilon(v) * norm(self.T.ravel()) * norm((by_row(self.row_size, v) * v).ravel())
        return jnp.fmin(Span.norm2_error(self, v, value), slip * (2 * safe_sqrt(value) + slip))

    @in_own_precision
    def weights(self, v: Array) -> Array:
        return _weights(self, v)

    def is_primal(self, v: Array) -> Array:
        return jnp.any(v[-self.centres :] != 0) & jnp.all(v[: -self.centres] == 0)

    @in_own_precision
    def on_centres(self, v: Array) -> Array:
        """Coefficients of the same function that weight the centres alone."""
        return append_rows(jnp.zeros_like(v[: -self.centres]), self.weights(v))

    @in_own_precision
    def through(self, values: Array) -> Array:
        """Coefficients of the function that takes the centres' rows of `values` there."""
        c = times_transpose(self.T, dot(self.T, values[-self.centres :]))
        return append_rows(jnp.zeros_like(values[: -self.centres]), c)

    def lifted(self, c: Array) -> Array:
        """What the lift adds to the squared norm of the function with these weights."""
        return jnp.sum(dot(self.lift, c**2))

    def rows(self, index: Array) -> Array:
        n = len(self.diagonal) - self.centres
        near = jnp.where(index[:, None] < n, self.slab.take(jnp.minimum(index, n - 1)), self.inner[index - n])
        return self.at_rows(times_transpose(self.T, dot(self.T, near.T))).T

    def among(self, index: Array) -> "CentreSpan":
        """The same centres, with only these points."""
        rows = np.concatenate([index, np.flatnonzero(self.is_centre)])
        diagonal, row_size = take((self.diagonal, self.row_size), rows)
        return dataclasses.replace(self, diagonal=diagonal, row_size=row_size, slab=self.slab.among(index))

    def kernel_matrix(self) -> Stored:
        m = self.centres
        return Stored(self.diagonal[-m:], self.row_size[-m:], self.inner - jnp.diag(self.lift))

    def over(self, slab: Slab, inner: Array) -> "CentreSpan":
        """The same span, with the derivatives that these copies of its matrices have."""
        return dataclasses.replace(self, slab=slab, inner=inner + jnp.diag(self.lift))


@jit
def centre_span(
    kernel: Kernel, X: PointSet, Z: Points, noise: Array, layout: Layout | None, *, store: bool, least: float
) -> CentreSpan:
    """`noise` has the `race_times` of the centres, and `least` is their `resolution`."""
    return span_of(*centre_matrices(kernel, X, Z, layout, store), noise, least)


def centre_matrices(
    kernel: Kernel, X: PointSet, Z: Points, layout: Layout | None, store: bool
) -> tuple[Slab, Array]:
    """k(X, Z) and k(Z, Z)."""
    return make_slab(kernel, X, Z, store, layout), whole(make_grid(kernel, Z, None))


def span_of(slab: Slab, inner: Array, noise: Array, least: float) -> CentreSpan:
    own = jnp.diagonal(inner)
    lift, kept, T, F = _whiten(Stored(own, own, inner), noise, least)
    return with_sizes(CentreSpan(own, own, slab, inner + jnp.diag(lift), lift, kept, T, F))


def with_sizes(span: CentreSpan) -> CentreSpan:
    """With the `diagonal` and `row_size` of all its rows. It comes with those of the centres alone."""

    def measure(own: Array, K: Array) -> tuple[tuple[Array, Array], None]:
        size, nearest = root_mean_squares(K), jnp.max(K * K * safe_divide(1, own)[None], 1)
        return (jnp.maximum(nearest, size), size), None

    diagonal, row_size = span.sweep(Partial(measure, span.diagonal))[0]
    return dataclasses.replace(span, diagonal=diagonal, row_size=row_size)


@jit
def on_centres(spans: Any, alpha: Array) -> Array:
    return by_kernel(CentreSpan.on_centres, spans, alpha)


@jit_briefly
def through(spans: tuple[CentreSpan, ...], values: Array) -> Array:
    """A start from another span's fit. Weights on centres cancel, so the values there carry over."""
    return by_kernel(CentreSpan.through, spans, values)


@jit
def _weights(span: CentreSpan, v: Array) -> Array:
    """The value of span.coefficients(v). It spares the pass over the points if v is 0 there."""
    m = span.centres
    projected, own = lambda: span.coefficients(v), lambda: keep_rows(span.kept, v[-m:])
    return jax.lax.cond(jnp.any(v[:-m] != 0), projected, own)


def resolution(m: int, dtype: np.dtype) -> float:
    """The least part of a centre's k(z, z) that must be its own, if it is to be one of m."""
    return float(np.finfo(dtype).eps) * max(2 * m**0.5, 64)


def _whiten(inner: Stored, noise: Array, least: float) -> tuple[Array, Array, Array, Array]:
    """The lift; which centres are kept; and, on those, F with FᵀF = K + diag(lift) and T = F⁻ᵀ."""
    # Nearly greedy pivots leave the kept centres better conditioned.
    m = len(noise)
    pivots = factorise(inner, noise**0.1, rank=m, down_to=least).pivots
    assert pivots is not None
    steps = jnp.arange(m, dtype=jnp.int32)
    places = jnp.full_like(steps, m).at[jnp.where(pivots < 0, m, pivots)].set(steps, mode="drop")
    order, kept = jnp.argsort(places), places < m
    scale = kept * safe_sqrt(inner.diagonal)
    shrink, identity = safe_divide(1, scale), jnp.eye(m, dtype=scale.dtype)
    unit = (shrink[:, None] * inner.K * shrink[None])[order][:, order]
    root = lambda lift: jax.lax.linalg.cholesky(unit + lift * identity, symmetrize_input=False)

    # The margin over a lift that just makes the matrix definite keeps T from magnifying its error.
    first = jnp.asarray(epsilon(scale) * 0.5 * max(m**0.5, 4), scale.dtype)
    fails = lambda lift: jnp.isnan(root(lift)[-1, -1]) & (lift < 1)
    lift = 1.5 * jax.lax.while_loop(fails, lambda lift: 1.5 * lift, first)
    lower, back = root(lift), jnp.argsort(order)
    inverse = jax.scipy.linalg.solve_triangular(lower, identity, lower=True)
    return lift * scale**2, kept, inverse[:, back] * shrink[None], lower[back].T * scale[None]


@jit
def leading_features(span: CentreSpan, *, rank: int) -> Factor:
    def split(T: Array, K: Array) -> tuple[tuple[Array, Array], None]:
        features = dot(K, T.T)
        return (features[:, :rank], jnp.sum(features[:, rank:] ** 2, 1)), None

    F, residual = span.sweep(Partial(split, span.T))[0]
    return Factor(F.T, residual, None)
