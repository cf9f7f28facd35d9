"""Whether a loss is a quadratic, so that closed forms hold for it."""

import jax
import numpy as np

from ...core import by_row, to_device
from ..pieces import times
from ..term import DataTerm, RowTerm, row_derivatives
from .survey import Survey

_MOVES = 0.013, -1.7, 2.9, -1e3, 1e3  # In units of the survey's distance.
_AGREEMENT = 256  # In roundings.


def is_quadratic(loss: DataTerm, survey: Survey) -> bool:
    """Whether each row's curvature is the same near and far, and accounts for all the change in its slope."""
    return all(_has_one_curvature(term, float(np.max(np.asarray(survey.distance)))) for term in loss.terms)


@np.errstate(invalid="ignore", over="ignore")
def _has_one_curvature(term: DataTerm, distance: float) -> bool:
    if not isinstance(term, RowTerm):
        return False
    rng, close = np.random.default_rng(0), _AGREEMENT * np.finfo(term.share.dtype).eps
    places = [to_device(move * distance * rng.uniform(0.5, 1, term.shape)) for move in _MOVES]
    (_, first, H), *others = jax.device_get([row_derivatives(term, f) for f in places])
    largest = by_row(np.abs(H).reshape(len(H), -1).max(1), H)
    for (_, slope, curvature), f in zip(others, jax.device_get(places[1:]), strict=True):
        rest = slope - first - times(H, f - np.asarray(places[0]))
        size = np.abs(first) + times(np.abs(H), np.abs(f))
        if not (np.all(np.abs(curvature - H) <= close * largest) and np.all(np.abs(rest) <= close * size)):
            return False
    return bool(H.any())
