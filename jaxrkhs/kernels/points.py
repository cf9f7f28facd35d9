"""Points in the working precision, and what becomes of the digits that it cannot hold."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import (
    PyTree,
    Tensor,
    callers_dtype,
    in_precision,
    is_traced,
    jit_pass,
    surely,
    to_device,
    working_dtype,
)
from ..core.checks import is_coarse
from ..core.named import Columns
from ..core.padding import rearrange, repeat_rows, size_for
from .base import Kernel
from .inputs.padded import join


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Source:
    """What later queries must know of the data that the points came from."""

    columns: tuple[Any, ...] | None = None  # The names, if it was a table.
    delicate: bool = False  # Whether the values mean little without the remainder.


@jax.tree_util.register_static
class Wide(Source):
    """Marks points that float32 would distort, and those of a model that keeps float64."""


@jax.tree_util.register_static
class Unkept(Source):
    """Marks points that no model will keep."""


class Points(NamedTuple):
    values: PyTree
    remainder: PyTree | None  # What the cast dropped; None if the inputs' type could lose nothing.
    source: Source

    def keeps_precision(self) -> None:
        """A mark. Points have the caller's precision, and `resolve` adds their other digits if it can."""

    @property
    def is_wide(self) -> bool:
        return isinstance(self.source, Wide)

    def as_wide(self) -> "Points":
        return self._replace(source=Wide(self.source.columns, self.source.delicate))

    @property
    def fullest(self) -> PyTree:
        """The values, with their remainder if the working precision has room for it."""

        def whole(values: Array, *remainder: Array) -> Array:
            # Derivatives cast traced points to float64, which does not give them their remainder.
            lacking = remainder and callers_dtype() != working_dtype()
            if values.dtype.kind != "f" or not (lacking or values.dtype.itemsize < working_dtype().itemsize):
                return values
            return rearrange(lambda xp, *own: xp.stack(own).astype(float).sum(0), values, *remainder)

        return jax.tree.map(whole, self.values, *[self.remainder] * (self.remainder is not None))


def make_points(rows: PyTree, dtypes: PyTree, columns: Columns, mark: type[Source] = Source) -> Points:
    values = jax.tree.map(to_device, rows, dtypes)
    pairs = list(zip(jax.tree.leaves(rows), jax.tree.leaves(dtypes), strict=True))
    if not any(_can_round(*pair) for pair in pairs):
        return Points(values, None, mark(columns))
    remainder = jax.tree.map(_dropped, rows, dtypes)
    delicate = any(_can_round(leaf, dtype) and is_coarse(leaf) for leaf, dtype in pairs)
    return Points(values, jax.tree.map(to_device, remainder), mark(columns, delicate))


def _can_round(leaf: Tensor, dtype: np.dtype) -> bool:
    if dtype.kind != "f":
        return False
    return leaf.dtype.itemsize >= dtype.itemsize + (leaf.dtype.kind == "f")  # Integers need no exponent.


def _dropped(leaf: Tensor, dtype: np.dtype) -> Any:
    if not _can_round(leaf, dtype):
        return np.zeros(leaf.shape)
    # A leaf is traced in float64 if a loss calls a model on its fields.
    with np.errstate(invalid="ignore"), in_precision(np.float64):
        lost = leaf - leaf.astype(dtype).astype(leaf.dtype)
    return lost.astype(f"int{8 * leaf.dtype.itemsize}") if leaf.dtype.kind == "u" else lost


def concatenate(first: Points, second: Points) -> Points:
    columns = first.source.columns or second.source.columns
    source = (Wide if first.is_wide or second.is_wide else Source)(
        columns, first.source.delicate or second.source.delicate
    )
    if first.remainder is None and second.remainder is None:
        return Points(join(first.values, second.values), None, source)
    zeros = lambda points: jax.tree.map(
        lambda v: to_device(np.zeros(v.shape), callers_dtype()), points.values
    )
    remainders = (zeros(p) if p.remainder is None else p.remainder for p in (first, second))
    return Points(join(first.values, second.values), join(*remainders), source)


