"""Which rows each device of a mesh works on, and what its processes tell each other.

Vectors with an entry for each row are whole on every device.
"""

import dataclasses
import pickle
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..core import PyTree, T, Tensor, eagerly, is_traced


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """Each device has a run of consecutive rows, padded to the length of the longest."""

    mesh: Mesh
    counts: tuple[int, ...]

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

    def spread(
        self, fn: Callable[..., PyTree], stacked: PyTree, shared: PyTree, stack: bool = False
    ) -> PyTree:
        """fn(its entry of `stacked`, shared) on each device. The results are stacked, or else equal."""

        def local(own: PyTree, shared: PyTree) -> PyTree:
            result = fn(jax.tree.map(lambda leaf: leaf[0], own), shared)
            return jax.tree.map(lambda leaf: leaf[None], result) if stack else result

        split, same = PartitionSpec(self.axes), PartitionSpec()
        specs: dict[str, Any] = {"in_specs": (split, same), "out_specs": split if stack else same}
        return jax.shard_map(local, mesh=self.mesh, check_vma=False, **specs)(stacked, shared)

    def own_rows(self) -> tuple[Array, Array]:
        """Within `spread`: this device's row numbers, and which of them are not padding."""
        runs = jnp.asarray(np.stack([self.starts, self.counts], 1), jnp.int32)
        start, count = runs[jax.lax.axis_index(self.axes)]
        steps = jnp.arange(self.size, dtype=jnp.int32)
        return jnp.minimum(start + steps, sum(self.counts) - 1), steps < count

    def join(self, own: Array) -> Array:
        """Within `spread`: all the devices' rows, in order."""
        parts = jax.lax.all_gather(own, self.axes)
        return jnp.concatenate([parts[i, :count] for i, count in enumerate(self.counts)])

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
