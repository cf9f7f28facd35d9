"""Eigenpairs of A = R K R for a diagonal R: all of them from the matrix, or the top ones from products."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.arithmetic import dot, safe_divide
from ..core.arrays import PyTree, epsilon, is_traced, to_device, working_dtype
from ..core.checks import first_bad_row
from ..core.compiling import jit_briefly
from ..core.control import frozen, namespace, while_loop
from ..core.errors import ENABLE_FLOAT64, ConvergenceWarning, warn
from ..core.memory import require_room
from ..kernels.base import Kernel
from ..kernels.points import Points
from .definite import require_valid_kernel
from .gram import diagonal, matrix, matvec

# Eigenvalues below this many roundings of the largest count as 0. Their noise does not grow with n.
_CUTOFF = 16
# Up to this many points, all the eigenpairs cost no more than compiling the iteration.
_DENSE = 2048
_MAX_PASSES = 100


class Scaled(NamedTuple):
    """A = diag(root) K diag(root)."""

    kernel: Kernel
    points: Points
    root: Array

    def times(self, V: Array) -> Array:
        return self.root[:, None] * matvec(self.kernel, self.points, None, self.root[:, None] * V)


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


def eigenpairs(A: Scaled, count: int | None, advice: str) -> Eigenpairs:
    """At least the top `count` pairs, or all n. They carry no derivatives.

    What would raise or warn gives NaN on traced inputs. `advice` is for a problem that is too large.
    """
    A, n = frozen(A), len(A.root)
    block, dense = plan_eigenpairs(n, count, advice)
    own = diagonal(A.kernel, A.points)
    if not is_traced(own):
        if (row := first_bad_row(~np.isfinite(own))) is not None:
            raise ValueError(
                f"kernel gives nan or inf at point {row}. Scale the points to about unit size, or "
                f"{ENABLE_FLOAT64}; in a kernel of your own, look for a division by 0."
            )
        if not A.kernel._proven():
            require_valid_kernel(A.kernel, A.points)
    pairs = _all_pairs(A) if dense or count is None else _top_pairs(A, own, count, block)
    if not is_traced(pairs) and not np.isfinite(pairs.values).all():
        raise ValueError(
            f"On these points the kernel is not positive semidefinite, or it overflows {A.root.dtype}. "
            "Scale the points to about unit size; rk.check_kernel tells more."
        )
    return pairs


@jit_briefly
def _all_pairs(A: Scaled) -> Eigenpairs:
    M = A.root[:, None] * matrix(A.kernel, A.points, None) * A.root[None]
    values, vectors = jnp.linalg.eigh(M)
    symmetric = jnp.max(jnp.abs(M - M.T)) <= 1e-3 * jnp.max(jnp.abs(M))
    return _tidy(values[::-1], vectors[:, ::-1], symmetric)


def rounding_cutoff(largest: Any, smallest: Any) -> Any:
    """The size up to which eigenvalues are noise, given the two extreme ones."""
    # A negative eigenvalue measures the noise in a kernel whose values have lost digits.
    eps = float(np.finfo(working_dtype()).eps)
    return namespace(largest).maximum(_CUTOFF * eps * largest, -2 * smallest)


@jit_briefly
def _tidy(values: Array, vectors: Array, valid: Array) -> Eigenpairs:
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


def _top_pairs(A: Scaled, own: Array, count: int, block: int) -> Eigenpairs:
    """Block Lanczos with a thick restart. Each pass takes one product of K with `block` columns."""
    n, trace = len(own), dot(own, A.root**2)
    unit = A._replace(root=safe_divide(A.root, jnp.sqrt(trace)))  # So that no square overflows.
    start = jnp.linalg.qr(to_device(np.random.default_rng(0).standard_normal((n, 3 * block))))[0]
    # Blocks of one width share one compiled product.
    images = jnp.concatenate([unit.times(part) for part in jnp.split(start, 3, 1)], 1)

    def step(state: tuple[_Ritz, Any]) -> tuple[_Ritz, Any]:
        ritz, passes = state
        new = _directions(ritz, block=block)
        V, AV = jnp.concatenate([ritz.vectors, new], 1), jnp.concatenate([ritz.images, unit.times(new)], 1)
        return _extract(V, AV, count=count, keep=3 * block), passes + 1

    # Two passes at least: if K is nearly I, random vectors have small residuals and yet miss the top.
    ritz, _ = while_loop(
        lambda state: ((state[0].excess > 1) | (state[1] < 2)) & (state[1] < _MAX_PASSES),
        step,
        (_extract(start, images, count=count, keep=3 * block), 0),
    )
    if not is_traced(ritz) and ritz.excess > 1:
        warn(
            f"After {_MAX_PASSES} products with K, an eigenvector's residual is {ritz.excess:.3g} times its "
            "tolerance, because the eigenvalues lie close together. Raise rank, or lengthen the lengthscale.",
            ConvergenceWarning,
        )
    valid = ritz.excess <= 1 if is_traced(ritz) else jnp.bool(True)
    return _tidy(ritz.values * trace, ritz.vectors[:, :count], valid)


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


@jax.custom_jvp
def with_derivative(values: Array, vectors: Array, A: Scaled) -> Array:
    """The eigenvalues, with dλ = uᵀ dA u. That needs no gap between them, and does not store K."""
    return values


@with_derivative.defjvp
def _with_derivative_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    values, vectors, A = primals
    U = without_derivative(vectors, A)
    slope = jax.jvp(lambda A: jnp.sum(U * A.times(U), 0), (A,), (tangents[2],))[1]
    return with_derivative(values, vectors, A), slope


@jax.custom_jvp
def without_derivative(vectors: PyTree, A: Scaled) -> PyTree:
    """The eigenvectors. Differentiating them in A raises, where holding them fixed would be wrong."""
    return vectors


@without_derivative.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "Eigenfunctions have no derivative in the kernel or the measure where eigenvalues meet, so only the "
        "eigenvalues can be differentiated, and only once. For the derivative of a norm, use "
        "rk.interpolate(kernel, X, y).norm(); to hold the decomposition fixed, use jax.lax.stop_gradient."
    )
