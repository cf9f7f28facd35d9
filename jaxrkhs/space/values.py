"""A function's values at the points of a measure."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, Tensor, count_rows, is_traced, to_device, working_dtype
from ..core.checks import as_numeric, require_finite, warn_if_underflowed
from ..core.errors import PrecisionWarning, warn
from ..core.named import call_on_rows
from ..core.userfunction import explain_tracing, with_fewest_integers
from ..kernels import Kernel, Points
from .function import Function, same_form, shown_points
from .stack import Stack

FunctionLike = Any  # A `Function`, a `Solution`, a function of one point, or the values themselves.


def values_at(g: FunctionLike, kernel: Kernel, points: Points, name: str) -> tuple[Array, float]:
    """One number for each point, and their relative rounding, which is coarser if they came in float32."""
    n, given = count_rows(points.values), _call(g, kernel, points, name) if callable(g) else g
    values = as_numeric(given, name)
    if values.shape not in ((n,), (n, 1)):
        raise ValueError(
            f"{name} has values of shape {values.shape}, but the measure has {n} points. Pass a function "
            "that returns one number for one point, or one value for each of measure.points."
        )
    require_finite(values, f"{name}, on the measure's points,")
    warn_if_underflowed(values, name)
    return to_device(values.reshape(n)), grain(values)


def grain(values: Tensor) -> float:
    floats = [working_dtype()] + [values.dtype] * (values.dtype.kind == "f")
    return max(float(np.finfo(dtype).eps) for dtype in floats)


def _call(g: FunctionLike, kernel: Kernel, points: Points, name: str) -> Any:
    if isinstance(getattr(g, "function", None), Function | Stack):  # A fitted solution.
        values = _call(g.function, kernel, points, name) + g.intercept[None]
        return values + g._trend(shown_points(points)) if g._trend else values
    if isinstance(g, Stack):
        raise ValueError(f"{name} has several outputs. Pass one of them at a time.")
    if kernel._encodes() or (isinstance(g, Function) and g.kernel._encodes()):
        if isinstance(g, Function) and same_form(g.kernel, kernel):
            return g._values(points)
        raise TypeError(
            f"{name} cannot be called on the measure's points, because a kernel encodes them. "
            "Pass its values at measure.points instead."
        )
    if isinstance(g, Function):
        if len({g._points.source.columns, points.source.columns} - {None}) > 1:
            raise ValueError(f"{name} and the measure have different columns. Put them in one order.")
        return g(shown_points(points))
    if points.source.delicate:
        warn(
            f"{name} sees the measure's points rounded to {working_dtype()}, which moves them. Pass its "
            "values at measure.points instead.",
            PrecisionWarning,
        )
    with explain_tracing(name), jax.default_matmul_precision("highest"):
        return _on_each_row(lambda x: jnp.asarray(call_on_rows(g, points.source.columns, x)), points.values)


def _on_each_row(g: Callable[[PyTree], Array], rows: PyTree) -> Array:
    """Fields of whole numbers become integers if g needs that, as they would for a kernel."""
    try:
        return jax.vmap(g)(rows)
    except (TypeError, IndexError):
        if is_traced(rows):
            raise
    # Below 2²⁴, no integer was rounded when it became a float.
    is_whole = lambda a: a.dtype.kind == "f" and np.all((a % 1 == 0) & (np.abs(a) < 2**24))
    rows = jax.tree.map(lambda a: a.astype(int) if is_whole(a) else a, jax.device_get(rows))
    _, dtypes = with_fewest_integers(lambda row: jax.eval_shape(g, row), rows)
    return jax.vmap(g)(jax.tree.map(to_device, rows, dtypes))
