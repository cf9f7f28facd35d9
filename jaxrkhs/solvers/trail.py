"""The fits that a search has made along the ridge path, and the best function among and between them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core.arithmetic import safe_divide
from ..core.arrays import epsilon
from ..core.compiling import jit_pass
from ..objectives.penalties import Penalty
from .frontier import Fits, next_lam
from .iterate import Iterate
from .ridge import Point

MOST = 64


class Trail(NamedTuple):
    fits: Fits
    points: tuple[Array, Array, Array]  # α, b and Kα of each fit.
    norm_error: Array  # Relative.
    filled: Array
    best: Iterate
    lam: Array  # Of the best.


@jit_pass
def begin(zero: Iterate, floor: Array) -> Trail:
    fill = lambda value: jnp.broadcast_to(jnp.asarray(value, zero.loss.dtype), (MOST, *jnp.shape(value)))
    fits = Fits(*map(fill, (jnp.inf, 0, zero.loss, zero.rounding, -jnp.inf, 0, 0)))
    points = fill(zero.alpha), fill(zero.intercept), fill(zero.Ka)
    return Trail(fits, points, fill(0), jnp.int32(1), zero._replace(gap=zero.objective - floor), fits.lam[0])


@jit_pass
def insert(path: Trail, fit: Iterate, lam: Array) -> Trail:
    r, dual = jnp.sqrt(fit.norm2), jnp.sqrt(fit.dual2)
    relative = safe_divide(fit.norm2_error, 2 * fit.norm2)
    lower = fit.objective - fit.gap
    doubt = jnp.fmin(fit.dual2_error / dual, jnp.sqrt(fit.dual2_error))
    row = Fits(lam, r, fit.loss, fit.noise + fit.rounding, lower, dual, doubt)
    slot, position = jnp.arange(MOST), jnp.sum((path.fits.lam > lam) & (jnp.arange(MOST) < path.filled))
    order = jnp.minimum(slot, path.filled)
    place = lambda column, new: (
        column[order - (order > position)]
        .at[jnp.where(order == position, slot, MOST)]
        .set(new[None], mode="drop")
    )
    columns = jax.tree.map(place, path[:3], (row, (fit.alpha, fit.intercept, fit.Ka), relative))
    best = path.best._replace(kinked=fit.kinked)
    return Trail._make((*columns, path.filled + 1, best, path.lam))


@jit_pass
def consider(path: Trail, new: Iterate, lam: Array, Q: Penalty) -> Trail:
    """Keep the better function. Each pays for the largest norm that it may have, given the rounding."""
    origin, cost, most = Q(jnp.sqrt(jnp.stack([0, new.norm2, new.norm2 + new.norm2_error])))
    new = new._replace(
        objective=new.loss + (cost - origin), noise=new.noise + (most - cost), kinked=path.best.kinked
    )
    old, new = path.best, new._replace(rounding=new.rounding + 2 * epsilon(cost) * jnp.abs(cost))
    # f = 0 wins a tie.
    handicap = new.rounding * ((old.norm2 == 0).astype(int) - (new.norm2 == 0)).astype(cost.dtype)
    wins = new.objective + new.noise + handicap < old.objective + old.noise
    best, lam = jax.tree.map(lambda a, b: jnp.where(wins, a, b), (new, lam), (old, path.lam))
    return path._replace(best=best, lam=lam)


def _between(path: Trail, j: Array, t: Array) -> tuple[Array, Array]:
    alpha, intercept = (column[j] + t * (column[j + 1] - column[j]) for column in path.points[:2])
    return alpha, intercept


@jit_pass
def blend(path: Trail, r: Array) -> tuple[Array, Array, Array]:
    """α, b and λ of the blend whose norm is just under r, and so on the cheaper side of any jump in Q."""
    fits, j = path.fits, path.fits.bracket(r)
    r *= 1 - 2.5 * jnp.maximum(path.norm_error[j], path.norm_error[j + 1])
    j, (alpha, _, Ka) = fits.bracket(r), path.points
    step, K_step = alpha[j + 1] - alpha[j], Ka[j + 1] - Ka[j]
    # ‖f_j + t · step‖² is a quadratic in t, which has the right value at both ends.
    near, far = fits.norm[j], fits.norm[j + 1]
    rise, whole = (r - near) * (r + near), (far - near) * (far + near)
    square = jnp.clip(jnp.sum(step * K_step), 0, whole)
    t = jnp.clip(
        safe_divide(2 * rise, whole - square + jnp.sqrt((whole - square) ** 2 + 4 * square * rise)), 0, 1
    )
    lam = jnp.where(j == 0, fits.lam[1] / t, fits.lam[j] * (fits.lam[j + 1] / fits.lam[j]) ** t)
    return *_between(path, j, t), lam


@jit_pass
def conclude(
    path: Trail, bound: Array, Q: Penalty, farthest: Array, floor: Array
) -> tuple[Trail, Array, Array]:
    """Give the best function its gap.

    Also says whether Q never rises beyond its norm, and whether Q rises so far that a minimum must exist.
    """
    best = path.best
    gap = jnp.maximum(best.objective - bound, 0) + best.noise + best.rounding
    own, last = Q(jnp.stack([jnp.sqrt(best.norm2), farthest]))
    flat, attained = (own == last) & (best.norm2 > 0), last - own > best.loss - floor
    return path._replace(best=best._replace(gap=gap)), flat, attained


@jit_pass
def plan(path: Trail, weakest: Array, likely: Array, trust: Array, outward: Array) -> tuple[Array, Point]:
    lam, j, t = next_lam(path.fits, weakest, likely, trust)
    j, t = jnp.where(outward, MOST - 2, j), jnp.where(outward, 1, t)
    return jnp.where(outward, path.fits.lam[-1] / 10, lam), _between(path, j, t)


@jit_pass
def add_origin(best: Iterate, table: Array, Q: Penalty) -> tuple[Iterate, Array]:
    origin, cost = Q(jnp.sqrt(jnp.stack([0, best.norm2])))
    return best._replace(objective=best.loss + cost), table.at[:, 1].add(origin)
