"""A start for the next fit on a path, from the fits before it."""

import math

import jax
import numpy as np

from ...core import if_concrete, to_device
from ...objectives.term import mean_loss, row_derivatives
from ...problem import Point, RidgeProblem
from ..loop import Outcome

_MEMORY = 10  # Earlier fits than these add nothing to the span but rounding.


@if_concrete
def extrapolate(problem: RidgeProblem, earlier: list[Outcome], lam: float) -> Point | None:
    """A Newton step from the last fit, within the span of the last few and the basis; unless it is no better.

    Their products with K are known, so this needs no new one. A smooth path lies close to that span.
    """
    fits, loss = jax.device_get([each.best for each in earlier[-_MEMORY:]]), problem.loss
    shape, last = loss.shape, fits[-1]
    n, c = shape[0], math.prod(shape[1:])
    A, KA = (np.array([getattr(fit, name).ravel() for fit in fits], float) for name in ("alpha", "Ka"))
    # Each row of Z is a change in the predictions: by a fit, or by one entry of β.
    Z = np.concatenate([KA, np.kron(np.asarray(problem.basis.columns).T, np.eye(c))])
    predictions = lambda w: to_device((w @ Z).reshape(shape) + problem.basis(last.beta))
    inner = np.pad(A @ KA.T, (0, last.beta.size))
    inner, now = (inner + inner.T) / 2, np.eye(len(Z))[len(A) - 1]

    share = np.asarray(problem.share, float)
    _, slope, curvature = (np.asarray(v, float) for v in row_derivatives(loss, predictions(now)))
    bent = np.einsum("i,ijk,mik->mij", share, curvature.reshape(n, c, c), Z.reshape(-1, n, c), optimize=True)
    hessian = Z @ bent.reshape(Z.shape).T + 2 * lam * inner
    gradient = Z @ (share[:, None] * slope.reshape(n, c)).ravel() + 2 * lam * inner @ now
    if not np.isfinite(hessian).all():
        return None
    # Large weights of opposite signs would magnify the rounding in the products.
    damping = np.diag([lam * float(fit.norm2_error) for fit in fits] + [0] * last.beta.size)
    w = (now - np.linalg.lstsq(hessian + damping, gradient)[0]) * Z.any(1)
    J = lambda w: float(mean_loss(loss, predictions(w))) + lam * w @ inner @ w
    if not J(w) < J(now):
        return None
    alpha, change = w[: len(A)] @ A, w[len(A) :]
    return to_device(alpha.reshape(shape)), to_device(last.beta + change.reshape(last.beta.shape))
