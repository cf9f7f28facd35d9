"""K on the training points as an operator, either stored or recomputed at each use."""

import abc

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.arrays import dot, first_bad_row
from ..core.errors import ENABLE_FLOAT64
from ..core.module import Module
from ..kernels.base import Kernel
from ..kernels.inputs import Points
from .blocks import Grid, block, make_grid, map_blocks, product


class Operator(Module):
    """A symmetric n × n matrix."""

    diagonal: Array

    @abc.abstractmethod
    def matvec(self, v: Array) -> Array:
        """K v, for v of shape (n,) or (n, c)."""

    @abc.abstractmethod
    def rows(self, index: Array) -> Array:
        """K[index]. Each length of `index` compiles anew, so callers keep to a few."""


class Stored(Operator):
    K: Array

    def matvec(self, v: Array) -> Array:
        return dot(self.K, v)

    def rows(self, index: Array) -> Array:
        return self.K[index]


class Streamed(Operator):
    grid: Grid

    def matvec(self, v: Array) -> Array:
        return product(self.grid, v)

    def rows(self, index: Array) -> Array:
        return block(self.grid, index.astype(jnp.int32))


def make_operator(kernel: Kernel, X: Points, store: bool) -> Operator:
    """K on the points X. Raises if it has an entry that is not finite, or too large to compute with."""
    operator, probe = _build(kernel, X, store)
    diagonal = np.asarray(operator.diagonal)
    for values in (diagonal, np.asarray(probe)):
        if (row := first_bad_row(~(np.abs(values) < float(np.finfo(values.dtype).max) ** 0.75))) is not None:
            raise ValueError(
                f"The kernel's values reach {values[row]!s} in row {row} of X, which {values.dtype} cannot "
                f"compute with. Scale X to about unit size, or {ENABLE_FLOAT64}; in a kernel of your own, "
                "look for a division by 0 or a root of a negative number."
            )
    return operator


@jax.jit(static_argnames="store")
def _build(kernel: Kernel, X: Points, store: bool) -> tuple[Operator, Array]:
    grid = make_grid(kernel, X, None)
    assert grid.diagonal is not None
    operator = Stored(grid.diagonal, map_blocks(grid)) if store else Streamed(grid.diagonal, grid)
    return operator, operator.matvec(jnp.full_like(grid.diagonal, 1 / len(grid.diagonal)))
