"""Where each row's loss is least, found from its values alone, and a convex surrogate that leads there.

This gives a non-convex loss its start, and a loss without a useful slope its whole fit.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import Tensor, jit_briefly, to_device
from ..recording import make_term
from ..term import RowTerm, ScalarTerm, row_derivatives
from .convexity import centres

# Distances from 2⁻⁴⁰ to 2⁴⁰, about 1% apart where they are of ordinary size.
_GRIDS = (40, 0.5), (12, 1 / 16), (5, 1 / 64)
_POWERS = np.unique(np.concatenate([np.arange(-k, k, step) for k, step in _GRIDS]))
_OFFSETS = np.concatenate([[0], np.outer(1.0471 * 2**_POWERS, [1, -1]).ravel()])
_FAR = _OFFSETS.max()


class Valleys(NamedTuple):
    """The surrogate  left · max(low − f, 0) + right · max(f − high, 0),  summed over any outputs."""

    low: np.ndarray
    high: np.ndarray
    left: np.ndarray
    right: np.ndarray
    width: np.ndarray  # The distance over which the true loss rises.

    def loss(self, share: Array, weights: np.ndarray | float = 1.0) -> RowTerm:
        def value(_: None, row: tuple[list[Array], None], f: Array) -> Array:
            low, high, left, right = row[0]
            return jnp.sum(left * jnp.maximum(low - f, 0) + right * jnp.maximum(f - high, 0))

        y = list(map(to_device, (self.low, self.high, self.left * weights, self.right * weights)))
        return make_term(value, None, y, share, None, jax.ShapeDtypeStruct(self.low.shape[1:], share.dtype))

    def miss(self, f: Tensor) -> np.ndarray:
        """How far f lies outside each valley, in widths."""
        below, above = (self.low - f) * (self.left > 0), (f - self.high) * (self.right > 0)
        return np.maximum(np.maximum(below, above), 0) / self.width


class Terrain(NamedTuple):
    valleys: Valleys
    floor: float  # The mean of the least values found; −∞ if some row's loss keeps falling.
    stepped: bool  # Whether the loss leaves its valleys by jumps, of which its slope says nothing.


def explore(loss: ScalarTerm, intercept: bool) -> Terrain:
    share, dtype = np.asarray(loss.share, float), loss.share.dtype
    at = lambda f: jax.device_get(row_derivatives(loss, f.astype(dtype)))
    values = lambda f: np.nan_to_num(at(f)[0].astype(float), nan=np.inf, posinf=np.inf)

    point, least = np.zeros_like(share), np.full_like(share, np.inf)
    for centre in [*centres(loss), None, None]:  # The last two walks refine the best point.
        found, value = jax.device_get(_lowest(loss, point.astype(dtype) if centre is None else centre))
        point, least = np.where(value < least, found, point), np.minimum(value, least)
    endless = np.abs(point) > _FAR / 4
    falling = endless & (values(point / 1e3) - least > 1e-3 * np.abs(values(0 * point) - least))

    # A valley's sides end a fraction of the way up to a typical loss, or to their own top if that is lower.
    constant = np.median(point[share > 0]) if intercept else 0.0
    rises = values(np.full_like(point, constant)) - least
    rises = rises[np.isfinite(rises) & (rises > 0)]
    typical = np.median(rises) if rises.size else np.inf
    sides = []
    for sign in (-1, 1):
        top = np.maximum(values(point + sign * _FAR), values(point + sign * (1 + np.abs(point)))) - least
        height = np.minimum(np.where(top > 0, top, 0), typical)
        height = np.where(falling | np.isinf(height), 0, height)
        levels = (np.asarray(least + fraction * height, dtype) for fraction in (1e-6, 0.02, 0.5))
        cross = lambda level: np.asarray(_cross(loss, point, dtype.type(sign), level), float)  # noqa: B023
        (level, _), (near, _), (inside, beyond) = map(cross, levels)
        exists, run = (height > 0) & (beyond < _FAR / 2), inside - near
        rise = np.minimum(values(point + sign * beyond) - least, np.maximum(top, height))
        rise = np.where(exists, np.where(np.isfinite(rise), rise, height), 0)
        with np.errstate(invalid="ignore"):
            jumps = exists & ~(np.abs(at(point + sign * inside)[1]) * run > 1e-2 * height)
        sides.append((point + sign * np.where(jumps, level, near), exists, jumps, rise, run))

    edge, exists, jumps, rise, run = map(np.array, zip(*sides, strict=True))
    # A jump is replaced by a slope that starts inside the valley, as the hinge replaces the 0-1 loss.
    margin = np.where(exists.all(0), (edge[1] - edge[0]) / 4, 1.0)
    width = np.where(jumps, margin, run)
    exists &= width > 0
    width = np.where(exists, width, width[exists].mean() if exists.any() else 1.0)
    low, high = np.where(exists, edge + jumps * np.array([[1], [-1]]) * margin, 0)
    left, right = exists * rise / width
    valleys = Valleys(low, high, left, right, width.max(0))
    floor = -np.inf if falling.any() else float(share @ least)
    return Terrain(valleys, floor, bool(share @ jumps.any(0) > 0.1 * (share @ exists.any(0))))


@jit_briefly
def _lowest(loss: ScalarTerm, centre: Array) -> tuple[Array, Array]:
    """The least value on a grid round `centre`, and the nearest point that has it."""

    def visit(best: tuple[Array, Array], offset: Tensor) -> tuple[tuple[Array, Array], None]:
        value = loss(centre + offset).value
        lower = value < best[1]
        return (jnp.where(lower, centre + offset, best[0]), jnp.where(lower, value, best[1])), None

    return jax.lax.scan(visit, (centre, jnp.full_like(centre, jnp.inf)), _OFFSETS.astype(centre.dtype))[0]


@jit_briefly
def _cross(loss: ScalarTerm, point: Array, sign: Array, level: Array) -> Array:
    """Two distances from `point`, close together, between which the loss first rises above `level`."""
    above = lambda power: ~(loss(point + sign * 2**power).value <= level)
    lowest, highest = jnp.full_like(point, -41), jnp.full_like(point, 40)
    first = jax.lax.fori_loop(0, 81, lambda i, p: jnp.where(above(highest - i), highest - i, p), highest)

    def halve(_: int, bracket: Array) -> Array:
        middle = bracket.mean(0)
        return jnp.where(above(middle)[None], bracket.at[1].set(middle), bracket.at[0].set(middle))

    return 2 ** jax.lax.fori_loop(0, 16, halve, jnp.stack([jnp.maximum(first - 1, lowest), first]))