def _moves_origin(kernel: Kernel, points: Points) -> bool:
    """Whether `resolve` may. Not in a model with a user's kernel: a saved α would magnify the change."""
    return (kernel._proven() or isinstance(points.source, Unkept)) and kernel._stationary()


def widened(kernel: Kernel, points: Points) -> Points:
    """float32 points that were promoted to float64, as if they had been made there."""
    values, remainder, source = points
    if remainder is not None and (_moves_origin(kernel, points) or points.is_wide):  # No others have used it.
        values = jax.tree.map(lambda a, b: to_device(np.asarray(a) + np.asarray(b)), values, remainder)
    return Points(values, None, Source(source.columns))


def resolve(kernel: Kernel, points: Points, reference: Points) -> PyTree:
    """The arrays that the kernel computes on.

    A stationary kernel is free to move the origin into the reference points. That makes room for the
    digits that the cast dropped, such as the seconds of a timestamp.
    """
    rest = jax.tree.leaves((points.remainder, reference.remainder))
    if not _moves_origin(kernel, reference) or all(
        leaf.dtype.itemsize < working_dtype().itemsize for leaf in rest
    ):
        return points.fullest

    def shift(values: Array, among: Array) -> Array:
        low, high = among.min(0, keepdims=True), among.max(0, keepdims=True)
        # Within a factor of two, the subtraction is exact. Beyond it there is nothing to gain.
        origin = jnp.where((high <= 2 * low) | (low >= 2 * high), low + (high - low) / 2, 0)
        # The barrier keeps the compiler from adding the remainder first.
        return jax.lax.optimization_barrier(values - jax.lax.stop_gradient(origin))

    shifted = jax.tree.map(shift, points.values, reference.values)
    return shifted if points.remainder is None else jax.tree.map(jnp.add, shifted, points.remainder)


def resolve_pair(kernel: Kernel, X: Points, Z: Points) -> tuple[PyTree, PyTree]:
    """Both sides of k(X, Z). If either moves its origin, the other must too."""
    moving = Z if Z.remainder is not None else Z._replace(remainder=X.remainder)
    return resolve(kernel, X, moving), resolve(kernel, Z, moving)


def is_distorted(kernel: Kernel, points: Points, reference: Points) -> bool:
    """Whether rounding matters, beside the spread of the points or to the kernel."""
    if points.remainder is None:
        return reference.source.delicate  # These were rounded before they came here.
    if points.source.delicate and not _moves_origin(kernel, reference):
        return True
    if is_traced(points) or not any(np.asarray(leaf).any() for leaf in jax.tree.leaves(points.remainder)):
        return False
    # A kernel of the user's may jump at x = z, as white noise does, so it is spared ordinary rounding.
    quartiles = lambda leaf: np.percentile(np.asarray(leaf, float), [75, 25], axis=0, keepdims=True)
    least = lambda leaf: 0.0 if kernel._proven() else to_device(2e-6 * np.subtract(*quartiles(leaf)))
    # The kernel meets each point only with itself, so generous padding costs little.
    padded = (repeat_rows(each, size_for(each, 256)) for each in (points, reference))
    return surely(_feels_rounding(kernel, *padded, jax.tree.map(least, points.values)))


@jit_pass
def _feels_rounding(kernel: Kernel, points: Points, reference: Points, least: PyTree) -> Array:
    def move(x: Array, remainder: Array, least: Array) -> Array:
        if x.dtype.kind != "f":
            return x
        error = jnp.finfo(x.dtype).eps * jnp.abs(x)
        # Magnified, so that its effect on k stands above k's own rounding.
        return x + jnp.where((remainder != 0) & (error > least), 100 * error, 0)

    X = resolve(kernel, points, reference)
    Z = jax.tree.map(move, X, points.remainder, least)
    own, cross, other = (jax.vmap(kernel.evaluate)(a, b) for a, b in ((X, X), (X, Z), (Z, Z)))
    return jnp.any(own + other - 2 * cross > 0.05 * jnp.abs(own))
