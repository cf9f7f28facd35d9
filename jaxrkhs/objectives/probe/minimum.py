"""Minima of a loss of several outputs, each row's own and that over a constant; and how far off they lie."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import PyTree, dot, epsilon, jit_briefly, safe_divide
from ..term import VectorTerm

_LENGTHS = np.array([16, 4, 1, 0.25, 0.03, 1e-3])


class _State(NamedTuple):
    x: Array
    value: Array
    damping: Array
    promised: Array  # The decrease that the last step expected.
    quiet: Array
    steps: Array


@jit_briefly
def best_constant(loss: VectorTerm) -> Array:
    zeros = jnp.zeros((len(loss.share), loss.outputs), loss.share.dtype)
    mean = lambda b: [jnp.tensordot(loss.share, v, 1, precision="highest") for v in loss(zeros + b[None])]
    return minimise(mean, zeros[0])[0]


@jit_briefly
def lowest_mean(loss: VectorTerm, constant: Array) -> Array:
    """The mean of inf ℓ_i for a convex, smooth loss; or −∞, if some row's search did not come to rest."""

    def row(data: PyTree) -> Array:
        return minimise(lambda f: loss.derivatives(loss.parameters, data, f), constant)[1]

    return dot(loss.share, jnp.where(loss.share > 0, jax.vmap(row)((loss.y, loss.context)), 0))


@jit_briefly
def scales(loss: VectorTerm, origin: Array, constant: Array) -> tuple[Array, Array, Array]:
    """The mean loss; and for each output, the mean distance at which its slope halves, and the mean slope."""
    z = origin + constant[None]
    value, slope, _ = loss(z)

    def distance(own: Array, slope: Array) -> Array:
        def halve(i: Array, power: Array) -> Array:
            there = loss(z - (jnp.sign(slope) * jnp.exp2(power))[:, None] * own[None])
            steep = (dot(there.slope, own) / slope > 0.5) & jnp.isfinite(there.value)
            return power + jnp.where(steep, 20, -20) * jnp.exp2(-i.astype(z.dtype))

        power = jax.lax.fori_loop(0, 12, halve, jnp.zeros_like(slope))
        weights = loss.share * ((slope != 0) & (power < 39.9))
        return safe_divide(dot(weights, jnp.exp2(power)), weights.sum())

    distances = jax.lax.map(lambda pair: distance(*pair), (jnp.eye(loss.outputs, dtype=z.dtype), slope.T))
    distances, slopes = (jnp.where(v > 0, v, 1) for v in (distances, dot(loss.share, jnp.abs(slope))))
    return dot(loss.share, value), distances, slopes


@jit_briefly
def typical_move(loss: VectorTerm, z: Array, *, trimmed: bool = False) -> Array:
    """The mean distance down each row's gradient at which its loss has made half of its greatest fall."""
    value, slope, _ = loss(z)
    downhill = -safe_divide(slope, jnp.max(jnp.abs(slope), 1, keepdims=True))
    distances = 2 ** jnp.arange(-30, 30, 0.5, z.dtype)
    falls = jax.lax.map(lambda t: jnp.nan_to_num(value - loss(z + t * downhill).value), distances)
    weights = loss.share * (falls.max(0) > 0)
    halfway = distances[jnp.argmax(falls >= falls.max(0, keepdims=True) / 2, 0)]
    if trimmed:  # A loss with corners does not follow outliers, so they should not set its scale.
        halfway = jnp.minimum(
            halfway, 20 * jnp.sort(jnp.where(weights > 0, halfway, jnp.inf))[jnp.sum(weights > 0) // 2]
        )
    return safe_divide(dot(weights, halfway), weights.sum())


@jit_briefly
def kinked_scales(loss: VectorTerm, origin: Array, constant: Array) -> tuple[Array, Array, Array]:
    """As `scales`. Outputs tie at a constant, so that no single one can move without meeting a kink."""
    value, slope, _ = loss(z := origin + constant[None])
    slopes, move = dot(loss.share, jnp.abs(jnp.nan_to_num(slope))), typical_move(loss, z, trimmed=True)
    steepest = jnp.where(slopes.any(), slopes.max(), 1)
    slopes = jnp.where(slopes > epsilon(z) ** 0.5 * steepest, slopes, steepest)
    return dot(loss.share, value), jnp.where(move > 0, move, 1) * steepest / slopes, slopes


def minimise(fn: Callable[[Array], Sequence[Array]], start: Array) -> tuple[Array, Array]:
    """Levenberg and Marquardt's method. Returns the point, and its value if that is the least."""
    eps, initial = epsilon(start), fn(start)[0]
    lengths = jnp.asarray(_LENGTHS, start.dtype)
    rounding = lambda value: 4 * eps * (jnp.abs(value) + initial - value)

    def step(s: _State) -> _State:
        _, g, H = fn(s.x)
        H = jnp.nan_to_num(H, posinf=0, neginf=0)
        scale = jnp.abs(jnp.diagonal(H)) + jnp.abs(g) / (1 + jnp.abs(s.x))
        # If the matrix is not definite the move is NaN, and the damping grows.
        lower = jax.lax.linalg.cholesky(H + jnp.diag(jnp.where(scale > 0, s.damping * scale, 1)))
        move = -jax.scipy.linalg.cho_solve((lower, True), g)
        trials = s.x[None] + lengths[:, None] * move[None]
        values = jax.vmap(lambda x: fn(x)[0])(trials)
        values = jnp.where(jnp.isfinite(values), values, jnp.inf)
        best = jnp.argmin(values)
        gained = s.value - values[best]
        damping = jnp.where((gained > 0) & (lengths[best] >= 1), s.damping / 10, s.damping * 10)
        x, value = jnp.where(gained > 0, trials[best], s.x), jnp.minimum(values[best], s.value)
        promised = jnp.where(s.damping <= 1, jnp.abs(dot(g, move)), s.promised)
        quiet = jnp.where(gained > rounding(s.value), 0, s.quiet + 1)
        return _State(x, value, jnp.clip(damping, 100 * eps, 1e4), promised, quiet, s.steps + 1)

    rested = lambda s: s.promised <= 16 * rounding(s.value)
    going = lambda s: (s.quiet < 6) & (s.steps < 60) & ~(rested(s) & (s.quiet > 0))
    first = _State(start, initial, jnp.full_like(initial, 1e-2), initial + jnp.inf, *[jnp.int32(0)] * 2)
    last = jax.lax.while_loop(going, step, first)
    return last.x, jnp.where(rested(last), last.value, -jnp.inf)
