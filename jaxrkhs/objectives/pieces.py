"""Each kind of term has a *piece*: its scales, and its way to find a plane below it.

A piece holds none of the loss's code. Given predictions z, multipliers u and rho > 0, it solves
ℓ′(p) + rho (p − z) = u for the point p where that plane touches. A smooth loss may take p = z.
"""

import abc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import (
    Module,
    PyTree,
    Tensor,
    by_row,
    dot,
    epsilon,
    safe_divide,
    safe_sqrt,
    select,
)
from .bundle import Bundle, bundle_prox
from .coupled import CoupledTerm
from .prox import Cut, prox, stiffness
from .term import DataTerm, RowTerm, ScalarTerm, VectorTerm, nudge
from .terms import Bounds, each_term, join

STIFF = 1e6  # A rho this many times the loss's typical curvature makes the prox the identity.
_PROBES = 8  # Random vectors that tell the size of each row of a Hessian.


class Smoothed(NamedTuple):
    """The plane  ℓ(point) − slack + slope · (f − point),  with arrays in the shape of the predictions."""

    point: Array
    slope: Array
    slack: Array
    jump: Array  # In the slope, at a kink.
    pressure: Array  # The part of the slope that comes from the end of the loss's domain.
    undefined: Array  # Whether the loss is NaN beyond that end.
    stiffness: Any  # The slope's derivative in z, for each term: a diagonal, or a matrix for each row.

    @classmethod
    def plain(cls, point: Array, slope: Array, stiffness: Array) -> "Smoothed":
        zeros = jnp.zeros_like(point)
        return cls(point, slope, zeros, zeros, zeros, zeros > 0, stiffness)


class Piece(Module):
    distance: Array  # How far each prediction typically has to move.
    slope: Array  # A typical |ℓ′| there.
    sharp: Array  # Whether rho must start small.
    anchor: Array | None = None  # A point of each row's domain, unless 0 is one.

    rho_power = 0.75  # Beyond eps to minus this power, the zones would be only a few roundings wide.
    is_diagonal = True  # Of the stiffness.

    @abc.abstractmethod
    def smooth(self, term: Any, z: Array, move: Array, u: Array, rho: Array) -> Smoothed:
        """At z + move."""

    def bend(self, term: Any, point: Array, stiffness: Array, v: Array) -> Array:
        return times(stiffness, v)

    def look_ahead(self, term: Any, z: Array, now: Smoothed, wanted: Array, rho: Array) -> Array:
        """The stiffness for a Newton step, if the last one asked for the `wanted` slopes."""
        return now.stiffness


def times(stiffness: Tensor, v: Tensor) -> Any:
    return stiffness * v if stiffness.ndim == v.ndim else (stiffness * v[:, None]).sum(2)


def secant(now: Smoothed, point: Array, slope: Array, rho: Array) -> Array:
    """The mean stiffness on the way to that point and slope, if it is above the present one."""
    rise = now.slope - slope
    return jnp.maximum(now.stiffness, jnp.clip(safe_divide(rise, now.point - point + rise / rho), 0, rho))


