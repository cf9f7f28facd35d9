"""A user's loss, targets and weights as one function of the vector of predictions."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.arrays import (
    PyTree,
    as_numeric,
    as_rows,
    count_rows,
    first_bad_row,
    is_coarse,
    is_traced,
    require_finite,
    show_shapes,
    take_rows,
    to_device,
    working_dtype,
)
from ..core.capture import Captured, capture
from ..core.compiling import jit_briefly
from ..core.errors import ENABLE_FLOAT64, PrecisionWarning, warn
from ..core.module import Module, show
from ..core.userfunction import explain_tracing, with_fewest_integers
from .losses import Loss

_PREDICTIONS = {"f", "fx", "fi", "pred", "preds", "prediction", "predictions", "predicted", "logit", "logits",
                "ypred", "yhat", "output", "outputs", "score", "scores", "predictoroutputs"}  # fmt: skip
_TARGETS = {"y", "yi", "t", "ytrue", "true", "truth", "target", "targets", "label", "labels", "actual",
            "observed"}  # fmt: skip


class Derivatives(NamedTuple):
    value: Array
    slope: Array
    curvature: Array


class RowLoss(Module):
    """The losses ℓ_i, and each row's share of their mean. Rows with no share count as ℓ_i = 0."""

    derivatives: Captured
    parameters: PyTree
    y: PyTree
    share: Array

    def __call__(self, f: Array) -> Derivatives:
        results = jax.vmap(self.derivatives, (None, 0, 0))(self.parameters, self.y, f)
        return Derivatives(*(jnp.where(self.share > 0, result, 0) for result in results))

    def describe(self, row: int, f: float) -> str:
        return f"row {row} (y={show(take_rows(jax.device_get(self.y), row))}, f={f:.6g})"


def nudge(f: Array) -> Array:
    """A few units in the last place of f. Autodiff may be wrong exactly at a kink, but not this far off."""
    limits = jnp.finfo(f.dtype)
    return 2 * float(limits.eps) * jnp.abs(f) + 64 * float(limits.tiny) ** 0.5


def make_row_loss(loss: Any, y: Any, weights: Any, n: int) -> RowLoss:
    """Check the three arguments, and record the loss as it reads its variables now."""
    _check_signature(loss)
    arrays, rest = eqx.partition(loss, eqx.is_inexact_array)
    leaves, structure = jax.tree.flatten(arrays)
    leaves = [to_device(leaf) for leaf in leaves]

    def value(leaves: list[Array], y: PyTree, f: Array) -> Array:
        result = eqx.combine(jax.tree.unflatten(structure, leaves), rest)(y, f)
        if result is None or jnp.size(jnp.asarray(result)) != 1 or jnp.iscomplexobj(result):
            got = "None" if result is None else f"{jnp.result_type(result)} of shape {np.shape(result)}"
            raise ValueError(
                f"loss returned {got} for one sample, whose y has shape {show_shapes(y)}. It must return "
                "one real number; put anything that varies by row into y, as a dict of arrays."
            )
        return jnp.asarray(result).reshape(()).astype(f.dtype)

    f = jax.ShapeDtypeStruct((), working_dtype())
    record = lambda row: capture(_with_derivatives(value), leaves, row, f)
    rows = _as_targets(loss, y, n)
    with explain_tracing("loss"):
        try:
            recorded, dtypes = with_fewest_integers(record, rows)
        except TypeError:
            if len(getattr(y, "columns", ())) != 1 or not isinstance(rows, dict):
                raise
            (rows,) = rows.values()  # The loss may take a table of one column as that column.
            recorded, dtypes = with_fewest_integers(record, rows)
    return RowLoss(recorded, leaves, jax.tree.map(to_device, rows, dtypes), _shares(weights, n))


