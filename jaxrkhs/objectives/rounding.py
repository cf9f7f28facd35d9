"""What the rounding of y does to the loss. The solver sees only the rounded y, and cannot tell."""

import dataclasses

import jax
import numpy as np
from jax import Array

from ..core import PyTree, Tensor, eagerly, if_concrete, to_device, with_leaves
from .term import RowTerm, row_values

# For each field of the rows' data, what rounding took from its entries; or None, if it took nothing.
Lost = tuple[np.ndarray | None, ...]


def lost_from(targets: PyTree, loss: RowTerm) -> Lost:
    """`targets` is y on the host, with all its digits."""

    @if_concrete
    def lost(given: Tensor, kept: Array) -> np.ndarray | None:
        if kept.dtype.kind != "f" or given.dtype == kept.dtype:
            return None
        error = np.subtract(given, np.asarray(kept), dtype=float)
        return error.astype(kept.dtype) if error.any() else None

    return tuple(map(lost, jax.tree.leaves(targets), jax.tree.leaves(loss.y)))


def lost_in_tracing(loss: RowTerm) -> Lost:
    """The likely loss from the constants in a list of functions, which JAX has rounded already."""
    exact = lambda v: v.dtype.kind != "f" or np.all((v % 1 == 0) & (np.abs(np.spacing(v)) < 1))
    fields = map(np.asarray, jax.tree.leaves(loss.context))
    with np.errstate(invalid="ignore"):
        return tuple(None if exact(field) else np.nan_to_num(np.spacing(field)) / 4 for field in fields)


@eagerly
def cost_of_rounding(loss: RowTerm, lost: Lost, z: np.ndarray, distance: float) -> float:
    """How far above the optimum for the given y the optimum z for the rounded y may lie.

    Where the loss is linear in y, rounding moves both objectives alike, so only its bend counts.
    `lost` covers the first rows, and the others are idle. `distance` is how far f has to move.
    """
    data, cost = (loss.y, loss.context), 0.0

    def values(i: int, field: np.ndarray) -> np.ndarray:
        y, context = with_leaves(data, [i], [to_device(field)])
        return np.asarray(row_values(dataclasses.replace(loss, y=y, context=context), to_device(z)), float)

    # Most fits need no probe: their rounding is under a millionth of the distance that f has to move.
    least = 1e-6 * distance
    for i, (field, error) in enumerate(zip(jax.tree.leaves(data), lost, strict=False)):
        if error is None or np.abs(error).max() <= least:
            continue
        field, n = np.asarray(field), len(error)
        step = np.zeros_like(field)
        with np.errstate(invalid="ignore", over="ignore"):
            step[:n] = np.sign(error) * np.fmax(np.abs(error), np.abs(np.spacing(field[:n])))
            # No difference spans y itself, since the loss may jump there, as where y is censored.
            a, b, c, d = (values(i, field + k * step)[:n] for k in (-2, -1, 1, 2))
            bend = np.nan_to_num(np.abs((d - c) - (b - a)), posinf=0)
        fraction = (error / np.where(error != 0, step[:n], 1)).reshape(n, -1).max(1)
        cost += np.asarray(loss.share)[:n] @ (fraction * bend)
    return cost
