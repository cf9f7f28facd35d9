"""The ridge problems of one loss, at any λ. This chooses their method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from ..core.arrays import is_traced, to_device
from ..core.compiling import rehearsal
from ..core.control import choose, fetch, when
from ..linalg.lowrank import Factor
from ..linalg.operators import Operators
from ..objectives.diagnosis import Diagnosis, Kind, diagnose
from ..objectives.rowloss import VectorLoss
from . import coupled, gap
from .descent import Descent, LocalDescent
from .iterate import Iterate, measure
from .loop import Log, Method, Outcome, run
from .matrices import SMALL, Matrix
from .newton import MAX_STEPS, Newton
from .problem import Data, Problem
from .solution import Status
from .stopping import Goals, Verdict

Point = tuple[Any, Any]  # α and b.
TOL = 1e-3  # By default.


class Settings(NamedTuple):
    intercept: bool
    optimiser: Any = None
    tol: float | None = None
    max_steps: int | None = None
    rough: bool = False  # For a trial fit, whose result is only a guide.
    direct: bool = True  # Whether a small problem's steps may be solved by a Cholesky factor.


class RidgeSolver:
    def __init__(self, diagnosis: Diagnosis, matrices: tuple[Matrix, ...], settings: Settings) -> None:
        self.diagnosis, self.matrices, self.settings = diagnosis, matrices, settings
        loss, kind, survey, valleys, parts = diagnosis
        self.convex, self.vector = kind == Kind.CONVEX, isinstance(loss, VectorLoss)
        operator = Operators(tuple(m.operator for m in matrices)) if self.vector else matrices[0].operator
        self._data = Data(operator, loss.share, to_device(1), to_device(settings.intercept, bool), survey)
        self.parts = [RidgeSolver(p, (matrices[j % len(matrices)],), settings) for j, p in enumerate(parts)]
        if parts:
            return
        if self.convex:
            sketch = None if self.vector else matrices[0].sketch()
            self._factors: Any = (sketch,) if sketch else self.factors()
            _compile_newton(Problem(loss, self._data), self._factors, self.zero)
        if settings.optimiser is not None or not self.convex:
            self._spectra = tuple(matrix.spectrum(loss.share, self._data.intercept) for matrix in matrices)
        surrogates = [] if valleys is None else [valleys.loss(loss.share, w) for w in self.leverage_weights()]
        plain = Settings(settings.intercept, tol=1e-3, direct=settings.direct)
        self._guides = [
            RidgeSolver(diagnose(each, settings.intercept), matrices, plain) for each in surrogates
        ]

    @property
    def goals(self) -> Goals:
        _, optimiser, tol, max_steps, rough, _ = self.settings
        if max_steps is None:
            max_steps = MAX_STEPS if self.convex and optimiser is None else 10_000
        if tol is not None:
            return Goals(tol, tol, tol, False, max_steps)
        if rough:
            return Goals(10 * TOL, 1e-6, 10 * TOL, True, max_steps)
        small = len(self._data.share) <= SMALL
        goals = (TOL, TOL) if optimiser is not None else (1e-10, 1e-10) if small else (1e-6, TOL)
        return Goals(TOL, *goals, True, max_steps)

    @property
    def zero(self) -> Point:
        """f = 0, with the best intercept."""
        constant = self._data.survey.constant
        return to_device(np.zeros((len(self._data.share), *constant.shape))), constant

    def factors(self) -> tuple[Factor, ...] | None:
        """For the preconditioner, whose size grows with the outputs. A small convex problem needs none."""
        outputs = self._data.survey.constant.size
        if self.convex and self.settings.direct and all(matrix.is_small(outputs) for matrix in self.matrices):
            return None
        rank = max(min(SMALL // outputs, 512), 8) if self.vector else None
        return tuple(matrix.factor(rank) for matrix in self.matrices)

    def problem(self, lam: Any) -> Problem:
        return Problem(self.diagnosis.loss, self._data._replace(lam=to_device(lam)))

    def leverage_weights(self) -> list[Any]:
        """Equal weights; and, if some points lie far out, weights that keep those from ruling a surrogate."""
        xp, diagonal = fetch(self.matrices[0].operator.diagonal)
        typical = xp.median(diagonal[self.matrices[0].real])
        if xp is not np or not diagonal.max() > 4 * typical > 0:
            return [1.0]
        weights = typical / xp.maximum(diagonal, typical)
        return [1.0, weights[:, None] if self.vector else weights]

    def solve(self, lam: Any, init: Point | None, goals: Goals, progress: bool | None = False) -> Outcome:
        if self.parts:
            return self._solve_parts(lam, init, goals, progress)
        problem, optimiser = self.problem(lam), self.settings.optimiser
        method: Method
        if self.convex:
            method, certify = _newton(problem, self._factors)
            if optimiser is not None:
                method = Descent(problem, self._spectra, optimiser, method, certify)
            start = certify(problem, *(init or self.zero))
            if init:
                _, (warm, cold) = fetch((start.objective, problem.data.survey.start))
                start = when(~(warm < cold), lambda _: certify(problem, *self.zero), start)
        else:
            method = LocalDescent(problem, self._spectra, optimiser, 25 if optimiser else 4)
            start = _lowest([measure(problem, *point) for point in ([init] if init else self._starts(lam))])
        outcome = run(method, start, problem.data.survey, problem.data.lam, goals, progress)
        direct = self.convex and not self._factors and not is_traced(outcome)
        if not direct or outcome.status not in (Status.PRECISION, Status.STUCK):
            return outcome
        # An exact solve follows the rounding in K. Conjugate gradients stop short of it, and can get further.
        self.settings = self.settings._replace(direct=False)
        self._factors = self.factors()
        again = self.solve(lam, init, goals, progress)
        return again if again.status == Status.CONVERGED or again.best.gap < outcome.best.gap else outcome

    def _starts(self, lam: Any) -> list[Point]:
        """Where a loss that is not convex sets out from: its convex surrogates' fits, if it has any."""
        fits = [guide.solve(lam, None, guide.goals).best for guide in self._guides]
        if fits:
            return [(fit.alpha, fit.intercept) for fit in fits]
        # Slightly off f = 0, which symmetry can make a saddle point.
        alpha, constant = self.zero
        xp, (span, sizes) = fetch((self._data.survey.span, [m.operator.row_size for m in self.matrices]))
        real, noise = self.matrices[0].real, np.zeros(alpha.shape)
        reach = xp.maximum(xp.mean(xp.stack(sizes)[:, real], 1) * real.sum() ** 0.5, 1e-30)
        noise[real] = np.random.default_rng(0).normal(size=noise[real].shape)
        return [(to_device(noise * (0.01 * span / reach)[None]), constant)]

    def _solve_parts(self, lam: Any, init: Point | None, goals: Goals, progress: bool | None) -> Outcome:
        """A sum over outputs is one problem for each. Their gaps add up."""
        outcomes, init = [], fetch(init)[1]
        for j, part in enumerate(self.parts):
            own = init and (to_device(init[0][:, j]), to_device(init[1][j]))
            outcomes.append(part.solve(lam, own, goals._replace(cap=goals.cap / len(self.parts)), progress))
        xp, outcomes = fetch(outcomes)
        best, status, steps, required, *_ = jax.tree.map(lambda *leaves: xp.stack(leaves, -1), *outcomes)
        problem = self.problem(lam)
        whole = measure(problem, to_device(best.alpha), to_device(best.intercept))
        additive = "gap", "dual2", "dual2_error", "noise", "margin"
        sums = {name: to_device(xp.sum(getattr(best, name))) for name in additive}
        whole = whole._replace(
            kinked=to_device(best.kinked.any(), bool),
            undefined=best.undefined.any(1),
            slope=to_device(best.slope),
            **sums,
        )
        log = _merge([outcome.log.table for outcome in outcomes], steps, whole.objective)
        return Outcome(whole, xp.max(status), xp.max(steps), xp.sum(required), problem.data.lam, log)