def _with_derivatives(value: Callable[..., Array]) -> Callable[..., tuple[Array, Array, Array]]:
    def forward(fn: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda f: jax.jvp(fn, (f,), (jnp.ones_like(f),))[1]

    def derivatives(leaves: list[Array], y: PyTree, f: Array) -> tuple[Array, Array, Array]:
        fn = lambda f: value(leaves, y, f)
        # Forward mode ignores a NaN in the unused branch of a jnp.where, but cannot pass a custom_vjp.
        derive: Any = jax.grad if "custom_vjp" in str(jax.make_jaxpr(fn)(f)) else forward
        return fn(f), derive(fn)(f), derive(derive(fn))(f)

    return derivatives


def _check_signature(loss: Any) -> None:
    if isinstance(loss, type):
        raise TypeError(f"loss is the class {loss.__name__}. Pass an instance: {loss.__name__}().")
    if not callable(loss):
        raise TypeError(
            f"loss is of type {type(loss).__name__}. Pass one function loss(y, f), such as "
            "lambda y, f: (y - f) ** 2, or one of rk.losses."
        )
    try:
        signature = inspect.signature(loss)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(None, None)
    except TypeError:
        raise TypeError(f"loss takes {signature}, but it is called as loss(y, f), for one sample.") from None
    names = list(signature.parameters)[:2]
    first, second = (name.lower().replace("_", "") for name in (names[0], names[-1]))
    prediction_first = first in _PREDICTIONS and second not in _PREDICTIONS
    if prediction_first or (second in _TARGETS - {"t"} and first not in _TARGETS):
        name = getattr(loss, "__name__", "")
        raise TypeError(
            f"loss takes ({', '.join(names)}), but it is called as loss(y, f), with the target first. "
            f"Swap its parameters, or wrap it: lambda y, f: {name if name.isidentifier() else 'loss'}(f, y)."
        )


def _as_targets(loss: Any, y: Any, n: int) -> PyTree:
    table = hasattr(y, "columns")
    rows = as_rows({name: y[name] for name in y.columns} if table else y, "y")
    if count_rows(rows) != n:
        hint = (
            " A tuple is read as fields; pass rows as a list or an array." if isinstance(rows, tuple) else ""
        )
        raise ValueError(
            f"X has {n} rows, but y has {count_rows(rows)}. Give one target for each point.{hint}"
        )
    leaves = jax.tree.leaves(rows)
    if isinstance(loss, Loss):
        if len(leaves) != 1 or leaves[0].size != n:
            raise ValueError(f"y has shape {show_shapes(rows)}, but {loss!r} needs one number for each row.")
        rows = leaves[0].reshape(n)
        if not is_traced(rows):
            loss._check(rows)
    if any(map(is_coarse, leaves)):
        warn(
            f"y has more digits than {working_dtype()} holds: rounding changes it by over 0.1% of its range. "
            f"Subtract an offset from y first, or {ENABLE_FLOAT64}.",
            PrecisionWarning,
        )
    return rows


def _shares(weights: Any, n: int) -> Array:
    if weights is None:
        return to_device(np.full(n, 1 / n))
    w = as_numeric(weights, "weights")
    if w.shape not in ((n,), (n, 1)):
        raise ValueError(f"weights has shape {w.shape}, but X has {n} rows. Give one weight for each row.")
    w = w.reshape(n).astype(float)
    require_finite(w, "weights")
    if not is_traced(w):
        if (row := first_bad_row(w < 0)) is not None:
            raise ValueError(f"weights has {w[row]} in row {row}. Weights must be at least 0; 0 drops a row.")
        if not w.any():
            raise ValueError("weights are all 0. Give at least one row a positive weight.")
    return to_device(w / w.sum())


class Sides(NamedTuple):
    """ℓ_i at a point, and its slopes just below and just above."""

    value: Array
    below: Array
    above: Array


@jit_briefly
def evaluate(loss: RowLoss, f: Array, radius: Array) -> Sides:
    """The slopes are taken at least `radius` away from f."""
    radius = radius + nudge(f)
    at = jax.vmap(loss)(jnp.stack([f, f - radius, f + radius]))
    return Sides(at.value[0], at.slope[1], at.slope[2])


def mean_loss(loss: RowLoss, f: Array) -> Array:
    """The weighted mean of ℓ_i(f_i). Its derivatives are taken just beside f, and so hold at kinks too."""
    fixed, frozen = jax.lax.stop_gradient((f, loss))
    step = nudge(fixed)
    beside = loss(f + jnp.where(jnp.isfinite(frozen(fixed + step).value), step, -step)).value
    change = jnp.where(jnp.isfinite(beside), beside - jax.lax.stop_gradient(beside), 0)
    return jnp.sum(loss.share * (frozen(fixed).value + change))
