"""Probes of a loss of all the rows. They can find that it is not convex, not prove that it is."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import (
    TINY,
    PyTree,
    by_row,
    dot,
    epsilon,
    fetch,
    jit_briefly,
    namespace,
    norm,
    safe_divide,
    surely,
    to_device,
)
from ..coupled import CoupledTerm
from ..term import nudge
from .minimum import minimise
from .places import line_places
from .survey import Survey

_SCALES = 4.0 ** np.arange(-3, 4)  # Of the moves, in units of the survey's distance.
_LANCZOS_STEPS = 20
_PLACES = 4  # On each of those lines that move all the rows together.
_FAR, _NEAR = (np.append(-side[::-1], side) for side in (2.0 ** np.arange(-4, 8), 3.0 ** np.arange(-12, 0)))


def survey_whole(loss: CoupledTerm, intercept: bool) -> Survey:
    constant, start, distance, slope = _scales(loss, intercept=intercept)
    _, (value, steepest) = fetch((start, slope.max()))
    if surely(~(abs(value) < np.inf)):
        raise ValueError(
            f"loss returned {value} at f = 0. A Coupled loss must be finite there; put a logarithm's barrier "
            "into a term of its own, with terms=[rk.Term(...)]."
        )
    if surely(~(steepest > 0)):
        raise ValueError(
            "loss has no slope at f = 0 or near it, so nothing can guide the fit. Check that it reads f, and "
            "use a smooth form, such as jnp.logaddexp(0, -t) in place of t < 0."
        )
    no = to_device(False, bool)
    return Survey(
        constant, start, to_device(-np.inf if loss.floor is None else loss.floor), distance, slope, no, no, no
    )


def _mean(loss: CoupledTerm, f: Array) -> tuple[Array, Array]:
    """The loss and its gradient."""
    value, slope, _ = loss.beside(f)
    return dot(loss.share, value), by_row(loss.share, f) * slope


@jit_briefly
def _scales(loss: CoupledTerm, *, intercept: bool) -> tuple[Array, ...]:
    """The best constant and its loss; the distance at which the slope halves; and the typical slope."""
    zeros = jnp.zeros(loss.shape, loss.share.dtype)
    noise, c = jax.random.normal(jax.random.key(0, impl="rbg"), zeros.shape, zeros.dtype), zeros[0].size
    everywhere = lambda b: zeros + b.reshape(1, *zeros.shape[1:])

    def of_constant(b: Array) -> list[Array]:
        value, gradient = _mean(loss, everywhere(b))
        bend = lambda e: dot(loss.share, loss.bend(everywhere(b), everywhere(e))).ravel()
        return [value, jnp.sum(gradient, 0).ravel(), jax.lax.map(bend, jnp.eye(c, dtype=b.dtype))]

    constant = jnp.zeros(c, zeros.dtype)
    if intercept:  # A loss that ignores a shift would follow its rounding far out.
        found = minimise(of_constant, constant)[0]
        before, after = (_mean(loss, everywhere(b))[0] for b in (constant, found))
        constant = jnp.where(before - after > epsilon(zeros) ** 0.5 * jnp.abs(before), found, constant)
    z = everywhere(constant)
    start, flat = _mean(loss, z)[0], ~loss.beside(z).slope.any()
    slope = loss.beside(z := z + flat * noise).slope
    typical = jnp.mean(dot(loss.share, jnp.abs(slope)))
    downhill = -safe_divide(slope, typical)

    def halve(i: Array, power: Array) -> Array:
        rate = jnp.sum(_mean(loss, z + jnp.exp2(power) * downhill)[1] * downhill)
        steep = rate < jnp.sum(by_row(loss.share, z) * slope * downhill) / 2
        return power + jnp.where(steep, 20, -20) * jnp.exp2(-i.astype(z.dtype))

    power = jax.lax.fori_loop(0, 10, halve, jnp.zeros_like(typical))
    each = lambda value: jnp.broadcast_to(value, zeros.shape[1:])
    return (
        constant.reshape(zeros.shape[1:]),
        start,
        each(jnp.where(power < 39, jnp.exp2(power), 1)),
        each(typical),
    )


def seems_convex(loss: CoupledTerm, centre: Array, distance: Array) -> Array:
    """It is also sampled along lines that move all the rows together: by a constant, and towards y."""
    xp, (z, unit, fields) = fetch((centre, distance, jax.tree.leaves(loss.y)))
    target = next((own - z for own in fields if own.shape == z.shape), z)
    directions = xp.stack([xp.ones_like(z), target / xp.maximum(xp.mean(xp.abs(target)), TINY)])
    directions = (directions * unit[None, None]).astype(z.dtype)
    places = [line_places(loss, centre, own, _PLACES) for own in directions]
    xp = namespace(places)
    pairs = xp.stack([np.repeat([0, 1], _PLACES), xp.concatenate(places)], 1)
    return _passes(loss, centre, distance, to_device(directions), to_device(pairs[xp.argsort(pairs[:, 1])]))


@jit_briefly
def _passes(loss: CoupledTerm, centre: Array, distance: Array, directions: Array, places: Array) -> Array:
    """Round `centre`, no Hessian has a negative eigenvalue, and no tangent passes above the loss."""
    eps, live = epsilon(centre), by_row(loss.share > 0, centre)
    draw = lambda key: live[None] * jax.random.normal(key, (2, *centre.shape), centre.dtype)

    def probe(key: Array, scale: Array) -> PyTree:
        move, start = draw(key)
        u, root = centre + scale * distance[None] * move, by_row(jnp.sqrt(loss.share), centre)
        return _extremes(lambda w: root * loss.bend(u + nudge(u), safe_divide(w, root)), start)

    scales = np.append(0, _SCALES).astype(centre.dtype)
    keys = jax.random.split(jax.random.key(0, impl="rbg"), len(scales))
    lowest, highest = jax.lax.map(lambda pair: probe(*pair), (keys, scales))

    def walk(i: Array, dented: Array) -> Array:
        """The first line is random, the next two are the `directions`, and the rest are those, at a place."""
        aside, across = distance[None, None] * draw(keys[0])
        which, place = jnp.where(i < 3, jnp.array([i - 1, 0]), places[jnp.maximum(i - 3, 0)])
        direction = jnp.where(i == 0, across, directions[which.astype(int)])
        t = place + jnp.where(i < 3, _FAR.astype(centre.dtype), _NEAR.astype(centre.dtype))

        def at(t: Array) -> PyTree:
            value, gradient = _mean(loss, f := centre + (i == 0) * aside + t * direction)
            terms = gradient * direction
            return (
                value,
                jnp.sum(terms),
                jnp.sum(jnp.abs(terms)),
                jnp.abs(value) + jnp.sum(jnp.abs(gradient * f)),
            )

        value, slope, steep, size = jax.lax.map(at, t)
        step, rise, both = jnp.diff(t), jnp.diff(value), lambda own: own[1:] + own[:-1]
        above = jnp.maximum(slope[:-1] * step - rise, rise - slope[1:] * step)
        rounding = both(size) + both(steep) * step + size[len(t) // 2]
        falls = jnp.diff(slope) < -(eps**0.5) * (both(steep) + jnp.nanmedian(steep))
        return dented | jnp.any(above > jnp.where(falls, 32 * eps, eps**0.5) * rounding)

    dented = jax.lax.fori_loop(0, 3 + jnp.sum(~jnp.isnan(places[:, 0])), walk, False)
    return ~dented & ~jnp.any(lowest < -(eps**0.5) * jnp.fmax(highest, jnp.nanmedian(highest)))


def _extremes(A: PyTree, start: Array) -> tuple[Array, Array]:
    """The least and the greatest Ritz value, by Lanczos's method."""

    def step(state: PyTree, _: None) -> PyTree:
        before, v, coupling = state
        diagonal = jnp.sum(v * (image := A(v)))
        size = norm((rest := image - diagonal * v - coupling * before).ravel())
        size *= size > epsilon(v) ** 0.5 * norm(image.ravel())  # Beyond an invariant subspace lies rounding.
        return (v, safe_divide(rest, size), size), (diagonal, size)

    first = jnp.zeros_like(start), start / norm(start.ravel()), jnp.zeros((), start.dtype)
    diagonal, beside = jax.lax.scan(step, first, length=_LANCZOS_STEPS)[1]
    T = jnp.diag(diagonal) + jnp.diag(beside[:-1], 1) + jnp.diag(beside[:-1], -1)
    values = jnp.linalg.eigvalsh(jnp.where(jnp.isfinite(T).all(), T, 0))
    return values[0], values[-1]
