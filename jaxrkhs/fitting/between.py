"""Where a model of one input fails a constraint between the constraint's points."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core import Batch, callers_dtype, eagerly, fetch, in_float64, is_eager, retyped
from ..kernels import prepare_like
from ..space.stack import parts_of
from .model import Model

_BATCH = 2048  # Points that are evaluated together, so that one compiled size serves all.
_EACH = 16  # Samples in each gap between the constraint's points, and round each peak of the miss.
_ZOOMS = 2
_WIDESPREAD = 80  # So many failing gaps would go on spreading, one a round. Even points forestall that.
_EVEN, _MOST = 768, 1280  # Those points; and all that may be added.
_RIPPLE = 1e-4  # Of the range of f, by how much it may stray from its shape within a cell.


class Interval(NamedTuple):
    """A constraint that holds from the least of its points to the greatest."""

    points: Any  # A vector.
    as_rows: Callable[[Any], Batch]  # From such a vector to the user's form.
    order: int  # Of the derivative.
    read: Callable[[Any], Any]  # From that derivative of each output, to the numbers that have bounds.
    low: Any
    high: Any
    rough: bool  # Whether the kernel is known to allow no further derivative.
    step: float = 0.0  # If it is not 0, differences of this step stand for the derivative at the points.

    def misses(self, model: Model, allowed: Any) -> tuple[Any, Any, Any]:
        """Some places; the miss at each; and what that adds to the miss at the points, over `allowed`.

        What the points themselves miss is the solver's affair, and more of them would not mend it.
        """
        if not is_eager(self.points, self.low, self.high, model):
            return self._misses(model, allowed, 0)
        with in_float64():
            return eagerly(self._misses)(model, allowed, _ZOOMS)

    def _misses(self, model: Model, allowed: Any, zooms: int) -> tuple[Any, Any, Any]:
        def at(t: Any) -> Any:
            xp, (z, low, high) = fetch(
                (self.read(_derivative(model, self.as_rows, t, self.order)), self.low, self.high)
            )
            return xp.maximum(low[None] - z, z - high[None])

        xp, points = fetch(self.points)
        points = xp.sort(points.astype(float))
        even = xp.linspace(points[0], points[-1], _BATCH)
        t = xp.concatenate([points, even, _within(points[:-1], points[1:])])
        xp, (found, allowed) = fetch((at(t), allowed))
        if self.step:  # A miss that averages to 0 over a cell moves f by under this factor of itself.
            spread = np.ptp(_derivative(model, self.as_rows, even, 0), 0)[None]
            allowed = np.maximum(allowed, _RIPPLE * spread / (self.step / 4) ** self.order)
        for _ in range(zooms):
            places, index = np.unique(t, return_index=True)
            miss = np.pad(np.max(found / allowed, 1)[index], 1, constant_values=-np.inf)
            peaks = np.flatnonzero((miss[1:-1] >= miss[:-2]) & (miss[1:-1] >= miss[2:]))
            peaks = peaks[np.argsort(-miss[peaks + 1])[: _BATCH // _EACH]]
            near = _within(*(places.take(peaks + side, mode="clip") for side in (-1, 1)))
            t, found = np.append(t, near), np.vstack([found, at(near)])
        known = xp.maximum(xp.max(found[: len(points)], 0, keepdims=True), 0) * (not self.step)
        return t, xp.max(found, 1), xp.max((found - known) / allowed, 1)

    def mended(self, t: np.ndarray, miss: np.ndarray, given: int) -> "Interval":
        """For these places where fits fail. The first `given` points are the user's.

        Each gap that fails gets its worst place, and one halfway to each end. A miss shrinks with the square
        of its gap, so that gains a factor of 16. But the last derivative that a rough kernel allows sags in
        every gap where the constraint binds, and the sags add up. There, or once the points run out,
        differences of f take over, which bound the derivative's mean in each of many cells. If nothing is
        left to try, the result is this same interval.
        """
        points, t = np.unique(self.points).astype(float), t[np.argsort(-miss)]
        gaps, worst = np.unique(np.searchsorted(points, t).clip(1, len(points) - 1), return_index=True)
        t, count = t[worst], len(self.points) - given
        added = np.concatenate([t, (t + points[gaps - 1]) / 2, (t + points[gaps]) / 2])
        if len(gaps) > _WIDESPREAD and count < _EVEN:
            added = np.append(t, np.linspace(points[0], points[-1], _EVEN)[1:-1])[count - _MOST :]
        if not (self.step or self.rough) and count + len(added) <= _MOST:
            return self._replace(points=np.append(self.points, added))
        if self.step or not self.order:
            return self
        cells = _EVEN // self.order**2  # A higher difference cancels more digits, and needs fewer cells.
        return self._replace(points=points[[0, -1]], step=float(np.ptp(points)) / cells)

    @property
    def places(self) -> np.ndarray:
        """Where the solver is to bound it. No difference reaches beyond the ends."""
        if not self.step:
            return self.points
        count = round(np.ptp(self.points) / self.step) + 1 - self.order
        return self.points[0] + self.step * (np.arange(count) + self.order / 2)


def _within(low: Any, high: Any) -> Any:
    return (low[:, None] + (high - low)[:, None] * (np.arange(_EACH)[None] + 0.5) / _EACH).ravel()


def _derivative(model: Model, as_rows: Callable[[Any], Batch], t: Any, order: int) -> Any:
    """With a column for each output."""

    def of_part(part: Any, like: Any, batch: Any) -> Any:
        X, own = (
            prepare_like(
                retyped(part.kernel, callers_dtype()), as_rows(batch), like, "X", "the X of the fit"
            ),
            retyped(part),
        )
        fn = lambda values: own._values(X._replace(values=values))
        for _ in range(order):
            fn = functools.partial(_slope, fn)
        return fetch(fn(X.values))[1].reshape(_BATCH, -1)

    def of_batch(batch: Any) -> Any:
        values = xp.hstack([of_part(f, f._points, batch) for f in parts_of(model.function)])
        values += of_part(model.trend, model.trend.like, batch) if model.trend else 0
        return values + fetch(model.intercept)[1].reshape(1, -1) * (order == 0)

    xp = np if is_eager(model, t) else jnp
    batches = t[np.arange(len(t) + -len(t) % _BATCH) % len(t)].reshape(-1, _BATCH)
    return xp.vstack(list(map(of_batch, batches)))[: len(t)]


def _slope(fn: Callable[[Any], Any], values: Any) -> Any:
    """Each row's value depends on that row alone, so all can move at once."""
    return jax.jvp(fn, (values,), (jax.tree.map(jnp.ones_like, values),))[1]
