"""Preconditioned MINRES, for symmetric systems that may be indefinite."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core import dot, safe_divide, safe_sqrt
from .cg import Map

_MAX_STEPS = 2000


class _State(NamedTuple):
    x: Array
    basis: tuple[Array, Array]  # The last two Lanczos vectors.
    image: Array  # The later one, preconditioned.
    coupling: Array
    directions: tuple[Array, Array]
    cosines: tuple[Array, Array]
    sines: tuple[Array, Array]
    residual: Array
    steps: Array


def minres(A: Map, precondition: Map, b: Array, tol: float) -> Array:
    """x with A x = b to within `tol` of b; or NaN, if not even within 1%. `precondition` is semidefinite."""
    unit = jnp.max(jnp.abs(b))
    b, zeros, zero = safe_divide(b, unit), jnp.zeros_like(b), jnp.zeros_like(unit)

    def normalise(v: Array) -> tuple[Array, Array, Array]:
        image = precondition(v)
        size = safe_sqrt(dot(v, image))
        return safe_divide(v, size), safe_divide(image, size), size

    def step(s: _State) -> _State:
        product = A(s.image)
        diagonal = dot(s.image, product)
        v, image, coupling = normalise(product - diagonal * s.basis[1] - s.coupling * s.basis[0])
        # The last two rotations act on the tridiagonal matrix's new column, and a third clears its foot.
        (c0, c1), (s0, s1) = s.cosines, s.sines
        top, middle = s0 * s.coupling, s1 * diagonal + c0 * c1 * s.coupling
        foot = c1 * diagonal - c0 * s1 * s.coupling
        pivot = jnp.hypot(foot, coupling)
        cosine, sine = safe_divide(foot, pivot), jnp.where(pivot > 0, coupling / pivot, 1)
        direction = safe_divide(s.image - top * s.directions[0] - middle * s.directions[1], pivot)
        x = s.x + cosine * s.residual * direction
        pairs = (s.directions[1], direction), (c1, cosine), (s1, sine)
        return _State(x, (s.basis[1], v), image, coupling, *pairs, -sine * s.residual, s.steps + 1)

    v, image, size = normalise(b)
    rotations = (zero + 1,) * 2, (zero,) * 2
    first = _State(zeros, (zeros, v), image, zero, (zeros, zeros), *rotations, size, jnp.int32(0))
    going = lambda s: (jnp.abs(s.residual) > tol * size) & (s.steps < _MAX_STEPS)
    last = jax.lax.while_loop(going, step, first)
    return jnp.where(jnp.abs(last.residual) <= 1e-2 * size, unit * last.x, jnp.nan)
