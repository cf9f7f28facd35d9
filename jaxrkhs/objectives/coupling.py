"""Probes of a loss of several outputs: whether it is separable, convex and smooth.

They compare the loss at random pairs of points on many scales. They can find a violation, not prove that
none exists.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.arrays import dot, epsilon
from ..core.compiling import jit_briefly
from .rowloss import VectorLoss

_SCALES = 2.0 ** np.concatenate([np.arange(-24, -4), np.arange(-4, 4, 0.25), np.arange(4, 25)])
_ROWS = 256


class Findings(NamedTuple):
    coupled: bool
    dented: bool  # Not convex.
    kinked: bool
    sloped: bool  # Whether any gradient is other than 0.


def probe_outputs(loss: VectorLoss, centre: np.ndarray | Array) -> Findings:
    """Probe round `centre`, which holds a vector for each row. Each scale samples its own rows."""
    rng, dtype = np.random.default_rng(0), loss.share.dtype
    live = np.flatnonzero(np.asarray(loss.share))
    rows = np.resize(rng.permutation(live), (len(_SCALES), _ROWS)).astype(np.int32)
    shape = (*rows.shape, loss.outputs)
    # Outputs may have different units, so half of the rows stretch each of them by its own factor.
    stretch = np.exp(3 * rng.normal(size=shape) * (rng.random((*rows.shape, 1)) < 0.5))
    moves = (rng.normal(size=(2, *shape)) * stretch * _SCALES[:, None, None]).astype(dtype)
    mask = rng.permuted(np.broadcast_to(np.arange(loss.outputs) % 2 > 0, shape), axis=-1)
    return Findings(*map(bool, np.any(np.asarray(_probe(loss, centre, rows, *moves, mask)), axis=0)))


@jit_briefly
def _probe(loss: VectorLoss, centre: Array, *draws: Array) -> Array:
    eps = epsilon(centre)
    origin = loss(jnp.zeros_like(centre))
    typical, typical_slope = dot(loss.share, jnp.abs(origin.value)), dot(loss.share, jnp.abs(origin.slope))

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
        jumps = (below > 0.1 * jnp.abs(rise) + 1e-2 * typical) & (jnp.min(value[:2]) <= origin.value[index])
        dented = (below > rounding) & ((turn < -slack) | jumps)

        # Close in on the sharpest turn. What is left of it after many halvings is a kink.
        along = lambda t: dot(at(u + t * step)[1], step)

        def halve(_: int, ends: Array) -> Array:
            t = ends[0].mean()
            middle = jnp.stack([t, along(t)])
            upper = jnp.abs(ends[1, 1] - middle[1]) > jnp.abs(middle[1] - ends[1, 0])
            return jnp.where(upper, ends.at[:, 0].set(middle), ends.at[:, 1].set(middle))

        ends = jnp.stack([jnp.arange(2, dtype=u.dtype), dot(slope[:2], step)])
        coarse = jax.lax.fori_loop(0, 8, halve, ends)
        fine = jax.lax.fori_loop(0, 6, halve, coarse)
        kept, before = (jnp.abs(each[1, 1] - each[1, 0]) for each in (fine, coarse))
        kinked = (kept > 0.9 * before) & (kept > 1e-2 * dot(steep, jnp.abs(step)))
        # From far away, any bend looks like a kink.
        kinked &= jnp.all(jnp.isfinite(value)) & (
            jnp.max(jnp.abs(value - origin.value[index])) < 30 * typical
        )
        return jnp.stack([coupled, dented, kinked, jnp.any(jnp.abs(slope) > 0)])

    return jax.lax.map(lambda draw: jax.vmap(row)(*draw).any(0), draws)
