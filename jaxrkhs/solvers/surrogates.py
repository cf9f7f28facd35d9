"""A loss without a useful slope, such as the 0-1 loss, fitted through convex surrogates.

A surrogate keeps pulling on the rows that it cannot win. So each round lowers the weight of those that miss
their valley by most, which makes the surrogate more like a step. The true objective picks the winner.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jax import Array

from ..core import to_device
from ..objectives.penalties import Penalty, ridge_weight, tabulate
from ..problem import Iterate, Status, measure
from .log import Log
from .loop import Outcome
from .path.search import first_lam
from .ridge import RidgeSolver
from .stopping import TOL, Settings

_ROUNDS, _SETTLED = 8, 0.02  # The reweighting ends after so many rounds, or once no weight moves this far.
# A tight bound on the norm leaves a surrogate nothing to fit, though the true loss may not mind it. So later
# rounds keep λ this many times below a search's first.
_FREEDOM = 30
_LUCK = 4  # A row that is right only within this many roundings counts as wrong.
_INSIDE = 0.9999  # Shrinking to this share of a norm stays on the cheaper side of a jump in Q there.


class _Candidate(NamedTuple):
    score: float
    iterate: Iterate
    lam: Array


def fit_by_surrogates(solver: RidgeSolver, Q: Penalty, minimise: Callable[[RidgeSolver], Outcome]) -> Outcome:
    """`minimise` fits a convex loss with the penalty Q."""
    lowest = float(solver.problem.survey.floor) + float(tabulate(Q, 0.0))
    best, steps, log = list[_Candidate](), 0, Log.blank()
    for fit, size in itertools.chain(*(_rounds(solver, Q, minimise, each) for each in solver.leverages())):
        # In case Q objects to their norm, later rounds are also tried at the first one's.
        norm2 = np.asarray(fit.best.norm2)
        shrinks = [1.0, _INSIDE * size / np.sqrt(norm2)] if norm2 > size**2 else [1.0]
        best = [min(best + [_score(solver, Q, fit, each) for each in shrinks], key=lambda each: each.score)]
        steps += int(fit.steps)
        log = log.add(steps, winner := best[0].iterate)
        if float(winner.objective) <= lowest + float(winner.rounding):
            break
    return Outcome(winner, np.int32(Status.HEURISTIC), steps, np.nan, to_device(best[0].lam), log)


def _rounds(
    solver: RidgeSolver, Q: Penalty, minimise: Callable[[RidgeSolver], Outcome], leverage: np.ndarray | float
) -> Iterator[tuple[Outcome, float]]:
    """The fits to ever more step-like surrogates, each with the norm of the first."""
    valleys, (optimiser, tol, max_steps, *_) = solver.diagnosis.valleys, solver.settings
    assert valleys is not None
    settings, weights = Settings(optimiser, TOL if tol is None else tol, max_steps), np.ones_like(valleys.low)
    ceiling = np.inf if ridge_weight(Q) else float(first_lam(solver, None)) / _FREEDOM
    fit = minimise(solver.surrogate(leverage * weights, settings))
    yield fit, (size := np.sqrt(np.asarray(fit.best.norm2)))
    for _ in range(_ROUNDS - 1):
        z = solver.problem.predictions(fit.best.Ka, fit.best.beta)
        previous, weights = weights, (1 + valleys.miss(z)) ** -2.0
        if float(fit.lam) <= 1.001 * ceiling and np.abs(weights - previous).max() < _SETTLED:
            return
        convex = solver.surrogate(leverage * weights, settings)
        yield (fit := convex.solve(min(float(fit.lam), ceiling), fit.best.point, convex.goals)), size


def _score(solver: RidgeSolver, Q: Penalty, fit: Outcome, shrink: float) -> _Candidate:
    """The fit, scaled down, under the true loss and penalty."""
    new = measure(solver.at(0), *(to_device(shrink * np.asarray(v)) for v in fit.best.point))
    cost, most = tabulate(Q, np.sqrt(float(new.norm2) + np.array([0, float(new.norm2_error)])))
    score = float(new.loss) + most + _LUCK * float(new.noise)
    return _Candidate(score, new._replace(objective=to_device(float(new.loss) + cost)), fit.lam)
