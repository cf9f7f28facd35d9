"""Users' inputs as points that a kernel can take."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.arrays import PyTree, is_traced, row_spec, show_shapes, take_rows, to_device, working_dtype
from ..core.compiling import jit, jit_briefly
from ..core.errors import ENABLE_FLOAT64, PrecisionWarning, warn
from .base import Kernel, encoded_rows
from .parameters import check_parameters
from .user import as_kernel


class Points(NamedTuple):
    """Points in the working precision, and what the cast to it dropped (None if nothing was cast)."""

    values: PyTree
    remainder: PyTree | None


def prepare(kernel: Any, X: Any, name: str = "X") -> tuple[Kernel, Points]:
    """Check a kernel and its inputs, and freeze the variables that the kernel's functions read."""
    kernel = as_kernel(kernel)
    kernel = jax.tree.map(_in_working_precision, kernel)
    check_parameters(kernel)
    rows = encoded_rows(kernel, X, name)
    points = _to_points(rows, X, keep_integers=False)
    try:
        bound = _bind(kernel, points)
    except (TypeError, IndexError):
        # Integers become floats, in which differences cannot wrap round, unless the kernel refuses them.
        if all(leaf.dtype.kind == "f" for leaf in jax.tree.leaves(rows)):
            raise
        points = _to_points(rows, X, keep_integers=True)
        bound = _bind(kernel, points)
    _check_values(bound, rows, points, points, name)
    return bound, points


def prepare_like(kernel: Kernel, X: Any, like: Points, name: str, other: str) -> Points:
    """A second set of points for a kernel that was prepared with `like`, which the user knows as `other`."""
    rows = encoded_rows(kernel, X, name)
    if show_shapes(row_spec(rows)) != show_shapes(row_spec(like.values)):
        raise ValueError(
            f"{name} has shape {show_shapes(rows)}, but {other} has shape {show_shapes(like.values)}. "
            "They must agree after the first axis, which counts points; pass one point x as x[None]."
        )
    integers = any(leaf.dtype.kind != "f" for leaf in jax.tree.leaves(like.values))
    points = _to_points(rows, X, keep_integers=integers)
    _check_values(kernel, rows, points, like, name)
    return points


def as_batch(kernel: Kernel, x: Any) -> Any:
    """One point as a batch of one."""
    if isinstance(x, Mapping):
        return {key: as_batch(kernel, field) for key, field in x.items()}
    if isinstance(x, tuple) and not kernel._encodes() and any(np.ndim(field) for field in x):
        return tuple(as_batch(kernel, field) for field in x)
    return x[None] if isinstance(x, jax.Array | np.ndarray) else [x]


def evaluate_pair(kernel: Kernel, x: Any, z: Any) -> Array:
    kernel, left = prepare(kernel, as_batch(kernel, x), "x")
    right = prepare_like(kernel, as_batch(kernel, z), left, "z", "x")
    return _evaluate_pair(kernel, left, right)


@jit
def _evaluate_pair(kernel: Kernel, x: Points, z: Points) -> Array:
    return kernel.evaluate(take_rows(resolve(kernel, x, z), 0), take_rows(resolve(kernel, z, z), 0))


def resolve(kernel: Kernel, points: Points, reference: Points) -> PyTree:
    """The arrays that the kernel computes on.

    A stationary kernel is free to move the origin into the reference points. That makes room for the
    digits that the cast dropped, such as the seconds of a timestamp.
    """
    if not kernel._stationary() or (points.remainder is None and reference.remainder is None):
        return points.values

    def shift(values: Array, anchor: Array) -> Array:
        low, high = anchor.min(0, keepdims=True), anchor.max(0, keepdims=True)
        # Within a factor of two, the subtraction is exact. Beyond it there is nothing to gain.
        origin = jnp.where((high <= 2 * low) | (low >= 2 * high), low + (high - low) / 2, 0)
        # The barrier keeps the compiler from adding the remainder first.
        return jax.lax.optimization_barrier(values - jax.lax.stop_gradient(origin))

    shifted = jax.tree.map(shift, points.values, reference.values)
    return shifted if points.remainder is None else jax.tree.map(jnp.add, shifted, points.remainder)


def _in_working_precision(leaf: Any) -> Any:
    return to_device(leaf) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else leaf


def _bind(kernel: Kernel, points: Points) -> Kernel:
    return kernel._bind(row_spec(points.values))


def _to_points(rows: PyTree, original: Any, keep_integers: bool) -> Points:
    dtype = working_dtype()
    if isinstance(original, jax.Array) and original.dtype == dtype and original.shape == np.shape(rows):
        return Points(to_device(original), None)  # Already on the device: spare the copy.

    def cast(leaf: Any) -> Array:
        if not keep_integers or leaf.dtype.kind == "f":
            return to_device(leaf)
        integer = jax.dtypes.canonicalize_dtype(int)
        if not is_traced(leaf) and np.any(leaf.astype(integer) != leaf):
            raise ValueError(f"The kernel needs integers, but its inputs overflow {integer}. Renumber them.")
        return to_device(leaf, bool if leaf.dtype == bool else integer)

    def can_round(leaf: Any) -> bool:
        kept = keep_integers and leaf.dtype.kind != "f"
        return not (is_traced(leaf) or kept or dtype == np.float64 or np.can_cast(leaf.dtype, dtype))

    def dropped(leaf: Any) -> Array:
        return to_device(leaf - leaf.astype(dtype).astype(float) if can_round(leaf) else np.zeros(leaf.shape))

    rounds = any(map(can_round, jax.tree.leaves(rows)))
    return Points(jax.tree.map(cast, rows), jax.tree.map(dropped, rows) if rounds else None)


def _check_values(kernel: Kernel, rows: PyTree, points: Points, reference: Points, name: str) -> None:
    if is_traced(rows):
        return
    kernel._check(rows, name)
    if points.remainder is None:
        return
    blurred = _is_blurred(kernel, points, reference)
    if not is_traced(blurred) and blurred:
        warn(
            f"{name} has more digits than {working_dtype()} holds: rounding merges distinct points or moves "
            f"them enough to change the kernel. Subtract an offset from {name} first, or {ENABLE_FLOAT64}.",
            PrecisionWarning,
        )


@jit_briefly
def _is_blurred(kernel: Kernel, points: Points, reference: Points) -> Array:
    """Whether the rounding that remains matters, beside the spread of the points or to the kernel."""
    X = resolve(kernel, points, reference)
    leaves, structure = jax.tree.flatten(X)
    coarse, moved = [], []
    for x, remainder in zip(leaves, jax.tree.leaves(points.remainder), strict=True):
        if x.dtype.kind != "f":
            moved.append(x)
            continue
        error = jnp.where(remainder == 0, 0, jnp.finfo(x.dtype).eps * jnp.abs(x))
        spread = jnp.ptp(x, 0) + jnp.ptp(remainder, 0)
        coarse.append(jnp.any((error.max(0) > 2e-3 * spread) & (spread > 0)))
        moved.append(x + 100 * error)  # Magnified, so that its effect on k stands above k's own rounding.
    Z = jax.tree.unflatten(structure, moved)
    own, cross, other = (jax.vmap(kernel.evaluate)(a, b) for a, b in ((X, X), (X, Z), (Z, Z)))
    return jnp.any(jnp.stack([*coarse, jnp.any(own + other - 2 * cross > 0.05 * jnp.abs(own))]))
