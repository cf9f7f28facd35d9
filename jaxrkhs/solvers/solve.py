"""Any loss with any penalty: choose the route, and check afterwards what it assumed of the loss."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ..core.arrays import is_traced, to_device
from ..core.compiling import jit
from ..core.control import fetch, when
from ..core.progress import progress_bar
from ..linalg.nystrom import weights as centre_weights
from ..linalg.operators import by_kernel
from ..objectives.assumed import assume_convex, holds
from ..objectives.convexity import require_defined, require_dependence
from ..objectives.diagnosis import Diagnosis, Kind, diagnose, is_confirmed
from ..objectives.penalties import Penalty, is_valid
from ..objectives.rowloss import Rows, by_row, row_derivatives
from .continuation import predict
from .derivative import Anchor
from .heuristic import fit_by_surrogates
from .iterate import Iterate
from .loop import Outcome
from .matrices import Matrix
from .problem import Data
from .ridge import Point, RidgeSolver, Settings
from .search import search
from .solution import Status


def examine_loss(loss: Rows, intercept: bool) -> Diagnosis:
    if is_traced(loss):
        return assume_convex(loss, intercept)
    diagnosis = diagnose(loss, intercept)
    if diagnosis.survey.trivial:
        require_dependence(loss)
    return diagnosis


class Solver:
    """One loss on one set of points, for any number of penalties."""

    def __init__(self, diagnosis: Diagnosis, matrices: tuple[Matrix, ...], settings: Settings) -> None:
        self._visited: tuple[np.ndarray, ...] = ()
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
            for i in sorted(range(len(Qs)), key=lambda i: 0 if is_traced(weights) else -(weights[i] or 0)):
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
        if is_traced(outcome):
            return self._checked(outcome if kind == Kind.CONVEX else _without_gap(outcome, kind), Q)
        z = np.asarray(outcome.best.Ka) + np.asarray(outcome.best.intercept)
        require_defined(loss, outcome.best.undefined, z)
        if not ridge.settings.rough and not is_confirmed(ridge.diagnosis, z):
            self._visited += (z,)
            diagnosis = diagnose(loss, ridge.settings.intercept, self._visited)
            if (diagnosis.kind, len(diagnosis.parts)) != (kind, len(ridge.diagnosis.parts)):
                self.ridge = RidgeSolver(diagnosis, ridge.matrices, ridge.settings)
                return self.solve(Q, weight, init, lam, progress)
            outcome, kind = outcome._replace(status=np.int32(Status.HEURISTIC)), Kind.NONCONVEX
        if kind == Kind.NONCONVEX and _is_on_plateau(ridge.diagnosis, outcome, z):
            outcome = outcome._replace(status=np.int32(Status.HEURISTIC))
        return outcome if kind == Kind.CONVEX else _without_gap(outcome, kind)

    def _checked(self, outcome: Outcome, Q: Penalty) -> Outcome:
        """A traced fit cannot raise. Where a concrete one would raise or change its method, it gives NaN."""
        best, ridge = outcome.best, self.ridge
        valid = holds(ridge.diagnosis, best.Ka + best.intercept[None]) & ~jnp.any(best.undefined)
        for flag in (is_valid(Q) if is_traced(Q) else True, *(matrix.valid for matrix in ridge.matrices)):
            valid &= flag
        names = ("alpha", "intercept", "norm2", "objective", "gap")
        best = best._replace(**{name: jnp.where(valid, getattr(best, name), jnp.nan) for name in names})
        return outcome._replace(best=best, status=jnp.where(valid, outcome.status, Status.INVALID))

    def anchor(self, outcome: Outcome, Q: Penalty, weight: Any) -> Anchor:
        ridge = self.ridge
        if ridge.convex and ridge.settings.optimiser is not None:
            # Only the default method finds exactly which rows sit at kinks.
            plain = Settings(ridge.settings.intercept, direct=ridge.settings.direct)
            exact = Solver(ridge.diagnosis, ridge.matrices, plain)
            return exact.anchor(exact.solve(Q, weight, outcome.best[:2], outcome.lam, False), Q, weight)
        data, best = ridge.problem(outcome.lam).data, outcome.best
        if ridge.matrices[0].operator.extra:
            if ridge.convex and weight is None and not (ridge.vector and not ridge.parts):
                # A blend of fits has no multipliers.
                refit = lambda best: ridge.solve(outcome.lam, best[:2], ridge.goals).best
                best = when(fetch(outcome.lam)[1] < np.inf, refit, best)
            best = _on_points(data, best)
        return Anchor(data, ridge.factors(), best, bool(ridge.parts))


@jit
def _on_points(data: Data, best: Iterate) -> Iterate:
    """The same function with α = −C ℓ′, as the optimality condition has it. The centres make up the rest."""
    dual = jnp.where(jnp.isnan(best.slope), best.alpha, -by_row(data.C, best.alpha) * best.slope)
    shift = lambda K, v: jnp.zeros_like(v).at[-K.extra :].set(centre_weights(K, v))
    K, rest = data.operator, best.alpha - dual
    return best._replace(alpha=dual + (by_kernel(shift, K.parts, rest) if rest.ndim > 1 else shift(K, rest)))


def _is_on_plateau(diagnosis: Diagnosis, outcome: Outcome, z: np.ndarray) -> bool:
    """Whether the fit is stationary only because no row's loss has any slope there."""
    above_floor = float(outcome.best.loss) > float(diagnosis.survey.floor) + float(outcome.required)
    return above_floor and not np.any(np.asarray(row_derivatives(diagnosis.loss, z).slope))


def _without_gap(outcome: Outcome, kind: Kind) -> Outcome:
    xp, (status, table) = fetch((outcome.status, outcome.log.table))
    stalled = (kind == Kind.CREASED) & ((status == Status.STUCK) | (status == Status.PRECISION))
    status = xp.where(
        status == Status.CONVERGED, Status.STATIONARY, xp.where(stalled, Status.HEURISTIC, status)
    )
    log = outcome.log._replace(table=table * np.array([[1, 1, np.nan]], table.dtype))
    return outcome._replace(best=outcome.best._replace(gap=to_device(np.nan)), status=status, log=log)
