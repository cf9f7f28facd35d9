"""The losses round a fit: which rows sit at a kink, and how their data move them.

Each term has a local model that is smooth. Its `terms` are each row's loss, its slope, and minus its kink's
position, all up to constants, with the predictions moved by dz. Their derivatives in the term's data are the
true ones. Its `bend` is the change in those slopes along a vector.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core import PyTree, by_row, dot, safe_divide, take_rows
from ..objectives.bundle import Bundle
from ..objectives.coupled import CoupledTerm
from ..objectives.pieces import Box, Kinked, Piece, Separable, Smooth, Whole, times
from ..objectives.probe.survey import Survey
from ..objectives.term import DataTerm, RowTerm, VectorTerm, nudge, row_sums
from ..objectives.terms import Bounds, each_term, join

_RHO = 30  # In the survey's curvature. A row counts as at a kink if the prox with this rho puts it there.


def _every_row(loss: RowTerm, rows: Array) -> Any:
    """The loss with no row masked, since a weight of 0 has a derivative too."""
    return loss.replace_rows(jnp.ones_like(loss.share), lambda tree: take_rows(tree, rows))


class _Rows(NamedTuple):
    """A kink lies where two pieces of the loss cross. It moves by their difference over the jump."""

    rows: Array  # Each row's own number; or, if it has no share and its loss is undefined, another's.
    point: Array  # The prediction; at a kink, just below it.
    beyond: Array  # Just above a kink.
    jump: Array

    def terms(self, loss: RowTerm, dz: Array) -> tuple[Array, Array, Array]:
        every = _every_row(loss, self.rows)
        value, slope, _ = every(self.point + dz)
        if isinstance(every, VectorTerm):
            moved = lambda e: every(jnp.where(e[None], self.beyond, self.point) + dz).value
            across = jax.vmap(moved, 0, 1)(jnp.eye(every.outputs, dtype=bool)) - value[:, None]
        else:
            across = every(self.beyond + dz).value - value
        return value, slope, safe_divide(across, self.jump)

    def bend(self, loss: RowTerm, dz: Array, v: Array) -> Array:
        return times(_every_row(loss, self.rows)(self.point + dz).curvature, v)


class _Planes(NamedTuple):
    """The mixture of a bundle's smooth stretches of the loss, with a stiff spring that keeps them level."""

    rows: Array
    bundle: Bundle
    stiffness: Array

    def _mixed(self, loss: VectorTerm, dz: Array) -> PyTree:
        return jax.vmap(_every_row(loss, self.rows), 1, 1)(self.bundle.points + dz[:, None])

    def terms(self, loss: VectorTerm, dz: Array) -> tuple[Array, Array, Array]:
        def row(bundle: Bundle, values: Array, slopes: Array) -> tuple[Array, Array]:
            spring = dot(
                bundle.weights * (values - values[jnp.argmax(bundle.weights)]),
                bundle.slopes - bundle.slope[None],
            )
            return dot(bundle.weights, values), dot(bundle.weights, slopes) + self.stiffness * spring

        return *jax.vmap(row)(self.bundle, *self._mixed(loss, dz)[:2]), jnp.zeros_like(dz)

    def curvature(self, loss: VectorTerm, dz: Array) -> Array:
        own = jnp.sum(
            self.bundle.weights[:, :, None, None] * jnp.nan_to_num(self._mixed(loss, dz).curvature), 1
        )
        return own + self.stiffness * jax.vmap(lambda bundle: bundle.spread)(self.bundle)

    def bend(self, loss: VectorTerm, dz: Array, v: Array) -> Array:
        return times(self.curvature(loss, dz), v)


class _Edges(NamedTuple):
    """A constraint that holds with equality is a kink."""

    side: Array  # −1 at the lower bound, 1 at the upper, and 0 between them.

    def terms(self, loss: Bounds, dz: Array) -> tuple[Array, Array, Array]:
        position = jnp.where(self.side < 0, loss.low, jnp.where(self.side > 0, loss.high, 0))
        return jnp.zeros_like(loss.share), jnp.zeros_like(dz), -position

    def bend(self, loss: Bounds, dz: Array, v: Array) -> Array:
        return jnp.zeros_like(v)


class _Together(NamedTuple):
    point: Array

    def terms(self, loss: CoupledTerm, dz: Array) -> tuple[Array, Array, Array]:
        return *loss(self.point + dz)[:2], jnp.zeros_like(dz)

    def bend(self, loss: CoupledTerm, dz: Array, v: Array) -> Array:
        return loss.bend(self.point + dz, v)


