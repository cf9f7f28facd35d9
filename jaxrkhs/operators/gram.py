"""The public functions that evaluate a kernel on many points."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Batch, PyTree, count_rows, epsilon, jit, safe_sqrt, to_device, working_dtype
from ..core.batches import require_aligned
from ..core.checks import as_numeric, require_finite, warn_if_underflowed
from ..core.devices import on_one_device
from ..core.errors import PrecisionWarning, warn
from ..core.memory import apparent_rows, require_room
from ..core.padding import crop, is_small, padded_size, rearrange, repeat_rows, size_for, take, with_zeros
from ..core.times import keeping_times
from ..core.tracing import if_concrete, is_traced, surely
from ..kernels import Kernel, KernelLike, Points, prepare, prepare_like
from ..kernels.inputs.tables import in_order_of
from ..kernels.overflow import overflows, warn_if_overflowed
from ..kernels.points import Unkept, resolve, resolve_pair
from ..kernels.standard import DotProduct
from .grid import make_grid
from .matrix import matrix
from .symmetry import product


@on_one_device
@keeping_times
def gram(kernel: KernelLike, X: Batch, Z: Batch = None) -> Array:
    """The matrix K[i, j] = k(X[i], Z[j]), with Z = X by default.

    The first axis of X and Z counts points. A matrix that cannot fit in memory raises `TooLargeError`.
    """
    kernel, rows, columns = _prepare(kernel, X, Z, copies=1)
    K = padded_matrix(kernel, rows, columns)
    if columns is not None or not kernel._proven():
        warn_if_overflowed(kernel, K)
    elif not kernel._stationary():
        # No entry of a semidefinite matrix exceeds the largest on its diagonal.
        _check_diagonal(kernel, rows, rearrange(lambda xp, K: K.diagonal(), K))
    return K


@on_one_device
@keeping_times
def gram_diag(kernel: KernelLike, X: Batch) -> Array:
    """The vector k(X[i], X[i])."""
    kernel, points = prepare(kernel, X, mark=Unkept)
    _check_diagonal(kernel, points, own := diagonal(kernel, points))
    return own


@if_concrete
def _check_diagonal(kernel: Kernel, X: Points, own: Array) -> None:
    warn_if_overflowed(kernel, own)
    vanished = isinstance(kernel, DotProduct) and not np.asarray(own).any()
    if vanished and any(np.asarray(leaf).any() for leaf in jax.tree.leaves(X.values)):
        warn(f"The kernel underflows to 0 in {own.dtype}. Scale X to about unit size.", PrecisionWarning)


@on_one_device
@keeping_times
def gram_matvec(kernel: KernelLike, X: Batch, Z: Batch, v: Batch) -> Array:
    """gram(kernel, X, Z) @ v without storing the matrix, for v of shape (m,) or (m, c). Z may be None."""
    kernel, rows, columns = _prepare(kernel, X, Z)
    require_aligned(**({"X": X} if Z is None else {"Z": Z}), v=v)
    return checked_matvec(kernel, rows, columns, as_coefficients(v, "v", columns or rows))


@on_one_device
@keeping_times
def distance(kernel: KernelLike, X: Batch, Z: Batch = None) -> Array:
    """The matrix ‖k(x, ·) − k(z, ·)‖ = √(k(x, x) + k(z, z) − 2 k(x, z)).

    The subtraction cannot resolve distances below about √(eps · k(x, x)). If even the largest distance
    is near that level, a `PrecisionWarning` says so.
    """
    kernel, rows, columns = _prepare(kernel, X, Z, copies=2)
    result, unresolved, negative = _padded(_distance, kernel, rows, columns)
    warn_if_overflowed(kernel, result)
    if surely(negative):
        raise ValueError(
            "kernel is not positive semidefinite: a squared distance is negative. rk.check_kernel tells more."
        )
    if surely(unresolved):
        warn(
            f"The distances between these points are lost in the rounding of k(x, x) in {result.dtype}. "
            "Centre X, or shorten the lengthscale.",
            PrecisionWarning,
        )
    return crop(result, *_shape(rows, columns))


def as_coefficients(v: Batch, name: str, points: Points) -> Array:
    """`v` as a checked array with one row for each of the points."""
    array, m = as_numeric(v, name), count_rows(points.values)
    if array.ndim not in (1, 2) or len(array) != m:
        raise ValueError(f"{name} has shape {array.shape}, but {m} points need shape ({m},) or ({m}, c).")
    require_finite(array, name)
    if not isinstance(v, jax.Array):
        warn_if_underflowed(array, name)
    return to_device(v if isinstance(v, jax.Array) else array)


def _prepare(kernel: KernelLike, X: Batch, Z: Batch, copies: int = 0) -> tuple[Kernel, Points, Points | None]:
    """There must be room for that many copies of the matrix: by the inputs' shapes, and once encoded."""
    _require_room(apparent_rows(X), apparent_rows(X if Z is None else Z), copies)
    if Z is None or Z is X:
        (kernel, rows), columns = prepare(kernel, X, mark=Unkept), None
    else:
        kernel, columns = prepare(kernel, in_order_of(Z, X), "Z", Unkept)
        rows = prepare_like(kernel, X, columns, "X", "Z")
    _require_room(*_shape(rows, columns), copies)
    return kernel, rows, columns


