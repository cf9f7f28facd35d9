"""The diagnosis of any data term: probed if it is concrete, and otherwise assumed.

One term that is finite at 0, and is smooth or a sum of losses of one number, is diagnosed as it stands. Any
other loss gets a piece for each of its terms.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import eagerly, fetch, is_traced, surely, to_device
from ..coupled import CoupledTerm
from ..pieces import Barrier, Box, Kinked, Piece, Separable, Smooth, Whole, search
from ..prox import still
from ..term import DataTerm, RowTerm, ScalarTerm, VectorTerm, mean_loss
from ..terms import Bounds, Terms, each_term
from .anchors import find_anchors
from .assumed import assume_convex, holds, seems_finite_at_zero
from .convexity import NotFiniteAtZero, require_dependence
from .diagnosis import Diagnosis, Kind, diagnose, is_confirmed, survey_kinked
from .survey import Survey
from .whole import seems_convex, survey_whole

Visited = tuple[np.ndarray, ...]  # Predictions that a fit has reached, round which to probe too.
_SOFT = 1e-1, 1e-3, 1e-3  # Values of rho, over the typical curvature, that lead to each row's least loss.


def examine_loss(loss: DataTerm, intercept: bool, visited: Visited = ()) -> Diagnosis:
    concrete = not is_traced(loss)
    return (eagerly(_examine) if concrete else _examine)(loss, intercept, visited)._replace(
        intercept=intercept
    )


def with_kinks(diagnosis: Diagnosis) -> Diagnosis | None:
    """With each smooth convex term that ties outputs together taken to have kinks; None if there is none."""
    pieces, loss = diagnosis.survey.pieces, diagnosis.loss
    found = list(zip(diagnosis.terms, (piece.anchor for piece in pieces), strict=True)) or [(diagnosis, None)]
    smooth = [j for j, (own, anchor) in enumerate(found) if own and anchor is None and _is_tied(own) and not own.survey.sharp]
    for j in smooth:
        own = found[j][0]
        found[j] = own._replace(survey=survey_kinked(own.loss, bool(np.any(own.survey.constant)))), None
    return _combined(loss, found)._replace(intercept=diagnosis.intercept) if smooth else None


def _examine(loss: DataTerm, intercept: bool, visited: Visited) -> Diagnosis:
    if not isinstance(loss, Terms):
        own, anchor = _examine_term(loss, intercept, visited)
        if anchor is None and isinstance(loss, RowTerm) and not _has_tied_kinks(own):
            return own
        return _combined(loss, [(own, anchor)])
    found: list[tuple[Any, Any]] = []
    for j, ((term, *places), level) in enumerate(zip(each_term(loss, *visited), loss.levels, strict=True)):
        xp, share = fetch(term.share)
        try:
            unit = term.with_share(to_device(share / xp.sum(share)))
            found.append(
                (None, None) if isinstance(term, Bounds) else _examine_term(unit, level, tuple(places))
            )
        except ValueError as error:
            raise ValueError(f"In terms[{j - 1}], {error}") if j else error from None
    return _combined(loss, found)


def _examine_term(term: Any, intercept: bool, visited: Visited) -> tuple[Diagnosis, Array | None]:
    """The diagnosis of the term about its anchors, and those."""
    if isinstance(term, CoupledTerm):
        survey = survey_whole(term, intercept)
        places = [fetch(survey.constant)[1] + np.zeros(term.shape), *visited]
        dented = any(
            surely(~seems_convex(term, to_device(z), survey.distance)) for z in places if not is_traced(term)
        )
        return Diagnosis(term, Kind.NONCONVEX if dented else Kind.CONVEX, survey), None
    if is_traced(term):
        anchor = None if seems_finite_at_zero(term) else find_anchors(term)
        return assume_convex(term.about(anchor), intercept), anchor
    try:
        own, anchor = eagerly(diagnose)(term, intercept, visited), None
    except NotFiniteAtZero:
        anchor = eagerly(find_anchors)(term)
        own = diagnose(term.about(anchor), False, tuple(z - np.asarray(anchor) for z in visited))
    if own.survey.trivial:
        require_dependence(own.loss)
    return own, anchor


def _is_tied(own: Diagnosis) -> bool:
    return isinstance(own.loss, VectorTerm) and not own.parts and own.kind == Kind.CONVEX


def _has_tied_kinks(own: Diagnosis) -> bool:
    return _is_tied(own) and surely(own.survey.sharp)


def _piece(term: Any, own: Diagnosis | None, anchor: Array | None) -> Piece:
    if own is None:  # Its scales come from K.
        return Box(*[to_device(np.ones(term.shape))] * 2, to_device(True, bool))
    xp, (distance, slope, sharp) = fetch((own.survey.distance, own.survey.slope, own.survey.sharp))
    each = lambda scale: to_device(xp.broadcast_to(scale, term.shape))
    fields = each(distance), each(slope), to_device(sharp | (anchor is not None), bool), anchor
    if isinstance(term, CoupledTerm):
        return Whole(*fields)
    if isinstance(term, ScalarTerm):
        return Separable(*fields)
    if own.parts:
        first, last = (part.loss.context[1] for part in (own.parts[0], own.parts[-1]))  # type: ignore[attr-defined]
        xp, (first, last) = fetch((first, last))
        return Separable(*fields, to_device(xp.where(np.arange(term.outputs)[None] == 0, last, first)))
    return (
        Barrier(*fields)
        if anchor is not None
        else Kinked(*fields)
        if _has_tied_kinks(own)
        else Smooth(*fields)
    )


def _floor(own: Diagnosis, piece: Piece) -> Array:
    """The mean of inf ℓ_i. A tied kink leads to it by the proximal point method, if that comes to rest."""
    if not isinstance(piece, Kinked):
        return own.survey.floor
    xp, (constant, distance, slope) = fetch((own.survey.constant, piece.distance, piece.slope))
    z, zeros = to_device(xp.broadcast_to(constant, slope.shape)), to_device(np.zeros(slope.shape))
    for softness in _SOFT:
        rho = to_device(softness * slope / distance)
        z = (found := search(own.loss, (piece,), z, zeros, zeros, rho, still(np.asarray(zeros)))[1]).point
    xp, (value, left, slack, share) = fetch(
        (mean_loss(own.loss, z), found.slope, found.slack, own.loss.share)
    )
    level = xp.all(xp.abs(left) <= 64 * np.finfo(left.dtype).eps * slope)
    return xp.where(level, value - xp.sum(share[:, None] * slack), -np.inf)


@dataclasses.dataclass
class _Surrogates:
    """Stands for the `Valleys` of several terms."""

    whole: DataTerm
    valleys: list[Any]

    def loss(self, share: Array, weights: object = 1.0) -> DataTerm:
        pairs = zip(self.whole.terms, self.valleys, strict=True)
        return self.whole.with_terms(term if own is None else own.loss(term.share) for term, own in pairs)


def _combined(loss: DataTerm, found: list[tuple[Any, Any]]) -> Diagnosis:
    pieces = tuple(_piece(term, *pair) for term, pair in zip(loss.terms, found, strict=True))
    fitted = [
        (term, own, piece) for term, (own, _), piece in zip(loss.terms, found, pieces, strict=True) if own
    ]
    # A barrier's edge is not one that its fit will press on.
    kinds = [
        Kind.CONVEX if own.kind == Kind.NONSMOOTH and isinstance(piece, Barrier) else own.kind
        for _, own, piece in fitted
    ]
    if Kind.DISCONTINUOUS in kinds:
        raise ValueError(
            "loss has no useful slope. Such a loss can be fitted only by itself, on one number for each row. "
            "Use a surrogate, such as the hinge for the 0-1 loss."
        )
    xp, table = fetch([(term.share, own.survey[1:5], _floor(own, piece)) for term, own, piece in fitted])
    rows = [
        xp.sum(share) * xp.stack([start, floor, xp.sum(d * s), xp.sum(s)])
        for share, (start, _, d, s), floor in table
    ]
    start, floor, energy, slope = xp.sum(xp.stack(rows), 0)
    scales = (energy / slope, slope) if isinstance(loss, Terms) else fitted[0][1].survey[3:5]
    xp, (sharp, quadratic) = fetch(
        ([p.sharp for p in pieces], [own.survey.quadratic for _, own, _ in fitted])
    )
    quadratic = xp.all(xp.stack(quadratic))
    flags = (to_device(flag, bool) for flag in (xp.any(xp.stack(sharp)), False, quadratic))
    survey = Survey._make(
        [*map(to_device, (np.zeros(loss.shape[1:]), start, floor, *scales)), *flags, pieces]
    )
    valleys = [own and own.valleys and _moved(own.valleys, anchor) for own, anchor in found]
    guided = any(valleys) and all(own.valleys or own.kind == Kind.CONVEX for _, own, _ in fitted)
    surrogates = _Surrogates(loss, valleys) if guided else None
    return Diagnosis(loss, max(kinds), survey, surrogates, terms=tuple(own for own, _ in found))


def _moved(valleys: Any, anchor: Array | None) -> Any:
    shift = 0 if anchor is None else np.asarray(anchor)
    return valleys._replace(low=valleys.low + shift, high=valleys.high + shift)


def _each(diagnosis: Diagnosis, z: Array) -> list[tuple[Diagnosis, Array]]:
    """Each term's own diagnosis, with its predictions from its anchors."""
    if not diagnosis.terms:
        return [(diagnosis, z)]
    each = zip(diagnosis.terms, diagnosis.survey.pieces, each_term(diagnosis.loss, z), strict=True)
    return [
        (own, v if piece.anchor is None else v - fetch(piece.anchor)[1]) for own, piece, (_, v) in each if own
    ]


def _passes(own: Diagnosis, z: Array, check: Any) -> Any:
    if isinstance(own.loss, CoupledTerm):
        return own.kind != Kind.CONVEX or seems_convex(own.loss, to_device(z), own.survey.distance)
    return check(own, z)


def confirm(diagnosis: Diagnosis, z: Any) -> bool:
    """Whether what was assumed of the loss also holds round the concrete predictions z."""
    return all(_passes(*pair, is_confirmed) for pair in _each(diagnosis, z))


def confirm_traced(diagnosis: Diagnosis, z: Array) -> Array:
    """The same for traced ones, and in the usual places too."""
    return jnp.all(jnp.stack([_passes(*pair, holds) for pair in _each(diagnosis, z)]))
