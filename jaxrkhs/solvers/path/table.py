"""The fits that a search has made along the ridge path, and the best function among and between them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...core import PyTree, epsilon, jit_pass, safe_divide, select
from ...objectives.penalties import Penalty
from ...problem import Iterate, Start
from .frontier import Fits, next_lam

MOST_FITS = 64  # The table has a fixed size, so that it can be traced.
_DOUBT = 2.5  # A blend aims this many of its norm's errors below the radius.
_DECADE = 10  # Beyond all the fits, λ falls by this factor.


class _Points(NamedTuple):
    """Of each fit."""

    alpha: Array
    beta: Array
    Ka: Array

    def stays_divided(self) -> None:
        """A mark for a mesh."""


class Table(NamedTuple):
    fits: Fits
    points: _Points
    norm_error: Array  # Relative.
    filled: Array
    best: Iterate
    lam: Array  # Of the best.


@jit_pass
def begin_table(zero: Iterate, floor: Array) -> Table:
    fill = lambda value: jnp.broadcast_to(jnp.asarray(value, zero.loss.dtype), (MOST_FITS, *jnp.shape(value)))
    fits = Fits(*map(fill, (jnp.inf, 0, zero.loss, zero.rounding, -jnp.inf, 0, 0)))
    points = _Points(fill(zero.alpha), fill(zero.beta), fill(zero.Ka))
    return Table(fits, points, fill(0), jnp.int32(1), zero._replace(gap=zero.objective - floor), fits.lam[0])


@jit_pass
def insert_fit(table: Table, fit: Iterate, lam: Array) -> Table:
    r, dual = jnp.sqrt(fit.norm2), jnp.sqrt(fit.dual2)
    relative = safe_divide(fit.norm2_error, 2 * fit.norm2)
    lower = fit.objective - fit.gap
    doubt = jnp.fmin(fit.dual2_error / dual, jnp.sqrt(fit.dual2_error))
    row = Fits(lam, r, fit.loss, fit.noise + fit.rounding, lower, dual, doubt)
    slot = jnp.arange(MOST_FITS)
    position = jnp.sum((table.fits.lam > lam) & (slot < table.filled))
    order = jnp.minimum(slot, table.filled)
    old, fresh = order - (order > position), jnp.where(order == position, slot, MOST_FITS)
    place = lambda column, new: column[old].at[fresh].set(new[None], mode="drop")
    columns = jax.tree.map(place, table[:3], (row, _Points(fit.alpha, fit.beta, fit.Ka), relative))
    best = table.best._replace(kinked=fit.kinked)
    return Table._make((*columns, table.filled + 1, best, table.lam))


@jit_pass
def consider(table: Table, new: Iterate, lam: Array, Q: Penalty) -> Table:
    """Keep the better function. Each pays for the largest norm that it may have, given the rounding."""
    origin, cost, most = Q(jnp.sqrt(jnp.stack([0, new.norm2, new.norm2 + new.norm2_error])))
    objective, noise = new.loss + (cost - origin), new.noise + (most - cost)
    new = new._replace(objective=objective, noise=noise, kinked=table.best.kinked)
    old, new = table.best, new._replace(rounding=new.rounding + 2 * epsilon(cost) * jnp.abs(cost))
    # f = 0 wins a tie.
    handicap = new.rounding * ((old.norm2 == 0).astype(int) - (new.norm2 == 0)).astype(cost.dtype)
    wins = new.objective + new.noise + handicap < old.objective + old.noise
    best, lam = select(wins, (new, lam), (old, table.lam))
    return table._replace(best=best, lam=lam)


def _between(table: Table, j: Array, t: Array) -> tuple[Array, Array]:
    alpha, beta = (column[j] + t * (column[j + 1] - column[j]) for column in table.points[:2])
    return alpha, beta


@jit_pass
def blend(table: Table, r: Array) -> tuple[Array, Array, Array]:
    """α, β and λ of the blend whose norm is just under r, and so on the cheaper side of any jump in Q."""
    fits, j = table.fits, table.fits.bracket(r)
    r *= 1 - _DOUBT * jnp.maximum(table.norm_error[j], table.norm_error[j + 1])
    j, (alpha, _, Ka) = fits.bracket(r), table.points
    step, K_step = alpha[j + 1] - alpha[j], Ka[j + 1] - Ka[j]
    # ‖f_j + t · step‖² is a quadratic in t, which has the right value at both ends.
    near, far = fits.norm[j], fits.norm[j + 1]
    rise, whole = (r - near) * (r + near), (far - near) * (far + near)
    square = jnp.clip(jnp.sum(step * K_step), 0, whole)
    linear = whole - square
    t = jnp.clip(safe_divide(2 * rise, linear + jnp.sqrt(linear**2 + 4 * square * rise)), 0, 1)
    lam = jnp.where(j == 0, fits.lam[1] / t, fits.lam[j] * (fits.lam[j + 1] / fits.lam[j]) ** t)
    return *_between(table, j, t), lam


@jit_pass
def conclude(table: Table, bound: Array, Q: Penalty, farthest: Array, floor: Array) -> PyTree:
    """Give the best function its gap.

    Also says whether Q never rises beyond its norm, and whether Q rises so far that a minimum must exist.
    """
    best = table.best
    gap = jnp.maximum(best.objective - bound, 0) + best.noise + best.rounding
    own, last = Q(jnp.stack([jnp.sqrt(best.norm2), farthest]))
    flat, attained = (own == last) & (best.norm2 > 0), last - own > best.loss - floor
    return table._replace(best=best._replace(gap=gap)), flat, attained


@jit_pass
def plan_fit(table: Table, weakest: Array, likely: Array, trust: Array, outward: Array) -> Start:
    lam, j, t = next_lam(table.fits, weakest, likely, trust)
    j, t = jnp.where(outward, MOST_FITS - 2, j), jnp.where(outward, 1, t)
    return Start(_between(table, j, t), jnp.where(outward, table.fits.lam[-1] / _DECADE, lam))


@jit_pass
def add_origin(best: Iterate, log: Array, Q: Penalty) -> tuple[Iterate, Array]:
    origin, cost = Q(jnp.sqrt(jnp.stack([0, best.norm2])))
    return best._replace(objective=best.loss + cost), log.at[:, 1].add(origin)
