"""Any nondecreasing penalty, as a search along the ridge path.

Each round makes one ridge fit, tries the blend of two neighbouring fits that has the most promising norm,
and bounds the optimum from below. Objectives here leave out the constant Q(0).
"""

from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import to_device
from ..core.control import fetch, when, while_loop
from ..core.progress import advance_bar, progress_bar
from ..objectives.penalties import Penalty, radii
from . import trail
from .frontier import likely_norm, lower_bound
from .iterate import measure
from .loop import Log, Outcome
from .ridge import Point, RidgeSolver
from .solution import Status
from .stopping import judge
from .unpenalised import Tail, tidy


class _Round(NamedTuple):
    path: trail.Trail
    lam: Any  # Of the next fit.
    start: Point
    outward: Any  # Whether that λ is below all the others.
    tail: Tail
    failure: Any
    stalls: Any
    steps: Any
    log: Log


def search(solver: RidgeSolver, Q: Penalty, init: Point | None, lam: Any, progress: bool | None) -> Outcome:
    """`lam` is where to begin, or None."""
    survey, problem = solver.diagnosis.survey, solver.problem(0)
    ridge_goals = goals = solver.goals
    if solver.settings.tol is None:  # The bound's grid resolves no more than this.
        goals = goals._replace(smooth=max(goals.smooth, 1e-8), kinked=max(goals.kinked, 1e-8))
    ridge_goals = ridge_goals._replace(smooth=ridge_goals.smooth / 4, kinked=ridge_goals.kinked / 4)
    verdict = lambda best: judge(goals, survey, best)
    farthest = to_device(radii()[-1])

    def step(state: _Round, first: bool = False) -> _Round:
        path, tail = state.path, state.tail
        xp, (before, target) = fetch((path.best.gap, verdict(path.best).target))
        cap = xp.maximum(target, 0.01 * before) / 4
        fit = solver.solve(state.lam, init if first else state.start, ridge_goals._replace(cap=cap))
        path = trail.consider(trail.insert(path, fit.best, fit.lam), fit.best, fit.lam, Q)
        likely = likely_norm(path.fits, Q)
        alpha, intercept, blend_lam = trail.blend(path, likely)
        path = trail.consider(path, measure(problem, alpha, intercept), blend_lam, Q)
        if not solver.convex:  # The surrogate's intercept is not quite this loss's.
            zero = measure(problem, solver.zero[0], fit.best.intercept)
            path = trail.consider(path, zero, to_device(np.inf), Q)
        path = trail.consider(path, tidied := tidy(solver, fit), fit.lam, Q)
        tail = when(state.outward, lambda tail: tail.after(solver, fit, tidied), tail)

        xp, (reach, failed) = fetch((path.fits.norm, fit.status != Status.CONVERGED))
        limit = to_device(xp.where(tail.exhausted, xp.max(reach), fetch(farthest)[1]))
        bound, weakest = lower_bound(path.fits, path.filled, to_device(tail.floor), Q, limit)
        path, flat, _ = trail.conclude(path, bound, Q, farthest, survey.floor)
        now, (xp, (gap, flat, weakest_r)) = verdict(path.best), fetch((path.best.gap, flat, weakest))
        tail = tail.review(flat, now.converged, goals.smooth)
        outward = (
            ~tail.exhausted
            & ~(flat & tail.falling & now.converged)
            & ((weakest_r > xp.max(reach)) & ~now.finished | tail.wanted)
        )
        lam, start = trail.plan(
            path,
            weakest,
            likely,
            xp.asarray((gap < 0.5 * before) | (state.stalls % 2 == 0) & (gap >= 0.9 * before)),
            xp.asarray(outward),
        )
        stalls = xp.where(state.outward | (gap < 0.9 * before), 0, state.stalls + 1).astype(np.int32)
        failure = xp.where(failed, fit.status, state.failure).astype(np.int32)
        steps = state.steps + fit.steps
        advance_bar(bar, 1, gap, now.target)
        return _Round(
            path, lam, start, outward, tail, failure, stalls, steps, state.log.add(steps, path.best)
        )

    def going(state: _Round) -> Any:
        now, (_, count) = verdict(state.path.best), fetch(state.path.filled)
        patience = fetch(now)[0].where(now.converged, 4, 6)
        return (count < trail.MOST) & (state.outward | (~now.finished & (state.stalls < patience)))

    path, zero = trail.begin(measure(problem, *solver.zero), survey.floor), np.int32(0)
    first = _Round(
        path, first_lam(solver, lam), solver.zero, np.True_, Tail.begin(survey.floor),
        zero, zero, zero, Log.blank().add(0, path.best),
    )  # fmt: skip
    with progress_bar(progress, "ridge fits") as bar:
        last = while_loop(going, step, step(first, first=True))
    bound, _ = lower_bound(last.path.fits, last.path.filled, to_device(last.tail.floor), Q, farthest)
    path, _, attained = trail.conclude(last.path, bound, Q, farthest, survey.floor)
    best, now = path.best, verdict(path.best)
    last = last._replace(tail=last.tail._replace(falling=last.tail.falling & ~fetch(attained)[1]))
    status = _status(last, now.converged, verdict(last.path.best).converged, now.required)
    best, table = trail.add_origin(best, last.log.table, Q)
    return Outcome(best, status, last.steps, now.required, last.path.lam, last.log._replace(table=table))


def _status(last: _Round, closed: Any, closed_within_reach: Any, required: Any) -> Any:
    xp, (noise, *_) = fetch((last.path.best.noise, last.failure, closed))
    within = xp.where(
        last.failure > 0, last.failure, xp.where(noise > 0.1 * required, Status.PRECISION, Status.STUCK)
    )
    beyond = xp.where(last.tail.falling, Status.NOT_ATTAINED, last.tail.cause)
    unbounded = last.tail.falling & xp.isinf(fetch(last.path.best.gap)[1])
    status = xp.where(
        unbounded | closed_within_reach | last.tail.exhausted | last.tail.unsettled, beyond, within
    )
    return xp.where(closed & ~last.tail.unsettled, Status.CONVERGED, status).astype(np.int32)


def first_lam(solver: RidgeSolver, given: Any) -> Any:
    """The given λ if it is usable; otherwise one at which a fit is well conditioned, yet far from f = 0."""
    survey = solver.diagnosis.survey
    diagonals = [matrix.operator.diagonal for matrix in solver.matrices]
    xp, (slope, span, diagonals, given) = fetch(
        (survey.slope, survey.span, diagonals, 0 if given is None else given)
    )
    size = xp.mean(xp.stack(diagonals)[:, solver.matrices[0].real])
    usual = xp.maximum(1e-2 * xp.mean(slope / span) * size, 1e-30)
    return to_device(xp.where((given > 0) & xp.isfinite(given), given, usual))
