"""A kernel matrix that is to be kept, with each entry written once where that can be done.

Blocks are computed aside and then copied into the result, which a CPU first fills with zeros. Most built-in
kernels need neither: they are one loop over the result, or a matrix product that is then changed in place.
"""

import math

import jax.numpy as jnp
from jax import Array

from ..core import count_rows, is_eager, jit, working_dtype
from ..core.compiling import scratch_bytes
from ..core.memory import available_bytes
from ..core.padding import is_small
from ..kernels import Kernel, Points
from .grid import Grid, make_grid
from .symmetry import is_mirrored, whole

_MOST_SCRATCH = 0.25  # Of the matrix's bytes.


def matrix(kernel: Kernel, X: Points, Z: Points | None) -> Array:
    """k(X, Z), with Z = X by default."""
    if is_large(kernel, X, Z):
        return dense(concrete_grid(kernel, X, Z))
    return _in_one_program(kernel, X, Z)


def is_large(kernel: Kernel, X: Points, Z: Points | None) -> bool:
    """Whether the matrix is concrete, and repays the further programs that `dense` compiles."""
    return not is_small(count_rows(X) * count_rows(Z or X)) and is_eager(kernel, X, Z)


def dense(grid: Grid) -> Array:
    """The matrix of a concrete grid."""
    size = math.prod(map(count_rows, (grid.rows, grid.columns))) * working_dtype().itemsize
    plain = grid.kernel._symmetric() and grid.kernel._width(grid.columns) == 1 and not is_mirrored(grid)
    # To compile a product for a GPU, XLA times candidates on a result of its own.
    if not plain or 2 * size > available_bytes() or _may_cancel(grid):
        return _in_blocks(grid)
    return _at_once(grid) if scratch_bytes(_at_once, grid) <= _MOST_SCRATCH * size else _in_blocks(grid)


concrete_grid, _in_blocks = jit(make_grid), jit(whole)


@jit
def _in_one_program(kernel: Kernel, X: Points, Z: Points | None) -> Array:
    return whole(make_grid(kernel, X, Z))


@jit
def _may_cancel(grid: Grid) -> Array | None:
    return grid.kernel._cancels(grid.rows, grid.columns, None)


@jit
def _at_once(grid: Grid) -> Array:
    K = grid.kernel._matrix(grid.rows, grid.columns, careful=False)
    return K if grid.diagonal is None else jnp.where(jnp.eye(len(K), dtype=bool), grid.diagonal[:, None], K)