class Separable(Piece):
    """A loss of one number, or a sum of such. Each has the prox by bisection."""

    base: Array | None = None  # From the anchor: where the other outputs stay while one of them moves.

    slack_rho = 1e-3  # So soft that the prox only clips a slope to those that the loss has.

    def cut(self, term: RowTerm, z: Array, u: Array, rho: Array) -> Cut:
        term, origin = term.about(self.anchor), 0 if self.anchor is None else self.anchor
        if isinstance(term, ScalarTerm):
            cut = prox(term, z - origin, u, rho, self.slope, ~self.sharp)
        else:
            section = lambda e, *rest: prox(term.section(self.base * (1 - e[None]), e), *rest)  # type: ignore
            cut = jax.vmap(section, -1, -1)(
                jnp.eye(z.shape[1], dtype=z.dtype), z - origin, u, rho, self.slope
            )
        return cut._replace(point=cut.point + origin)

    def smooth(self, term: RowTerm, z: Array, move: Array, u: Array, rho: Array) -> Smoothed:
        return self.plane(self.cut(term, z, u + rho * move, rho), rho)  # No small move is rounded away.

    def plane(self, cut: Cut, rho: Array) -> Smoothed:
        jump = jnp.where(jnp.isinf(cut.curvature) & (cut.wall == 0), cut.high - cut.low, 0)
        beyond = cut.slope - cut.tangent
        # A loss that is undefined at 0, as a logarithm is, has NaN outside its domain by design.
        undefined = (cut.wall != 0) & cut.undefined & (self.anchor is None)
        slack, pressure = jnp.abs(beyond) * cut.width, jnp.where(cut.wall * beyond > 0, beyond, 0)
        return Smoothed(cut.point, cut.slope, slack, jump, pressure, undefined, stiffness(cut, rho))

    def look_ahead(self, term: RowTerm, z: Array, now: Smoothed, wanted: Array, rho: Array) -> Array:
        def search(slope: Array, softness: Array) -> tuple[Array, Array]:
            cut = self.cut(term, z, slope, softness * self.slope / self.distance)
            return cut.slope, cut.point

        def ahead() -> Array:
            slope, points = jax.lax.scan(search, wanted, jnp.array([self.slack_rho, 0], z.dtype))
            return secant(now, points[1], slope, rho)

        return jax.lax.cond(self.sharp, ahead, lambda: now.stiffness)


class Box(Piece):
    """A constraint. Its planes lie below the function that is 0 within the bounds and infinite outside."""

    def smooth(self, term: Bounds, z: Array, move: Array, u: Array, rho: Array) -> Smoothed:
        below, above = (u + rho * ((z - bound) + move) for bound in (term.low, term.high))
        slope = jnp.minimum(below, 0) + jnp.maximum(above, 0)
        point = jnp.where(below < 0, term.low, jnp.where(above > 0, term.high, z + move + u / rho))
        point, stiff = jnp.clip(point, term.low, term.high), (slope != 0) | (term.low == term.high)
        # A miss lowers the objective. The slack makes it count against the gap instead.
        slack = 2 * jnp.maximum(slope * (z - point), 0)
        return Smoothed.plain(point, slope, jnp.where(stiff, rho, 0))._replace(slack=slack)

    def look_ahead(self, term: Bounds, z: Array, now: Smoothed, wanted: Array, rho: Array) -> Array:
        point = jnp.where(wanted < 0, term.low, term.high)
        return jnp.where(jnp.isfinite(point), secant(now, point, wanted, rho), now.stiffness)


class Smooth(Piece):
    """A loss that ties a row's outputs together, and has tangent planes."""

    is_diagonal = False

    def smooth(self, term: VectorTerm, z: Array, move: Array, u: Array, rho: Array) -> Smoothed:
        value, slope, curvature = term.beside(z + move)
        slope = jnp.where(jnp.isfinite(value)[:, None], slope, jnp.nan)
        return Smoothed.plain(z + move, slope, jnp.nan_to_num(curvature, posinf=0, neginf=0))


def _each_row(term: VectorTerm, fn: Any, *arrays: Any) -> PyTree:
    """fn(ℓ_i, the row of each array). Rows with no share get ℓ_i = 0."""

    def row(share: Array, data: PyTree, *own: Array) -> PyTree:
        at = lambda f: [jnp.where(share > 0, v, 0) for v in term.derivatives(term.parameters, data, f)]
        return fn(at, *own)

    return jax.vmap(row)(term.share, (term.y, term.context), *arrays)


def _blend(H: Array, rho: Array) -> Array:
    """(H⁻¹ + rho⁻¹)⁻¹ for each row."""
    return _spectral(H, rho, lambda values: values / (1 + values))


def _spectral(H: Array, rho: Array, fn: Callable[[Array], Array]) -> Array:
    """fn of the positive part of each row's H, in units of rho."""
    root = jnp.sqrt(rho)[:, :, None] * jnp.sqrt(rho)[:, None]
    values, V = jnp.linalg.eigh(H / root)
    return root * dot(V * fn(jnp.maximum(values, 0))[:, None], V.transpose(0, 2, 1))


