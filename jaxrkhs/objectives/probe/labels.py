"""A probe for a loss of the margin y·f that has been given the labels 0 and 1."""

import dataclasses
from typing import Any

import jax
import numpy as np

from ...core import fetch, to_device
from ..term import row_derivatives

_PLACES = 0, 0.37, -0.37, 2.9, -2.9, 31.0, -31.0, 1e4, -1e4
_MOST = 8  # Columns of y to examine. A mistake in many columns is in the first few too.


def require_signed_labels(term: Any) -> None:
    """Raise if the loss ignores f wherever a column of two labels is 0, and would use that label's sign.

    A mask, a flag or a weight also switches rows off. But negating one of those only scales a row's loss.
    """
    if getattr(term, "floor", None) is not None:  # A built-in coupled loss, whose y is not the user's.
        return
    _, (leaves, share) = fetch((jax.tree.leaves(term.y), term.share))
    tables, live = [leaf.reshape(len(leaf), -1)[: len(share)] for leaf in leaves], share > 0
    suspects = [
        (i, j)
        for i, table in enumerate(tables)
        if table.dtype.kind in "if" and len(table) == len(share)
        for j, column in enumerate(table.T)
        if _has_two_labels(column, live)
    ]
    if not suspects:
        return
    found, columns = _responses(term), sum(table.shape[1] for table in tables)
    slopes = found[jumps := not found[0].any()]  # For a loss that only jumps, its rises stand in.
    for i, j in suspects[:_MOST]:
        off, on = live & (tables[i][:, j] == 0), live & (tables[i][:, j] > 0)
        if not (ignored := ~slopes[:, off].any((0, 1)) & slopes[:, on].any((0, 1))).any():
            continue
        own = slopes[:, on][..., ignored]
        # A column that multiplies f, such as a treatment, leaves other columns to say which way f should go.
        if columns * slopes.shape[2] > 1 and (own > 0).any() and (own < 0).any():
            continue
        sign = np.where(np.arange(tables[i].shape[1]) == j, -1, 1).reshape(1, *leaves[i].shape[1:])
        negated = [*leaves[:i], to_device(sign * leaves[i], leaves[i].dtype), *leaves[i + 1 :]]
        y = jax.tree.unflatten(jax.tree.structure(term.y), negated)
        if _is_no_multiple(_responses(dataclasses.replace(term, y=y))[jumps][:, on][..., ignored], own):
            name = "y" + jax.tree_util.keystr(jax.tree.leaves_with_path(term.y)[i][0])
            raise ValueError(
                f"loss ignores f on every row where {name} is 0, so it would learn from one label alone. A "
                f"loss of y * f, such as the hinge, needs the labels −1 and +1. "
                f"Pass np.where({name} > 0, 1, -1)."
            )


def _has_two_labels(column: np.ndarray, live: np.ndarray) -> bool:
    """Whether it holds only 0 and one positive value, and the live rows have both."""
    own = column[live]
    return column.min() == 0 == own.min() < own.max() == column[column > 0].min() == column.max()


@np.errstate(invalid="ignore")
def _responses(term: Any) -> tuple[np.ndarray, np.ndarray]:
    """The slopes, and the rises from f = 0, by place, row and output."""
    spread = np.random.default_rng(0).uniform(1, 1.1, term.shape)
    found = [fetch(row_derivatives(term, to_device(place * spread))[:2])[1] for place in _PLACES]
    values, slopes = (
        np.array(own, float).reshape(len(_PLACES), len(spread), -1) for own in zip(*found, strict=True)
    )
    return slopes[1:], values[1:] - values[:1]


@np.errstate(invalid="ignore", over="ignore")
def _is_no_multiple(a: np.ndarray, b: np.ndarray) -> bool:
    """Along the first axis, for some row. What has overflowed says nothing."""
    return any(
        np.any(np.abs(a * q - b * p) > 1e-2 * (np.abs(a * q) + np.abs(b * p)))
        for p, q in zip(a, b, strict=True)
    )
