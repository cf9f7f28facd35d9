"""Where f lives: the span of the functions k(x_i, ·), known by its Gram matrix K.

A function is its coefficients α. Its values are Kα, and the inner product of two is αᵀKα′. K is its own
transpose, so it also turns forces on the values into a gradient. The spans here are exact; `nystrom` has the
span of some centres.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import (
    Module,
    T,
    Tensor,
    dot,
    epsilon,
    in_precision_of,
    jit,
    norm,
    retyped,
    safe_divide,
    take_rows,
)
from ..core.checks import first_nonfinite_row
from ..kernels import Kernel, Points
from ..linalg.blocks import sum_over_support, times_transpose
from .grid import Grid, block, block_rows, make_grid, map_blocks
from .layout import Layout
from .matrix import concrete_grid, dense, is_large
from .slabs import Slab, make_slab, times
from .symmetry import product, whole

_SAMPLE = 1024  # Columns that tell the size of a streamed row.


class NotFinite(ValueError):
    """K has an entry that is NaN, or too large to compute with."""


class Evaluation(NamedTuple):
    Kv: Array
    error: Array  # The likely error in each entry.
    norm2_error: Array  # The likely error in vᵀKv.


def in_own_precision(method: Callable[..., T]) -> Callable[..., T]:
    """For a method of a span. Its vectors come and go in the working precision, whatever K's is."""

    @functools.wraps(method)
    def call(span: "Span", *args: Any) -> T:
        return retyped(in_precision_of(span.dtype, method, span, *args))

    return call


class Span(Module):
    diagonal: Array
    row_size: Array  # The root mean square of each row.
    # The relative size of each column, if they differ in their units.
    column_size: Array | None = eqx.field(default=None, kw_only=True)

    @property
    def dtype(self) -> np.dtype:
        """Of K. A large one has float32, even if the solver works in float64."""
        return self.diagonal.dtype

    @property
    def epsilon(self) -> float:
        return epsilon(self.diagonal)

    @property
    def trace(self) -> Array:
        return dot(self.diagonal, jnp.ones_like(self.diagonal))

    @property
    def centres(self) -> int:
        """How many of the last rows are centres. Like padding, they have no loss."""
        return 0

    @property
    def exact(self) -> bool:
        """Whether only the points have coefficients. At the optimum, α is then the dual variable too."""
        return not self.centres

    @property
    def is_centre(self) -> np.ndarray:
        return np.arange(len(self.diagonal)) >= len(self.diagonal) - self.centres

    @property
    def entries(self) -> int:
        """How many of the kernel's values a product reads."""
        return len(self.diagonal) * (self.centres or len(self.diagonal))

    @abc.abstractmethod
    def matvec(self, v: Array) -> Array:
        """K v, for v of shape (n,) or (n, c)."""

    @abc.abstractmethod
    def rows(self, index: Array) -> Array:
        """K[index]. Each length of `index` compiles anew, so callers keep to a few."""

    def sparse_matvec(self, v: Array) -> Array:
        """K v for a vector that may be mostly zero. It may round more than `matvec`."""
        return self.matvec(v)

    def evaluate(self, v: Array, sparse: bool = False) -> Evaluation:
        """K v and its rounding."""
        Kv = self.sparse_matvec(v) if sparse else self.matvec(v)
        # Terms of one sign add up to far more than their root sum of squares, and the sum rounds with them.
        error = jnp.maximum(self.rounding(v), 2 * self.epsilon * jnp.abs(Kv))
        return Evaluation(Kv, error, norm((v * error).ravel()))

    def rounding(self, v: Array) -> Array:
        """The likely error in each entry of K v, from rounding in K and in the sum."""
        if v.ndim > 1:
            return jax.vmap(self.rounding, 1, 1)(v)
        weighted = v if self.column_size is None else self.column_size * v
        largest = jnp.maximum(self.row_size * jnp.sqrt(dot(weighted, weighted)), self.diagonal * jnp.abs(v))
        return 2 * self.epsilon * largest

    def norm2_error(self, v: Array, value: Array) -> Array:
        """The likely error in vᵀKv, which came out as `value`."""
        return norm((v * self.rounding(v)).ravel())

    def weights(self, v: Array) -> Array:
        """The function with coefficients v, as weights on the points or centres that it is made of."""
        return v

    def is_primal(self, v: Array) -> Array | bool:
        """Whether v weights centres alone, and so says nothing of the losses' slopes."""
        return False

    def kernel_matrix(self) -> "Span":
        """The kernel's own matrix, on the points or centres that a function is made of."""
        return self


class Stored(Span):
    K: Array

    @in_own_precision
    def matvec(self, v: Array) -> Array:
        return dot(self.K, v)

    @in_own_precision
    def sparse_matvec(self, v: Array) -> Array:
        def part(index: Array, values: Array) -> Array:
            # Slices fuse into the sum, where a gather would copy the rows first.
            row = lambda j: jax.lax.dynamic_index_in_dim(self.K, j, keepdims=False)
            rows = [values[i] * row(j) for i, j in enumerate(index)]
            return sum(rows[1:], rows[0])

        return sum_over_support(v, 16, part, lambda: self.matvec(v))

    def rows(self, index: Array) -> Array:
        return self.K[index]


