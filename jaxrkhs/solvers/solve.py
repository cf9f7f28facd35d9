"""Any loss with any penalty: choose the route, and check afterwards what it assumed of the loss."""

from typing import Any

import numpy as np

from ..core.arrays import to_device
from ..objectives.convexity import require_defined, require_dependence
from ..objectives.diagnosis import Diagnosis, Kind, diagnose, is_confirmed
from ..objectives.penalties import Penalty
from ..objectives.rowloss import Rows, row_derivatives
from .continuation import predict
from .heuristic import fit_by_surrogates
from .loop import Outcome, progress_bar
from .matrices import Matrix
from .ridge import Point, RidgeSolver, Settings
from .search import search
from .solution import Status


class Solver:
    """One loss on one set of points, for any number of penalties."""

    def __init__(self, loss: Rows, matrices: tuple[Matrix, ...], settings: Settings) -> None:
        self._visited: tuple[np.ndarray, ...] = ()
        diagnosis = diagnose(loss, settings.intercept)
        if diagnosis.survey.trivial:
            require_dependence(loss)
        self.ridge = RidgeSolver(diagnosis, matrices, settings)

    def solve_all(
        self,
        Qs: list[Penalty],
        weights: list[float | None],
        init: Point | None,
        lam: Any,
        progress: bool | None,
    ) -> list[Outcome]:
        """`weights` holds each penalty's λ, if it is a ridge. `lam` goes with `init`, if it is known."""
        if len(Qs) == 1:
            return [self.solve(Qs[0], weights[0], init, lam, progress)]
        outcomes: dict[int, Outcome] = {}
        with progress_bar(progress, "penalties") as bar:
            for i in sorted(range(len(Qs)), key=lambda i: -(weights[i] or 0)):
                # Any other loss starts afresh, so that its result does not depend on the other penalties.
                if outcomes and self.ridge.convex:
                    init, lam = predict(self.ridge, list(outcomes.values()), weights[i])
                outcomes[i] = self.solve(Qs[i], weights[i], init, lam, False)
                bar.update()
        return [outcomes[i] for i in range(len(Qs))]

    def solve(
        self, Q: Penalty, weight: float | None, init: Point | None, lam: Any, progress: bool | None
    ) -> Outcome:
        ridge = self.ridge

        def minimise(solver: RidgeSolver) -> Outcome:
            if weight is None:
                return search(solver, Q, init, lam, progress)
            return solver.solve(weight, init, solver.goals, progress)

        loss, kind, *_ = ridge.diagnosis
        outcome = fit_by_surrogates(ridge, Q, minimise) if kind == Kind.STEPPED else minimise(ridge)
        z = np.asarray(outcome.best.Ka) + np.asarray(outcome.best.intercept)
        require_defined(loss, outcome.best.undefined, z)
        if not is_confirmed(ridge.diagnosis, z):
            self._visited += (z,)
            diagnosis = diagnose(loss, ridge.settings.intercept, self._visited)
            if (diagnosis.kind, len(diagnosis.parts)) != (kind, len(ridge.diagnosis.parts)):
                self.ridge = RidgeSolver(diagnosis, ridge.matrices, ridge.settings)
                return self.solve(Q, weight, init, lam, progress)
            outcome, kind = outcome._replace(status=np.int32(Status.HEURISTIC)), Kind.NONCONVEX
        if kind == Kind.NONCONVEX and _is_on_plateau(ridge.diagnosis, outcome, z):
            outcome = outcome._replace(status=np.int32(Status.HEURISTIC))
        return outcome if kind == Kind.CONVEX else _without_gap(outcome, kind)


def _is_on_plateau(diagnosis: Diagnosis, outcome: Outcome, z: np.ndarray) -> bool:
    """Whether the fit is stationary only because no row's loss has any slope there."""
    above_floor = float(outcome.best.loss) > float(diagnosis.survey.floor) + float(outcome.required)
    return above_floor and not np.any(np.asarray(row_derivatives(diagnosis.loss, z).slope))


def _without_gap(outcome: Outcome, kind: Kind) -> Outcome:
    status = outcome.status
    if status == Status.CONVERGED:
        status = Status.STATIONARY
    elif kind == Kind.CREASED and status in (Status.STUCK, Status.PRECISION):
        status = Status.HEURISTIC
    table = np.asarray(outcome.log.table) * np.array([1, 1, np.nan])
    best = outcome.best._replace(gap=to_device(np.nan))
    return outcome._replace(best=best, status=np.int32(status), log=outcome.log._replace(table=table))
