"""Where work runs: on one device, whatever mesh the caller has set or has sharded its arrays over.

Only `mesh=` divides work. The code indexes rows freely, which JAX refuses on an explicitly sharded axis.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .aliases import P, PyTree, T
from .store import make_room


def default_device() -> Any:
    """Where new arrays land. `jax.default_device` takes a device, or the name of a platform."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None:
        return jax.local_devices()[0]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str) else chosen


def is_sharded(leaf: object) -> bool:
    """Whether it lies on a mesh or on several devices; if it is traced, whether its type divides an axis."""
    if isinstance(leaf, jax.core.Tracer):
        return any(axis is not None for axis in jax.typeof(leaf).sharding.spec)
    sharding = leaf.sharding if isinstance(leaf, jax.Array) else None
    return sharding is not None and (isinstance(sharding, NamedSharding) or sharding.num_devices > 1)


def unplaced(array: jax.Array) -> jax.Array:
    """A copy that is tied to no device."""
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise TypeError("An argument spans several processes. Give each its own rows, as NumPy arrays.")
    with jax.core.eval_context(), _outside_mesh():
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            data = unplaced(jax.random.key_data(array))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
        return jax.device_put(np.asarray(array))


def gathered(tree: T) -> T:
    """The tree with each sharded array whole: on the default device, or if it is traced, on every device."""

    def gather(leaf: Array) -> Any:
        if not is_sharded(leaf):
            return leaf
        if not isinstance(leaf, jax.core.Tracer):
            return unplaced(leaf)
        return jax.sharding.reshard(leaf, NamedSharding(jax.typeof(leaf).sharding.mesh, PartitionSpec()))

    return jax.tree.map(gather, tree) if any(map(is_sharded, _arrays(tree))) else tree


def on_one_device(fn: Callable[P, T]) -> Callable[P, T]:
    """Run `fn` outside the caller's mesh, on whole arrays, and on the device that they are tied to if any."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> T:
        make_room()
        # JAX refuses to look into a generator, such as a splitter's pairs.
        kwargs = {key: list(arg) if isinstance(arg, Iterator) else arg for key, arg in kwargs.items()}
        with ExitStack() as stack:
            stack.enter_context(_outside_mesh())
            args, kwargs = tuple(map(gathered, args)), {key: gathered(arg) for key, arg in kwargs.items()}
            arrays = [a for a in _arrays([args, *kwargs.values()]) if not isinstance(a, jax.core.Tracer)]
            devices = {device for array in arrays if array.committed for device in array.devices()}
            if len(devices) == 1 and devices != {default_device()}:
                stack.enter_context(jax.default_device(*devices))
            return fn(*args, **kwargs)

    return call


def _arrays(tree: PyTree) -> list[jax.Array]:
    try:
        leaves = jax.tree.leaves(tree)
    except (TypeError, ValueError):  # A dict whose keys have no order.
        return []
    kinds = {kind for kind in set(map(type, leaves)) if issubclass(kind, jax.Array | jax.core.Tracer)}
    return [leaf for leaf in leaves if type(leaf) in kinds] if kinds else []


def _outside_mesh() -> AbstractContextManager[Any]:
    """Undo `jax.set_mesh`. Under a transformation JAX forbids that, and every device does all the work."""
    if jax.sharding.get_abstract_mesh().empty:
        return nullcontext()
    try:
        return jax.set_mesh(Mesh(np.empty((), object), ()))
    except ValueError:
        return nullcontext()
