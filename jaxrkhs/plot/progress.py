"""How a fit came to its optimum, and how the optimum moves with the penalty."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ..core import Numbers
from ..objectives.penalties import Ball, Norm, Ridge
from ..problem import Solution, Status
from . import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WEIGHTS = {Ridge: "λ", Norm: "c", Ball: "radius"}
_BY_PLACE = "place in the list of penalties"


def convergence(sol: Solution, *, ax: Axes | None = None, **style: Any) -> Axes:
    """The gap at each step, on a log axis. A cross ends the line of an unconverged fit.

    A loss that is not convex has no gap. Its line is dotted, and shows how far the objective had yet to fall.
    `style` is as in `Axes.plot`.
    """
    canvas.require_solution(sol, "sol")
    step, objective, gap = (np.asarray(a, float)[np.asarray(sol.history.step) >= 0] for a in sol.history)
    notes, defaults = [canvas.shortfall(sol)], {"marker": "."}
    if np.isnan(sol.gap):
        # Its last value is 0 by construction, which must not pass for a gap of 0.
        fall = objective - objective[-1:]
        gap = np.where(fall > 0, fall, np.nan)
        notes, defaults = [*notes, "no gap: objective − its last value"], defaults | {"linestyle": ":"}
    elif sol.status == Status.RESTRICTED:
        notes.append("within the span of the centres")

    ax, shown = canvas.get_axes(ax), np.isfinite(gap) & (gap > 0)
    ax.set_yscale("log")
    label = canvas.with_notes(style.pop("label", None), *notes)
    color = canvas.draw_line(ax, step[shown], gap[shown], style, label=label, **defaults).get_color()
    canvas.mark_zeros(ax, step[gap <= 0], color, "gap = 0")
    if not sol.converged:
        _crosses(ax, step[shown][-1:], gap[shown][-1:], color, "")
    canvas.count_along_x(ax, "step")
    canvas.name_axes(ax, y="gap")
    return canvas.with_legend(ax)


def path(
    solutions: Iterable[Solution],
    score: Callable[[Solution], Numbers] | None = None,
    *,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """A number for each fit, against its penalty's weight. Crosses mark the fits that have not converged.

    Args:
        solutions: what `rk.path` returns. Unless all the penalties are `Ridge`, all `Norm` or all `Ball`,
            they have no common weight, and the axis counts them.
        score: a function of one solution, such as its held-out loss. By default ‖f‖.
        style: as in `Axes.plot`.
    """
    if not np.iterable(solutions) or not (fits := list(solutions)):
        raise TypeError("solutions is not a list of fits, or is empty. Pass what rk.path returns.")
    for i, sol in enumerate(fits):
        canvas.require_solution(sol, f"solutions[{i}]")
    if score is not None and not callable(score):
        raise TypeError(f"score is of type {type(score).__name__}. Pass a function of one Solution.")
    scores = [sol.norm if score is None else score(sol) for sol in fits]
    if bad := [np.shape(value) for value in scores if np.size(value) != 1]:
        raise ValueError(f"score returned shape {bad[0]}. It must return one number; take the mean.")
    name, x = _weights(fits)
    order = np.argsort(x, kind="stable")
    x, y = x[order], np.array([np.asarray(value).item() for value in scores], float)[order]
    short = np.array([not sol.converged for sol in fits])[order]

    ax = canvas.get_axes(ax)
    if name == _BY_PLACE:
        canvas.count_along_x(ax, name)
    elif x[0] > 0:
        ax.set_xscale("log")
    elif x[-1] > 0:
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(1.001 * x[x > 0][0])))
    color = canvas.draw_line(ax, x, y, style, marker=".").get_color()
    _crosses(ax, x[short], y[short], color, "not converged")
    canvas.name_axes(ax, name, "‖f‖" if score is None else "score")
    return canvas.with_legend(ax)


def _weights(fits: list[Solution]) -> tuple[str, np.ndarray]:
    """The axis and its values. `sol.lam` will not do, since it is infinite wherever f = 0."""
    Qs = [sol.penalty for sol in fits]
    for kind, name in _WEIGHTS.items():
        if all(isinstance(Q, kind) for Q in Qs):
            return name, np.array(jax.tree.leaves(Qs), float)
    return _BY_PLACE, np.arange(len(Qs), dtype=float)


def _crosses(ax: Axes, x: np.ndarray, y: np.ndarray, color: Any, label: str) -> None:
    if len(x):
        ax.plot(x, y, "x", color=color, markersize=10, markeredgewidth=2, label=canvas.once(ax, label))
