"""Whether the loss falls for ever along the basis, as a logistic loss does if that separates the classes.

No penalty holds β, so there is then no minimiser, though the gap can be as small as one likes. Newton's
method on β runs off along such a direction, and leaves the loss with next to no curvature there.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.linalg

from ..core import by_row, if_concrete, jit_pass, to_device
from ..objectives.coupled import CoupledTerm
from ..objectives.pieces import times
from ..objectives.probe.diagnosis import Diagnosis, Kind
from ..objectives.term import DataTerm, row_derivatives
from ..objectives.terms import each_term, join
from ..problem import Basis

# Lengths are in units of the survey's distance, and slopes and curvatures in units of its own.
_FAR = 5  # An intercept that has run off is at least this large.
_STEPS, _SETTLED = 30, 0.05  # Of Newton's method: their number, and a length that ends them.
_FLAT = 1e-7  # A curvature that counts as none.
_FAINT, _ONWARD = 1e-9, 0.5  # A slope; and how much further a loss with that slope must still be falling.
_HALVINGS = 50

_bend = jit_pass(CoupledTerm.bend)


@if_concrete
@np.errstate(over="ignore", invalid="ignore")
def recedes(diagnosis: Diagnosis, basis: Basis, z: Any, beta: Any) -> bool:
    """For the optimum's predictions z, to which the basis adds Bβ."""
    loss, (survey, B, z, beta) = diagnosis.loss, jax.device_get((diagnosis.survey, basis.columns, z, beta))
    distance, slope = float(np.max(survey.distance)), float(np.max(survey.slope))
    ordinary = len(beta) == 1 and np.abs(beta).max() < _FAR * distance
    kinked = all(own.own.survey.sharp for own in diagnosis.terms if own) if diagnosis.terms else survey.sharp
    if diagnosis.kind != Kind.CONVEX or kinked or survey.quadratic or ordinary or z.dtype != np.float64:
        return False
    share = by_row(np.asarray(loss.share), z) * np.ones(z.shape)
    moves = np.kron(B[:, (used := B.any(0))].T, np.eye(z[0].size)).reshape(-1, *z.shape)
    beta, flat = beta[used].ravel(), moves.reshape(len(moves), -1)
    metric = (flat * share.ravel()) @ flat.T * (slope / distance)
    metric += 1e-12 * np.trace(metric) * np.eye(len(metric))

    def slopes(f: np.ndarray) -> np.ndarray:
        value, own, _ = jax.device_get(row_derivatives(loss, to_device(f)))
        return share * own if np.isfinite(value).all() else np.full(f.shape, np.nan)

    for _ in range(_STEPS):
        hessian = flat @ (share[None] * _bent(loss, z, moves)).reshape(flat.shape).T
        if not np.isfinite(hessian).all():
            return False
        values, vectors = scipy.linalg.eigh(hessian, metric)
        curved = vectors[:, values > _FLAT]
        step = -curved @ (curved.T @ (flat @ slopes(z).ravel()) / values[values > _FLAT])
        if not np.abs(change := np.tensordot(step, moves, 1)).max() > _SETTLED * distance:
            break
        length = min(1, 2 * distance / np.abs(change).max())
        z, beta = z + length * change, beta + length * step
    level = vectors[:, values <= _FLAT]
    away = np.tensordot(level @ (level.T @ metric @ beta), moves, 1)
    rate = lambda t: float(np.sum(slopes(z + t * away) * away) / (np.abs(away).max() * slope))
    return bool(np.abs(away).max() > distance) and _only_tends_to_0(rate, distance / np.abs(away).max())


def _only_tends_to_0(rate: Callable[[float], float], unit: float) -> bool:
    """Whether a rising function of t, from −1 on, nears 0 without getting there as a hinge's slope does."""
    low, high = -1.0, 4.0
    if not (rate(low) < -_FAINT and abs(rate(high)) <= _FAINT):
        return False
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if rate(middle) < -_FAINT else (low, middle)
    return rate(high + _ONWARD * unit) < -1e-3 * _FAINT


def _bent(loss: DataTerm, z: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """The change in the slopes along each of the moves."""

    def of_term(term: DataTerm, own: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        if isinstance(term, CoupledTerm):
            return lambda v: np.asarray(_bend(term, to_device(own), to_device(v)))
        curvature = np.asarray(row_derivatives(term, to_device(own)).curvature)
        return lambda v: times(curvature, v)

    maps = [of_term(*pair) for pair in each_term(loss, z)]
    each = lambda v: [bend(own) for bend, (_, own) in zip(maps, each_term(loss, v), strict=True)]
    return np.stack([join(each(v), z.shape, np) for v in moves])
