"""The closed form of a quadratic loss: every fold at every λ, from one eigendecomposition.

Write the loss as Σ w_i (t_i − z_i)², and S = √w. Let G be the inverse of S K S + λ on the complement of S B.
The fit to all the rows has α = S G S t. To leave out the rows T, subtract S G[:, T] G[T, T]⁻¹ (G S t)[T].
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg

from ...core import to_device
from ...objectives.term import row_derivatives
from ...problem import CAUTION, RidgeProblem
from ...problem.iterate import evaluate

_ENTRIES = 2**22  # In the coefficients of the folds that are solved at once.


class Solved(NamedTuple):
    """The first axis counts folds."""

    folds: np.ndarray
    alpha: np.ndarray
    beta: np.ndarray
    z: np.ndarray
    certified: np.ndarray


class Spectrum(NamedTuple):
    """All is on the host and in float64. Arrays by row have a column for each output."""

    problem: RidgeProblem
    w: np.ndarray
    t: np.ndarray
    values: np.ndarray
    vectors: np.ndarray  # Their entries are 0 in the rows that have no share.

    @classmethod
    def of(cls, problem: RidgeProblem) -> "Spectrum | None":
        """For a quadratic loss and a stored K. None unless all outputs have one positive curvature."""
        (n, *outputs), share = problem.loss.shape, np.asarray(problem.share, float)
        start = np.broadcast_to(np.asarray(problem.survey.constant), problem.loss.shape)
        _, slope, H = (np.asarray(v, float) for v in row_derivatives(problem.loss, to_device(start)))
        H, live = H.reshape(n, *(outputs or [1]) * 2), share > 0
        h = H[:, 0, 0]
        if not (np.all(h[live] > 0) and np.array_equal(H, h[:, None, None] * np.eye(H.shape[1]))):
            return None
        w, t = share * h / 2, start.reshape(n, -1) - slope.reshape(n, -1) / np.where(live, h, 1)[:, None]

        S = np.sqrt(w[live])
        M = S[:, None] * np.asarray(problem.span.K)[np.ix_(live, live)] * S  # type: ignore[attr-defined]
        U = scipy.linalg.orth(S[:, None] * np.asarray(problem.basis.columns)[live])
        # This projects M, and gives the basis an eigenvalue below all the others.
        side = M @ U - U @ (U.T @ M @ U - (np.trace(M) or 1) * np.eye(U.shape[1])) / 2
        M -= U @ side.T + side @ U.T
        values, found = np.linalg.eigh(M)
        vectors = np.zeros((n, len(M) - U.shape[1]))
        vectors[live] = found[:, U.shape[1] :]
        return cls(problem, w, t, values[U.shape[1] :], vectors)

    def solve(self, lam: float, held: list[np.ndarray], tol: float) -> Iterator[Solved]:
        """The fits without each of these sets of rows. Those that rounding spoils are not `certified`."""
        size = -(-len(held) // -(-len(held) * self.t.size // _ENTRIES))
        for first in range(0, len(held), size):
            folds = np.arange(first, min(first + size, len(held)))
            # Repeats keep the shapes of a last, smaller group the same.
            found = self._solve(lam, [held[k] for k in np.resize(folds, size)], tol)
            yield Solved(folds, *(own[: len(folds)] for own in found))

    @np.errstate(divide="ignore", invalid="ignore")
    def _solve(self, lam: float, held: list[np.ndarray], tol: float) -> tuple[np.ndarray, ...]:
        problem, w, t, values, V = self
        share, B = np.asarray(problem.share, float), np.asarray(problem.basis.columns, float)
        train, St = np.ones((len(held), len(w), 1)), V.T @ (np.sqrt(w)[:, None] * t)
        lams, coordinates = np.empty(len(held)), np.zeros((len(values), len(held), t.shape[1]))
        for k, rows in enumerate(held):
            train[k, rows], lams[k] = 0, lam * (1 - share[rows].sum())
            own, gains = V[rows[w[rows] > 0]], 1 / (np.maximum(values, 0) + lams[k])
            with suppress(np.linalg.LinAlgError):
                pull = np.linalg.solve((own * gains) @ own.T, (own * gains) @ St)
                coordinates[:, k] = gains[:, None] * (St - own.T @ pull)

        by_fold = lambda v: np.asarray(v, float).reshape(len(w), len(held), -1).transpose(1, 0, 2)
        alpha = np.sqrt(w)[:, None] * train * by_fold(V @ coordinates.reshape(len(values), -1))
        columns = to_device(alpha.transpose(1, 0, 2).reshape(len(w), -1))
        product = jax.device_get(evaluate(problem.bare, columns, sparse=False))
        Ka, error, W = by_fold(product.Kv), by_fold(product.error), w[:, None] * train
        beta = np.linalg.pinv(B.T @ (W * B), hermitian=True) @ B.T @ (W * (t - Ka))
        z, total = Ka + B @ beta, lambda v: np.sum(v, (1, 2))

        # The gap of docs/method.md, for the slopes that α implies.
        excess = total(np.where(W > 0, (W * (t - z) - lams[:, None, None] * alpha) ** 2 / W, 0))
        gap = excess + CAUTION * 2 * lams * np.sqrt(total((alpha * error) ** 2))
        certified = gap <= tol * (total(W * (t - z) ** 2) + lams * total(alpha * Ka))
        shaped = lambda v: v.reshape(*v.shape[:2], *problem.loss.shape[1:])
        return shaped(alpha), shaped(beta), shaped(z), certified
