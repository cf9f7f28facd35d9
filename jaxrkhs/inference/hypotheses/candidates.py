"""The kernels that a test tries: the user's, or a ladder of bandwidths.

Nothing here may depend on which sample a row is from, or on which rows are paired.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.spatial.distance import pdist, squareform

from ...core import Batch, as_table, count_rows
from ...kernels import RBF, Kernel, Points, listed_points, prepare, prepare_like
from ...kernels.inputs.tables import in_order_of
from ...kernels.points import concatenate
from .matrices import Centred

_WIDEST = 4  # In median distances. Each rung halves it, down to below the distance between neighbours.
_FEWEST, _MOST = 5, 10
_SAMPLE = 1000  # Rows that tell the distances.
_REACH = 4  # In upper quartiles of a column's deviations. Normal data seldom go so far: it is 4.6 std.


class Candidates(NamedTuple):
    kernels: list[Kernel]
    points: list[Points]  # As each kernel takes them. Several samples stand one after the other.
    sizes: list[int]  # Of the samples.
    ladder: bool
    marks: np.ndarray  # A number for each row, which equal rows share.

    def matrices(self) -> list[Centred]:
        return list(map(Centred.of, self.kernels, self.points))


def candidates(given: Any, argument: str, samples: dict[str, Batch], rng: np.random.Generator) -> Candidates:
    """`given` is None, a kernel or a list of them, and the user knows it as `argument`."""
    if given is not None:
        if not (kernels := list(given) if isinstance(given, list | tuple) else [given]):
            raise ValueError(f"{argument} is an empty list. Pass a kernel, several, or None.")
        bound, points, sizes = zip(*(_pooled(kernel, samples) for kernel in kernels), strict=True)
        return Candidates(list(bound), list(points), sizes[0], False, _marks(points[0], rng))
    try:
        _, pooled, counts = _pooled(RBF(1e38), samples)  # So wide that it finds no fault with any units.
    except TypeError as error:
        raise TypeError(f"{error} For strings or graphs, pass {argument}.") from None
    ladder = [RBF(lengthscale) for lengthscale in _ladder(pooled, rng)]
    return Candidates(list(ladder), [pooled] * len(ladder), counts, True, _marks(pooled, rng))


def _marks(points: Points, rng: np.random.Generator) -> np.ndarray:
    table = as_table(points.values)
    return np.unique(np.sum(table * rng.normal(size=table.shape[1]), 1), return_inverse=True)[1]


def _pooled(kernel: Any, samples: dict[str, Batch]) -> tuple[Kernel, Points, list[int]]:
    (name, X), *others = ((name, listed_points([kernel], own)) for name, own in samples.items())
    kernel, first = prepare(kernel, X, name)
    parts = [first, *(prepare_like(kernel, in_order_of(Z, X), first, own, name) for own, Z in others)]
    for own, points in zip(samples, parts, strict=True):
        if count_rows(points) < 2:
            raise ValueError(f"{own} has one row, and a test needs at least two. Its first axis counts rows.")
    return kernel, concatenate(*parts) if others else first, list(map(count_rows, parts))


def _ladder(points: Points, rng: np.random.Generator) -> list[np.ndarray]:
    """Each column is measured in its own mean deviation, so that its unit does not matter.

    Far cells are drawn in first. They would otherwise set the bandwidths, which would hide all the rest.
    """
    exact = lambda own: as_table(own.values) + (0 if own.remainder is None else as_table(own.remainder))
    table = np.stack([_drawn_in(column) for column in exact(jax.device_get(points)).T], 1)
    spread = np.mean(np.abs(table), 0)
    units = np.where(spread > 0, spread, 1)
    distances = pdist(table[rng.permutation(len(table))[:_SAMPLE]] / units)
    if not distances.any():
        return [units * 2.0**-k for k in range(_FEWEST)]
    widest, apart = _WIDEST * np.median(distances[distances > 0]), squareform(distances)
    nearest = np.median(np.min(apart, 1, where=apart > 0, initial=np.inf))
    count = np.clip(int(np.log2(widest / nearest)) + 2, _FEWEST, _MOST)
    return [units * widest * 2.0**-k for k in range(count)]


def _drawn_in(column: np.ndarray) -> np.ndarray:
    """The deviations from the median, clipped. Those of 0 set no limit, since most may be, as in a dummy."""
    deviations = column - np.quantile(column, 0.5, method="lower")
    sizes = np.abs(deviations[deviations != 0])
    limit = _REACH * np.quantile(sizes, 0.75, method="lower") if sizes.size else 0
    return np.clip(deviations, -limit, limit)
