"""What a set of ridge fits says about L(r), the least loss at norm r or less, and so about min L + Q.

L is convex and nonincreasing. A ridge fit is a point on or above it, and the fit's multipliers give a line
below it. Of Q, only that it is nondecreasing is used: on [a, b], L + Q ≥ L(b) + Q(a).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from ...core import fetch, jit, jit_briefly, safe_divide, to_device, while_loop
from ...objectives.penalties import Penalty, radii

# Of branch and bound. Each round shares the cells out again, so a few resolve a norm to its last digit.
_CELLS, _LIKELY_CELLS, _ROUNDS = 2**15, 2**12, 7
# The next λ keeps this far inside its bracket, on a log scale: if it is a guess, and if it is from a chord.
_GUESS_MARGIN, _CHORD_MARGIN = 0.01, 0.1
_UNDERSHOOT, _SHRINK = 0.8, (0.01, 0.5)  # Towards f = 0, a fit aims below the norm, and shrinks this much.


class Fits(NamedTuple):
    """A table in order of falling λ, from f = 0 at λ = ∞. The last fit repeats to fill it."""

    lam: Array
    norm: Array
    loss: Array
    error: Array  # The error in the loss.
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


def _below(fits: Fits, count: Array, floor: Array, r: Array) -> Array:
    # With a loss that is not convex, a line from a worse valley can pass above a better fit.
    is_sound = lambda fit: jnp.all(_line(fit, fits.norm) <= fits.loss + 2 * (fits.error + fit.error))
    fits = fits._replace(lower=jnp.where(jax.vmap(is_sound)(fits), fits.lower, -jnp.inf))
    add = lambda j, top: jnp.maximum(top, _line(jax.tree.map(lambda column: column[j], fits), r))
    return jax.lax.fori_loop(1, count, add, jnp.full_like(r, floor))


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


class _Cells(NamedTuple):
    """Intervals of r, of which the living ones may hold a value below `top`, the least found at `where`."""

    ends: Array
    alive: Array
    top: Array
    where: Array
    bound: Array


def _least(L: Callable[[Array], Array], Q: Penalty, limit: Array, size: int) -> tuple[Array, Array]:
    """A lower bound on L + Q − Q(0) from 0 to `limit`, and the best r found, by branch and bound.

    Q has a compiled program to itself, so that all penalties share the others.
    """
    xp, limit = fetch(limit)
    grid = xp.minimum(radii().astype(limit.dtype), limit)
    ends = xp.pad(xp.stack([grid[:-1], grid[1:]]), ((0, 0), (0, size + 1 - len(grid))))
    alive = to_device((ends[1] > ends[0]) | (xp.arange(size) == 0), bool)
    first = _Cells(to_device(ends), alive, *map(to_device, (jnp.inf, 0, jnp.inf)))

    def refine(carry: tuple[int, _Cells]) -> tuple[Any, _Cells]:
        cells = _branch(carry[1])
        return carry[0] + 1, _prune(cells, L, _costs(Q, cells.ends))

    _, last = while_loop(lambda carry: carry[0] < _ROUNDS, refine, (0, first))
    return last.bound, last.where


@jit
def _branch(cells: _Cells) -> _Cells:
    """Share all the cells out equally among the living ones."""
    size, dtype = len(cells.alive), cells.ends.dtype
    slot, count = jnp.arange(size, dtype=jnp.int32), jnp.maximum(jnp.sum(cells.alive, dtype=jnp.int32), 1)
    pieces = jnp.floor_divide(size, count)
    (survivors,) = jnp.nonzero(cells.alive, size=size)
    parent, piece = survivors[jnp.minimum(slot // pieces, count - 1)], (slot % pieces).astype(dtype)
    a, b = cells.ends[:, None, parent]
    t = jnp.stack([piece, piece + 1]) / jnp.asarray(pieces, dtype)
    ends = jnp.where(t < 1, jnp.minimum(a + t * (b - a), b), b)
    return cells._replace(ends=ends, alive=slot < count * pieces)


@jit_briefly
def _costs(Q: Penalty, r: Array) -> Array:
    return jnp.nan_to_num(Q(r) - Q(jnp.zeros(1, r.dtype))[0], nan=jnp.inf, posinf=jnp.inf)


@jit
def _prune(cells: _Cells, L: Callable[[Array], Array], costs: Array) -> _Cells:
    ends, alive, top, where, _ = cells
    losses = L(ends.ravel()).reshape(2, -1)
    values = jnp.nan_to_num(losses + costs, nan=jnp.inf, posinf=jnp.inf, neginf=-jnp.inf).T.ravel()
    best = jnp.argmin(values)
    where, top = jnp.where(values[best] < top, ends.T.ravel()[best], where), jnp.minimum(values[best], top)
    lower = jnp.where(jnp.isinf(costs[0]), jnp.inf, losses[1] + costs[0])
    alive &= (lower < top) & (ends[1] > ends[0])
    return _Cells(ends, alive, top, where, jnp.minimum(jnp.min(jnp.where(alive, lower, top)), top))


def lower_bound(fits: Fits, count: Array, floor: Array, Q: Penalty, limit: Array) -> tuple[Array, Array]:
    """A bound on J − Q(0) over the norms up to `limit`, and the norm at which it is weakest."""
    bound, where = _least(Partial(_below, fits, count, floor), Q, limit, _CELLS)
    xp, (bound, floor, r) = fetch((bound, floor, where))
    # A bound that is still falling where the grid ends is no bound.
    return to_device(xp.where(xp.isinf(floor) & (r > radii()[-1] / 2), -jnp.inf, bound)), where


def likely_norm(fits: Fits, Q: Penalty) -> Array:
    """Where J seems to be least, among the norms that the fits span."""
    return _least(Partial(_likely, fits), Q, fetch(fits.norm)[1].max(), _LIKELY_CELLS)[1]


def next_lam(fits: Fits, weakest: Array, likely: Array, trust: Array) -> tuple[Array, Array, Array]:
    """A λ that tells more about the norm `weakest`; and j and t, for a start t of the way on from fit j."""
    j, reach = fits.bracket(weakest), fits.reach
    high, low, near, far = fits.lam[j], fits.lam[j + 1], reach[j], reach[j + 1]
    span = jnp.log(high / low)
    # The fit whose line is parallel to the chord cuts most deeply, and finds a corner of L at once.
    chord = jnp.log(high * (far - near) * (far + near) / (fits.loss[j] - fits.loss[j + 1])) / span
    guess = jnp.log(likely / near) / jnp.log(far / near)
    chord = jnp.clip(jnp.nan_to_num(chord, nan=0.5), _CHORD_MARGIN, 1 - _CHORD_MARGIN)
    t = jnp.where(trust & (guess > _GUESS_MARGIN) & (guess < 1 - _GUESS_MARGIN), guess, chord)
    # Near f = 0 the norm is inversely proportional to λ.
    shrink = jnp.clip(jnp.nan_to_num(_UNDERSHOOT * weakest / far), *_SHRINK)
    return jnp.where(j == 0, low / shrink, high * jnp.exp(-t * span)), j, jnp.where(j == 0, shrink, t)
