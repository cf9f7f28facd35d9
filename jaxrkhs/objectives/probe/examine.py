"""The diagnosis of any data term: probed if it is concrete, and otherwise assumed.

One term that is finite at 0, and is smooth or a sum of losses of one number, is diagnosed as it stands. Any
other loss gets a piece for each of its terms.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import eagerly, fetch, is_traced, to_device
from ..coupled import CoupledTerm
from ..term import DataTerm, RowTerm
from ..terms import Bounds, Terms, each_term
from .anchors import find_anchors
from .assembly import Examined, assemble
from .assumed import assume_convex, holds, seems_finite_at_zero, unless_proved
from .convexity import NotFiniteAtZero, require_dependence
from .diagnosis import Diagnosis, Kind, diagnose, is_confirmed, survey_kinked
from .labels import require_signed_labels
from .reading import read_loss
from .whole import seems_convex, survey_whole

Visited = tuple[Any, ...]  # Predictions that a fit has reached, round which to probe too.


def examine_loss(loss: DataTerm, intercept: bool, visited: Visited = (), needed: bool = True) -> Diagnosis:
    """Unless it is `needed`, the loss may ignore f."""
    examine = _examine if is_traced(loss) else eagerly(_examine)
    return examine(loss, intercept, visited, needed)._replace(intercept=intercept)


def _examine(loss: DataTerm, intercept: bool, visited: Visited, needed: bool) -> Diagnosis:
    if not isinstance(loss, Terms):
        found = _examine_term(loss, intercept, visited, needed)
        plain = isinstance(loss, RowTerm) and found.anchor is None and not found.has_tied_kinks
        return found.own if plain else assemble(loss, [found])
    each: list[Examined | None] = []
    needed &= not isinstance(loss.terms[-1], Bounds)  # Constraints alone can decide a fit.
    for j, ((term, *places), level) in enumerate(zip(each_term(loss, *visited), loss.levels, strict=True)):
        xp, share = fetch(term.share)
        unit = term.with_share(to_device(share / xp.sum(share)))
        try:
            each.append(
                None if isinstance(term, Bounds) else _examine_term(unit, level, tuple(places), needed)
            )
        except ValueError as error:
            raise ValueError(f"In terms[{j - 1}], {error}") if j else error from None
    return assemble(loss, each)


def _examine_term(term: Any, intercept: bool, visited: Visited, needed: bool) -> Examined:
    if not is_traced(term):
        return _probe(term, intercept, visited, needed)
    if isinstance(term, CoupledTerm):
        return Examined(Diagnosis(term, Kind.CONVEX, survey_whole(term, intercept), reading=read_loss(term)))
    anchor = None if seems_finite_at_zero(term) else find_anchors(term)
    return Examined(assume_convex(term.about(anchor), intercept), anchor)


@eagerly
def _probe(term: Any, intercept: bool, visited: Visited, needed: bool) -> Examined:
    require_signed_labels(term)
    if isinstance(term, CoupledTerm):
        survey, reading = survey_whole(term, intercept), read_loss(term)
        places = [np.broadcast_to(survey.constant, term.shape), *visited]
        convex = reading.proved or all(seems_convex(term, to_device(z), survey.distance) for z in places)
        return Examined(Diagnosis(term, Kind.CONVEX if convex else Kind.NONCONVEX, survey, reading=reading))
    try:
        found = Examined(diagnose(term, intercept, visited))
    except NotFiniteAtZero:
        anchor = find_anchors(term)
        found = Examined(
            diagnose(term.about(anchor), intercept, tuple(z - np.asarray(anchor) for z in visited)), anchor
        )
    if found.own.survey.trivial and needed:
        require_dependence(found.own.loss)
    return found


def examined_terms(diagnosis: Diagnosis) -> list[Any]:
    return list(diagnosis.terms) or [Examined(diagnosis)]


def with_pieces(diagnosis: Diagnosis) -> Diagnosis:
    return assemble(diagnosis.loss, examined_terms(diagnosis))._replace(intercept=diagnosis.intercept)


def with_kinks(diagnosis: Diagnosis) -> Diagnosis | None:
    """With each smooth convex term that ties outputs together taken to have kinks; None if there is none."""
    found, changed = examined_terms(diagnosis), False
    for j, each in enumerate(found):
        if (
            each
            and each.is_tied
            and each.kind == Kind.CONVEX
            and each.anchor is None
            and not each.has_tied_kinks
        ):
            survey = survey_kinked(each.own.loss, bool(np.any(each.own.survey.constant)))
            found[j], changed = Examined(each.own._replace(survey=survey)), True
    return with_pieces(diagnosis._replace(terms=tuple(found))) if changed else None


def _checks(diagnosis: Diagnosis, z: Array, check: Callable[[Diagnosis, Any], Any]) -> list[Any]:
    def passes(own: Diagnosis, anchor: Array | None, z: Array) -> Any:
        if isinstance(own.loss, CoupledTerm):
            sample = partial(seems_convex, own.loss, to_device(z), own.survey.distance)
            return own.kind != Kind.CONVEX or unless_proved(own, sample)
        return check(own, z if anchor is None else z - fetch(anchor)[1])

    pairs = zip(examined_terms(diagnosis), each_term(diagnosis.loss, z), strict=True)
    return [passes(each.own, each.anchor, own) for each, (_, own) in pairs if each]


def confirm(diagnosis: Diagnosis, z: Any) -> bool:
    """Whether what was assumed of the loss also holds round the concrete predictions z."""
    return all(_checks(diagnosis, z, is_confirmed))


def confirm_traced(diagnosis: Diagnosis, z: Array) -> Array:
    """The same for traced ones, and in the usual places too."""
    return jnp.all(jnp.array(_checks(diagnosis, z, holds)))