def _newton(problem: Problem, factors: Any) -> tuple[Method, Callable[..., Iterate]]:
    if isinstance(problem.loss, VectorLoss):
        return coupled.CoupledNewton(problem, factors), coupled.certify
    return Newton(problem, factors and factors[0]), gap.certify


@rehearsal
def _compile_newton(problem: Problem, factors: Any, zero: Point) -> None:
    method, certify = _newton(problem, factors)
    verdict: Any = lambda best: Verdict(*[best.gap] * 4)
    method.step(method.init(certify(problem, *zero)), verdict, 1)


def _lowest(iterates: list[Iterate]) -> Iterate:
    best = iterates[0]
    for other in iterates[1:]:
        _, (theirs, own) = fetch((other.objective, best.objective))
        best = choose(theirs < own, other, best)
    return best


def _merge(tables: list[Array], steps: Array, objective: Array) -> Log:
    """The outputs' histories as one, as if they had run side by side."""
    xp, (tables, objective) = fetch((tables, objective))
    at = xp.stack(tables)[xp.argmax(steps), :, 0]
    rows = [t[xp.sum((t[None, :, 0] >= 0) & (t[None, :, 0] <= at[:, None]), 1) - 1] for t in tables]
    total = sum(rows[1:], rows[0])
    table = xp.stack([at, total[:, 1] - total[xp.argmax(at), 1] + objective, total[:, 2]], 1)
    return Log.blank()._replace(table=xp.where(at[:, None] >= 0, table, Log.blank().table))
