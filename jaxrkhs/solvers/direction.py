"""The Newton direction, by preconditioned conjugate gradients.

With a = −C ℓ′(z), curvatures D = C ℓ″(z) and r = α − a, the step (δ, δb) solves

    δ + D (Kδ + δb) = −r,    and Σ (α + δ) = 0 if there is an intercept.

Writing S = √D and δ = δ₀ + S u turns this into a symmetric system in u, with matrix I + S K S. It is
nonsingular even when K is singular.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..core.arithmetic import dot, safe_divide
from ..core.arrays import epsilon
from ..linalg.small import pseudo_inverse
from .stages import Stage
from .systems import System

MAX_PRODUCTS = 100


class Direction(NamedTuple):
    delta: Array
    K_delta: Array
    intercept: Array
    dual: Array  # The −C ℓ′ that the full step expects.


class Accuracy(NamedTuple):
    """The solve ends once what it forgoes, in units of the objective, meets either of the two bounds."""

    relative: Array  # As a fraction of the decrease that the direction promises.
    absolute: Array | float
    price: Array  # The cost of a unit error in each prediction; at a kink it is of first order.
    scale: Array | float = jnp.inf  # If `absolute` is in proportion to what is left of the objective, that.

    def allowed(self, gain: Array) -> Array:
        return self.absolute * jnp.clip(1 - gain / self.scale, 1e-4, 1)


class _Estimate(NamedTuple):
    delta: Array
    K_delta: Array
    intercept: Array
    residual: Array


class _State(NamedTuple):
    latest: _Estimate
    blend: _Estimate  # The objective feels the plain residual, which a blend of the iterates makes smaller.
    search: Array
    size: Array
    floor: Array  # The squared residual that rounding leaves.
    steps: Array
    done: Array


def newton_direction(
    system: System,
    lam: Array,
    alpha: Array,
    a: Array,
    D: Array,
    accuracy: Accuracy,
    stage: Stage,
) -> tuple[Direction, _State]:
    E = system.constants
    S, r, DK = jnp.sqrt(D), alpha - a, D * system.diagonal
    # Rounding can make K slightly indefinite. This much damping keeps the system definite.
    damping = 1 + epsilon(D) * jnp.sqrt(dot(DK, DK))
    # A stiff row needs only a small part of −r, so starting it there would cancel.
    stiff = D * system.trace > 1

    # The intercepts are the multipliers of a constraint on E S u, which projection maintains.
    normal = E * S[None]
    pulled = system.precondition_rows(normal)
    pulled = dot(pseudo_inverse(dot(pulled, normal.T)), pulled)
    u = -dot(dot(E, jnp.where(stiff, alpha, a)), pulled)
    delta = jnp.where(stiff, 0, -r) + S * u
    K_delta = system.sparse_matvec(delta)
    residual = jnp.where(stiff, -safe_divide(r, S), 0) - damping * u - S * K_delta
    intercept = dot(pulled, residual)
    residual -= dot(intercept, normal)
    floor = (4 * epsilon(D)) ** 2 * dot(residual, residual)

    def iterate(s: _State) -> _State:
        preconditioned = system.precondition(s.latest.residual)
        preconditioned -= dot(dot(normal, preconditioned), pulled)
        size = dot(s.latest.residual, preconditioned)
        search = preconditioned + safe_divide(size, s.size) * s.search
        K_search = system.sparse_matvec(S * search)
        image = damping * search + S * K_search
        length = size / dot(search, image)
        usable = (size > 0) & (length > 0) & jnp.isfinite(length)
        advance = lambda x, dx: jnp.where(usable, x + length * dx, x)
        residual = advance(s.latest.residual, -image)
        shift = dot(pulled, residual)
        latest = _Estimate(
            advance(s.latest.delta, S * search),
            advance(s.latest.K_delta, K_search),
            s.latest.intercept + shift,
            residual - dot(shift, normal),
        )
        fall = s.blend.residual - latest.residual
        kept = jnp.clip(-safe_divide(dot(latest.residual, fall), dot(fall, fall)), 0, 1)
        blend = _Estimate(*(new + kept * (old - new) for old, new in zip(s.blend, latest, strict=True)))

        delta, K_delta, intercept, residual = blend
        level = dot(intercept, E)
        dz = K_delta + level
        terms = [
            2 * level * a - (2 * r + delta) * K_delta - D * dz**2,
            residual**2,
            safe_divide(accuracy.price, S) * jnp.abs(residual),
        ]
        promised, forgone, at_kinks = dot(jnp.stack(terms), jnp.ones_like(dz))
        enough = forgone <= jnp.maximum(accuracy.relative * promised, s.floor)
        enough |= (lam * forgone + at_kinks <= accuracy.allowed(lam * promised)) & (promised > 0)
        done = enough | ~usable | (s.steps >= MAX_PRODUCTS)
        return _State(latest, blend, search, size, s.floor, s.steps + 1, done)

    start = _Estimate(delta, K_delta, intercept, residual)
    zeros = jnp.zeros_like(r), jnp.zeros_like(floor)
    last = stage.run(iterate, _State(start, start, *zeros, floor, jnp.int32(1), jnp.bool(False)))
    delta, K_delta, intercept, _ = last.blend
    return Direction(delta, K_delta, intercept, alpha + delta), last
