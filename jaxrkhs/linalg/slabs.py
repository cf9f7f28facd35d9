"""A kernel matrix that is used by rows, wherever it lives: stored, recomputed, on disk or over a mesh."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ..core.arrays import count_rows, dot, take_rows
from ..core.module import Module
from ..kernels.base import Kernel
from ..kernels.points import Points
from .blocks import Grid, Visit, block, block_rows, keep_rows, make_grid, sweep, sweep_rows
from .layout import AXIS, Layout
from .ondisk import OnDisk


class Placed(NamedTuple):
    """Points that are stacked by device, so that no process holds them all."""

    points: Points


Rows = Points | OnDisk | Placed


class Slab(Module):
    @abc.abstractmethod
    def sweep(self, visit: Visit, *vectors: Array) -> Any:
        """visit(K, *vectors), in one pass over K."""

    @abc.abstractmethod
    def take(self, index: Array) -> Array:
        """K[index]."""


class _Dense(Slab):
    K: Array

    def sweep(self, visit: Visit, *vectors: Array) -> Any:
        return visit(self.K, *vectors)

    def take(self, index: Array) -> Array:
        return self.K[index]


class _Lazy(Slab):
    grid: Grid

    def sweep(self, visit: Visit, *vectors: Array) -> Any:
        return sweep(self.grid, visit, *vectors)

    def take(self, index: Array) -> Array:
        return _Lazy(self.grid._replace(rows=take_rows(self.grid.rows, index), diagonal=None)).sweep(_whole)[0]


class _Read(Slab):
    kernel: Kernel
    points: OnDisk
    columns: Points
    start: Array
    count: int = eqx.field(static=True)

    def _grid(self, index: Array) -> Grid:
        return make_grid(self.kernel, self.points.read(self.start + index), self.columns)

    def sweep(self, visit: Visit, *vectors: Array) -> Any:
        rows_of = lambda index, finish: block(self._grid(index), jnp.arange(len(index)), finish)
        size = block_rows(make_grid(self.kernel, self.columns, None))
        return sweep_rows(rows_of, self.count, size, visit, *vectors)

    def take(self, index: Array) -> Array:
        return _Lazy(self._grid(index)).sweep(_whole)[0]


class _Sharded(Slab):
    parts: Slab  # Its leaves are stacked by device.
    layout: Layout

    def sweep(self, visit: Visit, *vectors: Array) -> Any:
        def local(part: Slab) -> Any:
            index, real = self.layout.own_rows()
            rows, total = part.sweep(visit, *(keep_rows(real, v[index]) for v in vectors))
            return jax.tree.map(self.layout.join, rows), jax.lax.psum(total, AXIS)

        return self.layout.spread(local, self.parts)

    def take(self, index: Array) -> Array:
        def local(part: Slab) -> Array:
            own, real = self.layout.own_rows()
            mine = (index >= own[0]) & (index < own[0] + jnp.sum(real))
            return jax.lax.psum(keep_rows(mine, part.take(jnp.where(mine, index - own[0], 0))), AXIS)

        return self.layout.spread(local, self.parts)


def times(slab: Slab, v: Array) -> Array:
    """K v."""
    return slab.sweep(lambda K: (dot(K, v), None))[0]


def _whole(K: Array) -> tuple[Array, None]:
    return K, None


def make_slab(kernel: Kernel, X: Rows, Z: Points | None, store: bool, layout: Layout | None) -> Slab:
    """k(X, Z), with Z = X by default."""

    def build(placed: Placed | None) -> Slab:
        slab: Slab
        if isinstance(X, OnDisk):
            assert Z is not None
            if layout is None:
                slab = _Read(kernel, X, Z, jnp.int32(0), X.count)
            else:
                start = jnp.asarray(layout.local_starts(), jnp.int32)[jax.lax.axis_index(AXIS)]
                slab = _Read(kernel, X, Z, start, layout.size)
        else:
            grid = make_grid(kernel, X if placed is None else placed.points, Z)  # type: ignore[arg-type]
            if layout is not None and placed is None:
                index, _ = layout.own_rows()
                rows, diagonal = take_rows((grid.rows, grid.diagonal), index)
                grid = grid._replace(rows=rows, diagonal=diagonal, offset=index[0])
            slab = _Lazy(grid)
        return _Dense(slab.sweep(_whole)[0]) if store else slab

    if layout is None:
        return build(None)
    return _Sharded(layout.spread(build, X if isinstance(X, Placed) else None, stack=True), layout)


def count_points(X: Rows, layout: Layout | None) -> int:
    if layout is not None:
        return sum(layout.counts)
    return X.count if isinstance(X, OnDisk) else count_rows(X)
