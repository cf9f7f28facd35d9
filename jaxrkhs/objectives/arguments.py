"""Checks on the loss, the targets and the weights that a user passes."""

import inspect
from typing import Any

import jax
import numpy as np
from jax import Array

from ..core import Batch, PyTree, count_rows, frozen, surely, to_device, working_dtype
from ..core.checks import as_numeric, as_rows, first_bad_row, is_coarse, require_finite, warn_if_underflowed
from ..core.errors import PrecisionWarning, warn
from ..core.userfunction import require_instance
from .losses import Loss, LossLike

_PREDICTIONS = {"f", "fx", "fi", "pred", "preds", "prediction", "predictions", "predicted", "logit", "logits",
                "ypred", "yhat", "output", "outputs", "score", "scores", "predictoroutputs"}  # fmt: skip
_TARGETS = {"y", "yi", "t", "ytrue", "true", "truth", "target", "targets", "label", "labels", "actual",
            "observed"}  # fmt: skip


def check_signature(loss: object) -> None:
    require_instance(loss, "loss")
    if not callable(loss):
        raise TypeError(
            f"loss is of type {type(loss).__name__}. Pass one function loss(y, f), such as "
            "lambda y, f: (y - f) ** 2, one of rk.losses, or a list of functions of f with y=None."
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


def as_targets(loss: LossLike, y: Batch, n: int, outputs: int | None) -> PyTree:
    table = hasattr(y, "columns")
    if table and (len(set(y.columns)) < len(y.columns) or len(set(map(type, y.columns))) > 1):
        raise ValueError(f"y has the columns {list(y.columns)}. Give them distinct names of one type.")
    rows = as_rows({name: y[name] for name in y.columns} if table else y, "y")
    if count_rows(rows) != n:
        hint = " A tuple is read as fields; pass rows as a list or an array." * isinstance(rows, tuple)
        raise ValueError(
            f"X has {n} rows, but y has {count_rows(rows)}. Give one target for each point.{hint}"
        )
    warn_if_underflowed(rows, "y", squared=True)
    if isinstance(loss, Loss):
        rows = loss._targets(np.stack([rows[name] for name in y.columns], 1) if table else rows, outputs)
    return rows


def warn_if_coarse(targets: PyTree) -> None:
    if any(map(is_coarse, jax.tree.leaves(targets))):
        warn(
            f"y has more digits than {working_dtype()} holds: rounding changes it by over 0.1% of its range. "
            "Subtract an offset from y first.",
            PrecisionWarning,
        )


def as_weights(weights: Batch, n: int, name: str) -> Any:
    w = as_numeric(weights, name)
    if w.shape not in ((n,), (n, 1)):
        raise ValueError(f"{name} has shape {w.shape}, but X has {n} rows. Give one weight for each row.")
    w = w.reshape(n).astype(float)
    require_finite(w, name)
    values = frozen(w)
    if (row := first_bad_row(values < 0)) is not None:
        raise ValueError(f"{name} has {values[row]} in row {row}. Weights must be at least 0; 0 drops a row.")
    if surely(~values.any()):
        raise ValueError(f"{name} is zero in every row. Give at least one row a positive weight.")
    return w


def as_shares(weights: Batch, n: int) -> Array:
    w = np.ones(n) if weights is None else as_weights(weights, n, "weights")
    return to_device(w / w.sum())
