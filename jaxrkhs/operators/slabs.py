"""A kernel matrix that is used by rows, wherever it lives: stored, recomputed, on disk or over a mesh."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ..core import Module, PyTree, count_rows, dot, jit_briefly, take_rows, to_device
from ..core.devices import unplaced
from ..core.division import Stacked
from ..core.padding import take
from ..kernels import Kernel, Points
from ..linalg.blocks import GROUP, Visit, keep_rows, sweep_rows
from .grid import Grid, block, block_rows, make_grid
from .layout import Layout, Parts
from .ondisk import OnDisk


class Placed(NamedTuple):
    """Points that are stacked by device, so that no process holds them all."""

    points: Points


PointSet = Points | OnDisk | Placed


class Slab(Module):
    @abc.abstractmethod
    def sweep(self, visit: Visit, *vectors: Array) -> Any:
        """visit(K, *vectors), in one pass over K.

        Bind any other array with `Partial`. On a mesh with explicit axes, JAX refuses a closure over one.
        """

    @abc.abstractmethod
    def take(self, index: Array) -> Array:
        """K[index]."""

    @property
    def is_local(self) -> bool:
        """Whether it lies on one device. Only then can some of its rows be used alone."""
        return True

    def block(self, index: Array, finish: Callable[[Array], PyTree]) -> Any:
        """finish(K[index]), for at most `block_rows` rows."""
        return finish(self.take(index))

    @property
    def block_rows(self) -> int:
        return 4 * GROUP

    def among(self, index: Array) -> "Slab":
        """The slab of these rows."""
        return _Chosen(len(index), self.block_rows, self, index)


class _Dense(Slab):
    K: Array  # Padded to whole groups of rows.
    count: int = eqx.field(static=True)

    def sweep(self, visit: Visit, *vectors: Array) -> Any:
        pad = lambda v: jnp.pad(v, [(0, len(self.K) - len(v))] + [(0, 0)] * (v.ndim - 1))
        rows, total = visit(self.K, *map(pad, vectors))
        return take_rows(rows, slice(self.count)), total

    def take(self, index: Array) -> Array:
        return self.K[index]


class Computed(Slab):
    """Its blocks are computed at each use."""

    count: int = eqx.field(static=True)
    size: int = eqx.field(static=True)  # Of a block.

    @abc.abstractmethod
    def block(self, index: Array, finish: Callable[[Array], PyTree]) -> Any: ...

    @property
    def block_rows(self) -> int:
        return self.size

    def sweep(self, visit: Visit, *vectors: Array) -> Any:
        return sweep_rows(lambda *args: self.block(*args), self.count, self.size, visit, *vectors)

    def take(self, index: Array) -> Array:
        chosen = lambda places, finish: self.block(index[places].astype(jnp.int32), finish)
        return sweep_rows(chosen, len(index), self.size, lambda K: (K, None))[0]

    def stored(self) -> Slab:
        padded = jnp.arange(self.count + -self.count % GROUP, dtype=jnp.int32)
        return _Dense(self.take(jnp.minimum(padded, self.count - 1)), self.count)


class _Lazy(Computed):
    grid: Grid

    def block(self, index: Array, finish: Callable[[Array], PyTree]) -> Any:
        return block(self.grid, index, finish)


class _Read(Computed):
    kernel: Kernel
    points: OnDisk
    columns: Points
    start: Array

    def block(self, index: Array, finish: Callable[[Array], PyTree]) -> Any:
        grid = make_grid(self.kernel, self.points.read(self.start + index), self.columns)
        return block(grid, jnp.arange(len(index), dtype=jnp.int32), finish)


class _Chosen(Computed):
    whole: Slab
    index: Array

    def block(self, index: Array, finish: Callable[[Array], PyTree]) -> Any:
        return self.whole.block(self.index[index], finish)


class _Sharded(Slab, Stacked):
    parts: Slab  # Its leaves are stacked by device.
    layout: Layout

    @property
    def is_local(self) -> bool:
        return False

    def sweep(self, visit: Visit, *vectors: Array) -> Any:
        def local(part: Slab, vectors: tuple[Array, ...], visit: Visit) -> Parts:
            rows, total = part.sweep(visit, *(keep_rows(self.layout.own_rows()[1], v) for v in vectors))
            return Parts(None, rows, jax.lax.psum(total, self.layout.axes))

        visit = visit if isinstance(visit, Partial) else Partial(visit)
        return self.layout.spread(local, self.parts, vectors, visit)[1:]

    def take(self, index: Array) -> Array:
        return self.layout.pick(lambda part, own: part.take(own), self.parts, index)


def times(slab: Slab, v: Array) -> Array:
    """K v."""
    return slab.sweep(Partial(lambda v, K: (dot(K, v), None), v))[0]


def make_slab(kernel: Kernel, X: PointSet, Z: Points | None, store: bool, layout: Layout | None) -> Slab:
    """k(X, Z), with Z = X by default."""
    count = layout.size if layout else count_points(X, None)

    def computed(kernel: Kernel, own: PointSet, Z: Points | None) -> Computed:
        if isinstance(own, OnDisk):
            assert Z is not None
            size = min(block_rows(make_grid(kernel, Z, None)), own.block_rows)
            return _Read(count, size, kernel, own, Z, _first_row(layout))
        grid = make_grid(kernel, own.points if isinstance(own, Placed) else own, Z)
        if layout and Z is None:
            index, _ = layout.own_rows()
            rows, diagonal = take_rows((grid.rows, grid.diagonal), index)
            grid = grid._replace(rows=rows, diagonal=diagonal, offset=index[0])
        return _Lazy(count, block_rows(grid), grid)

    def build(placed: Placed | None, own: Points | None, shared: PyTree) -> Parts:
        kernel, X, Z = shared
        slab = computed(kernel, placed or own or X, Z)
        return Parts(slab.stored() if store else slab)

    if layout is None:
        return build(None, None, (kernel, X, Z)).stacked
    placed, own = X if isinstance(X, Placed) else None, X if isinstance(X, Points) and Z else None
    parts = layout.spread(build, placed, own, (kernel, None if placed or own else X, Z))
    return _Sharded(parts.stacked, layout)


def take_points(X: PointSet, index: np.ndarray, layout: Layout | None) -> Points:
    if isinstance(X, Points):
        return take(X, index)
    return jax.tree.map(unplaced, _collect(X, to_device(index, np.int32), layout))


@jit_briefly
def _collect(X: Any, index: Array, layout: Layout | None) -> Points:
    if layout is None:
        return X.read(index)
    if isinstance(X, Placed):
        return layout.pick(take_rows, X.points, index)
    return layout.pick(lambda _, own: X.read(_first_row(layout) + own), None, index)


def _first_row(layout: Layout | None) -> Array:
    """Of this device, in the file of its process."""
    return jnp.int32(jnp.asarray(layout.local_starts())[jax.lax.axis_index(layout.axes)] if layout else 0)


def count_points(X: PointSet, layout: Layout | None) -> int:
    if layout is not None:
        return layout.rows
    return X.count if isinstance(X, OnDisk) else count_rows(X)
