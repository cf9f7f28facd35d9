"""Sums over the features of all pairs of points, without an n × m × d array."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

# Features added in one fused pass over the matrix.
_CHUNK = 8


def sum_differences(term: Callable[[Array], Array], X: Array, Z: Array, scale: Array) -> Array:
    """Σ_j term((X[a, j] − Z[b, j]) · scale[j]) for all a and b. `term(0)` must be 0.

    Subtracting before scaling keeps close points exact however far they lie from the origin.
    """
    d = X.shape[1]
    scale = jnp.broadcast_to(scale, (d,))

    def add(chunk: tuple[Array, ...]) -> Array:
        terms = [term((x[:, None] - z[None, :]) * s) for x, z, s in zip(*chunk, strict=True)]
        return sum(terms[1:], terms[0])

    if d <= _CHUNK:
        # The barrier makes the columns contiguous before the loop that reads them.
        return add((X.T, jax.lax.optimization_barrier(Z.T), scale))
    passes = -(-d // _CHUNK)
    size = -(-d // passes)

    def split(array: Array) -> Array:
        padding = [(0, passes * size - d)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(passes, size, *array.shape[1:])

    total, _ = jax.lax.scan(
        lambda total, chunk: (total + jax.checkpoint(add)(chunk), None),
        jnp.zeros((len(X), len(Z)), X.dtype),
        (split(X.T), split(Z.T), split(scale)),
    )
    return total