class Linearised(NamedTuple):
    """Each array has the shape of the predictions."""

    parts: tuple[Any, ...]
    slope: Array
    jump: Array  # In the slope. It is 0 away from kinks, and infinite at the end of the loss's domain.
    curvature: tuple[Array, ...]  # For each term, a diagonal or a matrix for each row.
    smooth: Array  # Whether no row is at a kink of its loss.

    def terms(self, loss: DataTerm, dz: Array) -> tuple[Array, Array, Array]:
        """The mean loss, each row's weighted slope, and minus its kink's position."""
        found = [part.terms(*own) for part, own in zip(self.parts, each_term(loss, dz), strict=True)]
        values, slopes, aways = zip(*found, strict=True)
        mean = sum(jnp.sum(term.share * value) for term, value in zip(loss.terms, values, strict=True))
        return jnp.asarray(mean), by_row(loss.share, dz) * join(slopes, dz.shape), join(aways, dz.shape)

    def bend(self, loss: DataTerm, dz: Array, v: Array) -> Array:
        """The change in the weighted slopes along v."""
        bent = [part.bend(*own) for part, own in zip(self.parts, each_term(loss, dz, v), strict=True)]
        return by_row(loss.share, v) * join(bent, v.shape)

    @property
    def is_whole(self) -> bool:
        """Whether some term ties rows together, so that its `curvature` is only of about the right size."""
        return any(isinstance(part, _Together) for part in self.parts)


def linearise(loss: DataTerm, survey: Survey, z: Array, multiplier: Array, separable: bool) -> Linearised:
    """`multiplier` holds the slopes that the fit asks of the losses."""
    scales = survey.distance, survey.slope, survey.sharp
    plain = Separable(*scales, None, z + nudge(z)) if separable or z.ndim == 1 else Smooth(*scales)
    pairs = zip(survey.assembled or [plain], each_term(loss, z, multiplier), strict=True)
    parts, slopes, jumps, curvatures, smooth = zip(
        *(_local(piece, *own) for piece, own in pairs), strict=True
    )
    return Linearised(
        parts, join(slopes, z.shape), join(jumps, z.shape), curvatures, jnp.all(jnp.stack(smooth))
    )


def _beside(loss: RowTerm, z: Array, distance: Array) -> Array:
    """A point just above z at which the loss has derivatives.

    A fit holds rows to within rounding of a kink, and their copies too. So one nudge can land exactly on it,
    where autodiff gives 0 · inf for a loss such as |y − f|^p.
    """
    near = z + nudge(z)
    _, slope, curvature = loss(near)
    regular = jnp.isfinite(row_sums(slope) + row_sums(curvature.reshape(len(z), -1)))
    return jnp.where(by_row(regular, z), near, near + nudge(jnp.abs(z) + distance))


def _local(piece: Piece, loss: Any, z: Array, u: Array) -> PyTree:
    """The local model, with its slopes, jumps and curvature, and whether it has no kink."""
    zeros, live = jnp.zeros_like(z), by_row(loss.share > 0, z)
    rho = zeros + _RHO * (piece.slope / piece.distance).reshape(-1, *z.shape[1:])
    if isinstance(piece, Box):
        side = jnp.sign(piece.smooth(loss, z, zeros, u, rho).slope)
        side = jnp.where(loss.low == loss.high, jnp.where(side == 0, 1, side), side)
        return _Edges(side), zeros, jnp.abs(side), zeros, True
    if isinstance(piece, Whole):
        at = piece.smooth(loss, z, zeros, u, rho)
        return _Together(z + nudge(z)), at.slope, zeros, piece.look_ahead(loss, z, at, u, rho), True
    own = jnp.arange(len(z))
    rows = jnp.where(jnp.isfinite(_every_row(loss, own)(z).value), own, jnp.argmax(loss.share))
    every = _every_row(loss, rows)
    beside = _beside(every, z[rows], piece.distance.reshape(-1, *z.shape[1:]))
    if isinstance(piece, Kinked):
        bundle = piece.bundles(every, beside, jnp.where(live, u, every(beside).slope), rho)
        planes = _Planes(rows, bundle, 1 / piece.resolution)
        slope, spread = jax.vmap(lambda own: (own.slope, jnp.diagonal(own.spread)))(bundle)
        return (
            planes,
            slope,
            zeros,
            planes.curvature(loss, zeros),
            ~jnp.any(live & (spread > rho * piece.resolution)),
        )
    low, high, jump = beside, beside, zeros
    if isinstance(piece, Separable):
        cut = piece.cut(loss, z, u, rho)
        jump = jnp.where(jnp.isinf(cut.curvature) & live, cut.high - cut.low, 0)
        low, high = jnp.where(jump > 0, cut.point, beside), cut.point + jnp.where(cut.wall == 0, cut.width, 0)
    _, slope, curvature = every(low)
    curvature = jnp.diagonal(curvature, 0, 1, 2) if piece.is_diagonal and z.ndim > 1 else curvature
    return _Rows(rows, low, jnp.where(jump > 0, high, low), jump), slope, jump, curvature, ~jump.any()
