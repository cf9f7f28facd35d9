"""A start for the next fit on a path, from the fits before it."""

from typing import Any

import jax
import numpy as np

from ..core.arrays import is_traced, to_device
from ..objectives.rowloss import mean_loss, row_derivatives
from .loop import Outcome
from .ridge import Point, RidgeSolver

_MEMORY = 10


def predict(solver: RidgeSolver, earlier: list[Outcome], lam: float | None) -> tuple[Point, Any]:
    """The last fit and its λ; or, if it is better, a Newton step from there within the span of the last few.

    Their products with K are known, so this needs no new one. A smooth path lies close to that span.
    """
    last, loss = earlier[-1].best, solver.diagnosis.loss
    plain = (last.alpha, last.intercept), earlier[-1].lam
    if lam is None or is_traced(earlier, lam):
        return plain
    fits = jax.device_get([outcome.best for outcome in earlier[-_MEMORY:]])
    n, share = len(last.alpha), np.asarray(loss.share, float)
    A, KA = (
        np.array([getattr(fit, name) for fit in fits], float).reshape(len(fits), n, -1)
        for name in ("alpha", "Ka")
    )
    c, b = A.shape[2], np.ravel(fits[-1].intercept)
    constants = np.broadcast_to(np.eye(c)[:, None], (c, n, c))[: c * solver.settings.intercept]
    Z, shaped = np.concatenate([KA, constants]), lambda v: to_device(v.reshape(last.alpha.shape))
    _, slope, curvature = (np.asarray(v, float) for v in row_derivatives(loss, shaped(KA[-1] + b)))

    flat = lambda V: V.reshape(len(V), -1)
    inner = np.pad(flat(A) @ flat(KA).T, (0, len(constants)))
    inner, origin = (inner + inner.T) / 2, np.eye(len(Z))[len(A) - 1]
    bent = np.einsum("i,ijk,mik->mij", share, curvature.reshape(n, c, c), Z, optimize=True)
    hessian = flat(Z) @ flat(bent).T + 2 * lam * inner
    gradient = flat(Z) @ (share[:, None] * slope.reshape(n, c)).ravel() + 2 * lam * inner @ origin
    if not np.isfinite(hessian).all():
        return plain
    # Large weights of opposite signs would magnify the rounding in the products.
    damping = np.diag([lam * float(fit.norm2_error) for fit in fits] + [0] * len(constants))
    weights = origin - np.linalg.lstsq(hessian + damping, gradient)[0]
    J = lambda w: float(mean_loss(loss, shaped(np.tensordot(w, Z, 1) + b))) + lam * w @ inner @ w
    if not J(weights) < J(origin):
        return plain
    b = b + np.pad(weights[len(A) :], (0, c - len(constants)))
    return (shaped(np.tensordot(weights[: len(A)], A, 1)), to_device(b.reshape(last.intercept.shape))), lam
