"""Kernel matrices and their products, a block of rows at a time. Everything here is traceable."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core.arithmetic import dot
from ..core.arrays import PyTree, count_rows, take_rows
from ..kernels.base import Kernel
from ..kernels.points import Points, resolve, resolve_pair
from .memory import block_entries

GROUP = 64  # Blocks have a multiple of this many rows, where they can.
# Up to this much work, the careful formula takes a few milliseconds. Small fits go on to the last digits of
# K, and their gaps assume that those are right.
_LITTLE_WORK = 2**23

# Of a block and its rows of some vectors: a result for each row, and a total that is linear in the vectors.
Visit = Callable[..., tuple[PyTree, PyTree]]


class Grid(NamedTuple):
    """A kernel matrix that has not been computed yet."""

    kernel: Kernel
    rows: PyTree
    columns: PyTree
    diagonal: Array | None  # Set where the rows and the columns are the same points.
    offset: Array | None = None  # Row i is then the same point as column i + offset.


def make_grid(kernel: Kernel, X: Points, Z: Points | None) -> Grid:
    if Z is None:
        x = resolve(kernel, X, X)
        features = kernel._features(x, x)
        return Grid(kernel, features, features, jax.vmap(kernel.evaluate)(x, x))
    x, z = resolve_pair(kernel, X, Z)
    return Grid(kernel, kernel._features(x, z), kernel._features(z, z), None)


def block(grid: Grid, index: Array, finish: Callable[[Array], Any] = lambda K: K) -> Any:
    """finish(K[index]). Passing `finish` in lets the compiler fuse it with the kernel's formula."""
    kernel, A, B = grid.kernel, take_rows(grid.rows, index), grid.columns

    def on_diagonal() -> Array | bool:
        if grid.diagonal is None:
            return False
        own = index if grid.offset is None else index + grid.offset
        return own[:, None] == jnp.arange(count_rows(B), dtype=index.dtype)[None, :]

    def fast() -> Any:
        K = kernel._matrix(A, B, careful=False)
        return finish(K if grid.diagonal is None else jnp.where(on_diagonal(), grid.diagonal[index, None], K))

    def careful() -> Any:
        return finish(kernel._matrix(A, B, careful=True))

    cancels = jax.lax.stop_gradient(kernel)._cancels(*jax.lax.stop_gradient((A, B)), on_diagonal)
    work = count_rows(grid.rows) * sum(leaf.size for leaf in jax.tree.leaves(B))
    if cancels is None or (grid.offset is None and work <= _LITTLE_WORK):
        return careful()
    return jax.lax.cond(cancels, careful, fast)


def block_rows(grid: Grid) -> int:
    size = max(block_entries() // (count_rows(grid.columns) * grid.kernel._width(grid.columns)), 1)
    return size - size % GROUP if size > GROUP else size


def sweep_rows(rows_of: Callable[..., Any], n: int, size: int, visit: Visit, *vectors: Array) -> Any:
    """visit(K, *vectors), where rows_of(index, finish) is finish(K[index])."""
    if size >= n:
        return rows_of(jnp.arange(n, dtype=jnp.int32), lambda K: visit(K, *vectors))

    # Without the checkpoint, a gradient would keep every block.
    @jax.checkpoint
    def part(first: Array) -> Any:
        # The last block overlaps the one before. Padding instead would copy the whole result.
        index = jnp.minimum(first, n - size) + jnp.arange(size, dtype=jnp.int32)
        own = [keep_rows(index >= first, jax.lax.dynamic_slice_in_dim(v, index[0], size)) for v in vectors]
        return rows_of(index, lambda K: visit(K, *own))

    def add(state: Any, first: Array) -> tuple[Any, None]:
        (rows, total), start = part(first), jnp.minimum(first, n - size)
        write = lambda whole, new: jax.lax.dynamic_update_slice_in_dim(whole, new, start, 0)
        return (jax.tree.map(write, state[0], rows), jax.tree.map(jnp.add, state[1], total)), None

    rows, total = jax.eval_shape(part, jnp.int32(0))
    rows = jax.tree.map(lambda leaf: jnp.zeros((n, *leaf.shape[1:]), leaf.dtype), rows)
    # Backwards, so that the overlap is last written from unmasked vectors.
    firsts = jnp.arange(0, n, size, dtype=jnp.int32)
    return jax.lax.scan(add, (rows, jax.tree.map(jnp.zeros_like, total)), firsts, reverse=True)[0]


def keep_rows(mask: Array, v: Array) -> Array:
    """v, with zeros in the other rows."""
    return jnp.where(mask.reshape(-1, *(1,) * (v.ndim - 1)), v, 0)


def sweep(grid: Grid, visit: Visit, *vectors: Array) -> Any:
    rows_of = lambda index, finish: block(grid, index, finish)
    return sweep_rows(rows_of, count_rows(grid.rows), block_rows(grid), visit, *vectors)


def map_blocks(grid: Grid, finish: Callable[[Array], Array] = lambda K: K) -> Array:
    """finish(K), for a `finish` that treats each row by itself."""
    return sweep(grid, lambda K: (finish(K), None))[0]


def times_transpose(K: Array, v: Array) -> Array:
    """Kᵀv, without a transposed copy of K. Summing in groups is faster, and rounds several times less."""
    if v.ndim > 1:
        return dot(v.T, K).T
    if len(v) % GROUP:
        return dot(jnp.stack([v, v]), K)[0]  # A product of matrices forms groups of its own.
    return jnp.sum(dot(v.reshape(-1, 1, GROUP), K.reshape(-1, GROUP, K.shape[1])), (0, 1))
