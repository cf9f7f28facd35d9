"""Passes over a large matrix, a block of rows at a time. Everything here is traceable."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..core import PyTree, by_row, dot
from ..core.devices import default_device
from ..core.division import current_division
from ..core.memory import LEAST_DEVICE_BYTES, device_size

GROUP = 64  # Blocks have a multiple of this many rows, where they can.
# Below this length, skipping zeros saves less than it costs to compile.
_LONG = 4096

# Of a block and its rows of some vectors: a result for each row, and a total that is linear in the vectors.
Visit = Callable[..., tuple[PyTree, PyTree]]


def sweep_rows(rows_of: Callable[..., PyTree], n: int, size: int, visit: Visit, *vectors: Array) -> Any:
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

    def add(state: PyTree, first: Array) -> tuple[Any, None]:
        (rows, total), start = part(first), jnp.minimum(first, n - size)
        write = lambda whole, new: jax.lax.dynamic_update_slice_in_dim(whole, new, start, 0)
        return (jax.tree.map(write, state[0], rows), jax.tree.map(jnp.add, state[1], total)), None

    rows, total = jax.eval_shape(part, jnp.int32(0))
    # vmap batches `lax.empty` unasked, which would copy K for each member of the batch.
    rows = jax.tree.map(lambda leaf: jnp.zeros((n, *leaf.shape[1:]), leaf.dtype), rows)
    # Backwards, so that the overlap is last written from unmasked vectors.
    firsts = jnp.arange(0, n, size, dtype=jnp.int32)
    return jax.lax.scan(add, (rows, jax.tree.map(jnp.zeros_like, total)), firsts, reverse=True)[0]


def keep_rows(mask: Any, v: Array) -> Array:
    """v, with zeros in the other rows."""
    return jnp.where(by_row(mask, v), v, 0)


def times_transpose(K: Array, v: Array) -> Array:
    """Kᵀv, without a transposed copy of K. Summing in groups is faster, and rounds several times less."""
    if v.ndim > 1:
        return dot(v.T, K).T
    if len(v) % GROUP:
        return dot(jnp.stack([v, v]), K)[0]  # A product of matrices forms groups of its own.
    return jnp.sum(dot(v.reshape(-1, 1, GROUP), K.reshape(-1, GROUP, K.shape[1])), (0, 1))


def block_entries() -> int:
    """Entries in a block: few enough for a CPU's cache; on an accelerator, about 1% of its memory."""
    if (device := default_device()).platform == "cpu":
        return 5 * 2**19
    return min(max((device_size(device) or LEAST_DEVICE_BYTES) // 400, 2**22), 2**28)


def skips_zeros(v: Array) -> bool:
    """Whether `sum_over_support` ever does. Its many small steps would starve an accelerator or a mesh."""
    return len(v) >= _LONG and jax.default_backend() == "cpu" and not current_division()


def sum_over_support(
    v: Array, size: int, part: Callable[[Array, Array], Array], dense: Callable[[], Array], most: float = 0.7
) -> Array:
    """dense(); or, if v is mostly zero, the same as a sum of part(index, v[index]) over chunks of `size`."""
    if not skips_zeros(v):
        return dense()
    shape = jax.eval_shape(dense)
    sparse = lambda: over_support(v, size, part, jnp.zeros(shape.shape, shape.dtype))
    return jax.lax.cond(jnp.count_nonzero(v) < most * len(v), sparse, dense)


def over_support(v: Array, size: int, part: Callable[[Array, Array], Array], total: Array) -> Array:
    """`total` plus part(index, v[index]), for the entries that are not 0, in chunks of `size`."""
    count, (index,) = jnp.count_nonzero(v), jnp.nonzero(v, size=len(v) + size)
    values = jnp.where(jnp.arange(len(index)) < count, v[index], 0)
    chunk = lambda array, i: jax.lax.dynamic_slice_in_dim(array, i * size, size)
    add = lambda i, total: total + part(chunk(index, i), chunk(values, i))
    return jax.lax.fori_loop(0, -(-count // size), add, total)
