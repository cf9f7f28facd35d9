"""What all the pictures share: axes, colours, legends, and the marking of doubtful results."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..core import Tensor
from ..problem import Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def get_axes(ax: Axes | None) -> Axes:
    try:
        from matplotlib.axes import Axes
    except ImportError as error:
        raise ImportError(
            "rk.plot needs matplotlib, which is not installed. Install jaxrkhs with its plots extra "
            '(pip install ".[plots]" in a clone), or run pip install matplotlib.'
        ) from error
    if ax is None:
        import matplotlib.pyplot as plt

        return plt.subplots(layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax is of type {type(ax).__name__}. Pass one matplotlib Axes, such as axes[0].")
    return ax


def palette(count: int) -> np.ndarray:
    """Distinct RGBA colours, in rows."""
    from matplotlib import colormaps

    if count <= 10:
        return colormaps["tab10"](np.arange(count))
    return colormaps["turbo"](np.linspace(0.05, 0.95, count))


def draw_line(ax: Axes, x: Tensor, y: Tensor, style: dict[str, Any], **defaults: Any) -> Any:
    """The user's style wins, also where it has a short name such as `ls`."""
    from matplotlib.cbook import normalize_kwargs
    from matplotlib.lines import Line2D

    return ax.plot(x, y, **(defaults | normalize_kwargs(style, Line2D)))[0]


def mark_zeros(ax: Axes, x: np.ndarray, color: Any, label: str) -> None:
    """A log axis has no 0, so these points go on its lower edge."""
    if len(x):
        edge = ax.get_xaxis_transform()
        ax.plot(x, np.zeros(len(x)), "v", color=color, transform=edge, clip_on=False, label=once(ax, label))


def literal(name: object) -> str:
    """A name from the user's data. matplotlib would take $ for mathematics, and hide a leading _."""
    text = str(name).replace("$", r"\$")
    return " " * text.startswith("_") + text


def once(ax: Axes, label: str) -> str:
    """The label, unless the legend has it already."""
    return "" if label in ax.get_legend_handles_labels()[1] else label


def count_along_x(ax: Axes, label: str) -> None:
    from matplotlib.ticker import MaxNLocator

    if ax.get_xscale() == "linear":
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    name_axes(ax, x=label)


def show_dates(axis: Any) -> None:
    from matplotlib.dates import ConciseDateFormatter

    axis.axis_date()
    axis.set_major_formatter(ConciseDateFormatter(axis.get_major_locator()))


def name_axes(ax: Axes, x: str | None = None, y: str | None = None) -> None:
    """Labels that are there already stay."""
    ax.set(xlabel=ax.get_xlabel() or x or "", ylabel=ax.get_ylabel() or y or "")


def with_legend(ax: Axes, **style: Any) -> Axes:
    if labels := ax.get_legend_handles_labels()[1]:
        ax.legend(loc="best", fontsize="small", ncols=-(-len(labels) // 10), **style)
    return ax


def shortfall(model: Any) -> str | None:
    """What to say of a fit that has not converged."""
    short = isinstance(model, Solution) and not model.converged
    return f"not converged: {model.status.name}" if short else None


def with_notes(label: object, *notes: str | None) -> str:
    note = "; ".join(filter(None, notes))
    if label is None or str(label).startswith("_"):  # matplotlib would hide the note with the label.
        return note
    return f"{label} ({note})" if note else str(label)


def require_solution(sol: object, name: str) -> None:
    if not isinstance(sol, Solution):
        raise TypeError(f"{name} is of type {type(sol).__name__}. Pass a Solution, as rk.fit returns.")
    if sol.objective.ndim:
        raise ValueError(f"{name} is a batch of fits. Pass one: jax.tree.map(lambda a: a[0], {name}).")
