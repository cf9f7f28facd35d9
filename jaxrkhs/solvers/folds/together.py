"""Which folds can be solved together, and their way down a path of λ."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from ...core import Tensor, to_device
from ...core.memory import available_bytes
from ...objectives.probe.diagnosis import Diagnosis, Kind
from ...objectives.probe.examine import confirm
from ...objectives.probe.reading import is_quadratic
from ...objectives.probe.survey import survey
from ...objectives.term import ScalarTerm
from ...operators.factors import SMALL, Factors
from ...operators.span import Stored, Streamed
from ...problem import Basis, RidgeProblem
from ..stopping import TOL, Settings, judge
from .admm import MOST_FOLDS, RANK, Guess, Shares, solve_together
from .spectral import Spectrum

_ROWS_PER_FIT = 20  # An eigendecomposition of this many rows for each fit takes about as long as iterating.
_SPECTRUM_COPIES = 6  # Of K in float64, that the decomposition holds at once.
_TREND = 0.7  # Of the last change in the predictions along the path, what the next is guessed to repeat.
# Where f gains little over a constant, as with a rare class, its shape hangs on digits that Newton's last
# step brings unasked. ADMM has to aim at them.
_WITHIN_GAIN = 2.0
_LEAST_FALL = 0.1  # In log λ. Over less, that change is mostly the fits' own error.


class Found(NamedTuple):
    penalty: int
    fold: int
    point: tuple[Tensor, Tensor]
    z: np.ndarray | None  # The predictions, if the point is certified. Otherwise it is only a start.


def solve_folds(
    diagnosis: Diagnosis,
    basis: Basis,
    factors: tuple[Factors, ...],
    held: list[np.ndarray],
    lams: list[float | None],
    settings: Settings,
) -> Iterator[Found]:
    """The ridge fits that leave out each set of rows, as far as they gain from each other. There may be none.

    `lams` has None for any other penalty.
    """
    (first, *others), loss = factors, diagnosis.loss
    order = sorted(((i, lam) for i, lam in enumerate(lams) if lam), key=lambda pair: -pair[1])
    usual = settings.optimiser is None and settings.max_steps is None and not others and order
    plain = diagnosis.kind == Kind.CONVEX and not diagnosis.survey.assembled
    if not (usual and plain and isinstance(first.span, Stored | Streamed)):
        return
    problem, n = (
        RidgeProblem(loss, (first.span,), basis, loss.share, to_device(1), diagnosis.survey),
        len(first.real),
    )
    fits = min(available_bytes(), settings.memory or np.inf) >= _SPECTRUM_COPIES * 8 * n * n
    pays = n <= max(SMALL, _ROWS_PER_FIT * len(held) * len(order)) and isinstance(first.span, Stored)
    if fits and pays and is_quadratic(loss) and (spectrum := Spectrum.of(problem)):
        for i, lam in order:
            for group in spectrum.solve(lam, held, TOL if settings.tol is None else settings.tol):
                each = zip(*group, strict=True)
                yield from (Found(i, int(k), (alpha, beta), z) for k, alpha, beta, z, ok in each if ok)
    elif isinstance(loss, ScalarTerm) and not first.is_small(1):
        groups = np.array_split(np.arange(len(held)), -(-len(held) // MOST_FOLDS))
        for folds in groups:
            # A repeat keeps the shapes of a smaller group the same.
            shares = _shares(diagnosis, [held[k] for k in np.resize(folds, len(groups[0]))])
            yield from _path(diagnosis, problem, first, shares, folds.tolist(), order, settings)


def _shares(diagnosis: Diagnosis, held: list[np.ndarray]) -> Shares:
    def without(rows: np.ndarray) -> Shares:
        share = np.array(diagnosis.loss.share, float)
        share[rows] = 0
        own = diagnosis.loss.with_share(to_device(share / share.sum()))
        assert isinstance(own, ScalarTerm)
        return Shares(own.share, survey(own, diagnosis.intercept))

    return jax.tree.map(lambda *leaves: to_device(np.stack(leaves), leaves[0].dtype), *map(without, held))


def _path(
    diagnosis: Diagnosis,
    problem: RidgeProblem,
    factors: Factors,
    shares: Shares,
    folds: list[int],
    order: list[tuple[int, float]],
    settings: Settings,
) -> Iterator[Found]:
    B, (count, n) = np.asarray(problem.basis.columns), shares.share.shape
    beta = np.outer(shares.survey.constant, np.arange(B.shape[1]) == 0)
    zeros = np.zeros((count, n))
    last, before, rate = Guess(zeros, beta, zeros, beta @ B.T), order[0][1], zeros
    goals = settings.goals(max(n, SMALL + 1), True)  # The last digits would cost ADMM too many steps.
    goals = goals._replace(within_gain=min(goals.within_gain, _WITHIN_GAIN))
    for i, lam in order:
        # The slopes change little along a path, and so α grows as λ falls.
        growth, fall = before / lam, np.log(before / lam)
        start = Guess(growth * last.alpha, last.beta, growth * last.Ka, last.z + _TREND * min(fall, 1) * rate)
        own, factor = problem._replace(lam=to_device(lam)), factors.low_rank(RANK)
        best = solve_together(own, shares, factor, jax.tree.map(to_device, start), goals)
        z = best.Ka + best.beta @ B.T
        # Each row's loss is probed round its prediction in one of the folds.
        if not np.isfinite(best.objective).all() or not confirm(
            diagnosis, z[np.arange(n) % count, np.arange(n)]
        ):
            return
        rate = (z - last.z) / fall if fall > _LEAST_FALL else zeros
        last, before = Guess(best.alpha, best.beta, best.Ka, z), lam
        verdict = judge(goals._replace(smooth=goals.tol), jax.device_get(shares.survey), best)
        certified = verdict.finished & ~best.undefined.any(1)
        # From a start that is within tol but short of the aim, the default method might take no step.
        for j in np.flatnonzero(verdict.finished | ~verdict.converged):
            yield Found(i, folds[j], (best.alpha[j], best.beta[j]), z[j] if certified[j] else None)
