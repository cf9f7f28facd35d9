"""Any loss with any penalty: choose the route, and check afterwards what it assumed of the loss."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import fetch, if_concrete, is_traced, to_device
from ..core.progress import progress_bar
from ..objectives.penalties import Penalty, is_valid, ridge_weight
from ..objectives.probe.assumed import holds
from ..objectives.probe.convexity import require_defined
from ..objectives.probe.diagnosis import Diagnosis, Kind, diagnose, is_confirmed
from ..objectives.term import row_derivatives
from ..problem import Start, Status
from .loop import Outcome
from .path.continuation import extrapolate
from .path.search import search
from .ridge import RidgeSolver
from .surrogates import fit_by_surrogates

_HEURISTIC = np.int32(Status.HEURISTIC)


class Solver:
    """One loss on one set of points, for any number of penalties.

    Fits can show that the loss is not of the kind that it seemed. `ridge` is then replaced.
    """

    def __init__(self, ridge: RidgeSolver) -> None:
        self.ridge = ridge
        self._visited: tuple[np.ndarray, ...] = ()  # The predictions at which that has happened.

    def solve_all(self, Qs: Sequence[Penalty], start: Start, progress: bool | None) -> list[Outcome]:
        """Ridges are fitted in order of falling λ, each from a start that the earlier ones predict."""
        if len(Qs) == 1:
            return [self.solve(Qs[0], start, progress)]
        lams, outcomes = list(map(ridge_weight, Qs)), dict[int, Outcome]()
        with progress_bar(progress, "penalties") as bar:
            for i in if_concrete(_descending)(lams) or range(len(Qs)):
                # Any other loss starts afresh, so that its result does not depend on the other penalties.
                if (earlier := list(outcomes.values())) and self.ridge.convex:
                    point = None if lams[i] is None else extrapolate(self.ridge.problem, earlier, lams[i])
                    start = Start(point, lams[i]) if point else Start(earlier[-1].best.point, earlier[-1].lam)
                outcomes[i] = self.solve(Qs[i], start)
                bar.update()
        return [outcomes[i] for i in range(len(Qs))]

    def solve(self, Q: Penalty, start: Start, progress: bool | None = False) -> Outcome:
        ridge, kind, lam = self.ridge, self.ridge.diagnosis.kind, ridge_weight(Q)

        def minimise(solver: RidgeSolver) -> Outcome:
            if lam is None:
                return search(solver, Q, start, progress)
            return solver.solve(lam, start.point, solver.goals, progress)

        outcome = fit_by_surrogates(ridge, Q, minimise) if kind == Kind.DISCONTINUOUS else minimise(ridge)
        z: Any = ridge.problem.predictions(outcome.best.Ka, outcome.best.beta)
        if is_traced(outcome):
            return _nan_unless_valid(_as_promised(outcome, kind), ridge, Q, z)
        require_defined(ridge.problem.loss, outcome.best.undefined, z)
        if ridge.settings.rough or is_confirmed(ridge.diagnosis, z):
            heuristic = kind == Kind.NONCONVEX and _is_on_plateau(ridge.diagnosis, outcome, z)
        elif self._rediagnose(z):
            return self.solve(Q, start, progress)
        else:
            kind, heuristic = Kind.NONCONVEX, True
        return _as_promised(outcome._replace(status=_HEURISTIC) if heuristic else outcome, kind)

    def _rediagnose(self, z: Any) -> bool:
        """Probe the loss round these predictions too. Whether that has changed its kind."""
        self._visited += (z,)
        ridge, basis = self.ridge, self.ridge.problem.basis
        old, new = ridge.diagnosis, diagnose(ridge.problem.loss, bool(basis.intercept), self._visited)
        if changed := (new.kind, len(new.parts)) != (old.kind, len(old.parts)):
            self.ridge = RidgeSolver(new, basis, ridge.factors, ridge.settings)
        return changed


def _descending(lams: list[float | None]) -> list[int]:
    return sorted(range(len(lams)), key=lambda i: -(lams[i] or 0))


def _nan_unless_valid(outcome: Outcome, ridge: RidgeSolver, Q: Penalty, z: Array) -> Outcome:
    """A traced fit cannot raise. Where a concrete one would raise or change its method, it gives NaN."""
    best = outcome.best
    valid = holds(ridge.diagnosis, z) & ~jnp.any(best.undefined) & is_valid(Q)
    for each in ridge.factors:
        valid &= each.valid
    names = ("alpha", "beta", "norm2", "objective", "gap")
    best = best._replace(**{name: jnp.where(valid, getattr(best, name), jnp.nan) for name in names})
    return outcome._replace(best=best, status=jnp.where(valid, outcome.status, Status.INVALID))


def _is_on_plateau(diagnosis: Diagnosis, outcome: Outcome, z: np.ndarray) -> bool:
    """Whether the fit is stationary only because no row's loss has any slope there."""
    above_floor = float(outcome.best.loss) > float(diagnosis.survey.floor) + float(outcome.required)
    return above_floor and not np.any(np.asarray(row_derivatives(diagnosis.loss, z).slope))


def _as_promised(outcome: Outcome, kind: Kind) -> Outcome:
    """Only a convex loss keeps its gap, and with it the claim to have converged."""
    if kind == Kind.CONVEX:
        return outcome
    xp, (status, table) = fetch((outcome.status, outcome.log.table))
    stalled = (kind == Kind.NONSMOOTH) & ((status == Status.STUCK) | (status == Status.PRECISION))
    status = xp.where(status == Status.CONVERGED, Status.STATIONARY, status)
    status = xp.where(stalled, Status.HEURISTIC, status)
    log = outcome.log._replace(table=table * np.array([[1, 1, np.nan]], table.dtype))
    return outcome._replace(best=outcome.best._replace(gap=to_device(np.nan)), status=status, log=log)
