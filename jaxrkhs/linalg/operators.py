"""K on the training points as an operator, either stored or recomputed at each use."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.arithmetic import dot, norm
from ..core.arrays import epsilon, is_traced
from ..core.checks import first_bad_row
from ..core.compiling import jit
from ..core.errors import ENABLE_FLOAT64
from ..core.module import Module
from ..kernels.base import Kernel
from ..kernels.points import Points
from .blocks import Grid, block, block_rows, make_grid, map_blocks, times_transpose
from .layout import Layout
from .slabs import Slab, make_slab, times
from .support import sum_over_support
from .symmetry import product, whole


class NotFinite(ValueError):
    """K has an entry that is NaN, or too large to compute with."""


class Product(NamedTuple):
    Kv: Array
    blur: Array  # The likely error in each entry.
    error: Array  # The likely error in vᵀKv.


class Operator(Module):
    """A symmetric n × n matrix."""

    diagonal: Array
    row_size: Array  # The root mean square of each row.

    @property
    def trace(self) -> Array:
        return dot(self.diagonal, jnp.ones_like(self.diagonal))

    @property
    def parts(self) -> tuple["Operator", ...]:
        """As of `Operators`."""
        return (self,)

    @property
    def extra(self) -> int:
        """How many of the last rows are centres, which have no loss."""
        return 0

    @abc.abstractmethod
    def matvec(self, v: Array) -> Array:
        """K v, for v of shape (n,) or (n, c)."""

    def sparse_matvec(self, v: Array) -> Array:
        """K v for a vector that may be mostly zero. It may round more than `matvec`."""
        return self.matvec(v)

    def multiply(self, v: Array, sparse: bool = False) -> Product:
        Kv = self.sparse_matvec(v) if sparse else self.matvec(v)
        # Terms of one sign add up to far more than their root sum of squares, and the sum rounds with them.
        blur = jnp.maximum(self.rounding(v), 2 * epsilon(v) * jnp.abs(Kv))
        return Product(Kv, blur, norm((v * blur).ravel()))

    def form_error(self, v: Array, value: Array) -> Array:
        """The likely error in vᵀKv, which came out as `value`."""
        return norm((v * self.rounding(v)).ravel())

    @abc.abstractmethod
    def rows(self, index: Array) -> Array:
        """K[index]. Each length of `index` compiles anew, so callers keep to a few."""

    def rounding(self, v: Array) -> Array:
        """The likely error in each entry of K v, from rounding in K and in the sum."""
        if v.ndim > 1:
            return jax.vmap(self.rounding, 1, 1)(v)
        largest = jnp.maximum(self.row_size * jnp.sqrt(dot(v, v)), self.diagonal * jnp.abs(v))
        return 2 * epsilon(v) * largest


class Stored(Operator):
    K: Array

    def matvec(self, v: Array) -> Array:
        return dot(self.K, v)

    def sparse_matvec(self, v: Array) -> Array:
        def part(index: Array, values: Array) -> Array:
            # Slices fuse into the sum, where a gather would copy the rows first.
            rows = [
                values[i] * jax.lax.dynamic_index_in_dim(self.K, j, keepdims=False)
                for i, j in enumerate(index)
            ]
            return sum(rows[1:], rows[0])

        return sum_over_support(v, 16, part, lambda: self.matvec(v))

    def rows(self, index: Array) -> Array:
        return self.K[index]


class Streamed(Operator):
    grid: Grid

    def matvec(self, v: Array) -> Array:
        return product(self.grid, v)

    def sparse_matvec(self, v: Array) -> Array:
        part = lambda index, values: block(
            self.grid, index.astype(jnp.int32), lambda K: times_transpose(K, values)
        )
        return sum_over_support(v, block_rows(self.grid), part, lambda: self.matvec(v), 0.5)

    def rows(self, index: Array) -> Array:
        return block(self.grid, index.astype(jnp.int32))


class Spread(Operator):
    """Its rows are divided among the devices of a mesh."""

    slab: Slab

    def matvec(self, v: Array) -> Array:
        return times(self.slab, v)

    def rows(self, index: Array) -> Array:
        return self.slab.take(index)


class Operators(Module):
    """K for each of several outputs: one that they all share, or one each."""

    parts: tuple[Operator, ...]

    def matvec(self, V: Array) -> Array:
        return by_kernel(lambda K, columns: K.matvec(columns), self.parts, V)

    def multiply(self, V: Array) -> Product:
        each = [K.multiply(own) for K, own in zip(self.parts, jnp.split(V, len(self.parts), 1), strict=True)]
        Kv, blur, errors = zip(*each, strict=True)
        return Product(jnp.concatenate(Kv, 1), jnp.concatenate(blur, 1), norm(jnp.stack(errors)))

    def form_error(self, V: Array, value: Array) -> Array:
        pairs = zip(self.parts, jnp.split(V, len(self.parts), 1), strict=True)
        return norm(jnp.stack([K.form_error(own, value) for K, own in pairs]))


def by_kernel(fn: Callable[[Any, Array], Array], parts: Sequence[Any], V: Array) -> Array:
    """fn(part, its columns of V), side by side. A single part takes all the columns."""
    return jnp.concatenate(list(map(fn, parts, jnp.split(V, len(parts), 1))), 1)


def make_operator(kernel: Kernel, X: Points, store: bool, layout: Layout | None = None) -> Operator:
    """K on the points X."""
    return require_finite_rows(_build(kernel, X, layout, store=store))


def require_finite_rows(operator: Operator) -> Operator:
    """Raise if K has an entry that is not finite, or too large to compute with."""
    if not is_traced(operator) and (row := first_bad_row(~np.isfinite(operator.row_size))) is not None:
        n = len(operator.diagonal) - operator.extra
        place = f"row {row} of X" if row < n else f"row {row - n} of centers"
        raise NotFinite(
            f"The kernel's values in {place} are nan, or too large for {operator.diagonal.dtype} "
            f"(k(x, x) = {np.asarray(operator.diagonal)[row]!s}). Scale X to about unit size, or "
            f"{ENABLE_FLOAT64}; in a kernel of your own, look for a division by 0 or a root of a "
            "negative number."
        )
    return operator


def root_mean_squares(K: Array) -> Array:
    return jnp.sqrt(jnp.einsum("ij,ij->i", K, K, precision="highest") / K.shape[1])


@jit
def _build(kernel: Kernel, X: Points, layout: Layout | None, *, store: bool) -> Operator:
    grid = make_grid(kernel, X, None)
    assert grid.diagonal is not None
    if layout is not None:
        slab = make_slab(kernel, X, None, store, layout)
        return Spread(grid.diagonal, slab.sweep(lambda K: (root_mean_squares(K), None))[0], slab)
    if store:
        K = whole(grid)
        return Stored(grid.diagonal, root_mean_squares(K), K)
    return Streamed(grid.diagonal, map_blocks(grid, root_mean_squares), grid)
