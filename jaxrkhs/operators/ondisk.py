"""Points that stay in a NumPy memmap, and come to the device a block at a time."""

import itertools
import weakref
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array

from ..core import Batch, Module, Tensor, to_device
from ..core.times import TIMES
from ..kernels import Kernel, Points, prepare_like
from ..kernels.points import Source
from ..linalg.blocks import block_entries

# Programs name a file by a number. So they neither keep it open, nor compile again for the next one.
_OPEN: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class OnDisk(Module):
    number: Array
    extent: Array  # Of shape (n, 0). It takes no memory, and shows the size of the work to `jit`.
    row: Any = eqx.field(static=True)  # The shape and dtype of one point.
    rounded: bool = eqx.field(static=True)  # Whether the cast can drop digits.

    @property
    def count(self) -> int:
        return len(self.extent)

    @property
    def block_rows(self) -> int:
        """The most rows to read at once."""
        return max(block_entries() // self.row.size, 1)

    def read(self, index: Array) -> Points:
        spec = jax.ShapeDtypeStruct((len(index), *self.row.shape), self.row.dtype)

        def fetch(number: Array, index: Tensor) -> list[np.ndarray]:
            X = np.asarray(_OPEN[int(number)])
            rows = X[np.clip(np.asarray(index), 0, len(X) - 1)].reshape(spec.shape)
            values = rows.astype(spec.dtype)
            return [values, (rows.astype(float) - values).astype(spec.dtype)] if rounded else [values]

        rounded = self.rounded
        values, *rest = jax.pure_callback(fetch, [spec] * (1 + rounded), self.number, index)
        return Points(values, rest[0] if rounded else None, Source())


def is_on_disk(kernel: Kernel, X: Batch) -> bool:
    numbers = isinstance(X, np.memmap) and X.ndim > 0 and X.size > 0 and X.dtype.kind not in TIMES
    return numbers and not kernel._encodes()


def slices(X: np.ndarray) -> list[slice]:
    """Parts of about 32 MB."""
    size = max(2**23 // X[0].size, 1)
    return [slice(start, start + size) for start in range(0, len(X), size)]


def open_points(kernel: Kernel, X: np.memmap, like: Points) -> OnDisk:
    """Check every row as `like` was checked. The result is valid while the caller holds X."""
    for part in slices(X):
        points = prepare_like(kernel, X[part], like, f"X[{part.start}:]" if part.start else "X", "centers")
    _OPEN[number := next(_NUMBERS)] = X
    row = jax.ShapeDtypeStruct(like.values.shape[1:], like.values.dtype)
    extent = to_device(np.empty((len(X), 0)), bool)
    return OnDisk(to_device(number, np.int32), extent, row, points.remainder is not None)
