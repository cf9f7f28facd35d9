"""K on the training points as an operator, either stored or recomputed at each use."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.arrays import dot, epsilon, first_bad_row, is_traced
from ..core.compiling import jit
from ..core.errors import ENABLE_FLOAT64
from ..core.module import Module
from ..kernels.base import Kernel
from ..kernels.points import Points
from .blocks import Grid, block, make_grid, map_blocks, product
from .support import sum_over_support


class Operator(Module):
    """A symmetric n × n matrix."""

    diagonal: Array
    row_size: Array  # The root mean square of each row.

    @property
    def trace(self) -> Array:
        return dot(self.diagonal, jnp.ones_like(self.diagonal))

    @abc.abstractmethod
    def matvec(self, v: Array) -> Array:
        """K v, for v of shape (n,) or (n, c)."""

    def sparse_matvec(self, v: Array) -> Array:
        """K v for a vector that may be mostly zero. It may round more than `matvec`."""
        return self.matvec(v)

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

    def rows(self, index: Array) -> Array:
        return block(self.grid, index.astype(jnp.int32))


class Operators(Module):
    """K for each of several outputs: one that they all share, or one each."""

    parts: tuple[Operator, ...]

    def matvec(self, V: Array) -> Array:
        return by_kernel(lambda K, columns: K.matvec(columns), self.parts, V)

    def rounding(self, V: Array) -> Array:
        return by_kernel(lambda K, columns: K.rounding(columns), self.parts, V)


def by_kernel(fn: Callable[[Any, Array], Array], parts: Sequence[Any], V: Array) -> Array:
    """fn(part, its columns of V), side by side. A single part takes all the columns."""
    return jnp.concatenate(list(map(fn, parts, jnp.split(V, len(parts), 1))), 1)


def make_operator(kernel: Kernel, X: Points, store: bool) -> Operator:
    """K on the points X. Raises if it has an entry that is not finite, or too large to compute with."""
    operator = _build(kernel, X, store=store)
    if not is_traced(operator) and (row := first_bad_row(~np.isfinite(operator.row_size))) is not None:
        raise ValueError(
            f"The kernel's values in row {row} of X are nan, or too large for {operator.diagonal.dtype} "
            f"(k(x, x) = {np.asarray(operator.diagonal)[row]!s}). Scale X to about unit size, or "
            f"{ENABLE_FLOAT64}; in a kernel of your own, look for a division by 0 or a root of a "
            "negative number."
        )
    return operator


@jit
def _build(kernel: Kernel, X: Points, *, store: bool) -> Operator:
    grid = make_grid(kernel, X, None)
    assert grid.diagonal is not None
    row_size = lambda K: jnp.sqrt(jnp.einsum("ij,ij->i", K, K, precision="highest") / K.shape[1])
    if store:
        K = map_blocks(grid)
        return Stored(grid.diagonal, row_size(K), K)
    return Streamed(grid.diagonal, map_blocks(grid, row_size), grid)
