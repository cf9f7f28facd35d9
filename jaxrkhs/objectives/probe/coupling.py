"""Probes of a loss of several outputs: whether it is separable, convex and smooth.

They compare the loss at random pairs of points on many scales. They can find a violation, not prove that
none exists.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import PyTree, dot, epsilon, fetch, jit_briefly
from ..term import VectorTerm
from .formula import live_rows

_SCALES = 2.0 ** np.concatenate([np.arange(-24, -4), np.arange(-4, 4, 0.25), np.arange(4, 25)])
_ROWS = 256


class Findings(NamedTuple):
    coupled: Any
    nonconvex: Any  # Not convex.
    kinked: Any
    walled: Any  # Whether it becomes infinite.
    sloped: Any  # Whether any gradient is other than 0.


def probe_outputs(loss: VectorTerm, centre: np.ndarray | Array, kinks: bool = False) -> Findings:
    """Probe round `centre`, which holds a vector for each row. Each scale samples its own rows.

    The search for kinks is most of the work, so `kinked` and `walled` mean nothing unless `kinks` asks.
    """
    rng, dtype = np.random.default_rng(0), loss.share.dtype
    rows = np.resize(rng.permutation(live_rows(loss.share)), (len(_SCALES), _ROWS)).astype(np.int32)
    shape = (*rows.shape, loss.outputs)
    # Outputs may have different units, so half of the rows stretch each of them by its own factor.
    stretch = np.exp(3 * rng.normal(size=shape) * (rng.random((*rows.shape, 1)) < 0.5))
    moves = (rng.normal(size=(2, *shape)) * stretch * _SCALES[:, None, None]).astype(dtype)
    # Only a line through the centre itself would meet the tip of a cone there.
    moves[1, :, ::8] = -0.7 * moves[0, :, ::8]
    mask = rng.permuted(np.broadcast_to(np.arange(loss.outputs) % 2 > 0, shape), axis=-1)
    return Findings(*fetch(_probe(loss, centre, np.int32(40 * kinks), rows, *moves, mask))[1].any(0))


@jit_briefly
def _probe(loss: VectorTerm, centre: Array, halvings: Array, *draws: Array) -> Array:
    eps = epsilon(centre)
    origin, there = loss(jnp.zeros_like(centre)), loss(centre)
    size = lambda v: dot(loss.share, jnp.nan_to_num(jnp.abs(v), posinf=0))
    # Terms that cancel inside the loss leave rounding, even where it is small. But far from the targets
    # the loss is so large that an allowance on that scale would hide everything.
    level = lambda near, at_zero: jnp.maximum(size(near), jnp.minimum(size(at_zero), 1))
    typical, typical_slope = map(level, there[:2], origin[:2])

    # A loss that grows from 0 in proportion, such as max(0, f₁ − f₀), has no scale of its own.
    unit = jnp.sum(typical_slope)
    typical = jnp.where(typical > 1e4 * float(jnp.finfo(centre.dtype).tiny) ** 0.5 * unit, typical, unit)

    def row(index: Array, first: Array, second: Array, mask: Array) -> Array:
        data = jax.tree.map(lambda leaf: leaf[index], (loss.y, loss.context))
        at = lambda f: loss.derivatives(loss.parameters, data, f)[:2]
        u, v = centre[index] + first, centre[index] + second
        points = jnp.stack([u, v, jnp.where(mask, u, v), jnp.where(mask, v, u)])
        value, slope = jax.vmap(at)(points)
        steep = jnp.max(jnp.abs(slope), 0) + typical_slope
        rounding = 32 * eps * (jnp.sum(jnp.abs(value)) + typical + dot(steep, jnp.abs(u) + jnp.abs(v)))

        # If the loss is a sum over outputs, swapping some of them between two points changes nothing.
        coupled = jnp.abs(value[0] + value[1] - value[2] - value[3]) > rounding
        coupled |= jnp.isfinite(value[0] + value[1]) & jnp.isinf(value[2] + value[3])
        coupled |= jnp.any(jnp.abs(slope[2] - jnp.where(mask, slope[0], slope[1])) > 1024 * eps * steep)

        # A convex function lies above its tangents, and its slope rises along any line.
        step, rise = v - u, value[1] - value[0]
        below = jnp.maximum(dot(slope[0], step) - rise, rise - dot(slope[1], step))
        turn, slack = dot(slope[1] - slope[0], step), 256 * eps * dot(steep, jnp.abs(step))
        jumps = below > 0.1 * jnp.abs(rise) + 1e-2 * size(origin.value)
        central = jnp.max(jnp.abs(step)) < 1e-4 * (1 + jnp.max(jnp.abs(u)))
        jumps &= (jnp.min(value[:2]) <= origin.value[index]) | central
        nonconvex = (below > rounding) & ((turn < -slack) | jumps)

        # Close in on the sharpest turn, or on the end of the domain, down to neighbouring floats.
        def halve(_: int, ends: PyTree) -> Any:
            value, slope = at(point := (ends[0][0] + ends[1][0]) / 2)
            middle = point, jnp.isinf(value), dot(slope, step)
            turn = lambda end: jnp.nan_to_num(jnp.abs(end[2] - middle[2]))
            left, right = (jnp.where(end[1] != middle[1], jnp.inf, turn(end)) for end in ends)
            return jax.tree.map(partial(jnp.where, right > left), (middle, ends[1]), (ends[0], middle))

        ends = tuple((points[i], jnp.isinf(value[i]), dot(slope[i], step)) for i in range(2))
        (low, *_), (high, *_) = jax.lax.fori_loop(0, halvings, halve, ends)
        reach = 8 * eps * jnp.max(jnp.abs(low)) * step / jnp.max(jnp.abs(step)) + (high - low)
        around = jnp.stack([low - 8 * reach, low - reach, high + reach, high + 8 * reach])
        values, slopes = jax.vmap(at)(around)
        rates = dot(slopes, step)
        kept, wider = rates[2] - rates[1], rates[3] - rates[0]
        least = 1e-2 * dot(jnp.max(jnp.abs(slopes), 0) + typical_slope, jnp.abs(step))
        kinked, walled = (kept > 0.7 * wider) & (kept > least), jnp.any(jnp.isinf(values))
        # Far out any bend looks like a kink, and an overflow like the end of the domain.
        near = dot(jnp.abs(reach), typical_slope) < 1e-2 * typical
        near &= jnp.min(jnp.abs(values)) < 1e3 * typical
        return jnp.stack([coupled, nonconvex, kinked & near, walled & near, jnp.any(jnp.abs(slope) > 0)])

    return jax.lax.map(lambda draw: jax.vmap(row)(*draw).any(0), draws)
