"""What a set of ridge fits says about L(r), the least loss at norm r or less, and so about min L + Q.

L is convex and nonincreasing. A ridge fit is a point on or above it, and the fit's multipliers give a line
below it. Of Q, only that it is nondecreasing is used: on [a, b], L + Q ≥ L(b) + Q(a).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core.arithmetic import safe_divide
from ..core.compiling import jit
from ..objectives.penalties import Penalty, radii

_CELLS, _ROUNDS = 2**15, 7


class Fits(NamedTuple):
    """A table in order of falling λ, from f = 0 at λ = ∞. The last fit repeats to fill it."""

    lam: Array
    norm: Array
    loss: Array
    blur: Array  # The error in the loss.
    lower: Array  # On the ridge optimum.
    dual: Array  # The norm of the multipliers' function.
    dual_error: Array

    @property
    def reach(self) -> Array:
        """The norms, made nondecreasing where rounding has disturbed their order."""
        return jax.lax.cummax(self.norm)

    def bracket(self, r: Array) -> Array:
        """j such that r lies between fits j and j + 1."""
        return jnp.clip(jnp.searchsorted(self.reach, r, method="compare_all") - 1, 0, len(self.lam) - 2)


def _line(fit: Fits, r: Array) -> Array:
    rho = jnp.clip(r, fit.dual - fit.dual_error, fit.dual + fit.dual_error)
    return jnp.nan_to_num(fit.lower + fit.lam * rho * (rho - 2 * r), nan=-jnp.inf, neginf=-jnp.inf)


def _below(fits: Fits, count: Array, floor: Array) -> Callable[[Array], Array]:
    # With a loss that is not convex, a line from a worse valley can pass above a better fit.
    sound = jax.vmap(lambda fit: jnp.all(_line(fit, fits.norm) <= fits.loss + 2 * (fits.blur + fit.blur)))(
        fits
    )
    fits = fits._replace(lower=jnp.where(sound, fits.lower, -jnp.inf))

    def bound(r: Array) -> Array:
        add = lambda j, top: jnp.maximum(top, _line(jax.tree.map(lambda column: column[j], fits), r))
        return jax.lax.fori_loop(1, count, add, jnp.full_like(r, floor))

    return bound


def _likely(fits: Fits, r: Array) -> Array:
    """A cubic through the neighbouring fits and their slopes, −2λr."""
    j, reach = fits.bracket(r), fits.reach
    width, drop = reach[j + 1] - reach[j], fits.loss[j + 1] - fits.loss[j]
    t = jnp.clip(safe_divide(r - reach[j], width), 0, 1)
    end = jnp.maximum(-2 * fits.lam[j + 1] * reach[j + 1] * width - drop, 0)
    start = jnp.where(j == 0, end, jnp.maximum(2 * fits.lam[j] * reach[j] * width + drop, 0))
    # Limiting their ratio keeps the cubic convex.
    start, end = jnp.minimum(start, 2 * end), jnp.minimum(end, 2 * start)
    return fits.loss[j] + t * drop - t * (1 - t) * ((1 - t) * start + t * end)


def _least(L: Callable[[Array], Array], Q: Penalty, limit: Array, cells: int) -> tuple[Array, Array]:
    """A lower bound on L + Q − Q(0) from 0 to `limit`, and the best r found, by branch and bound."""
    grid, slot = jnp.minimum(radii().astype(limit.dtype), limit), jnp.arange(cells, dtype=jnp.int32)
    origin = Q(grid[:1])[0]
    cost = lambda r: jnp.nan_to_num(Q(r) - origin, nan=jnp.inf, posinf=jnp.inf)

    def split(step: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        a, b, alive, _, top, where = state
        # All the cells are shared out equally among those that may still hold something lower.
        count = jnp.maximum(jnp.sum(alive, dtype=jnp.int32), 1)
        pieces = jnp.floor_divide(cells, count)
        (survivors,) = jnp.nonzero(alive, size=cells)
        parent, piece = survivors[jnp.minimum(slot // pieces, count - 1)], (slot % pieces).astype(a.dtype)
        a, b = a[parent], b[parent]
        ends = jnp.stack([piece, piece + 1]) / jnp.asarray(pieces, a.dtype)
        ends = jnp.where(ends < 1, jnp.minimum(a[None] + ends * (b - a)[None], b[None]), b[None])
        losses, costs = L(ends.ravel()).reshape(2, -1), cost(ends)
        values = jnp.nan_to_num(losses + costs, nan=jnp.inf, posinf=jnp.inf, neginf=-jnp.inf).T.ravel()
        best = jnp.argmin(values)
        where, top = (
            jnp.where(values[best] < top, ends.T.ravel()[best], where),
            jnp.minimum(values[best], top),
        )
        lower = jnp.where(jnp.isinf(costs[0]), jnp.inf, losses[1] + costs[0])
        alive = (lower < top) & (slot < count * pieces) & (ends[1] > ends[0])
        return ends[0], ends[1], alive, jnp.minimum(jnp.min(jnp.where(alive, lower, top)), top), top, where

    pad = lambda v: jnp.pad(v, (0, cells - len(v)))
    top = jnp.full_like(limit, jnp.inf)
    first = (
        pad(grid[:-1]),
        pad(grid[1:]),
        pad((grid[1:] > grid[:-1]).at[0].set(True)),
        top,
        top,
        jnp.zeros_like(top),
    )
    *_, bound, _, where = jax.lax.fori_loop(0, _ROUNDS, split, first)
    return bound, where


@jit
def lower_bound(fits: Fits, count: Array, floor: Array, Q: Penalty, limit: Array) -> tuple[Array, Array]:
    """A bound on J − Q(0) over the norms up to `limit`, and the norm at which it is weakest."""
    bound, where = _least(_below(fits, count, floor), Q, limit, _CELLS)
    # A bound that is still falling where the grid ends is no bound.
    return jnp.where(jnp.isinf(floor) & (where > radii()[-1] / 2), -jnp.inf, bound), where


@jit
def likely_norm(fits: Fits, Q: Penalty) -> Array:
    """Where J seems to be least, among the norms that the fits span."""
    return _least(lambda r: _likely(fits, r), Q, fits.reach[-1], 2**12)[1]


def next_lam(fits: Fits, weakest: Array, likely: Array, trust: Array) -> tuple[Array, Array, Array]:
    """A λ that tells more about the norm `weakest`; and j and t, for a start t of the way on from fit j."""
    j, reach = fits.bracket(weakest), fits.reach
    high, low, near, far = fits.lam[j], fits.lam[j + 1], reach[j], reach[j + 1]
    span = jnp.log(high / low)
    # The fit whose line is parallel to the chord cuts most deeply, and finds a corner of L at once.
    chord = jnp.log(high * (far - near) * (far + near) / (fits.loss[j] - fits.loss[j + 1])) / span
    guess = jnp.log(likely / near) / jnp.log(far / near)
    t = jnp.where(
        trust & (guess > 0.01) & (guess < 0.99), guess, jnp.clip(jnp.nan_to_num(chord, nan=0.5), 0.1, 0.9)
    )
    # Near f = 0 the norm is inversely proportional to λ.
    shrink = jnp.clip(jnp.nan_to_num(0.8 * weakest / far), 0.01, 0.5)
    return jnp.where(j == 0, low / shrink, high * jnp.exp(-t * span)), j, jnp.where(j == 0, shrink, t)
