"""Eigenpairs of a semidefinite matrix: where rounding cuts them off, and the top ones from products."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Scalar, dot, epsilon, jit_briefly, safe_divide, to_device, working_dtype
from ..core.errors import ConvergenceWarning, warn
from ..core.memory import require_room
from ..core.tracing import namespace, surely, while_loop
from .cg import Map

# Eigenvalues below this many roundings of the largest count as 0. Their noise does not grow with n.
_CUTOFF = 16
# Up to this many points, all the eigenpairs cost no more than compiling the iteration.
_DENSE = 2048
_MAX_PASSES = 100


class Eigenpairs(NamedTuple):
    """Descending. At or below the cut-off, both the value and the vector are 0."""

    values: Array
    vectors: Array  # In columns. The first entry that reaches a tenth of the largest is positive.
    cutoff: Array


def plan_eigenpairs(n: int, count: int | None, advice: str) -> tuple[int, bool]:
    """How many vectors to iterate on, and whether to diagonalise K instead. It raises if they do not fit."""
    block = n if count is None else count + max(count // 4, 8)
    dense = n <= _DENSE or 8 * block >= n
    size = n * (5 * n if dense else 24 * block) * working_dtype().itemsize
    require_room(f"{count or n} eigenvectors on {n} points need", advice, device=size)
    return block, dense


def rounding_cutoff(largest: Scalar, smallest: Scalar) -> Any:
    """The size up to which eigenvalues are noise, given the two extreme ones."""
    # A negative eigenvalue measures the noise in a kernel whose values have lost digits.
    eps = float(np.finfo(working_dtype()).eps)
    return namespace(largest).maximum(_CUTOFF * eps * largest, -2 * smallest)


@jit_briefly
def tidy_eigenpairs(values: Array, vectors: Array, valid: Array) -> Eigenpairs:
    """From descending values, and vectors for the first of them."""
    cutoff = rounding_cutoff(values[0], values[-1])
    valid &= values[-1] >= -1e-3 * values[0]
    values, size = values[: vectors.shape[1]], jnp.abs(vectors)
    first = jnp.argmax(size >= 0.1 * size.max(0, keepdims=True), 0)
    keep = jnp.where(valid, values > cutoff, jnp.nan)
    signs = jnp.sign(jnp.take_along_axis(vectors, first[None], 0))
    return Eigenpairs(jnp.abs(values) * keep, vectors * signs * keep[None], cutoff)


class _Ritz(NamedTuple):
    values: Array
    vectors: Array
    images: Array  # A · vectors.
    excess: Array  # The worst residual over its tolerance.


def top_eigenpairs(times: Map, trace: Array, n: int, count: int, block: int) -> Eigenpairs:
    """Block Lanczos with a thick restart. Each pass takes one product with `block` columns.

    `times` multiplies by the matrix over its trace, so that no square overflows.
    """
    start = jnp.linalg.qr(to_device(np.random.default_rng(0).standard_normal((n, 3 * block))))[0]
    # Blocks of one width share one compiled product.
    images = jnp.concatenate([times(part) for part in jnp.split(start, 3, 1)], 1)

    def step(state: tuple[_Ritz, int]) -> tuple[_Ritz, Any]:
        ritz, passes = state
        new = _directions(ritz, block=block)
        V, AV = jnp.concatenate([ritz.vectors, new], 1), jnp.concatenate([ritz.images, times(new)], 1)
        return _extract(V, AV, count=count, keep=3 * block), passes + 1

    # Two passes at least: if K is nearly I, random vectors have small residuals and yet miss the top.
    going = lambda state: ((state[0].excess > 1) | (state[1] < 2)) & (state[1] < _MAX_PASSES)
    ritz, _ = while_loop(going, step, (_extract(start, images, count=count, keep=3 * block), 0))
    if warned := surely(ritz.excess > 1):
        warn(
            f"After {_MAX_PASSES} products with K, an eigenvector's residual is {ritz.excess:.3g} times its "
            "tolerance, because the eigenvalues lie close together. Raise rank, or lengthen the lengthscale.",
            ConvergenceWarning,
        )
    valid = (ritz.excess <= 1) | warned  # A traced run cannot warn, so it gives NaN.
    return tidy_eigenpairs(ritz.values * trace, ritz.vectors[:, :count], valid)


@jit_briefly
def _directions(ritz: _Ritz, *, block: int) -> Array:
    # Householder's method gives new orthonormal directions even where the residuals are 0.
    residuals = ritz.images[:, :block] - ritz.vectors[:, :block] * ritz.values[None, :block]
    return jnp.linalg.qr(jnp.concatenate([ritz.vectors, residuals], 1))[0][:, -block:]


@jit_briefly
def _extract(V: Array, AV: Array, *, count: int, keep: int) -> _Ritz:
    # Rounding would build up in the basis from pass to pass. One Newton step makes it orthonormal again.
    mend = 1.5 * jnp.eye(V.shape[1], dtype=V.dtype) - 0.5 * dot(V.T, V)
    values, rotation = jnp.linalg.eigh(dot(mend, dot(dot(V.T, AV), mend)))
    values, rotation = values[::-1][:keep], dot(mend, rotation[:, ::-1][:, :keep])
    vectors, images, eps = dot(V, rotation), dot(AV, rotation), epsilon(V)
    residuals = jnp.linalg.norm((images - vectors * values[None])[:, :count], axis=0)
    tolerance = eps**0.6 * values[:count] + _CUTOFF * eps * values[0]
    return _Ritz(values, vectors, images, jnp.max(safe_divide(residuals, tolerance)))
