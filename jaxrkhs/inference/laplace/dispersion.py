"""What the fit's residuals say of the dispersion. Outputs share one only if the data tie them together."""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.sparse.csgraph import connected_components

from ...core import to_device
from ...core.errors import warn
from ...objectives.probe.diagnosis import Diagnosis
from ...objectives.probe.reading import is_quadratic
from ...objectives.term import DataTerm, RowTerm, row_derivatives
from ...objectives.terms import each_term
from ...operators.design import Design
from ...operators.observed.design import ObservedDesign
from .conditioning import Group
from .curvature import Blocks

_TOLERATED = 9  # A factor in the variance.


class Ties(NamedTuple):
    """Outputs are tied if one number that the loss sees reads both, or its curvature joins two that do."""

    together: np.ndarray  # For each pair of outputs.
    owner: np.ndarray  # For each number that the loss sees, an output that it reads.

    @classmethod
    def of(cls, design: Design, D: Blocks, c: int) -> "Ties":
        if isinstance(design, ObservedDesign):
            used = lambda block: np.any([np.asarray(own).any((2, 4)) for own in block.values()], 0)
            reads = np.vstack([used(block).reshape(-1, c) for block in design.weights.blocks])
        else:
            reads = np.tile(np.eye(c, dtype=bool), (design.size, 1))
        joined = Blocks(tuple(np.abs(np.asarray(own)) for own in D.stacks)).times(reads.astype(float))
        _, labels = connected_components(reads.T @ joined > 0, directed=False)
        return cls(labels[:, None] == labels[None], reads.argmax(1))

    def sums(self, values: np.ndarray) -> np.ndarray:
        """For each output, over all that it is tied to. Padding and centres take the outputs in turn."""
        c, values = len(self.together), np.ravel(values)
        owner = np.append(self.owner, np.arange(len(values) - len(self.owner)) % c)
        return self.together @ np.bincount(owner, values, c)

    def checked(self, given: np.ndarray) -> np.ndarray:
        """The user's dispersion."""
        if given.shape not in ((), (c := len(self.together),)):
            raise ValueError(
                f"dispersion has shape {given.shape}. Pass a number, or one for each of the {c} outputs."
            )
        if given.ndim and (self.together & (given[:, None] != given[None])).any():
            raise ValueError(
                "dispersion differs between outputs that loss ties together. Pass one number for them."
            )
        return given if c > 1 else given.reshape(())


def default_dispersion(
    diagnosis: Diagnosis,
    z: np.ndarray,
    costs: np.ndarray,
    D: Blocks,
    groups: tuple[Group, ...],
    ties: Ties,
    weight: float,
) -> np.ndarray:
    """For each output, an estimate if its loss is quadratic, and else 1. `costs` sum to the penalty's."""
    quadratic = np.array([is_quadratic(diagnosis.loss) and np.isfinite(float(diagnosis.survey.floor))])
    if not quadratic.all() and any(part.survey.quadratic for part in diagnosis.parts):
        quadratic = np.array(list(map(_is_a_square, diagnosis.parts)))
    _warn_if_unfit(diagnosis.loss, z, quadratic, ties)
    if not quadratic.any():
        return np.ones(())
    # A weight says how precise its row is, so the row counts once whatever that is.
    rows = ties.sums(np.concatenate([np.diagonal(own, 0, 1, 2).ravel() > 0 for own in D.on_host().stacks]))
    freedom = np.round(rows - ties.together @ _unpenalised(groups, len(rows)))
    if (freedom[quadratic & (rows > 0)] <= 0).any():
        raise ValueError(
            "X has too few rows to estimate the noise, beyond the intercept and the basis. Pass dispersion."
        )
    excess = ties.sums(_above_floor(diagnosis.loss, z)) + ties.sums(costs)
    found = 2 * weight * np.maximum(excess, 0) / np.maximum(freedom, 1)
    # An output that no row sees has only the others to go by.
    return np.where(quadratic, np.where(rows > 0, found, found[rows > 0].mean()), 1)


def _unpenalised(groups: tuple[Group, ...], c: int) -> np.ndarray:
    """The number of those functions in each output. One that spans several is divided among them."""
    counts = np.zeros(c)
    for group in groups:
        p, own, P = group.transform.shape
        Q = np.linalg.qr(np.asarray(group.transform, float).reshape(p * own, P))[0]
        counts[np.array(group.copies)] = np.sum(Q.reshape(p, own, P) ** 2, (0, 2))
    return counts


def _above_floor(loss: DataTerm, z: np.ndarray) -> np.ndarray:
    """A quadratic loss less its floor, by number. Slopes keep the digits that a constant would take."""
    parts = []
    for term, own in each_term(loss, z):
        share, g, H = _derivatives(term, own)
        size = np.sqrt(np.abs(np.diagonal(H, 0, 1, 2)))
        size = np.where(size > 0, size, 1)  # So that the numbers' units do not decide the rank.
        g, inverse = g / size, np.linalg.pinv(H / size[:, None] / size[..., None], 1e-6, hermitian=True)
        parts.append(np.einsum("i,ia,iab,ib->ia", share, g, inverse, g).ravel() / 2)
    return np.concatenate(parts)


def _is_a_square(part: Diagnosis) -> bool:
    """One formula may treat its outputs differently, so an output goes by its curvature, near and far."""
    reach, shape = 1e3 * float(part.survey.distance), part.loss.shape
    near, *far = (
        row_derivatives(part.loss, to_device(np.full(shape, f))).curvature for f in (0, -reach, reach)
    )
    level = np.allclose(far, near, 256 * np.finfo(near.dtype).eps, 0)
    return bool(part.survey.quadratic) and level and np.isfinite(float(part.survey.floor))


def _warn_if_unfit(loss: DataTerm, z: np.ndarray, quadratic: np.ndarray, ties: Ties) -> None:
    """Checks the default dispersion by Bartlett's identity for each column, E ℓ′² = dispersion · E ℓ″."""
    (term, own), *_ = each_term(loss, z)
    if not isinstance(term, RowTerm):
        return
    share, g, H = _derivatives(term, own)
    bend = share @ np.abs(np.diagonal(H, 0, 1, 2))
    each, owner = (share @ g**2)[bend > 0] / bend[bend > 0], ties.owner[np.flatnonzero(bend > 0)]
    estimated: Any = np.broadcast_to(quadratic, len(ties.together))[owner]
    shared = ties.together[np.ix_(owner, owner)] & estimated[None]
    if (shared & (each[:, None] > _TOLERATED * each[None])).any():
        warn(
            "loss or observe ties the columns of y to one dispersion, but the noise is over 3 times as large "
            "in some as in others. The bands will be off. In loss, divide each column by its noise.",
            UserWarning,
        )
    # Less than 1 is no sign of trouble, since a close fit takes the residuals down with it.
    elif (most := each[~estimated].max(initial=0)) > _TOLERATED:
        warn(
            f"dispersion is 1 by default, which suits a negative log-likelihood, but the residuals suggest "
            f"{most:.3g}. The posterior will be too narrow. Pass that dispersion, or use rk.conformal.",
            UserWarning,
        )


def _derivatives(term: DataTerm, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows' shares, slopes and curvatures, with axes for the outputs."""
    _, g, H = (np.asarray(own, float) for own in jax.device_get(row_derivatives(term, to_device(z))))
    return np.asarray(term.share, float), g.reshape(len(z), -1), H.reshape(len(z), z[0].size, -1)
