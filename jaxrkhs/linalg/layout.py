"""Which rows each device of a mesh works on. Vectors with an entry for each row are whole on every device."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..core.arrays import PyTree

AXIS = "rows"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """Each device has a run of consecutive rows, padded to the length of the longest."""

    mesh: Mesh  # With the one axis.
    counts: tuple[int, ...]

    @classmethod
    def even(cls, mesh: Mesh, groups: list[tuple[int, int]]) -> "Layout":
        """Each group is a number of rows, and the number of devices that share them."""
        return cls(mesh, tuple((n + k - 1 - i) // k for n, k in groups for i in range(k)))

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

        split, same = PartitionSpec(AXIS), PartitionSpec()
        specs: dict[str, Any] = {"in_specs": (split, same), "out_specs": split if stack else same}
        return jax.shard_map(local, mesh=self.mesh, check_vma=False, **specs)(stacked, shared)

    def own_rows(self) -> tuple[Array, Array]:
        """Within `spread`: this device's row numbers, and which of them are not padding."""
        start, count = jnp.asarray(np.stack([self.starts, self.counts], 1), jnp.int32)[
            jax.lax.axis_index(AXIS)
        ]
        steps = jnp.arange(self.size, dtype=jnp.int32)
        return jnp.minimum(start + steps, sum(self.counts) - 1), steps < count

    def join(self, own: Array) -> Array:
        """Within `spread`: all the devices' rows, in order."""
        parts = jax.lax.all_gather(own, AXIS)
        return jnp.concatenate([parts[i, :count] for i, count in enumerate(self.counts)])

    def local_starts(self) -> np.ndarray:
        """The first row of each device, counted within the rows of its process."""
        owners = [device.process_index for device in self.mesh.devices]
        return self.starts - self.starts[[owners.index(owner) for owner in owners]]

    def place(self, rows: Any) -> Array:
        """This process's rows, stacked by device, as its part of an array that spans the mesh."""
        rows, starts = np.asarray(rows), self.local_starts()
        own = lambda index: rows.take(starts[index[0]][:, None] + np.arange(self.size), 0, mode="clip")
        shape = (len(self.counts), self.size, *rows.shape[1:])
        return jax.make_array_from_callback(shape, NamedSharding(self.mesh, PartitionSpec(AXIS)), own)


def flatten_mesh(mesh: Any) -> Mesh:
    """The same devices along one axis, in the order of their processes."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f'mesh is {mesh!r}. Pass a jax.sharding.Mesh, such as Mesh(jax.devices(), "rows").')
    devices = sorted(mesh.devices.flat, key=lambda device: device.process_index)
    if len(owners := {device.process_index for device in devices}) < jax.process_count() and owners != {
        jax.process_index()
    }:
        raise ValueError(
            f"mesh has devices of the processes {sorted(owners)}. Pass one that covers every process, or "
            "one of this process's own devices."
        )
    return Mesh(np.array(devices), (AXIS,))
