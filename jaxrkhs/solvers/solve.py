"""Any loss with any penalty: choose the route, and check afterwards what it assumed of the loss."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import by_row, dot, fetch, if_concrete, is_traced, jit_pass, to_device
from ..core.progress import progress_bar
from ..objectives.penalties import Penalty, is_valid, ridge_weight
from ..objectives.probe.convexity import require_defined
from ..objectives.probe.diagnosis import Diagnosis, Kind
from ..objectives.probe.examine import confirm, confirm_traced, examine_loss, with_kinks
from ..objectives.term import DataTerm, row_derivatives
from ..objectives.terms import each_term, violations
from ..operators.nystrom import through
from ..problem import Iterate, RidgeProblem, Start, Status
from .loop import Outcome
from .path.continuation import extrapolate
from .path.search import search
from .ridge import RidgeSolver
from .status import STALLS, Facts
from .surrogates import fit_by_surrogates

_FAR = 1000  # Rounding does not explain a gap of so many times its noise.


class Solver:
    """One loss on one set of points, for any number of penalties.

    Fits can show that the loss is not of the kind that it seemed. `ridge` is then replaced.
    """

    def __init__(self, ridge: RidgeSolver) -> None:
        self.ridge = ridge
        self._visited: tuple[np.ndarray, ...] = ()  # The predictions at which that has happened.

    def solve_all(
        self, Qs: Sequence[Penalty], start: Start, progress: bool | None
    ) -> Iterator[tuple[int, Outcome]]:
        """Each outcome with its penalty's number.

        Ridges are fitted in order of falling λ, each from a start that the earlier ones predict.
        """
        if len(Qs) == 1:
            yield 0, self.solve(Qs[0], start, progress)
            return
        lams, outcomes = list(map(ridge_weight, Qs)), dict[int, Outcome]()
        with progress_bar(progress, "penalties") as bar:
            for i in if_concrete(_descending)(lams) or range(len(Qs)):
                # Any other loss starts afresh, so that its result does not depend on the other penalties.
                if (earlier := list(outcomes.values())) and self.ridge.convex:
                    point = (
                        None
                        if lams[i] is None or self.ridge.problem.survey.assembled
                        else extrapolate(self.ridge.problem, earlier, lams[i])
                    )
                    start = Start(point, lams[i]) if point else Start(earlier[-1].best.point, earlier[-1].lam)
                outcomes[i] = self.solve(Qs[i], start)
                bar.update()
                yield i, outcomes[i]

    def solve(self, Q: Penalty, start: Start, progress: bool | None = False) -> Outcome:
        """If float32 in K keeps the fit from converging, it goes on from there with float64."""
        outcome, (wider, exact) = (
            self._solve(Q, start, progress),
            (self.ridge.factors[0].wider, self.ridge.problem.span.exact),
        )
        diagnosis, basis, settings = self.ridge.diagnosis, self.ridge.problem.basis, self.ridge.settings
        own_limit = [Status.MAX_STEPS] * (settings.max_steps is None and settings.optimiser is None)
        if not wider or outcome.status not in (*STALLS, *own_limit, Status.INFEASIBLE, Status.NOT_ATTAINED):
            return outcome
        del self.ridge  # That frees its K.
        self.ridge = RidgeSolver(diagnosis, basis, wider(), settings)
        alpha = outcome.best.alpha if exact else through(self.ridge.problem.spans, outcome.best.Ka)
        again = self._solve(Q, Start((alpha, outcome.best.beta), outcome.lam), progress)
        return again._replace(steps=outcome.steps + again.steps)

    def _solve(self, Q: Penalty, start: Start, progress: bool | None) -> Outcome:
        ridge, kind, lam = self.ridge, self.ridge.diagnosis.kind, ridge_weight(Q)

        def minimise(solver: RidgeSolver) -> Outcome:
            if lam is None:
                return search(solver, Q, start, progress)
            return solver.solve(lam, start.point, solver.goals, progress)

        outcome = fit_by_surrogates(ridge, Q, minimise) if kind == Kind.DISCONTINUOUS else minimise(ridge)
        z: Any = ridge.problem.predictions(outcome.best.Ka, outcome.best.beta)
        facts = Facts(kind, searched=lam is None, proved=ridge.diagnosis.proved)
        if is_traced(outcome):
            return _nan_unless_valid(_as_promised(outcome, facts), ridge, Q, z)
        for term, undefined, own in each_term(ridge.problem.loss, _spread(outcome.best.undefined, z), z):
            require_defined(term, undefined, own)
        # The probes can miss a kink, and Newton's method then stalls far above the level of rounding.
        stalled = outcome.status in STALLS and float(outcome.best.gap) > _FAR * float(outcome.best.noise)
        if stalled and (kinked := with_kinks(ridge.diagnosis)):
            self.ridge = RidgeSolver(kinked, ridge.problem.basis, ridge.factors, ridge.settings)
            return self._solve(Q, start, progress)
        if ridge.settings.rough or confirm(ridge.diagnosis, z):
            heuristic = kind == Kind.NONCONVEX and _is_on_plateau(ridge.diagnosis, outcome, z)
        elif self._rediagnose(z):
            return self._solve(Q, start, progress)
        else:
            kind, heuristic, facts = Kind.NONCONVEX, True, facts._replace(proved=False)
        return _as_promised(outcome, facts._replace(kind=kind, heuristic=heuristic))

    def _rediagnose(self, z: Any) -> bool:
        """Probe the loss round these predictions too. Whether that has changed its kind."""
        self._visited += (z,)
        ridge, basis = self.ridge, self.ridge.problem.basis
        old, new = ridge.diagnosis, examine_loss(ridge.problem.loss, ridge.diagnosis.intercept, self._visited)
        if changed := _form(new) != _form(old):
            self.ridge = RidgeSolver(new, basis, ridge.factors, ridge.settings)
        return changed


def _form(diagnosis: Diagnosis) -> object:
    return diagnosis.kind, len(diagnosis.parts), [type(piece) for piece in diagnosis.survey.assembled]


def _descending(lams: list[float | None]) -> list[int]:
    return sorted(range(len(lams)), key=lambda i: -(lams[i] or 0))


def _spread(rows: Array, like: Array) -> np.ndarray:
    return np.broadcast_to(by_row(fetch(rows)[1], like), like.shape)


def _nan_unless_valid(outcome: Outcome, ridge: RidgeSolver, Q: Penalty, z: Array) -> Outcome:
    """A traced fit cannot raise. Where a concrete one would raise or change its method, it gives NaN."""
    best = outcome.best
    valid = confirm_traced(ridge.diagnosis, z) & ~jnp.any(best.undefined) & is_valid(Q)
    for each in ridge.factors:
        valid &= each.valid
    names = ("alpha", "beta", "norm2", "objective", "gap")
    best = best._replace(**{name: jnp.where(valid, getattr(best, name), jnp.nan) for name in names})
    return outcome._replace(best=best, facts=outcome.facts and outcome.facts._replace(valid=valid))


def _is_on_plateau(diagnosis: Diagnosis, outcome: Outcome, z: np.ndarray) -> bool:
    """Whether the fit is stationary only because no row's loss has any slope there."""
    above_floor = float(outcome.best.loss) > float(diagnosis.survey.floor) + float(outcome.required)
    return above_floor and not np.any(np.asarray(row_derivatives(diagnosis.loss, z).slope))


