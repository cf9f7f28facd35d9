"""Kernel matrices, a block of rows at a time. Everything here is traceable."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core import PyTree, count_rows, take_rows
from ..kernels import Kernel, Points
from ..kernels.points import resolve, resolve_pair
from ..linalg.blocks import GROUP, block_entries, sweep_rows

# Up to this much work, the careful formula takes a few milliseconds. Small fits go on to the last digits of
# K, and their gaps assume that those are right.
_LITTLE_WORK = 2**23
# A user's kernel compiles anew at each edit. Up to this much work, a second formula would take longer to
# compile than it saves.
_USERS_WORK = 2**28


class Grid(NamedTuple):
    """A kernel matrix that has not been computed yet."""

    kernel: Kernel
    rows: PyTree
    columns: PyTree
    diagonal: Array | None  # Set where the rows and the columns are the same points.
    offset: Array | None = None  # Row i is then the same point as column i + offset.

    @property
    def features(self) -> int:
        """The numbers that the kernel keeps for a point."""
        return sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(self.columns))

    def among(self, index: Array) -> "Grid":
        """K[index][:, index], of a grid whose rows and columns are the same points."""
        features, diagonal = take_rows((self.rows, self.diagonal), index)
        return Grid(self.kernel, features, features, diagonal)


def make_grid(kernel: Kernel, X: Points, Z: Points | None) -> Grid:
    if Z is None:
        x = resolve(kernel, X, X)
        features = kernel._features(x, x)
        return Grid(kernel, features, features, jax.vmap(kernel.evaluate)(x, x))
    x, z = resolve_pair(kernel, X, Z)
    return Grid(kernel, kernel._features(x, z), kernel._features(z, z), None)


def block(grid: Grid, index: Array, finish: Callable[[Array], PyTree] = lambda K: K) -> Any:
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

    work = count_rows(grid.rows) * sum(leaf.size for leaf in jax.tree.leaves(B))
    if grid.offset is None and work <= (_LITTLE_WORK if kernel._proven() else _USERS_WORK):
        return careful()
    cancels = jax.lax.stop_gradient(kernel)._cancels(*jax.lax.stop_gradient((A, B)), on_diagonal)
    return careful() if cancels is None else jax.lax.cond(cancels, careful, fast)


def block_rows(grid: Grid) -> int:
    size = max(block_entries() // (count_rows(grid.columns) * grid.kernel._width(grid.columns)), 1)
    return size - size % GROUP if size > GROUP else size


def map_blocks(grid: Grid, finish: Callable[[Array], Array] = lambda K: K) -> Array:
    """finish(K), for a `finish` that treats each row by itself."""
    visit = lambda K: (finish(K), None)
    return sweep_rows(partial(block, grid), count_rows(grid.rows), block_rows(grid), visit)[0]
