"""Users' inputs, checked against a kernel."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.arrays import PyTree, is_traced, show_shapes, take_rows, to_device, working_dtype
from ..core.checks import first_bad_row
from ..core.compiling import jit
from ..core.errors import ENABLE_FLOAT64, PrecisionWarning, warn
from ..core.userfunction import with_fewest_integers
from .base import Kernel, encoded_rows
from .padded import point_shapes
from .parameters import check_parameters
from .points import Points, is_blurred, make_points, resolve_pair
from .tables import matched, named_columns, require_plain_positions
from .user import as_kernel


def prepare(kernel: Any, X: Any, name: str = "X") -> tuple[Kernel, Points]:
    """Check a kernel and its inputs, and freeze the variables that the kernel's functions read."""
    kernel = jax.tree.map(_in_working_precision, as_kernel(kernel))
    check_parameters(kernel)
    require_plain_positions(kernel._reads(), X, name)
    X = named_columns(kernel._reads(), X, name)
    rows = encoded_rows(kernel, X, name)
    bound, dtypes = with_fewest_integers(kernel._bound, rows)
    points = _to_points(kernel, X, rows, dtypes, name)
    _check_values(bound, rows, points, points, name)
    return bound, points


def prepare_like(kernel: Kernel, X: Any, like: Points, name: str, other: str) -> Points:
    """A second set of points for a kernel that was prepared with `like`, which the user knows as `other`."""
    X = matched(named_columns(kernel._reads(), X, name), like.source.columns, name, other)
    rows = encoded_rows(kernel, X, name)
    if point_shapes(rows) != point_shapes(like.values):
        given = X if hasattr(X, "shape") and not kernel._encodes() else rows
        raise ValueError(
            f"{name} has shape {show_shapes(given)}, but {other} has shape {show_shapes(like.values)}. "
            "They must have the same fields, and agree after the first axis, which counts points; pass one "
            "point x as x[None]."
        )
    # A loaded model has its own class in place of a user's named tuple.
    rows = jax.tree.unflatten(jax.tree.structure(like.values), jax.tree.leaves(rows))
    points = _to_points(kernel, X, rows, jax.tree.map(lambda leaf: leaf.dtype, like.values), name)
    _check_values(kernel, rows, points, like, name)
    return points


def as_batch(kernel: Kernel, x: Any) -> Any:
    """One point as a batch of one."""
    if hasattr(x, "to_frame"):
        return x.to_frame().T  # A table's row keeps its names.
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
    return kernel.evaluate(*take_rows(resolve_pair(kernel, x, z), 0))


def _in_working_precision(leaf: Any) -> Any:
    return to_device(leaf) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else leaf


def _to_points(kernel: Kernel, X: Any, rows: PyTree, dtypes: PyTree, name: str) -> Points:
    if isinstance(X, jax.Array) and not kernel._encodes() and X.ndim > 1 and X.dtype == dtypes:
        return make_points(X, dtypes, None)  # Already on the device: spare the copy.
    for leaf, dtype in zip(jax.tree.leaves(rows), jax.tree.leaves(dtypes), strict=True):
        if (
            dtype.kind != "f"
            and not is_traced(leaf)
            and (row := first_bad_row(leaf.astype(dtype) != leaf)) is not None
        ):
            raise ValueError(
                f"{name} has {leaf[row]} in row {row}, but the kernel needs {dtype} there. Pass values of "
                "that type, and keep real-valued features in a separate field of a dict."
            )
    return make_points(rows, dtypes, tuple(X.columns) if hasattr(X, "columns") else None)


def _check_values(kernel: Kernel, rows: PyTree, points: Points, reference: Points, name: str) -> None:
    if not is_traced(rows):
        kernel._check(rows, name)
    if is_blurred(kernel, points, reference):
        warn(
            f"{name} needs more digits than {working_dtype()} holds: rounding merges distinct points or "
            f"moves them enough to change the kernel. Subtract an offset first, or {ENABLE_FLOAT64}.",
            PrecisionWarning,
        )
