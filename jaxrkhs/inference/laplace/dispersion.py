"""What the fit's residuals say of the dispersion."""

import math

import jax
import numpy as np

from ...core import to_device
from ...core.errors import warn
from ...objectives.probe.diagnosis import Diagnosis
from ...objectives.probe.quadratic import is_quadratic
from ...objectives.term import DataTerm, RowTerm, row_derivatives
from ...objectives.terms import each_term
from .conditioning import Group
from .curvature import Blocks

_TOLERATED = 9  # A factor in the variance.


def default_dispersion(
    diagnosis: Diagnosis,
    z: np.ndarray,
    cost: float,
    D: Blocks,
    groups: tuple[Group, ...],
    weights: np.ndarray,
) -> float:
    """An estimate for a quadratic loss, and 1 for any other. `cost` is the penalty's."""
    loss, survey = diagnosis.loss, diagnosis.survey
    _warn_if_unfit(loss, z, quadratic := is_quadratic(loss, survey) and np.isfinite(float(survey.floor)))
    if not quadratic:
        return 1.0
    freedom = _freedom(D, groups, weights, math.prod(loss.terms[0].shape[1:]))
    return 2 * weights.sum() * (_above_floor(loss, z) + cost) / freedom


def _freedom(D: Blocks, groups: tuple[Group, ...], weights: np.ndarray, each: int) -> float:
    """The observations less the unpenalised functions. A weight counts repeats of `each` of them."""
    counts = np.concatenate([np.diagonal(stack, 0, 1, 2).ravel() > 0 for stack in D.stacks]).astype(float)
    repeats = np.repeat(weights, each)
    counts[: len(repeats)] *= repeats
    freedom = counts.sum() - sum(len(group.copies) * group.transform.shape[2] for group in groups)
    if weights.sum() < np.count_nonzero(weights) / 2:
        raise ValueError(
            "weights count repeats of each row here, but their mean is below ½. Rescale them to a mean of 1, "
            "or pass dispersion."
        )
    if freedom <= 0:
        raise ValueError(
            "X has too few rows to estimate the noise, beyond the intercept and the basis. Pass dispersion."
        )
    return float(freedom)


def _above_floor(loss: DataTerm, z: np.ndarray) -> float:
    """How far a quadratic loss is above its floor. Slopes keep the digits that a constant would take."""
    total = 0.0
    for term, own in each_term(loss, z):
        share, g, H = _derivatives(term, own)
        total += np.einsum("i,ia,iab,ib", share, g, np.linalg.pinv(H, 1e-6, hermitian=True), g) / 2
    return float(total)


def _warn_if_unfit(loss: DataTerm, z: np.ndarray, quadratic: bool) -> None:
    """Checks the default dispersion by Bartlett's identity for each output, E ℓ′² = dispersion · E ℓ″."""
    (term, own), *_ = each_term(loss, z)
    if not isinstance(term, RowTerm):
        return
    share, g, H = _derivatives(term, own)
    bend = share @ np.abs(np.diagonal(H, 0, 1, 2))
    each = (share @ g**2)[bend > 0] / bend[bend > 0]
    if quadratic and each.max(initial=0) > _TOLERATED * each.min(initial=np.inf):
        warn(
            "The outputs share one dispersion, but the noise in y is over 3 times as large for some as for "
            "others. Their bands will be too narrow or too wide. Scale y's columns alike, or fit each.",
            UserWarning,
        )
    # Less than 1 is no sign of trouble, since a close fit takes the residuals down with it.
    elif not quadratic and each.max(initial=0) > _TOLERATED:
        warn(
            f"dispersion is 1 by default, which suits a negative log-likelihood, but the residuals suggest "
            f"{each.max():.3g}. The posterior will be too narrow. Pass that dispersion, or use rk.conformal.",
            UserWarning,
        )


def _derivatives(term: DataTerm, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The shares, slopes and curvatures of the rows that have a share, with axes for the outputs."""
    share, q = np.asarray(term.share, float), z[0].size
    _, g, H = (
        np.asarray(own, float)[share > 0] for own in jax.device_get(row_derivatives(term, to_device(z)))
    )
    return share[share > 0], g.reshape(-1, q), H.reshape(-1, q, q)
