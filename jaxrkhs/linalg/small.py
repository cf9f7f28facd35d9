"""Inverses of small symmetric matrices."""

import jax
import jax.numpy as jnp
from jax import Array

from ..core.arrays import dot, epsilon, safe_divide, safe_sqrt


def inverse_root(A: Array) -> Array:
    """T with TᵀT = (I + A)⁻¹, for a positive semidefinite A."""
    identity = jnp.eye(len(A), dtype=A.dtype)
    lower = jax.lax.linalg.cholesky(identity + A, symmetrize_input=False)
    return jax.scipy.linalg.solve_triangular(lower, identity, lower=True)


def pseudo_inverse(A: Array) -> Array:
    """A generalised inverse of a positive semidefinite A, whatever the units of its rows."""
    if len(A) == 1:
        return safe_divide(1, A)
    scale = safe_divide(1, safe_sqrt(jnp.diagonal(A)))
    values, vectors = jnp.linalg.eigh(scale[:, None] * A * scale[None])
    inverses = safe_divide(1, jnp.where(values > 256 * epsilon(A) * values[-1], values, 0))
    return dot(scale[:, None] * vectors * inverses[None], vectors.T * scale[None])
