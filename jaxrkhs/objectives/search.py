"""A line search through the smoothed losses. It is how a solver reaches the loss's own code."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, Tensor, by_row, jit_briefly, sums
from .pieces import Pieces, Separable, Smoothed, bend_all, smooth_all
from .prox import Cut, Line, solve_line
from .term import DataTerm, ScalarTerm


class Found(NamedTuple):
    """The end of a line search."""

    length: Array
    at: Smoothed
    touching: Array  # Each row's loss where its plane touches.
    value: Array  # Its loss and its slope at z, where the search set out.
    slope: Array
    cut: Cut | None  # Of a loss that is one term of one number.


@jit_briefly
def search(loss: DataTerm, pieces: Pieces, z: Array, move: Array, u: Array, rho: Array, line: Line) -> Found:
    """The t that solves `line` from z + move, and the planes there.

    Every use of the prox on a loss of one number goes through this, so that a new loss is compiled only once.
    """
    first = pieces[0]
    alone = isinstance(loss, ScalarTerm) and isinstance(first, Separable)

    def at(t: Array) -> tuple[Array, PyTree]:
        moved = move + t * line.direction
        if isinstance(first, Separable) and alone:
            found = first.plane(cut := first.cut(loss, z, u + rho * moved, rho), rho)  # type: ignore[arg-type]
            found = found._replace(stiffness=(found.stiffness,))
        else:
            found, cut = smooth_all(loss, pieces, z, moved, u, rho), None
        weighted = by_row(loss.share, z) * line.direction
        pulls, rates = weighted * found.slope, weighted * bend_all(loss, pieces, found, line.direction)
        totals = sums(*(v.ravel() for v in (pulls, jnp.abs(pulls), rates)))
        # Outside the loss's domain, the step has gone too far.
        return jnp.where(jnp.isfinite(totals[0]), totals, np.array([np.inf, 0, 1], z.dtype)), (found, cut)

    pairs = zip(pieces, loss.terms, strict=True)
    stiff = tuple(jnp.zeros(own.shape + own.shape[1:] * (not p.is_diagonal), z.dtype) for p, own in pairs)
    cut = Cut._make([z] * len(Cut._fields))._replace(undefined=z > 0) if alone else None
    length, (found, cut) = solve_line(line, at, (Smoothed.plain(z, z, stiff), cut))  # type: ignore[arg-type]
    value, slope, _ = loss(z)
    return Found(length, found, cut.value if cut else loss(found.point).value, value, slope, cut)


def line_search(
    loss: DataTerm, z: Tensor, u: Tensor, rho: Tensor, slope_scale: Array, line: Line
) -> tuple[Array, Cut]:
    """`search` for a loss of one number."""
    piece, still = Separable(slope_scale, slope_scale, np.False_), np.zeros(z.shape, z.dtype)  # type: ignore[arg-type]
    found = search(loss, (piece,), z, still, u, rho, line)
    assert found.cut is not None
    return found.length, found.cut