class Streamed(Span):
    """K is recomputed at each use."""

    grid: Grid

    @in_own_precision
    def matvec(self, v: Array) -> Array:
        return product(self.grid, v)

    @in_own_precision
    def sparse_matvec(self, v: Array) -> Array:
        part = lambda index, own: block(self.grid, index.astype(jnp.int32), lambda K: times_transpose(K, own))
        return sum_over_support(v, block_rows(self.grid), part, lambda: self.matvec(v), 0.5)

    def rows(self, index: Array) -> Array:
        return block(self.grid, index.astype(jnp.int32))

    def among(self, index: Tensor) -> Stored:
        """The span of some of the rows."""
        return in_precision_of(self.dtype, lambda: stored(_narrowed(self.grid, index)))


class Spread(Span):
    """Its rows are divided among the devices of a mesh."""

    slab: Slab

    @in_own_precision
    def matvec(self, v: Array) -> Array:
        return times(self.slab, v)

    def rows(self, index: Array) -> Array:
        return self.slab.take(index)


def by_kernel(fn: Callable[[T, Array], Array], parts: Sequence[T], V: Array) -> Array:
    """fn(part, its columns of V), side by side. The outputs share one kernel, or have one each."""
    if len(parts) == 1:
        return fn(parts[0], V)
    return jnp.concatenate(list(map(fn, parts, jnp.split(V, len(parts), 1))), 1)


def exact_span(kernel: Kernel, X: Points, store: bool, layout: Layout | None = None) -> Span:
    if store and layout is None and is_large(kernel, X, None):
        return require_finite_rows(stored(concrete_grid(kernel, X, None)))
    return require_finite_rows(_build(kernel, X, layout, store=store))


def stored(grid: Grid) -> Stored:
    """The span of a concrete grid."""
    assert grid.diagonal is not None
    return Stored(grid.diagonal, _row_sizes(K := dense(grid)), K)


def require_finite_rows(span: Span, noun: str = "") -> Span:
    """Raise if K has an entry that is not finite, or too large to compute with."""
    if (row := first_nonfinite_row(span.row_size)) is not None:
        n = len(span.diagonal) - span.centres
        place = f"row {row - n} of centers" if row >= n else f"{noun} {row}" if noun else f"row {row} of X"
        raise NotFinite(
            f"The kernel's values in {place} are nan, or too large for {span.diagonal.dtype} "
            f"(k(x, x) = {np.asarray(span.diagonal)[row]!s}). Scale X to about unit size; in a kernel of "
            "your own, look for a division by 0 or a root of a negative number."
        )
    return span


def root_mean_squares(K: Array) -> Array:
    return jnp.sqrt(jnp.einsum("ij,ij->i", K, K, precision="highest") / K.shape[1])


_row_sizes, _narrowed = jit(root_mean_squares), jit(Grid.among)


def _sampled_sizes(grid: Grid, diagonal: Array) -> Array:
    """A high estimate of each row's root mean square, for a K that is known to be semidefinite.

    Columns are drawn in proportion to K_jj, so no term K_ij² / K_jj exceeds K_ii. One more term of that size
    stands for any neighbours that the sample has missed.
    """
    mean = jnp.mean(diagonal)
    # One draw from each stratum, at a place that does not keep step with any order of the rows.
    places = (np.arange(_SAMPLE) + np.random.default_rng(0).random(_SAMPLE)) / _SAMPLE
    totals = jnp.cumsum(diagonal)
    index = jnp.minimum(jnp.searchsorted(totals, places.astype(totals.dtype) * totals[-1]), len(totals) - 1)
    narrow, weights = Grid(grid.kernel, grid.rows, take_rows(grid.columns, index), None), diagonal[index]
    terms = map_blocks(narrow, lambda K: dot(K * K, safe_divide(1, weights)))
    sizes = jnp.sqrt(mean) * jnp.sqrt((terms + diagonal) / _SAMPLE)
    # `require_finite_rows` names the first faulty row, so one such row must not spoil the others.
    return jnp.where(jnp.isfinite(mean) & jnp.isfinite(diagonal**2), sizes, diagonal**2)


@jit
def _build(kernel: Kernel, X: Points, layout: Layout | None, *, store: bool) -> Span:
    grid = make_grid(kernel, X, None)
    assert grid.diagonal is not None
    if layout is not None:
        slab = make_slab(kernel, X, None, store, layout)
        return Spread(grid.diagonal, slab.sweep(lambda K: (root_mean_squares(K), None))[0], slab)
    if store:
        K = whole(grid)
        return Stored(grid.diagonal, root_mean_squares(K), K)
    sampled = kernel._proven() and len(grid.diagonal) > 4 * _SAMPLE
    sizes = _sampled_sizes(grid, grid.diagonal) if sampled else map_blocks(grid, root_mean_squares)
    return Streamed(grid.diagonal, sizes, grid)
