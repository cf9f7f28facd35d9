"""A large offset in y, taken out before it costs digits.

If ℓ(y + c, f + c) = ℓ(y, f), as for any function of the residual, then a fit with an intercept is the fit to
y − c with c added to its intercept.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..core import PyTree, Scalar, Tensor, eagerly, to_device, working_dtype
from ..core.padding import size_for
from .term import RowTerm, row_derivatives

# An offset counts from this many times the spread of y, where it takes four bits.
_LARGE = 16


@eagerly
def recentre(loss: RowTerm, targets: PyTree) -> tuple[RowTerm, PyTree, np.ndarray | None]:
    """The loss and the targets less an offset, and the offset; or the first two unchanged, and None.

    `targets` is y on the host, with all its digits. The loss must be concrete.
    """
    fields, structure = jax.tree.flatten((targets, loss.context))
    rounded, live = jax.tree.leaves((loss.y, loss.context)), np.asarray(loss.share) > 0
    pairs = zip(fields, rounded, strict=True)
    offsets = [_offset(np.asarray(a)[live]) if b.dtype.kind == "f" else 0 for a, b in pairs]

    def less(leaves: list[Tensor], shifts: list[np.ndarray]) -> PyTree:
        moved = (_subtract(np.asarray(a), c) if np.any(c) else a for a, c in zip(leaves, shifts, strict=True))
        return jax.tree.unflatten(structure, moved)

    def on(rows: PyTree) -> RowTerm:
        y, context = jax.tree.map(lambda new, old: to_device(new, old.dtype), rows, (loss.y, loss.context))
        return dataclasses.replace(loss, y=y, context=context)

    for shifts, origin in _candidates(offsets, loss.shape[1:]):
        if _is_translate(loss, on(less(rounded, shifts)), origin):
            rows = less(fields, shifts)
            return on(rows), rows[0], origin
    return loss, targets, None


def _subtract(field: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """In float64. Integers may have more digits than that, so they first lose the shift's whole part."""
    whole = np.round(shift) * (field.dtype == np.int64) * (np.abs(shift) < 2.0**62)
    return (field - whole.astype(field.dtype)[None]).astype(float) - (shift - whole)[None]


def _offset(field: np.ndarray) -> np.ndarray:
    """For each column, its median if most of it lies close round that, and otherwise 0."""
    field = field[:: -(-len(field) // 4096)].astype(float)
    low, middle, high = np.quantile(field, [0.25, 0.5, 0.75], axis=0)
    # The median deviation ignores up to half of the rows, such as zeros for missing values. Ties defeat it.
    deviation = 2 * np.median(np.abs(field - middle), 0)
    large = np.abs(middle) > _LARGE * np.where(deviation > 0, np.minimum(deviation, high - low), high - low)
    return np.where(large, middle.astype(working_dtype()), 0).astype(float)


def _candidates(offsets: Sequence[Scalar], shape: tuple[int, ...]) -> Iterator[tuple[list[Any], np.ndarray]]:
    """Shifts of the fields, each with a shift of f that may go with them."""
    tried: list[float] = []
    for offset in map(np.asarray, offsets):
        if offset.size > 1 and offset.shape == shape and offset.any():  # A column for each output.
            yield [offset if np.shape(other) == shape and np.any(other) else 0 for other in offsets], offset
        c = float(offset.flat[np.argmax(np.abs(offset))])
        near = lambda other, c=c: np.abs(other - c) < abs(c) / 2
        if not c or any(map(near, tried)):
            continue
        tried.append(c)
        # Fields that lie together, such as the two ends of an interval, move together.
        shifts = [np.where(near(other), c, 0) for other in offsets]
        yield shifts, np.full(shape, c)
        yield from ((shifts, c * one_output) for one_output in np.eye(shape[0] if shape else 0))


def _is_translate(loss: RowTerm, moved: RowTerm, origin: np.ndarray) -> bool:
    """Whether moved(f − origin) is loss(f), from the last digit of the origin to far beyond it."""
    n, dtype, rng = len(loss.share), working_dtype(), np.random.default_rng(0)
    loss, moved = (each.with_idle_rows(size_for((loss.y, loss.context)) - n, n) for each in (loss, moved))
    shape, size = (len(loss.share), *origin.shape), np.where(origin != 0, np.abs(origin), 1)
    signs = rng.choice([-1, 1], shape) * rng.uniform(0.5, 1, shape) * size[None]
    for scale in 4.0 ** np.arange(3, -np.finfo(dtype).nmant // 2 - 1, -1):
        for f in ((origin[None] + side * scale * signs).astype(dtype) for side in (1, -1)):
            pairs = (loss, f), (moved, f - origin[None])
            own, other = (jax.device_get(row_derivatives(each, to_device(at))[:2]) for each, at in pairs)
            # Near the origin the subtractions are exact, so a function of the residual agrees in every digit.
            for a, b in zip(own, other, strict=True):
                typical = np.median(np.abs(np.nan_to_num(a, posinf=0, neginf=0)).astype(float))
                slack = 64 * np.finfo(dtype).eps * (scale > 0.1) * typical
                if not np.allclose(a, b, 64 * np.finfo(dtype).eps, slack, equal_nan=True):
                    return False
    return True
