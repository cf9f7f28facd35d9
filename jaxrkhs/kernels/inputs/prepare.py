"""Users' inputs, checked against a kernel."""

from collections.abc import Mapping, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import Batch, PyTree, Tensor, if_concrete, jit, show_shapes, take_rows, to_device, working_dtype
from ...core.batches import require_aligned
from ...core.checks import first_bad_row, warn_if_underflowed
from ...core.dtypes import in_callers_precision, is_solving_in_float64
from ...core.errors import PrecisionWarning, warn
from ...core.memory import densified, is_sparse
from ...core.userfunction import with_fewest_integers
from ..base import Kernel, KernelLike, encoded_rows
from ..overflow import warn_if_overflowed
from ..parameters import check_parameters
from ..points import Points, Source, Unkept, is_distorted, make_points, resolve_pair
from ..transforms import On
from ..user import Subclassed, as_kernel
from .levels import Categorical
from .padded import point_shapes
from .tables import column_names, in_form_of, matched, named_columns, require_plain_positions


@in_callers_precision()
def prepare(
    kernel: KernelLike, X: Batch, name: str = "X", mark: type[Source] = Source
) -> tuple[Kernel, Points]:
    """Check a kernel and its inputs, and freeze the variables that the kernel's functions read."""
    kernel = jax.tree.map(_in_working_precision, as_kernel(kernel))
    check_parameters(kernel)
    require_plain_positions(kernel._reads(), X, name)
    require_aligned(**{name: X})
    X = named_columns(kernel._reads(), X, name)
    rows = encoded_rows(kernel, X, name)
    warn_if_underflowed(rows, name)
    bound, dtypes = with_fewest_integers(lambda point: kernel._bound(point, column_names(X)), rows)
    points = _to_points(kernel, X, rows, dtypes, name, mark)
    return bound, _checked(bound, rows, points, points, name)


@in_callers_precision()
def prepare_like(kernel: Kernel, X: Batch, like: Points, name: str, other: str) -> Points:
    """A second set of points for a kernel that was prepared with `like`, which the user knows as `other`."""
    require_aligned(**{name: X})
    if not kernel._encodes():
        X = in_form_of(X, like.values if isinstance(like.values, dict) else (), like.source.columns, name)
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
    mark = Unkept if isinstance(like.source, Unkept) else Source
    points = _to_points(kernel, X, rows, jax.tree.map(lambda leaf: leaf.dtype, like.values), name, mark)
    return _checked(kernel, rows, points, like, name)


def listed_points(kernels: list[KernelLike], X: Batch) -> Any:
    """A tuple of strings, graphs or the like as a list, since its items could be taken for fields."""
    return list(X) if isinstance(X, tuple) and any(_takes_items(as_kernel(k), X) for k in kernels) else X


def _takes_items(kernel: Kernel, X: tuple[object, ...]) -> bool:
    if not kernel._encodes() or isinstance(kernel, On | Categorical):
        return False
    if kernel._parts():
        return any(_takes_items(part, X) for part in kernel._parts())
    # A user's `encode` may take fields, but those would be of one length.
    ours = kernel._built_in() and not isinstance(kernel, Subclassed)
    return ours or len({len(item) for item in X if isinstance(item, Sized)}) > 1


def as_batch(kernel: Kernel, x: Batch) -> Any:
    """One point as a batch of one."""
    if hasattr(x, "to_frame"):
        return x.to_frame().T  # A table's row keeps its names.
    if is_sparse(x):  # A row of a sparse matrix keeps both its axes.
        return densified(x, "x") if x.shape[:-1] == (1,) else densified(x, "x")[None]
    if isinstance(x, Mapping):
        return {key: as_batch(kernel, field) for key, field in x.items()}
    if isinstance(x, tuple) and not kernel._encodes() and any(np.ndim(field) for field in x):
        return tuple(as_batch(kernel, field) for field in x)
    return x[None] if isinstance(x, jax.Array | np.ndarray) else [x]


def evaluate_pair(kernel: Kernel, x: Batch, z: Batch) -> Array:
    kernel, left = prepare(kernel, as_batch(kernel, x), "x", Unkept)
    right = prepare_like(kernel, as_batch(kernel, z), left, "z", "x")
    warn_if_overflowed(kernel, value := _evaluate_pair(kernel, left, right))
    return value


@jit
def _evaluate_pair(kernel: Kernel, x: Points, z: Points) -> Array:
    return kernel.evaluate(*take_rows(resolve_pair(kernel, x, z), 0))


def _in_working_precision(leaf: Tensor) -> Any:
    return to_device(leaf) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else leaf


def _to_points(
    kernel: Kernel, X: Batch, rows: PyTree, dtypes: PyTree, name: str, mark: type[Source]
) -> Points:
    if isinstance(X, jax.Array) and not kernel._encodes() and X.ndim > 1 and X.dtype == dtypes:
        return make_points(X, dtypes, None, mark)  # Already on the device: spare the copy.
    for leaf, dtype in zip(jax.tree.leaves(rows), jax.tree.leaves(dtypes), strict=True):
        if dtype.kind != "f" and (row := first_bad_row(leaf.astype(dtype) != leaf)) is not None:
            raise ValueError(
                f"{name} has {leaf[row]} in row {row}, but the kernel needs {dtype} there. Pass values of "
                "that type, and keep real-valued features in a separate field of a dict."
            )
    return make_points(rows, dtypes, column_names(X), mark)


def _checked(kernel: Kernel, rows: PyTree, points: Points, reference: Points, name: str) -> Points:
    if_concrete(kernel._check)(rows, name)
    has_digits = points.remainder is not None and working_dtype() == np.float32
    if (has_digits and reference.is_wide) or not is_distorted(kernel, points, reference):
        return points
    if has_digits and is_solving_in_float64():
        return points.as_wide()
    warn(
        f"{name} needs more digits than {working_dtype()} holds: rounding merges distinct points or "
        "moves them enough to change the kernel. Subtract an offset first.",
        PrecisionWarning,
    )
    return points
