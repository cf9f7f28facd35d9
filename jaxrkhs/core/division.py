"""Arrays with an entry for each row, divided among the devices of a mesh.

Within `dividing`, each compiled piece takes such arrays in equal runs of rows, and XLA divides the work on
them to match. The host can read only whole arrays, so vectors come back whole unless they are `resident`.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .aliases import P, PyTree, T
from .arrays import by_row


class Division(NamedTuple):
    mesh: Mesh  # With automatic axes.
    rows: int  # A multiple of the number of devices. An axis counts rows if this divides its length.

    def axis(self, leaf: object) -> int | None:
        return next((i for i, n in enumerate(getattr(leaf, "shape", ())) if n and n % self.rows == 0), None)

    def sharding(self, axis: int | None) -> NamedSharding:
        spec = () if axis is None else (*[None] * axis, self.mesh.axis_names)
        return NamedSharding(self.mesh, PartitionSpec(*spec))


class Stacked:
    """A pytree that divides its own leaves."""


_DIVISION = jax.make_user_context(None)  # It is part of the key of JAX's caches.
_RESIDENT = ContextVar("resident", default=False)


def dividing(division: Division | None) -> AbstractContextManager[Any]:
    return _DIVISION(division)


def current_division() -> Division | None:
    """None within `shard_map`, where arrays are already one device's own."""
    division = _DIVISION.value
    return None if division is None or jax.sharding.get_abstract_mesh().manual_axes else division


@contextmanager
def resident() -> Iterator[None]:
    """Within it, vectors stay divided between calls, and only `fetch` may read them."""
    token = _RESIDENT.set(True)
    try:
        yield
    finally:
        _RESIDENT.reset(token)


def constrained(fn: Callable[P, T]) -> Callable[P, T]:
    """For tracing: `fn` with the rows of its arguments and results divided, and its other results whole."""

    @functools.wraps(fn)
    def traced(*args: Any, **static: Any) -> T:
        if (division := current_division()) is None:
            return fn(*args, **static)
        pin = lambda leaf: jax.lax.with_sharding_constraint(leaf, division.sharding(division.axis(leaf)))
        has_rows = lambda leaf: division.axis(leaf) is not None
        result = fn(*_map(lambda leaf: pin(leaf) if has_rows(leaf) else leaf, args), **static)
        return _map(pin, result) if any(map(has_rows, jax.tree.leaves((args, result)))) else result

    return traced


def scatter(tree: T) -> T:
    """The tree with its concrete rows divided."""
    if (division := current_division()) is None:
        return tree
    move = lambda leaf, axis: leaf if axis is None else _moved(leaf, division.sharding(axis))
    return _map(lambda leaf: move(leaf, division.axis(leaf)), tree)


def release(tree: T) -> T:
    """The tree with its rows whole, unless they are resident or in a node that `stays_divided`."""
    if (division := current_division()) is None:
        return tree
    gather = lambda leaf: leaf if division.axis(leaf) is None else whole(leaf)
    stays = lambda node: isinstance(node, Stacked) or hasattr(node, "stays_divided")
    return _awaited(tree if _RESIDENT.get() else jax.tree.map(gather, tree, is_leaf=stays))


def append_rows(head: Array, tail: Array) -> Array:
    """A long array and a short one, end to end. XLA would concatenate them whole on every device."""
    if current_division() is None:
        return jnp.concatenate([head, tail])
    place = jnp.arange(-len(head), len(tail), dtype=jnp.int32)
    padded = jnp.pad(head, [(0, len(tail))] + [(0, 0)] * (head.ndim - 1))
    return jnp.where(by_row(place < 0, head), padded, tail[jnp.maximum(place, 0)])


def whole(leaf: Any) -> Any:
    """On every device of its mesh. All the processes must ask together."""
    sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return leaf
    return _moved(leaf, sharding.update(spec=PartitionSpec()))


def _moved(leaf: Array, sharding: NamedSharding) -> Array:
    if isinstance(leaf, jax.core.Tracer) or getattr(leaf, "sharding", None) == sharding:
        return leaf
    with jax.core.eval_context():
        return _awaited(_mover(sharding)(leaf))


def _awaited(tree: T) -> T:
    """XLA's CPU runtime can deadlock if dozens of programs queue behind a collective."""
    return jax.block_until_ready(tree) if jax.default_backend() == "cpu" else tree


@functools.cache
def _mover(sharding: NamedSharding) -> Callable[[Array], Array]:
    """Unlike `device_put`, it does not compare the processes' values."""
    return jax.jit(lambda leaf: leaf, out_shardings=sharding)


def _map(fn: Callable[[Any], Any], tree: PyTree) -> PyTree:
    is_stacked = lambda node: isinstance(node, Stacked)
    return jax.tree.map(lambda node: node if is_stacked(node) else fn(node), tree, is_leaf=is_stacked)
