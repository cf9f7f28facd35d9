"""A function on the line or in the plane, over its data."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from ..core import Batch, Numbers
from ..core.checks import as_parameter
from ..inference.bars import ErrorBars
from ..problem import Model, Solution
from ..space.function import Function
from ..space.stack import Stack, parts_of
from . import canvas
from .bands import Band, band_of, scale_of
from .domain import Domain, column_names, limits
from .targets import Classes, as_classes, read_targets

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SIDE = 200


def fit(
    model: Model | ErrorBars,
    X: Batch = None,
    y: Batch = None,
    *,
    apply: Callable[[Array], Numbers] | None = None,
    level: float | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """A function of one variable, with a line for each output. That of an unconverged fit is dashed.

    Args:
        model: a `Solution` or a `Function`; or a `Posterior` or a `Conformal`, to draw its band too.
        X: points that set the range. By default the centres do.
        y: values at X, drawn as dots; or labels, drawn as ticks along the lower edge.
        apply: a function of the array of predictions, such as `np.exp`, to draw in their place.
        level: of the band. By default 0.95 for a `Posterior`, and a `Conformal`'s own.
        style: for the lines, as in `Axes.plot`. `label` may have one entry for each output.
    """
    bars, model = (model, model.solution) if isinstance(model, ErrorBars) else (None, model)
    if bars is None and level is not None:
        raise TypeError("level is that of a band. Pass the result of rk.posterior or rk.conformal as model.")
    domain, apply = _domain(model, 1, X, y), scale_of(bars) if apply is None else apply
    x = domain.coordinates(X)[:, 0]
    grid = domain.line(x)
    values = _predict(model, domain.inputs(grid[:, None]), len(grid), apply)
    shown = apply and (lambda f: _predict(lambda _: f, None, len(f), apply))
    band = bars and band_of(bars, domain, grid, level, shown)
    outputs, columns = values.shape[1], list(map(canvas.literal, column_names(y)))
    targets = None if y is None else read_targets(y, len(x), outputs)
    labels = _labels(style.pop("label", None), columns, outputs)

    ax, note = canvas.get_axes(ax), canvas.shortfall(model)
    dashes = {"linestyle": "--"} if note else {}
    draw = lambda column, label: canvas.draw_line(
        ax, grid, column, style, label=canvas.with_notes(label, note), **dashes
    )
    colors = [line.get_color() for line in map(draw, values.T, labels)]
    if band:
        _fill(ax, band, colors)
    dots: dict[str, Any] = {"s": _dot_area(len(x)), "linewidths": 0, "zorder": 1}
    if isinstance(targets, Classes):
        _rug(ax, x, targets, colors if len(targets.names) == outputs else canvas.palette(len(targets.names)))
    elif targets is not None and targets.ndim == 1:
        ax.scatter(x, targets, color="0.65", **dots)
    elif targets is not None:
        for column, color in zip(targets.T, colors, strict=True):
            ax.scatter(x, column, color=color, alpha=0.4, **dots)
    named = len(columns) == 1 and not isinstance(targets, Classes)
    domain.label(ax, X)
    canvas.name_axes(ax, y=columns[0] if named else None)
    return canvas.with_legend(ax)


def surface(
    model: Model,
    X: Batch = None,
    y: Batch = None,
    *,
    apply: Callable[[Array], Numbers] | None = None,
    level: float = 0.0,
    ax: Axes | None = None,
) -> Axes:
    """A function of two variables: its values and the curve f = level, or the regions where each output wins.

    Args:
        model: a `Solution` or a `Function`.
        X: points that set the range. By default the centres do.
        y: values or labels that colour the points X. Labels are matched to the outputs, or to below and above
            `level`, in sorted order or in that of a pandas Categorical.
        apply: a function of the array of predictions, such as `lambda f: f[:, 0]`, to draw in their place.
        level: where one output divides two classes, such as 0.5 for a probability.
    """
    domain, level = _domain(model, 2, X, y), float(as_parameter(level, "level", sign="finite"))
    points = domain.coordinates(X)
    margin = 0.0 if X is not None and y is None else 0.04
    u, v = (np.linspace(*limits(column, margin), _SIDE) for column in points.T)
    grid = np.stack(np.meshgrid(u, v), -1).reshape(-1, 2)
    values = _predict(model, domain.inputs(grid), len(grid), apply).reshape(_SIDE, _SIDE, -1)
    outputs = values.shape[2]
    targets = None if y is None else read_targets(y, len(points), outputs)
    if outputs > 1:
        classes = as_classes(np.zeros(0) if targets is None else targets, outputs)
        _regions(ax := canvas.get_axes(ax), u, v, values, points, classes)
    else:
        _heat(ax := canvas.get_axes(ax), u, v, values[..., 0], level, points, targets)
    if note := canvas.shortfall(model):
        ax.plot([], [], " ", label=note)
    domain.label(ax, X)
    return canvas.with_legend(ax, framealpha=1)  # Opaque, or its markers would pass for data.


def _domain(model: Model, dimension: int, X: Batch, y: Batch) -> Domain:
    if isinstance(model, Solution):
        canvas.require_solution(model, "model")
        model = model.function
    if not isinstance(model, Function | Stack):
        raise TypeError(f"model is of type {type(model).__name__}. Pass a Solution or an rk.Function.")
    if X is None and y is not None:
        raise TypeError("y was given without X. Pass the points that it belongs to.")
    f = parts_of(model)[0]
    domain = Domain(f.kernel, f._points)
    if (found := domain.dimension) is None:
        raise TypeError(f"model cannot be drawn, because the inputs of {f.kernel!r} are discrete.")
    if found != dimension:
        remedy = {1: "Use rk.plot.fit.", 2: "Use rk.plot.surface."}
        raise ValueError(
            f"model takes points of dimension {found}, but this picture needs dimension {dimension}. "
            + remedy.get(found, "Call it on a line or a plane of points, and draw those values yourself.")
        )
    return domain


def _predict(
    model: Callable[[Batch], Array], X: Batch, n: int, apply: Callable[[Array], Numbers] | None
) -> np.ndarray:
    """In shape (n, c)."""
    if apply is not None and not callable(apply):
        raise TypeError(f"apply is of type {type(apply).__name__}. Pass a function, such as np.exp.")
    values = np.asarray(model(X) if apply is None else apply(model(X)), float)
    if values.ndim not in (1, 2) or len(values) != n:
        raise ValueError(
            f"apply returned shape {values.shape} for {n} predictions. It gets them all at once, and must "
            "return one row for each."
        )
    return values.reshape(n, -1)


def _labels(label: Any, columns: list[str], outputs: int) -> list[Any]:
    if np.ndim(label):
        if len(label) != outputs:
            raise ValueError(
                f"label has {len(label)} entries, for {outputs} lines. Pass one string, or one for each."
            )
        return list(label)
    if outputs == 1:
        return [label]
    names = columns if len(columns) == outputs else [f"output {j}" for j in range(outputs)]
    return [name if label is None else f"{label}, {name}" for name in names]


def _fill(ax: Axes, band: Band, colors: list[Any]) -> None:
    """Lines that share a band, as quantiles do, get it once."""
    for j in np.sort(np.unique(np.vstack([band.low, band.high]), axis=1, return_index=True)[1]):
        if np.any((low := band.low[:, j]) != (high := band.high[:, j])):
            label = canvas.once(ax, band.label)
            ax.fill_between(band.grid, low, high, color=colors[j], alpha=0.2, linewidth=0, label=label)


def _dot_area(n: int) -> float:
    return float(np.clip(300 / np.sqrt(n), 2, 25))


def _rug(ax: Axes, x: np.ndarray, classes: Classes, colors: Any) -> None:
    for j, name in enumerate(classes.names):
        own, height = x[classes.codes == j], 0.02 + j * min(0.03, 0.2 / len(classes.names))
        edge = ax.get_xaxis_transform()
        ax.plot(own, np.full(len(own), height), "|", color=colors[j], transform=edge, label=name)


def _dots(ax: Axes, points: np.ndarray, n: int, **style: Any) -> None:
    area = _dot_area(n)
    u, v = points.T
    ax.scatter(u, v, s=1.5 * area, edgecolors="black", linewidths=area / 40, zorder=3, **style)


def _class_dots(ax: Axes, points: np.ndarray, classes: Classes, colors: Any) -> None:
    for j, name in enumerate(classes.names):
        _dots(ax, points[np.flatnonzero(classes.codes == j)], len(points), color=colors[j], label=name)


def _regions(
    ax: Axes, u: np.ndarray, v: np.ndarray, values: np.ndarray, points: np.ndarray, classes: Classes
) -> None:
    colors, ranked = canvas.palette(values.shape[2]), np.sort(values, 2)
    for j, color in enumerate(colors):
        # The lead over the next best is continuous, so the edges do not show the grid.
        lead = values[..., j] - np.where(values[..., j] == ranked[..., -1], ranked[..., -2], ranked[..., -1])
        if np.any(lead > 0):
            ax.contourf(u, v, lead, [0, np.inf], colors=[color], alpha=0.3)
    _class_dots(ax, points, classes, colors)


def _heat(
    ax: Axes, u: np.ndarray, v: np.ndarray, f: np.ndarray, level: float, points: np.ndarray, y: Any
) -> None:
    from matplotlib import colormaps

    if isinstance(y, np.ndarray) and len(labels := np.unique(y)) == 2 and np.isfinite(labels).all():
        y = Classes((y == labels[1]).astype(int), [f"{label:g}" for label in labels])
    finite = f[np.isfinite(f)]
    low, high = (finite.min(), finite.max()) if finite.size else (level, level)
    crosses, size = low < level < high, max(level - low, high - level) or 1.0
    # With two classes, the colour must tell the side of the level even if one class wins everywhere.
    binary = isinstance(y, Classes) and len(y.names) == 2
    signed = crosses or binary or low == high
    scale: dict[str, Any] = {"cmap": "viridis", "vmin": low, "vmax": high}
    if signed:
        scale = {"cmap": "RdBu_r", "vmin": level - size, "vmax": level + size}
    mesh = ax.pcolormesh(u, v, f, shading="nearest", rasterized=True, **scale)
    ax.figure.colorbar(mesh, ax=ax)
    if crosses:
        ax.contour(u, v, f, [level], colors="black", linewidths=1.2, linestyles="solid")
    if isinstance(y, Classes):
        _class_dots(
            ax, points, y, colormaps["RdBu_r"]([0.2, 0.8]) if binary else canvas.palette(len(y.names))
        )
    elif y is not None:
        _dots(ax, points, len(points), c=y, cmap=mesh.cmap, norm=mesh.norm)
