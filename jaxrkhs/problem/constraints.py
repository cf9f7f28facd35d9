"""The scales of the constraints, which have none of their own."""

import dataclasses

from jax import Array

from ..core import by_row, fetch, to_device
from ..objectives.probe.diagnosis import Diagnosis
from ..objectives.terms import Bounds, each_term

# The miss that counts as none, in units of how far the data's predictions typically have to move. For an
# observation on a larger scale, such as a derivative, it is at least this share of its own such distance.
_ALLOWED, _OWN_SCALE = 1e-4, 0.3
_PRICE = 1e-2  # Of all that the fit can gain. Far less would let a miss converge; far more, lose to f = 0.


def calibrated(diagnosis: Diagnosis, diagonal: Array) -> Diagnosis:
    """With a scale for each constrained number: that of the data's own, times the ratio of their √K_ii."""
    loss, survey = diagnosis.loss, diagnosis.survey
    if not any(isinstance(term, Bounds) for term in loss.terms):
        return diagnosis
    xp, (diagonal, pieces, terms) = fetch((diagonal, survey.assembled, loss.terms))
    each = list(zip(pieces, terms, (own for _, own in each_term(loss, diagonal)), strict=True))
    total = lambda fn: sum(
        xp.sum(by_row(term.share, K) * fn(piece, K))
        for piece, term, K in each
        if not isinstance(term, Bounds)
    )
    square, weight = total(lambda piece, _: piece.distance**2), total(lambda _, K: xp.ones_like(K))
    size, energy = total(lambda _, K: xp.abs(K)), total(lambda piece, _: piece.distance * piece.slope)
    new_terms, new_pieces = list(loss.terms), list(survey.assembled)
    for j, (_, term, K) in enumerate(each):
        if isinstance(term, Bounds):
            seen = (K > 0) & (size > 0)
            unit = xp.sqrt(square * xp.where(seen, K / xp.where(seen, size, 1), 1 / weight))
            allowed = _ALLOWED * xp.clip(xp.sqrt(square / weight), _OWN_SCALE * unit, unit)
            costs = {
                "allowed": to_device(allowed),
                "price": to_device(_PRICE * xp.count_nonzero(term.share) * energy),
            }
            new_terms[j] = dataclasses.replace(new_terms[j], **costs)
            new_pieces[j] = dataclasses.replace(
                new_pieces[j], distance=to_device(unit), slope=to_device(energy / unit)
            )
    return diagnosis._replace(
        loss=loss.with_terms(new_terms), survey=survey._replace(assembled=tuple(new_pieces))
    )
