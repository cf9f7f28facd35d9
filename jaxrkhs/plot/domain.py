"""A kernel's inputs as coordinates on the page, and back."""

from typing import Any, NamedTuple

import jax
import numpy as np

from ..core import Batch, as_table
from ..core.batches import has_fields
from ..core.times import DATE, has_times
from ..kernels import Kernel, Points, prepare_like
from ..space.function import _discrete
from .canvas import literal, name_axes, show_dates

_EVEN, _KNOTS = 512, 4096


class Domain(NamedTuple):
    """Coordinates have shape (n, d). They are in float64, so that timestamps keep their digits."""

    kernel: Kernel
    points: Points

    @property
    def dimension(self) -> int | None:
        """None for strings, graphs and indices, which have nothing between them to draw."""
        leaves = jax.tree.leaves(self.points.values)
        if _discrete(self.kernel) or any(leaf.dtype.kind != "f" for leaf in leaves):
            return None
        return sum(leaf.size // len(leaf) for leaf in leaves)

    def coordinates(self, X: Batch = None) -> np.ndarray:
        """Those of X, or of the domain's own points."""
        points = self.points
        if X is not None:
            points = prepare_like(self.kernel, X, points, "X", "the model's set of points")
        return as_table(points.values) + (0 if points.remainder is None else as_table(points.remainder))

    def inputs(self, coordinates: np.ndarray) -> Any:
        leaves, structure = jax.tree.flatten(self.points.values)
        parts = np.split(coordinates, np.cumsum([leaf.size // len(leaf) for leaf in leaves])[:-1], axis=1)
        fields = [part.reshape(-1, *leaf.shape[1:]) for part, leaf in zip(parts, leaves, strict=True)]
        return jax.tree.unflatten(structure, fields)

    def names(self, X: Batch) -> list[str]:
        """One for each coordinate: those of a table's columns or a dict's keys, if there are any."""
        keys = sorted(self.points.values) if isinstance(self.points.values, dict) else ()
        for given in (self.points.source.columns or (), keys, column_names(X)):
            if len(given) == self.dimension:
                return list(map(literal, given))
        return ["x"] if self.dimension == 1 else ["x[0]", "x[1]"]

    def label(self, ax: Any, X: Batch) -> None:
        """Name an axis for each coordinate, and show the dates of X as dates."""
        name_axes(ax, *(names := self.names(X)))
        columns = [X]
        if isinstance(X, dict) or hasattr(X, "columns"):
            keys = sorted(own) if isinstance(own := self.points.values, dict) else self.points.source.columns
            columns = [X[key] for key in keys or X.columns]
        elif has_fields(X):
            columns = list(X)
        elif len(names) > 1 and has_times(X):
            columns = [[value] for value in X[0]]
        for axis, column in zip((ax.xaxis, ax.yaxis), columns, strict=False):
            if has_times(column, DATE):
                show_dates(axis)

    def line(self, span: np.ndarray) -> np.ndarray:
        """A grid over one coordinate. It has the centres too, since kinks and narrow peaks lie there."""
        low, high = limits(span)
        knots = np.unique(self.coordinates())
        knots = knots[(low < knots) & (knots < high)]
        return np.union1d(np.linspace(low, high, _EVEN), knots[:: len(knots) // _KNOTS + 1])


def column_names(data: Batch) -> list[str]:
    """Those of a table, or the name of a series."""
    if hasattr(data, "columns"):
        return list(map(str, data.columns))
    return [] if getattr(data, "name", None) is None else [str(data.name)]


def limits(x: np.ndarray, margin: float = 0.0) -> tuple[float, float]:
    """The range of x, widened by a fraction of itself but not past 0, where some kernels end."""
    low, high = float(x.min()), float(x.max())
    room = margin * (high - low) if high > low else 1.0
    return max(low - room, 0 if low >= 0 else -np.inf), high + room