def _shape(X: Points, Z: Points | None) -> tuple[int, int]:
    return count_rows(X), count_rows(Z or X)


def padded_shape(kernel: Kernel, X: Points, Z: Points | None, *others: PyTree) -> tuple[int, int]:
    """The padded shape of k(X, Z). A derivative could turn the repeats' weight of 0 into NaN."""
    if is_traced(kernel, X, Z, others):
        return _shape(X, Z)
    n = size_for(X, Z and max(padded_size(count_rows(Z)), 64))
    return n, n if Z is None else size_for(Z, n)


def _padded(fn: Callable[..., PyTree], kernel: Kernel, X: Points, Z: Points | None) -> Any:
    """fn(kernel, X, Z) for a function that returns a matrix, with padding if the matrix is small."""
    n, m = padded_shape(kernel, X, Z) if is_small(math.prod(_shape(X, Z))) else _shape(X, Z)
    return fn(kernel, repeat_rows(X, n), Z and repeat_rows(Z, m))


def padded_matrix(kernel: Kernel, X: Points, Z: Points | None) -> Array:
    """k(X, Z), by compiled code that other small shapes share."""
    return crop(_padded(matrix, kernel, X, Z), *_shape(X, Z))


def _require_room(n: int, m: int, copies: int) -> None:
    require_room(
        f"A {n} × {m} matrix in {working_dtype()} takes",
        "rk.gram_matvec multiplies by it without storing it, and so does rk.fit; or pass X in slices.",
        device=copies * n * m * working_dtype().itemsize,
    )


def matvec(kernel: Kernel, X: Points, Z: Points | None, v: Array) -> Array:
    """k(X, Z) v. A large product skips the zeros in v, unless a derivative may need them."""
    if Z is not None and not is_small(len(v) * count_rows(X)):
        Z, v = _without_zeros(Z, v, kernel, X) or (Z, v)
    n, m = padded_shape(kernel, X, Z, v)
    return crop(_matvec(kernel, repeat_rows(X, n), Z and repeat_rows(Z, m), with_zeros(v, m)), count_rows(X))


@if_concrete
def _without_zeros(Z: Points, v: Array, *others: PyTree) -> tuple[Points, Array]:
    idle, step = ~np.asarray(v).reshape(len(v), -1).any(1), -(-padded_size(len(v)) // 8)
    size = step * -(-max(int(np.sum(~idle)), 1) // step)  # Each size compiles anew.
    return take((Z, v), np.argsort(idle, kind="stable")[:size]) if size < len(v) else (Z, v)


def checked_matvec(kernel: Kernel, X: Points, Z: Points | None, v: Array) -> Array:
    """`matvec` for a result that goes to the user."""
    if overflows(kernel, result := matvec(kernel, X, Z, v)):
        # Padding has weight 0, and 0 · inf is nan. So only the points with weight are used.
        live = np.flatnonzero(np.asarray(v).reshape(len(v), -1).any(1))
        result = _matvec(kernel, X, *take((Z or X, v), live)) if live.size else jnp.zeros_like(result)
        warn_if_overflowed(kernel, result)
    return result


@jit
def _matvec(kernel: Kernel, X: Points, Z: Points | None, v: Array) -> Array:
    return product(make_grid(kernel, X, Z), v)


def diagonal(kernel: Kernel, X: Points) -> Array:
    return crop(_diagonal(kernel, repeat_rows(X, padded_shape(kernel, X, None)[0])), count_rows(X))


@jit
def _diagonal(kernel: Kernel, X: Points) -> Array:
    x = resolve(kernel, X, X)
    return jax.vmap(kernel.evaluate)(x, x)


@jit
def _distance(kernel: Kernel, X: Points, Z: Points | None) -> tuple[Array, Array, Array]:
    left, right = diagonal(kernel, X), diagonal(kernel, Z or X)
    size = left[:, None] + right[None, :]
    squared = size - 2 * matrix(kernel, X, Z)
    negative = jnp.any(squared < -1e-3 * jnp.abs(size))
    # What lies within the rounding of the sum is 0, so that equal points are at distance exactly 0.
    squared = jnp.where((squared <= 4 * epsilon(size) * size) & jnp.isfinite(size), 0, squared)
    x, z = resolve_pair(kernel, X, Z or X)
    differ = jax.tree.map(lambda a, b: jnp.any(a != b[:1]) | jnp.any(b != b[:1]), x, z)
    lost = squared.max() < 1e3 * epsilon(size) * (left.max() + right.max())
    lost &= jnp.isfinite(size).all()
    return safe_sqrt(squared), lost & jnp.any(jnp.stack(jax.tree.leaves(differ))), negative
