"""The eigenvalues and eigenfunctions of a Mercer decomposition."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..core import Batch
from ..core.checks import as_count
from ..space.mercer import Mercer
from .canvas import count_along_x, draw_line, get_axes, mark_zeros, name_axes, once, with_legend, with_notes
from .domain import Domain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DOUBTFUL = 0.1


def spectrum(mercer: Mercer, *, ax: Axes | None = None, **style: Any) -> Axes:
    """λ_j on a log axis, with j counted from 1. `style` is as in `Axes.plot`.

    The line turns faint at the first eigenvalue whose estimated error is over 10%.
    """
    _require_mercer(mercer)
    values, trusted = np.asarray(mercer.eigenvalues, float), _trusted(mercer)
    j, rank = np.arange(1, len(values) + 1), mercer.rank
    ax = get_axes(ax)
    ax.set_yscale("log")
    color = draw_line(ax, j[:trusted], values[:trusted], style, marker=".").get_color()
    if trusted < rank:
        label = once(ax, "may be off by 10% or more")
        ax.plot(j[trusted:rank], values[trusted:rank], ":.", color=color, alpha=0.25, label=label)
    mark_zeros(ax, j[rank:], color, "0, or lost in rounding")
    count_along_x(ax, "j")
    name_axes(ax, y="eigenvalue $\\lambda_j$")
    return with_legend(ax)


def eigenfunctions(mercer: Mercer, X: Batch = None, *, count: int = 4, ax: Axes | None = None) -> Axes:
    """The first `count` eigenfunctions, or as many as there are. An inaccurate one is dashed.

    On a line they are curves, and X sets the range; by default it is where the measure has its mass. On any
    other finite set, they are drawn against the row number in X, or in the measure's points.
    """
    _require_mercer(mercer)
    if not (count := min(as_count(count, "count"), mercer.rank)):
        raise ValueError("mercer has no eigenfunctions, because the kernel is 0 on the measure's points.")
    kernel, points, root = mercer._operator
    domain, first, continuous = Domain(kernel, points), mercer.truncate(count), mercer._resolved is not None
    if on_line := domain.dimension == 1:
        span = domain.coordinates(X)[:, 0]
        if X is None and continuous:
            # A normal's nodes reach far into its tails, where the ψ_j dwarf their values in the bulk.
            density = np.asarray(root, float) ** 2 / np.gradient(span)
            span = span[density > 0.01 * density.max()]
        x = domain.line(span)
        values = np.asarray(first.eigenfunctions(domain.inputs(x[:, None])))
    elif continuous:
        raise ValueError(
            f"mercer has a measure of dimension {domain.dimension}, but this picture needs dimension 1. In "
            "the plane, pass mercer.project(mercer.eigenfunctions(measure.points)[:, j]) to rk.plot.surface."
        )
    else:
        own = lambda: np.asarray(first._vectors()) / np.asarray(root)[:, None]
        values = own() if X is None else np.asarray(first.eigenfunctions(X))
        x = np.arange(len(values))

    ax, trusted = get_axes(ax), _trusted(mercer)
    for j, column in enumerate(values.T):
        label = with_notes(f"$\\psi_{{{j + 1}}}$", "inaccurate" if j >= trusted else None)
        ax.plot(x, column, "." * (not on_line) + ("-" if j < trusted else "--"), label=label)
    if on_line:
        domain.label(ax, X)
    else:
        count_along_x(ax, "row")
    return with_legend(ax)


def _trusted(mercer: Mercer) -> int:
    """Later estimates of the error can be small by chance, so all after the first large one are doubtful."""
    doubtful = np.flatnonzero(~(np.asarray(mercer.errors) <= _DOUBTFUL))
    return int(doubtful.min(initial=mercer.rank))


def _require_mercer(mercer: object) -> None:
    if not isinstance(mercer, Mercer):
        raise TypeError(f"mercer is of type {type(mercer).__name__}. Pass rk.mercer(kernel, measure).")
