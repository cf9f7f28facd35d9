"""A loss without a useful slope, such as the 0-1 loss, fitted through convex surrogates.

A surrogate keeps pulling on the rows that it cannot win. So each round lowers the weight of those that miss
their valley by most, which makes the surrogate more like a step. The true objective picks the winner.
"""

from collections.abc import Callable

import numpy as np

from ..core.arrays import to_device
from ..objectives.diagnosis import diagnose
from ..objectives.penalties import Penalty, ridge_weight, tabulate
from .iterate import Iterate, measure
from .loop import Log, Outcome
from .ridge import RidgeSolver, Settings
from .search import first_lam
from .solution import Status

_ROUNDS = 8


def fit_by_surrogates(solver: RidgeSolver, Q: Penalty, minimise: Callable[[RidgeSolver], Outcome]) -> Outcome:
    """`minimise` fits a convex loss with the penalty Q."""
    loss, _, survey, valleys, _ = solver.diagnosis
    assert valleys is not None
    intercept, optimiser, tol, max_steps, *_ = solver.settings
    settings = Settings(intercept, optimiser, 1e-3 if tol is None else tol, max_steps)
    problem, lowest = solver.problem(0), float(survey.floor) + float(tabulate(Q, 0.0))
    best: tuple[float, Iterate, float] | None = None
    steps, log = 0, Log.blank()
    # A tight bound on the norm leaves a surrogate nothing to fit, though the true loss may not mind it.
    ceiling = np.inf if ridge_weight(Q) else float(first_lam(solver, None)) / 30

    for leverage in solver.leverage_weights():
        fit: Outcome | None = None
        weights, size = np.ones_like(valleys.low), None
        for _ in range(_ROUNDS):
            if best is not None and float(best[1].objective) <= lowest + float(best[1].rounding):
                break
            surrogate = diagnose(valleys.loss(loss.share, leverage * weights), intercept)
            convex = RidgeSolver(surrogate, solver.matrices, settings)
            fit = (
                minimise(convex)
                if fit is None
                else convex.solve(min(float(fit.lam), ceiling), fit.best[:2], convex.goals)
            )
            alpha, b, Ka, norm2 = (
                np.asarray(v) for v in (fit.best.alpha, fit.best.intercept, fit.best.Ka, fit.best.norm2)
            )
            # In case Q objects to their norm, later rounds are also tried at the first one's.
            size = np.sqrt(norm2) if size is None else size
            for shrink in {1.0, min(1.0, 0.9999 * size / np.sqrt(norm2)) if norm2 > size**2 else 1.0}:
                new = measure(problem, to_device(shrink * alpha), to_device(shrink * b))
                cost, most = tabulate(Q, np.sqrt(float(new.norm2) + np.array([0, float(new.norm2_error)])))
                # A row that is right only by the luck of rounding counts as wrong.
                score = float(new.loss) + most + 4 * float(new.noise)
                if best is None or score < best[0]:
                    best = score, new._replace(objective=to_device(float(new.loss) + cost)), float(fit.lam)
            assert best is not None
            steps += int(fit.steps)
            log, previous, weights = log.add(steps, best[1]), weights, (1 + valleys.miss(Ka + b)) ** -2.0
            if float(fit.lam) <= 1.001 * ceiling and np.abs(weights - previous).max() < 0.02:
                break
    assert best is not None
    return Outcome(best[1], np.int32(Status.HEURISTIC), steps, np.nan, to_device(best[2]), log)
