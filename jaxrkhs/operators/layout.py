"""Which rows each device of a mesh works on, and what its processes tell each other."""

import dataclasses
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ..core import PyTree, T, Tensor, by_row, eagerly, is_traced
from ..core.division import Division, current_division


class Parts(NamedTuple):
    """What the devices give back."""

    stacked: PyTree = None  # With an entry for each device.
    rows: PyTree = None  # Each device gives its own.
    shared: PyTree = None  # The same from all.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """Each device has a run of consecutive rows, padded to the length of the longest."""

    mesh: Mesh
    counts: tuple[int, ...]
    idle: int = 0  # Further rows that no device has. They are 0 in K.

    @classmethod
    def even(cls, mesh: Mesh, groups: list[tuple[int, int]]) -> "Layout":
        """Each group is a number of rows, and the number of devices that share them."""
        return cls(mesh, tuple((n + k - 1 - i) // k for n, k in groups for i in range(k)))

    @property
    def axes(self) -> tuple[Any, ...]:
        """The rows are divided along all of them."""
        return self.mesh.axis_names

    @property
    def size(self) -> int:
        return max(self.counts)

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *self.counts[:-1]])

    @property
    def rows(self) -> int:
        return sum(self.counts) + self.idle

    def division(self, rows: int) -> Division | None:
        """Of vectors with that many rows. JAX refuses to index one that is divided along an explicit axis."""
        automatic = all(kind == AxisType.Auto for kind in self.mesh.axis_types)
        return Division(self.mesh, rows) if automatic and self.mesh.size > 1 else None

    def spread(
        self, fn: Callable[..., Parts], stacked: PyTree = None, rows: PyTree = None, shared: PyTree = None
    ) -> Parts:
        """fn(its entry of `stacked`, its own `rows`, shared) on each device."""
        split, same = PartitionSpec(self.axes), PartitionSpec()
        divided, size = current_division() is not None, -(-self.rows // self.mesh.size)
        even = Layout(self.mesh, (size,) * self.mesh.size)

        def local(stacked: PyTree, rows: PyTree, shared: PyTree) -> Parts:
            take = partial(self._receive, even) if divided else lambda v: v[self.own_rows()[0]]
            parts = fn(jax.tree.map(lambda leaf: leaf[0], stacked), jax.tree.map(take, rows), shared)
            rows = jax.tree.map(partial(even._receive, self) if divided else self._join, parts.rows)
            return Parts(jax.tree.map(lambda leaf: leaf[None], parts.stacked), rows, parts.shared)

        specs = split, split if divided else same, same
        each = jax.shard_map(local, mesh=self.mesh, in_specs=specs, out_specs=Parts(*specs), check_vma=False)
        parts = each(stacked, _resized(rows, even.rows) if divided else rows, shared)
        return parts._replace(rows=_resized(parts.rows, self.rows))

    def pick(self, take: Callable[[PyTree, Array], PyTree], stacked: PyTree, index: Array) -> Any:
        """These rows, on every device. take(its entry of `stacked`, index) gives some of a device's own."""

        def local(part: PyTree, _: None, index: Array) -> Parts:
            start, count = self._run(0)
            mine = (index >= start) & (index < start + count)
            share = lambda v: jax.lax.psum(jnp.where(by_row(mine, v), v, 0), self.axes).astype(v.dtype)
            return Parts(shared=jax.tree.map(share, take(part, jnp.where(mine, index - start, 0))))

        return self.spread(local, stacked, shared=index).shared

    def own_rows(self) -> tuple[Array, Array]:
        """Within `spread`: this device's row numbers, and which of them are not padding."""
        start, count = self._run(0)
        steps = jnp.arange(self.size, dtype=jnp.int32)
        return jnp.minimum(start + steps, sum(self.counts) - 1), steps < count

    def _run(self, back: int) -> Array:
        """The first row and the count of the device that many places before this one."""
        runs = jnp.asarray(np.roll(np.stack([self.starts, self.counts], 1), back, 0), jnp.int32)
        return runs[jax.lax.axis_index(self.axes)]

    def _join(self, own: Array) -> Array:
        parts = jax.lax.all_gather(own, self.axes)
        return jnp.concatenate([parts[i, :count] for i, count in enumerate(self.counts)])

    def _receive(self, source: "Layout", held: Array) -> Array:
        """This device's rows of an array that is `held` in another layout, or 0 where that has none."""
        k, index = self.mesh.size, self.own_rows()[0]
        first, last = (np.minimum(self.starts + step, sum(self.counts) - 1) for step in (0, self.size - 1))
        meets = (source.starts[None] <= last[:, None]) & (first[:, None] < source.starts + source.counts)
        result = jnp.zeros_like(held, shape=(self.size, *held.shape[1:]))
        for back in sorted({int(taker - giver) % k for taker, giver in np.argwhere(meets)}):
            sent = (
                jax.lax.ppermute(held, self.axes, [(i, (i + back) % k) for i in range(k)]) if back else held
            )
            start, count = source._run(back)
            found = by_row((index >= start) & (index < start + count), result)
            result = jnp.where(found, sent[jnp.clip(index - start, 0, len(sent) - 1)], result)
        return result

    def local_starts(self) -> np.ndarray:
        """The first row of each device, counted within the rows of its process."""
        owners = [device.process_index for device in self.mesh.devices.flat]
        return self.starts - self.starts[[owners.index(owner) for owner in owners]]

    def place(self, rows: Tensor) -> Array:
        """This process's rows, stacked by device, as its part of an array that spans the mesh."""
        rows, starts = np.asarray(rows), self.local_starts()
        own = lambda index: rows.take(starts[index[0]][:, None] + np.arange(self.size), 0, mode="clip")
        shape = (len(self.counts), self.size, *rows.shape[1:])
        return jax.make_array_from_callback(shape, NamedSharding(self.mesh, PartitionSpec(self.axes)), own)


def _resized(tree: PyTree, n: int) -> PyTree:
    """With rows cut off, or zeros added."""
    ends = lambda v: [(0, n - len(v), 0)] + [(0, 0, 0)] * (v.ndim - 1)
    return jax.tree.map(lambda v: jax.lax.pad(v, np.zeros((), v.dtype), ends(v)), tree)


def flatten_mesh(mesh: object) -> Mesh:
    """The same devices along one axis, in the order of their processes."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f'mesh is {mesh!r}. Pass a jax.sharding.Mesh, such as Mesh(jax.devices(), "rows").')
    devices = sorted(mesh.devices.flat, key=lambda device: device.process_index)
    owners = {device.process_index for device in devices}
    if len(owners) < jax.process_count() and owners != {jax.process_index()}:
        raise ValueError(
            f"mesh has devices of the processes {sorted(owners)}. Pass one that covers every process, or "
            "one of this process's own devices."
        )
    return Mesh(np.array(devices), ("rows",))


def working_mesh(mesh: Mesh, arguments: PyTree) -> Mesh:
    """The flat mesh; or the user's own, where a transformation holds the work or its arguments to that."""
    flat, traced = flatten_mesh(mesh), filter(is_traced, jax.tree.leaves(arguments))
    held = {jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in traced)}
    if not (held := {each for each in held if not each.empty}):
        return flat
    if any((each.shape_tuple, each.axis_types) != (mesh.shape_tuple, mesh.axis_types) for each in held):
        raise ValueError(
            f"mesh is {mesh}, but jax.set_mesh or the arguments have {held.pop()}. Under jit, vmap or grad "
            "they must agree, so pass that mesh."
        )
    return mesh


@eagerly
def exchange(value: T) -> list[T]:
    """Every process's value, in order. They go as bytes, since JAX would round float64 to float32."""
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    sizes = multihost_utils.process_allgather(np.array([len(data)], np.uint64).view(np.uint32))
    sizes = np.ascontiguousarray(sizes).view(np.uint64).ravel().astype(int)
    parts = multihost_utils.process_allgather(np.pad(data, (0, sizes.max() - len(data))))
    return [pickle.loads(part[:size].tobytes()) for part, size in zip(parts, sizes, strict=True)]


def together(check: Callable[[], T]) -> T:
    """check(), whose error in any one process is raised in all. Otherwise the rest would wait for it."""
    try:
        result = check()
    except Exception as error:
        exchange(str(error))
        raise
    for process, message in enumerate(exchange(None)):
        if message is not None:
            raise ValueError(f"Process {process} refused its arguments: {message}")
    return result