class Barrier(Piece):
    """As `Smooth`, but infinite at 0. Its prox lies within the domain, wherever z does."""

    is_diagonal = False

    trials = 0.5 ** np.arange(0, 40, 2)  # Lengths for a step of Newton's method.
    steps = 60

    def smooth(self, term: VectorTerm, z: Array, move: Array, u: Array, rho: Array) -> Smoothed:
        point = _each_row(term, self._prox, z + move, u, rho, self.anchor)
        _, slope, curvature = term(point)
        return Smoothed.plain(point, slope, _blend(jnp.nan_to_num(curvature), rho))

    def _prox(self, fn: Any, z: Array, u: Array, rho: Array, anchor: Array) -> Array:
        def merit(p: Array) -> Array:
            value = fn(p)[0] + dot(rho * (p - z) / 2 - u, p - z)
            return jnp.where(jnp.isfinite(value), value, jnp.inf)

        def step(state: PyTree) -> PyTree:
            (p, _, count), (value, slope, H) = state, fn(state[0])
            pull = slope - u + rho * (p - z)
            move = -jax.scipy.linalg.solve(H + jnp.diag(rho), pull, assume_a="pos")
            move = jnp.where(jnp.isfinite(move).all(), move, -pull / (rho + jnp.abs(jnp.diagonal(H))))
            trials = p[None] + jnp.outer(self.trials.astype(z.dtype), move)
            merits, rounding = jax.vmap(merit)(trials), 8 * epsilon(z) * (jnp.abs(value) + jnp.abs(merit(p)))
            # Once the values cannot tell, one full step gives the slope its last digits.
            last = ~(-dot(pull, move) > rounding)
            best = jnp.where(last, jnp.argmax(jnp.isfinite(merits)), jnp.argmin(merits))
            return select(jnp.isfinite(merits[best]), trials[best], p), last, count + 1

        first = jnp.where(merit(z) < merit(anchor), z, anchor), jnp.bool(False), jnp.int32(0)
        return jax.lax.while_loop(lambda state: ~state[1] & (state[2] < self.steps), step, first)[0]


class Kinked(Piece):
    """A convex loss with kinks that tie a row's outputs together. Its prox is by the bundle method."""

    is_diagonal = False
    rho_power = 0.4
    slack_rho = 1e-2

    def bundles(self, term: VectorTerm, z: Array, u: Array, rho: Array) -> Bundle:
        return _each_row(term, lambda fn, *own: bundle_prox(lambda f: tuple(fn(f)[:2]), *own), z, u, rho)

    @property
    def resolution(self) -> Array:
        """Planes that stay this close in height are taken to touch one smooth stretch of the loss."""
        return epsilon(self.slope) ** 0.6 * jnp.mean(self.distance * self.slope)

    def smooth(self, term: VectorTerm, z: Array, move: Array, u: Array, rho: Array) -> Smoothed:
        bundles = self.bundles(term, z + move, u, rho)
        slope, spread = jax.vmap(lambda bundle: (bundle.slope, bundle.spread))(bundles)
        point = (z + move) + (u - slope) / rho
        value, _, H = term.beside(point)
        height = jax.vmap(lambda bundle, p: dot(bundle.weights, bundle.heights(p)))(bundles, point)
        slack = jnp.broadcast_to(jnp.maximum(value - height, 0)[:, None] / z.shape[1], z.shape)
        # At the tip of a cone the Hessian is so large that its rounding would swamp all else.
        H = jnp.nan_to_num(H, posinf=0, neginf=0)
        H /= 1 + by_row(jnp.sum(jnp.abs(jnp.diagonal(H, 0, 1, 2)) / rho, 1), H) * epsilon(z) ** 0.5
        stiff = _blend(H + spread / (self.resolution + 30 * jnp.sum(slack, 1))[:, None, None], rho)
        jump = 2 * safe_sqrt(jnp.diagonal(spread, 0, 1, 2))
        return Smoothed.plain(point, slope, stiff)._replace(slack=slack, jump=jump)

    def look_ahead(self, term: VectorTerm, z: Array, now: Smoothed, wanted: Array, rho: Array) -> Array:
        """Each plane that the wanted slope calls for adds its secant, over the height that it lacks here."""

        def row(goal: Bundle, value: Array, point: Array, slope: Array, rho: Array) -> Array:
            rise, lack = goal.slopes - slope[None], jnp.maximum(value - goal.heights(point), 0)
            reach = 2 * lack + self.resolution + goal.weights * jnp.sum(rise**2 / rho[None], 1)
            return dot((goal.weights / reach)[None] * rise.T, rise)

        goals = self.bundles(term, z, wanted, self.slack_rho * self.slope / self.distance)
        secants = jnp.nan_to_num(jax.vmap(row)(goals, term(now.point).value, now.point, now.slope, rho))
        return now.stiffness + _spectral(secants - now.stiffness, rho, lambda values: values)


