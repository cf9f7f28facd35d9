"""Sums over the nonzero entries of a vector only. At a kinked loss's optimum, most rows have settled."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

# Below this length, skipping zeros saves less than it costs to compile.
_LONG = 4096


def sum_over_support(
    v: Array, size: int, part: Callable[[Array, Array], Array], dense: Callable[[], Array], most: float = 0.7
) -> Array:
    """dense(); or, if v is mostly zero, the same as a sum of part(index, v[index]) over chunks of `size`."""
    # The loop's many small steps would starve an accelerator.
    if len(v) < _LONG or jax.default_backend() != "cpu":
        return dense()
    count = jnp.count_nonzero(v)

    def sparse() -> Array:
        (index,) = jnp.nonzero(v, size=len(v) + size)
        values = jnp.where(jnp.arange(len(index)) < count, v[index], 0)
        chunk = lambda array, i: jax.lax.dynamic_slice_in_dim(array, i * size, size)
        shape = jax.eval_shape(dense)
        add = lambda i, total: total + part(chunk(index, i), chunk(values, i))
        return jax.lax.fori_loop(0, -(-count // size), add, jnp.zeros(shape.shape, shape.dtype))

    return jax.lax.cond(count < most * len(v), sparse, dense)
