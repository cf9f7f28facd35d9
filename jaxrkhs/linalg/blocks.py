"""Kernel matrices and their products, a block of rows at a time. Everything here is traceable."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core.arrays import PyTree, count_rows, dot, take_rows
from ..kernels.base import Kernel
from ..kernels.points import Points, resolve


class Grid(NamedTuple):
    """A kernel matrix that has not been computed yet."""

    kernel: Kernel
    rows: PyTree
    columns: PyTree
    diagonal: Array | None  # Set where the rows and the columns are the same points.


def make_grid(kernel: Kernel, X: Points, Z: Points | None) -> Grid:
    if Z is None:
        x = resolve(kernel, X, X)
        features = kernel._features(x, x)
        return Grid(kernel, features, features, jax.vmap(kernel.evaluate)(x, x))
    x, z = resolve(kernel, X, Z), resolve(kernel, Z, Z)
    return Grid(kernel, kernel._features(x, z), kernel._features(z, z), None)


def block_entries() -> int:
    """Entries in a block: few enough for a CPU's cache, and enough to occupy an accelerator."""
    return 5 * 2**19 if jax.default_backend() == "cpu" else 2**25


def block(grid: Grid, index: Array, finish: Callable[[Array], Array] = lambda K: K) -> Array:
    """finish(K[index]). Passing `finish` in lets the compiler fuse it with the kernel's formula."""
    kernel, A, B = grid.kernel, take_rows(grid.rows, index), grid.columns

    def on_diagonal() -> Array | bool:
        if grid.diagonal is None:
            return False
        return index[:, None] == jnp.arange(count_rows(B), dtype=index.dtype)[None, :]

    def fast() -> Array:
        K = kernel._matrix(A, B, careful=False)
        return finish(K if grid.diagonal is None else jnp.where(on_diagonal(), grid.diagonal[index, None], K))

    def careful() -> Array:
        return finish(kernel._matrix(A, B, careful=True))

    cancels = jax.lax.stop_gradient(kernel)._cancels(*jax.lax.stop_gradient((A, B)), on_diagonal)
    return careful() if cancels is None else jax.lax.cond(cancels, careful, fast)


def map_blocks(grid: Grid, finish: Callable[[Array], Array] = lambda K: K) -> Array:
    """finish(K), for a `finish` that treats each row by itself."""
    n, m = count_rows(grid.rows), count_rows(grid.columns)
    size = max(block_entries() // (m * grid.kernel._width(grid.columns)), 1)
    size = size - size % 64 if size > 64 else size
    if size >= n:
        return block(grid, jnp.arange(n, dtype=jnp.int32), finish)

    # Without the checkpoint, a gradient would keep every block.
    @jax.checkpoint
    def rows_from(start: Array) -> Array:
        return block(grid, start + jnp.arange(size, dtype=jnp.int32), finish)

    def write(i: Array, result: Array) -> Array:
        # The last block overlaps the one before. Padding instead would copy the whole result.
        start = jnp.minimum(i * size, n - size).astype(jnp.int32)
        return jax.lax.dynamic_update_slice_in_dim(result, rows_from(start), start, 0)

    shape = jax.eval_shape(finish, jax.ShapeDtypeStruct((n, m), jnp.result_type(float)))
    return jax.lax.fori_loop(0, -(-n // size), write, jnp.zeros(shape.shape, shape.dtype))


def product(grid: Grid, v: Array) -> Array:
    """K v for v of shape (m,) or (m, c), without storing K."""
    return map_blocks(grid, lambda K: dot(K, v))