class Whole(Piece):
    """A smooth loss of all the rows. Its `stiffness` is only a diagonal of about the Hessian's size."""

    def smooth(self, term: CoupledTerm, z: Array, move: Array, u: Array, rho: Array) -> Smoothed:
        value, slope, _ = term.beside(z + move)
        return Smoothed.plain(z + move, jnp.where(jnp.isfinite(value).all(), slope, jnp.nan), 0 * z)

    def bend(self, term: CoupledTerm, point: Array, stiffness: Array, v: Array) -> Array:
        return jnp.nan_to_num(term.bend(point + nudge(point), v), posinf=0, neginf=0)

    def look_ahead(self, term: CoupledTerm, z: Array, now: Smoothed, wanted: Array, rho: Array) -> Array:
        signs = jax.random.rademacher(jax.random.key(0, impl="rbg"), (_PROBES, *z.shape), z.dtype)
        bent = jax.lax.map(partial(self.bend, term, now.point, now.stiffness), signs)
        return jnp.sqrt(jnp.mean(bent**2, 0))


Pieces = tuple[Piece, ...]


def gather(pieces: Sequence[Piece], shape: tuple[int, ...], read: Any) -> Array:
    """read(piece) for each of its predictions, in one array. Idle rows get 1."""
    if len(pieces) == 1 and pieces[0].distance.ndim < len(shape):  # Its scales serve all the rows.
        return jnp.broadcast_to(read(pieces[0]), shape).astype(float)
    arrays = [jnp.broadcast_to(read(piece), piece.distance.shape).astype(float) for piece in pieces]
    return jnp.where(join([jnp.ones_like(own) for own in arrays], shape) > 0, join(arrays, shape), 1)


def typical_curvature(pieces: Pieces, shape: tuple[int, ...]) -> Array:
    return gather(pieces, shape, lambda piece: piece.slope / piece.distance)


def smooth_all(loss: DataTerm, pieces: Pieces, z: Array, move: Array, u: Array, rho: Array) -> Smoothed:
    *arrays, stiff = zip(
        *map(lambda piece, own: piece.smooth(*own), pieces, each_term(loss, z, move, u, rho)), strict=True
    )
    return Smoothed._make([*(join(parts, z.shape) for parts in arrays), stiff])


def bend_all(loss: DataTerm, pieces: Pieces, at: Smoothed, v: Array) -> Array:
    """The change in the slopes as z moves along v."""
    parts = zip(pieces, each_term(loss, at.point, v), at.stiffness, strict=True)
    return join([piece.bend(term, point, stiff, own) for piece, (term, point, own), stiff in parts], v.shape)


def look_ahead_all(
    loss: DataTerm, pieces: Pieces, z: Array, at: Smoothed, wanted: Array, rho: Array
) -> PyTree:
    def own(piece: Piece, parts: PyTree, stiff: Array) -> Array:
        term, z, point, slope, *rest = parts
        return piece.look_ahead(term, z, Smoothed.plain(point, slope, stiff), *rest)

    return tuple(map(own, pieces, each_term(loss, z, at.point, at.slope, wanted, rho), at.stiffness))
