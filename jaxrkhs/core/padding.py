"""Rows padded to a few sizes, since each size is compiled anew.

The padding repeats the rows in order, so it is valid wherever they are, and the first faulty row is a real
one. Whoever pads gives the repeats no weight, and crops the result.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .aliases import Index, PyTree, Tensor
from .arrays import count_rows, is_placed, take_rows, to_device
from .tracing import is_eager, is_traced

# In numbers. Work on this many takes under a millisecond; a copy of this many is no longer negligible.
_CHEAP, _LARGE = 2**19, 2**22


def padded_size(n: int) -> int:
    """The size that stands for n. Beyond 8,192 the work outweighs the compilation, so it is within 1.6%."""
    octave = 1 << (n - 1).bit_length()
    step = octave if n <= 64 else 64 if n <= 256 else 128 if n <= 1024 else 256 if n <= 8192 else octave >> 7
    return n + -n % step


def size_for(rows: PyTree, against: int | None = None) -> int:
    """How many rows to compute on, if each meets `against` other points; by default, the rows themselves.

    Few rows are padded further, for as long as that is cheap. Against very many points, none are.
    """
    n, leaves = count_rows(rows), jax.tree.leaves(rows)
    width = max(leaf.size for leaf in leaves) // n
    if n * width > _LARGE or not is_eager() or any(map(is_placed, leaves)):
        return n
    affordable = _CHEAP // ((against or 64) * width)
    size = padded_size(max(n, min(against or 64, 256, (1 << affordable.bit_length()) // 2)))
    return n if against and size > 1.02 * n and (size - n) * against > _LARGE else size


def is_small(entries: int) -> bool:
    """Whether a result of this size may be copied, to crop it."""
    return entries <= _LARGE


def repeat_rows(tree: PyTree, size: int) -> PyTree:
    n = count_rows(tree)
    return tree if n == size else take(tree, np.arange(size, dtype=np.int32) % n)


def idle_rows(n: int, count: int, at: int) -> np.ndarray:
    """The numbers of n rows, with `count` repeats put in before row `at`."""
    return np.insert(np.arange(n), at, np.arange(count) % at)


def take(tree: PyTree, index: Index) -> PyTree:
    if is_traced(index):
        return take_rows(tree, index)
    return jax.tree.map(lambda leaf: rearrange(lambda xp, a: a[index], leaf), tree)


def crop(array: Array, *lengths: int) -> Array:
    return array if array.shape[: len(lengths)] == lengths else take(array, tuple(map(slice, lengths)))


def with_zeros(v: Array, size: int) -> Array:
    ends = [(0, size - len(v))] + [(0, 0)] * (v.ndim - 1)
    return v if len(v) == size else rearrange(lambda xp, v: xp.pad(v, ends), v)


def sum_repeats(v: Array, n: int) -> Array:
    """Weights on repeated rows as weights on the n rows themselves."""
    if len(v) == n:
        return v
    whole = with_zeros(v, len(v) + -len(v) % n)
    return rearrange(lambda xp, v: v.reshape(-1, n, *v.shape[1:]).sum(0), whole)


def rearrange(fn: Callable[..., Array], *arrays: Tensor) -> Array:
    """fn(xp, *arrays), for light work on any shapes. Where NumPy can do it, nothing is compiled."""
    far = jax.default_backend() != "cpu" and any(np.size(array) > _CHEAP for array in arrays)
    if far or is_traced(arrays) or any(map(is_placed, arrays)):
        return fn(jnp, *arrays)
    with np.errstate(all="ignore"):
        result = fn(np, *map(np.asarray, arrays))
    return to_device(result, jax.dtypes.canonicalize_dtype(result.dtype))
