"""The diagnosis of a loss that has pieces, put together from those of its terms."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import fetch, surely, to_device
from ..coupled import CoupledTerm
from ..pieces import Barrier, Box, Kinked, Piece, Separable, Smooth, Whole
from ..prox import still
from ..recording import make_term
from ..search import search
from ..term import DataTerm, RowTerm, ScalarTerm, VectorTerm, mean_loss
from ..terms import Terms
from .diagnosis import Diagnosis, Kind
from .survey import Survey

_SOFT = 1e-1, 1e-3, 1e-3  # Values of rho, over the typical curvature, that lead to each row's least loss.


class Examined(NamedTuple):
    """One term, with shares that sum to 1, about its anchors."""

    own: Diagnosis
    anchor: Array | None = None

    @property
    def is_tied(self) -> bool:
        """Whether it ties a row's outputs together."""
        return isinstance(self.own.loss, VectorTerm) and not self.own.parts

    @property
    def has_tied_kinks(self) -> bool:
        return self.is_tied and self.own.kind == Kind.CONVEX and surely(self.own.survey.sharp)

    @property
    def kind(self) -> Kind:
        """The edge of a barrier is not one that its fit will press on."""
        return Kind.CONVEX if self.own.kind == Kind.NONSMOOTH and self.anchor is not None else self.own.kind

    def piece(self) -> Piece:
        (loss, _, survey, _, parts, *_), anchor = self
        xp, (distance, slope, sharp) = fetch((survey.distance, survey.slope, survey.sharp))
        each = lambda scale: to_device(xp.broadcast_to(scale, loss.shape))
        fields = each(distance), each(slope), to_device(sharp | (anchor is not None), bool), anchor
        if isinstance(loss, CoupledTerm):
            return Whole(*fields)
        if isinstance(loss, ScalarTerm):
            return Separable(*fields)
        if parts:  # The base of each output's section has all the others in their places.
            xp, (first, last) = fetch([cast(RowTerm, part.loss).context[1] for part in (parts[0], parts[-1])])
            return Separable(*fields, to_device(xp.where(np.arange(len(parts))[None] == 0, last, first)))
        if anchor is not None and self.kind == Kind.CONVEX:
            return Barrier(*fields)
        return Kinked(*fields) if self.has_tied_kinks else Smooth(*fields[:2], to_device(False, bool), anchor)

    def floor(self, piece: Piece) -> Array:
        """The mean of inf ℓ_i. With tied kinks, the proximal point method finds it if it comes to rest."""
        loss, _, survey, *_ = self.own
        if not isinstance(piece, Kinked):
            return survey.floor
        xp, (constant, distance, slope) = fetch((survey.constant, piece.distance, piece.slope))
        z, zeros = to_device(xp.broadcast_to(constant, loss.shape)), to_device(np.zeros(loss.shape))
        for softness in _SOFT:
            rho = to_device(softness * slope / distance)
            z = (found := search(loss, (piece,), z, zeros, zeros, rho, still(fetch(zeros)[1])).at).point
        xp, (value, left, slack, share) = fetch((mean_loss(loss, z), found.slope, found.slack, loss.share))
        level = xp.all(xp.abs(left) <= 64 * np.finfo(left.dtype).eps * slope)
        return xp.where(level, value - xp.sum(share[:, None] * slack), -np.inf)

    def surrogate(self) -> Callable[[Array], DataTerm]:
        """For a term that is not convex: the convex one, by its shares, whose fit is the start."""
        (loss, _, survey, valleys, *_) = self.own
        shift = 0 if self.anchor is None else np.asarray(self.anchor)
        if valleys:
            return valleys._replace(low=valleys.low + shift, high=valleys.high + shift).loss
        # A spring to the best constant, which lies within the loss's domain.
        y = [to_device(np.broadcast_to(own, loss.shape)) for own in (self.rest, np.asarray(survey.curvature))]
        spring = lambda _, row, f: jnp.sum(row[0][1] * (f - row[0][0]) ** 2) / 2
        return lambda share: make_term(
            spring, None, y, share, None, jax.ShapeDtypeStruct(loss.shape[1:], share.dtype)
        )

    @property
    def rest(self) -> np.ndarray:
        return np.asarray(self.own.survey.constant) + (0 if self.anchor is None else np.asarray(self.anchor))


@dataclasses.dataclass
class _Surrogates:
    """Stands for the `Valleys` of several terms."""

    whole: DataTerm
    found: Sequence[Examined | None]

    def loss(self, share: Array, weights: object = 1.0) -> DataTerm:
        pairs = zip(self.whole.terms, self.found, strict=True)
        terms = [
            own.surrogate()(term.share) if own and own.kind != Kind.CONVEX else term for term, own in pairs
        ]
        return self.whole.with_terms(terms)


def assemble(loss: DataTerm, found: Sequence[Examined | None]) -> Diagnosis:
    """`found` has None for each constraint, whose scales come later, from K."""
    ones = lambda term: to_device(np.ones(term.shape))
    pairs = list(zip(loss.terms, found, strict=True))
    pieces = tuple(
        own.piece() if own else Box(ones(term), ones(term), to_device(True, bool)) for term, own in pairs
    )
    fitted = [(term, own, piece) for (term, own), piece in zip(pairs, pieces, strict=True) if own]
    if (kind := max(own.kind for _, own, _ in fitted)) == Kind.DISCONTINUOUS:
        raise ValueError(
            "loss has no useful slope. Such a loss can be fitted only by itself, on one number for each row. "
            "Use a surrogate, such as the hinge for the 0-1 loss."
        )
    xp, (table, sharp) = fetch(
        (
            [(term.share, own.own.survey._replace(floor=own.floor(piece))) for term, own, piece in fitted],
            [piece.sharp for piece in pieces],
        )
    )
    totals = lambda own: [own.start, own.floor, xp.sum(own.distance * own.slope), xp.sum(own.slope)]
    rows = [xp.sum(share) * xp.stack(totals(own)) for share, own in table]
    start, floor, energy, slope = xp.sum(xp.stack(rows), 0)
    scales = (energy / slope, slope) if isinstance(loss, Terms) else (table[0][1].distance, table[0][1].slope)
    flags = xp.any(xp.stack(sharp)), False, xp.all(xp.stack([own.quadratic for _, own in table]))
    numbers = map(to_device, (np.zeros(loss.shape[1:]), start, floor, *scales))
    survey = Survey._make([*numbers, *(to_device(flag, bool) for flag in flags), pieces])
    guided = any(own.kind != Kind.CONVEX and (own.own.valleys or own.rest.any()) for _, own, _ in fitted)
    return Diagnosis(loss, kind, survey, _Surrogates(loss, found) if guided else None, terms=tuple(found))
