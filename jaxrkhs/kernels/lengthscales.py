"""Lengthscales, and the features that they belong to."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, show_shapes, to_device
from ..core.checks import as_parameter
from ..core.named import Columns
from ..core.times import DURATION

Lengthscales = Any  # A number, one for each feature, or a dict by column. A duration counts in days.


class ByName(dict[Any, Array]):
    """A pytree that keeps its order. Once `arranged`, that is the order of the features."""

    def __init__(self, pairs: Iterable[tuple[Any, Array]] = (), widths: tuple[int, ...] = ()) -> None:
        super().__init__(pairs)
        self.widths = widths  # How many features each name stands for.


jax.tree_util.register_pytree_with_keys(
    ByName,
    lambda own: ([(jax.tree_util.DictKey(key), v) for key, v in own.items()], (tuple(own), own.widths)),
    lambda static, values: ByName(zip(static[0], values, strict=True), static[1]),
)


def as_lengthscale(given: Lengthscales) -> Any:
    read = lambda value, name: as_parameter(value, name, vector=True, times=DURATION)
    # A Series such as X.std() has names, unless its index only counts.
    if isinstance(given, Mapping) or any(isinstance(key, str) for key in getattr(given, "keys", tuple)()):
        if not len(given):
            raise ValueError("lengthscale is an empty dict. Pass a number, or name each column.")
        return ByName((key, read(value, f"lengthscale[{key!r}]")) for key, value in given.items())
    return read(given, "lengthscale")


def arranged(lengthscale: Any, point: PyTree, columns: Columns) -> Any:
    """The lengthscale for points of these shapes and column names."""
    if not isinstance(lengthscale, ByName):
        _require_shape(lengthscale, point, "lengthscale", "each point")
        return lengthscale
    fields = _fields(point, columns)
    if fields is None:
        raise ValueError(
            f"lengthscale names {list(lengthscale)}, but the points, of shape {show_shapes(point)}, have no "
            "distinct names. Pass them as a dict or a table, or give the lengthscales as a list."
        )
    if extra := [key for key in lengthscale if key not in fields]:
        raise ValueError(f"lengthscale names {extra}, but the columns are {list(fields)}. Name only those.")
    if missing := [key for key in fields if key not in lengthscale]:
        raise ValueError(
            f"lengthscale has no entry for the columns {missing}. Give each one; or, to leave them out, use "
            f"kernel.on({list(lengthscale)})."
        )
    for key, field in fields.items():
        _require_shape(lengthscale[key], field, f"lengthscale[{key!r}]", "that field of each point")
    return ByName(((key, lengthscale[key]) for key in fields), tuple(map(_width, fields.values())))


def _fields(point: PyTree, columns: Columns) -> dict[Any, PyTree] | None:
    """By name, in the order that `flatten` gives them."""
    if isinstance(point, dict):
        return {key: point[key] for key in sorted(point)}
    names = getattr(point, "_fields", columns) or ()
    parts = point if isinstance(point, tuple) else [point] if len(names) == 1 else np.zeros(_width(point))
    return dict(zip(names, parts, strict=True)) if len(set(names)) == len(names) == len(parts) else None


def _width(point: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(point))


def _require_shape(lengthscale: Array, point: PyTree, name: str, what: str) -> None:
    if lengthscale.shape not in [(), (1,), (_width(point),), getattr(point, "shape", ())]:
        raise ValueError(
            f"{name} has shape {lengthscale.shape}, but {what} has shape ({_width(point)},). "
            "Pass one number, or one for each feature."
        )


def require_plain_order(lengthscale: Any, X: PyTree, name: str) -> None:
    """Raise if a list of lengthscales could follow either a dict's own order or the sorted one."""
    if isinstance(lengthscale, ByName) or lengthscale.size == 1 or not isinstance(X, dict | tuple):
        return
    if isinstance(X, dict) and list(X) != sorted(X):
        entries = ", ".join(f"{key!r}: ..." for key in X)
        raise ValueError(
            f"lengthscale is a list, but {name} is a dict whose keys {list(X)} are not in sorted order, so "
            f"it is unclear which is whose. Name them: lengthscale={{{entries}}}."
        )
    for field in X.values() if isinstance(X, dict) else X:
        require_plain_order(lengthscale, field, name)


def as_vector(lengthscale: Any) -> Array:
    """One number, or one for each feature."""
    if not isinstance(lengthscale, ByName):
        return lengthscale.ravel()
    if not lengthscale.widths:
        raise TypeError(
            "lengthscale has names, which evaluate cannot match to a point. Call k(x, z) instead."
        )
    pairs = zip(lengthscale.values(), lengthscale.widths, strict=True)
    return jnp.concatenate([jnp.broadcast_to(value.ravel(), width) for value, width in pairs])


def nearest_to(lengthscale: Any, wanted: np.ndarray) -> Any:
    """A lengthscale of the same form, from one for each feature. Features that share one get their RMS."""
    if isinstance(lengthscale, ByName):
        parts = zip(lengthscale.items(), np.split(wanted, np.cumsum(lengthscale.widths)[:-1]), strict=True)
        return ByName(((key, nearest_to(value, own)) for (key, value), own in parts), lengthscale.widths)
    shared = wanted if lengthscale.size > 1 else np.sqrt(np.mean(wanted**2))
    return to_device(np.reshape(shared, lengthscale.shape))
