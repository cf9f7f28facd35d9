"""Inverses and eigenvectors of dense symmetric matrices."""

import jax
import jax.numpy as jnp
from jax import Array

from ..core import dot, epsilon, safe_divide, safe_sqrt
from .blocks import block_entries, sweep_rows

# cuSOLVER takes a workspace for each matrix of a batch, however small, and may count the total in 32 bits.
# In numbers: for Jacobi's method, which JAX chooses up to 32 rows, and for divide and conquer.
_JACOBI_ROWS, _JACOBI_WORK, _DIVIDE_WORK = 32, 2**11, 2**18
# A workspace this small is never worth a loop.
_LEAST_WORK = 2**24
LIFT = 64  # In roundings of its diagonal. It keeps a computed Hessian definite.


def outer_square(A: Array) -> Array:
    """A Aᵀ. Working by halves skips most of one triangle."""
    if (half := len(A) // 2) < 256:
        return dot(A, A.T)
    corner = dot(A[half:], A[:half].T)
    return jnp.block([[outer_square(A[:half]), corner.T], [corner, outer_square(A[half:])]])


def inverse_root(A: Array) -> Array:
    """T with TᵀT = (I + A)⁻¹, for a positive semidefinite A."""
    identity = jnp.eye(len(A), dtype=A.dtype)
    lower = jax.lax.linalg.cholesky(identity + A, symmetrize_input=False)
    return jax.scipy.linalg.solve_triangular(lower, identity, lower=True)


def inverse_and_logdet(A: Array) -> tuple[Array, Array]:
    """Of I + A, for a positive semidefinite A. Working by halves skips the triangular factor's zeros."""
    lower = jax.lax.linalg.cholesky(jnp.eye(len(A), dtype=A.dtype) + A, symmetrize_input=False)

    def invert(L: Array) -> Array:
        if (half := len(L) // 2) < 400:
            return jax.scipy.linalg.solve_triangular(L, jnp.eye(len(L), dtype=L.dtype), lower=True)
        top, bottom = invert(L[:half, :half]), invert(L[half:, half:])
        corner = -dot(bottom, dot(L[half:, :half], top))
        return jnp.block([[top, jnp.zeros_like(corner.T)], [corner, bottom]])

    def square(T: Array) -> Array:
        if (half := len(T) // 2) < 400:
            return dot(T.T, T)
        corner = T[half:, :half]
        side = dot(corner.T, T[half:, half:])
        top = square(T[:half, :half]) + dot(corner.T, corner)
        return jnp.block([[top, side], [side.T, square(T[half:, half:])]])

    return square(invert(lower)), 2 * jnp.sum(jnp.log(jnp.diagonal(lower)))


def pseudo_inverse(A: Array) -> Array:
    """A generalised inverse of a positive semidefinite A, whatever the units of its rows."""
    if len(A) == 1:
        return safe_divide(1, A)
    scale = safe_divide(1, safe_sqrt(jnp.diagonal(A)))
    values, vectors = jnp.linalg.eigh(scale[:, None] * A * scale[None])
    inverses = safe_divide(1, jnp.where(values > 256 * epsilon(A) * values[-1], values, 0))
    return dot(scale[:, None] * vectors * inverses[None], vectors.T * scale[None])


def eigh_each(A: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of each A[i], in batches whose workspace is about one block."""
    n, c, _ = A.shape
    work = _JACOBI_WORK if c <= _JACOBI_ROWS else max(_DIVIDE_WORK, 8 * c * c)
    if n <= (size := max(max(block_entries(), _LEAST_WORK) // work, 1)):
        return jnp.linalg.eigh(A)
    return sweep_rows(lambda rows, finish: finish(A[rows]), n, size, lambda B: (jnp.linalg.eigh(B), None))[0]
