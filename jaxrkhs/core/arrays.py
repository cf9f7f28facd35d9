"""The working precision, and trees of arrays whose first axis counts rows."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .aliases import Index, Numbers, PyTree, Tensor
from .devices import gathered, is_sharded


def working_dtype() -> np.dtype:
    """float32, or float64 where the user has enabled it in JAX."""
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


def epsilon(like: Array) -> float:
    return float(jnp.finfo(like.dtype).eps)


def is_placed(array: object) -> bool:
    """Whether the user has tied the array to some devices, where results must then lie too."""
    return isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and array.committed


def count_rows(tree: PyTree) -> int:
    return jax.tree.leaves(tree)[0].shape[0]


def take_rows(tree: PyTree, index: Index) -> PyTree:
    return jax.tree.map(
        lambda leaf: (jnp.asarray(leaf) if isinstance(index, jax.core.Tracer) else leaf)[index], tree
    )


def with_leaves(tree: PyTree, positions: Sequence[int], values: Sequence[PyTree]) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    given = dict(zip(positions, values, strict=True))
    return jax.tree.unflatten(structure, [given.get(i, leaf) for i, leaf in enumerate(leaves)])


def row_spec(tree: PyTree) -> PyTree:
    """The shapes and dtypes of one row."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), tree)


def show_shapes(tree: PyTree) -> str:
    return str(jax.tree.map(lambda leaf: tuple(leaf.shape), tree))


def to_device(array: Numbers, dtype: jax.typing.DTypeLike | None = None) -> Array:
    """`array` whole, in the working precision or in `dtype`, sharing no memory that the user can change."""
    dtype = dtype or working_dtype()
    if isinstance(array, jax.Array):
        array = gathered(array) if is_sharded(array) else array
        if array.dtype == dtype and not jax.typeof(array).weak_type:
            return array
        # On a CPU, NumPy spares a compilation for each shape.
        if isinstance(array, jax.core.Tracer) or is_placed(array) or jax.default_backend() != "cpu":
            return array.astype(dtype)
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.array(array, dtype=dtype, order="C"))


def in_precision(dtype: jax.typing.DTypeLike) -> AbstractContextManager[Any]:
    """Within it, and in this thread alone, that is the working precision."""
    return jax.enable_x64(bool(dtype == np.float64))


def is_wide(array: object) -> bool:
    """Whether this is a host array with more digits than a device array would have."""
    return isinstance(array, np.ndarray) and array.dtype == np.float64 != working_dtype()


def by_row(v: Any, like: Tensor) -> Array:
    """v with further axes of length 1, so that it broadcasts along the first axes of `like`."""
    return v.reshape(v.shape + (1,) * (like.ndim - v.ndim))


def as_table(tree: PyTree) -> np.ndarray:
    """All the fields side by side, on the host and in float64."""
    return np.hstack([np.asarray(leaf, float).reshape(len(leaf), -1) for leaf in jax.tree.leaves(tree)])
