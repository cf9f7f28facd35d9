"""The whole of a kernel matrix or its product; from one triangle, where that pays."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, count_rows, dot, take_rows, working_dtype
from ..linalg.blocks import GROUP, block_entries, keep_rows, times_transpose
from .grid import Grid, block, map_blocks

# The numbers in a point's features, beyond which an entry costs more to compute than to transpose.
_WIDE = 256


def whole(grid: Grid) -> Array:
    """K."""
    n, size = count_rows(grid.rows), _tile_size(grid)
    if not is_mirrored(grid):
        return map_blocks(grid)

    def write(K: Array, tile: Array, firsts: Array) -> Array:
        i, j = jnp.minimum(firsts, n - size)
        return jax.lax.dynamic_update_slice(jax.lax.dynamic_update_slice(K, tile.T, (j, i)), tile, (i, j))

    return _fold_tiles(grid, size, lambda tile, _: tile, write, jnp.zeros((n, n), working_dtype()))


def is_mirrored(grid: Grid) -> bool:
    """Whether `whole` computes one triangle only."""
    return bool(_tile_size(grid)) and grid.features >= _WIDE


def product(grid: Grid, v: Array) -> Array:
    """K v for v of shape (m,) or (m, c), without storing K."""
    if not (size := _tile_size(grid)):
        return map_blocks(grid, lambda K: dot(K, v))
    start = lambda first: jnp.minimum(first, len(v) - size)
    # The last tiles overlap those before them.
    fresh = lambda first, part: keep_rows(start(first) + jnp.arange(size, dtype=jnp.int32) >= first, part)
    part = lambda whole, first: jax.lax.dynamic_slice_in_dim(whole, start(first), size)

    def multiply(tile: Array, firsts: Array) -> tuple[Array, Array]:
        i, j = firsts
        mirrored = jnp.where(i == j, 0, times_transpose(tile, fresh(i, part(v, i))))
        return dot(tile, fresh(j, part(v, j))), mirrored

    def add(total: Array, pair: tuple[Array, Array], firsts: Array) -> Array:
        for first, new in zip(firsts, pair, strict=True):
            new = part(total, first) + fresh(first, new)
            total = jax.lax.dynamic_update_slice_in_dim(total, new, start(first), 0)
        return total

    return _fold_tiles(grid, size, multiply, add, jnp.zeros_like(v))


def _tile_size(grid: Grid) -> int:
    """0 if symmetry is no help. A kernel that may lack it is computed in full, so that tests can see that."""
    if grid.diagonal is None or grid.offset is not None or not grid.kernel._symmetric():
        return 0
    n = count_rows(grid.rows)
    count = math.ceil(n / max(math.isqrt(block_entries() // (2 * grid.kernel._width(grid.rows))), 1))
    return GROUP * math.ceil(n / count / GROUP) if count >= 4 and n >= 256 else 0


def _fold_tiles(
    grid: Grid, size: int, finish: Callable[[Array, Array], PyTree], add: Callable[..., Array], total: Array
) -> Array:
    """add(total, finish(tile, firsts), firsts) for each tile on or below the diagonal."""
    n = count_rows(grid.rows)

    @jax.checkpoint
    def tile(firsts: Array) -> Any:
        rows, columns = jnp.minimum(firsts, n - size)[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
        narrow = grid._replace(columns=take_rows(grid.columns, columns), offset=-columns[0])
        return block(narrow, rows, lambda K: finish(K, firsts))

    corners = size * np.stack(np.tril_indices(-(-n // size)), 1).astype(np.int32)
    return jax.lax.scan(lambda total, firsts: (add(total, tile(firsts), firsts), None), total, corners)[0]