def _as_promised(outcome: Outcome, facts: Facts) -> Outcome:
    """Only a convex loss keeps its gap."""
    if facts.kind != Kind.CONVEX:
        table = fetch(outcome.log.table)[1]
        log = outcome.log._replace(table=table * np.array([[1, 1, np.nan]], table.dtype))
        outcome = outcome._replace(best=outcome.best._replace(gap=to_device(np.nan)), log=log)
    return outcome._replace(facts=facts)


def without_constraints(
    ridge: RidgeSolver, outcome: Outcome, loss: DataTerm, Q: Penalty
) -> tuple[Outcome, Array]:
    """The outcome with the objective of the user's `loss`, which leaves them out; and the violation."""
    if not ridge.problem.survey.assembled:
        return outcome, to_device(0)
    best = outcome.best
    mean, objective, violation, missed = _user_objective(ridge.problem._replace(spans=()), loss, Q, best)
    facts = outcome.facts and outcome.facts._replace(missed=missed, unbounded=fetch(objective)[1] == np.inf)
    return outcome._replace(best=best._replace(loss=mean, objective=objective), facts=facts), violation


@jit_pass
def _user_objective(problem: RidgeProblem, loss: DataTerm, Q: Penalty, best: Iterate) -> tuple[Array, ...]:
    z = problem.predictions(best.Ka, best.beta)
    violation, missed = violations(problem.loss, z)
    mean = jnp.nan_to_num(dot(problem.share, loss(z).value), nan=jnp.inf, posinf=jnp.inf)
    return mean, mean + Q(jnp.sqrt(best.norm2)), violation + 0 * best.norm2, missed
