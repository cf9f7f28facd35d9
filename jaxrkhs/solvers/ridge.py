"""The ridge problems of one loss, at any λ: their method, and where each starts."""

import functools

import jax
import numpy as np

from ..core import Scalar, choose, fetch, surely, to_device, when
from ..objectives.probe.diagnosis import Diagnosis, Kind
from ..objectives.probe.examine import examine_loss
from ..objectives.term import ScalarTerm
from ..operators.factors import Factors
from ..operators.nystrom import on_centres
from ..problem import Basis, Iterate, Point, RidgeProblem, certify, certify_zero, measure
from ..problem.constraints import calibrated
from .choice import choose_method
from .coarse import CoarseStart
from .log import Log
from .loop import Outcome, run
from .stopping import TOL, Goals, Settings

_NUDGE = 0.01  # Of the survey's distance. A start this far off f = 0 leaves any saddle point there.
_FAR_OUT = 4  # A point lies far out if its k(x, x) is this many times the median.


class RidgeSolver:
    """A sum over outputs has a solver for each in `parts`. Any other loss has a `method`."""

    def __init__(
        self, diagnosis: Diagnosis, basis: Basis, factors: tuple[Factors, ...], settings: Settings
    ) -> None:
        diagnosis = calibrated(diagnosis, factors[0].span.diagonal)
        self.diagnosis, self.factors, self.settings = diagnosis, factors, settings
        loss, spans = diagnosis.loss, tuple(each.span for each in factors)
        self.problem = RidgeProblem(loss, spans, basis, loss.share, to_device(1), diagnosis.survey)
        self.convex = diagnosis.kind == Kind.CONVEX
        self.goals = settings.goals(len(loss.share), self.convex)._replace(provisional=bool(factors[0].wider))
        parts = [part._replace(intercept=diagnosis.intercept) for part in diagnosis.parts]
        own = lambda j: (factors[j % len(factors)],)
        self.parts = [RidgeSolver(part, basis, own(j), settings) for j, part in enumerate(parts)]
        if not self.parts:
            self.method = choose_method(self.problem, self.convex, factors, settings)
            guiding = Settings(tol=TOL, direct=settings.direct)
            self._guides = [self.surrogate(w, guiding) for w in self.leverages()] if diagnosis.valleys else []

    def at(self, lam: Scalar) -> RidgeProblem:
        return self.problem._replace(lam=to_device(lam))

    def solve(self, lam: Scalar, init: Point | None, goals: Goals, progress: bool | None = False) -> Outcome:
        problem = self.at(lam)
        if self.parts:
            return self._solve_parts(problem, init, goals, progress)
        start, method = self._start(problem, init), self.method
        plain = self.settings.is_plain and self.convex and isinstance(problem.loss, ScalarTerm)
        plain = plain and not (problem.span.exact or problem.survey.assembled) and goals.max_steps > 0
        if plain and (coarse := CoarseStart(self.factors[0])).applies and not np.asarray(start.alpha).any():
            start, method = coarse.improve(problem, start)
        return run(method, problem, start, goals, progress)

    def surrogate(self, weights: np.ndarray | float, settings: Settings) -> "RidgeSolver":
        """The solver for the convex surrogate of this loss, with these factors on its rows."""
        assert self.diagnosis.valleys is not None
        loss, basis = self.diagnosis.valleys.loss(self.problem.share, weights), self.problem.basis
        return RidgeSolver(
            examine_loss(loss, self.diagnosis.intercept, needed=False), basis, self.factors, settings
        )

    def leverages(self) -> list[np.ndarray | float]:
        """Equal weights; and, if some points lie far out, weights that keep those from ruling a surrogate."""
        xp, diagonal = fetch(self.problem.span.diagonal)
        typical = xp.median(diagonal[self.factors[0].real])
        if self.problem.survey.assembled or not surely((diagonal.max() > _FAR_OUT * typical) & (typical > 0)):
            return [1.0]
        weights = typical / xp.maximum(diagonal, typical)
        return [1.0, weights[:, None] if self.problem.loss.shape[1:] else weights]

    def _start(self, problem: RidgeProblem, init: Point | None) -> Iterate:
        if init is not None and not problem.span.exact:
            init = on_centres(problem.spans, init[0]), init[1]
        if not self.convex:
            starts = [measure(problem, *point) for point in ([init] if init else self._guesses(problem))]
            return functools.reduce(_lower, starts)
        if init is None:
            return certify_zero(problem)
        start = certify(problem, *init)
        if problem.survey.assembled:  # f = 0 may not be feasible.
            return _lower(start, certify_zero(problem))
        _, (warm, cold) = fetch((start.objective, problem.survey.start))
        return when(~(warm < cold), lambda _: certify_zero(problem), start)

    def _guesses(self, problem: RidgeProblem) -> list[Point]:
        """Where a loss that is not convex sets out from: its surrogates' fits, or else just off f = 0."""
        fits = [guide.solve(problem.lam, None, guide.goals).best.point for guide in self._guides]
        if fits and not problem.survey.assembled:
            return fits
        (alpha, beta), real = fits[0] if fits else problem.zero, self.factors[0].real
        xp, (distance, sizes) = fetch((problem.survey.distance, [span.row_size for span in problem.spans]))
        reach = xp.mean(xp.stack(sizes)[:, real], 1) * real.sum() ** 0.5
        reach = xp.where(reach > 0, reach, np.inf)
        noise = np.zeros(alpha.shape)
        noise[real] = np.random.default_rng(0).normal(size=noise[real].shape)
        return [
            (
                to_device(fetch(alpha)[1] + noise * (_NUDGE * distance / reach).reshape(1, *alpha.shape[1:])),
                beta,
            )
        ]

    def _solve_parts(
        self, problem: RidgeProblem, init: Point | None, goals: Goals, progress: bool | None
    ) -> Outcome:
        """The parts' gaps add up."""
        outcomes, init, goals = [], fetch(init)[1], goals._replace(cap=goals.cap / len(self.parts))
        for j, part in enumerate(self.parts):
            own = init and (to_device(init[0][:, j]), to_device(init[1][:, j]))
            outcomes.append(part.solve(problem.lam, own, goals, progress))
        xp, outcomes = fetch(outcomes)
        best, status, steps, required, *_ = jax.tree.map(lambda *leaves: xp.stack(leaves, -1), *outcomes)
        additive = "gap", "noise", "margin", "dual2", "dual2_error"
        whole = measure(problem, *map(to_device, best.point))._replace(
            kinked=to_device(best.kinked.any(), bool),
            undefined=best.undefined.any(1),
            slope=to_device(best.slope),
            **{name: to_device(xp.sum(getattr(best, name))) for name in additive},
        )
        log = Log.merge([outcome.log for outcome in outcomes], steps, whole.objective)
        return Outcome(whole, xp.max(status), xp.max(steps), xp.sum(required), problem.lam, log)


def _lower(first: Iterate, second: Iterate) -> Iterate:
    _, (own, other) = fetch((first.objective, second.objective))
    return choose(other < own, second, first)
