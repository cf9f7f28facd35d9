"""The prox of a convex function of a short vector, from its values and gradients alone.

This is the proximal bundle method. Tangent planes are added one at a time, and Wolfe's active-set method
finds the prox of their maximum. Any mixture of the planes lies below the function, wherever the loop ends.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import dot, epsilon, safe_divide, select
from .term import nudge

_FEWEST_STEPS, _STEPS_EACH = 24, 8  # The most steps: so many, and so many more for each output.


class Bundle(NamedTuple):
    """q + 2 planes: enough to surround any slope, and one to spare."""

    points: Array  # Where each touches.
    values: Array
    slopes: Array
    weights: Array  # They sum to 1.

    @property
    def slope(self) -> Array:
        return dot(self.weights, self.slopes)

    def heights(self, p: Array) -> Array:
        return self.values + jnp.sum(self.slopes * (p[None] - self.points), 1)

    @property
    def spread(self) -> Array:
        """The covariance of the slopes. Its range holds the directions that cross a kink."""
        apart = self.slopes - self.slope[None]
        return dot(self.weights[None] * apart.T, apart)


class _State(NamedTuple):
    bundle: Bundle
    settled: Array  # Whether the weights are the best for the planes that have any.
    done: Array
    steps: Array


def bundle_prox(fn: Callable[[Array], tuple[Array, Array]], z: Array, u: Array, rho: Array) -> Bundle:
    """Planes whose mixed slope s solves  s + rho (p − z) = u,  with s a subgradient at p."""
    q, eps = len(z), epsilon(z)
    # Autodiff may be wrong where outputs tie. Uneven nudges part them.
    uneven = (1 + 3 * np.random.default_rng(0).permutation(q) / q).astype(z.dtype)

    def touch(p: Array) -> tuple[Array, Array, Array]:
        p = p + uneven * nudge(p)
        return p, *fn(p)

    def step(state: _State) -> _State:
        old = state.bundle
        p = z + (u - old.slope) / rho
        new, slot = touch(p), jnp.argmin(old.weights)
        grown = Bundle(*(own.at[slot].set(v) for own, v in zip(old, (*new, 0), strict=True)))
        rise = grown.heights(p)[slot] - dot(old.weights, old.heights(p))
        rounding = 2 * eps * (jnp.abs(new[1]) + dot(jnp.abs(new[2]), jnp.abs(p)))
        done = state.settled & ~(rise > rounding)
        adding = state.settled & (old.weights[slot] == 0)
        bundle = select(adding, grown, old)
        weights, settled = _reweight(bundle, (old.weights > 0).at[slot].max(adding), p, rho)
        return _State(select(done, old, bundle._replace(weights=weights)), settled, done, state.steps + 1)

    planes = (jnp.broadcast_to(own, (q + 2, *own.shape)) for own in touch(z))
    first = Bundle._make([*planes, jnp.eye(q + 2, dtype=z.dtype)[0]])
    going = lambda state: ~state.done & (state.steps < _FEWEST_STEPS + _STEPS_EACH * q)
    return jax.lax.while_loop(
        going, step, _State(first, jnp.bool(True), jnp.bool(False), jnp.int32(0))
    ).bundle


def _reweight(bundle: Bundle, active: Array, p: Array, rho: Array) -> tuple[Array, Array]:
    """Move the weights until the active planes meet at the prox, or one weight is 0. Says which it was."""
    weights, heights = bundle.weights, bundle.heights(p)
    apart = jnp.where(active[:, None], (bundle.slopes - bundle.slope[None]) / jnp.sqrt(rho)[None], 0)
    gram, ones = dot(apart, apart.T), active.astype(p.dtype)
    size = jnp.max(jnp.diagonal(gram))
    # If the slopes are affinely dependent, the lift makes the step long, and a weight reaches 0.
    lifted = safe_divide(gram, size) + jnp.outer(ones, ones) + jnp.diag(jnp.where(active, 16 * epsilon(p), 1))
    right = jnp.where(active, safe_divide(heights - dot(weights, heights), size), 0)
    free, level = jnp.linalg.solve(lifted, jnp.stack([right, ones], 1)).T
    move = jnp.nan_to_num(free - level * (jnp.sum(free) / jnp.sum(level)), posinf=0, neginf=0)
    room = jnp.where(move < 0, safe_divide(weights, -move), jnp.inf)
    length = jnp.minimum(jnp.min(room), 1)
    weights = jnp.where(room <= length, 0, jnp.maximum(weights + length * move, 0))
    return weights / jnp.sum(weights), length >= 1
