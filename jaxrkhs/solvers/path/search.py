"""Any nondecreasing penalty, as a search along the ridge path.

Each round makes one ridge fit, tries the blend of two neighbouring fits that has the most promising norm,
and bounds the optimum from below. Objectives here leave out the constant Q(0).
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ...core import TINY, Scalar, fetch, namespace, to_device, when, while_loop
from ...core.progress import advance_bar, progress_bar
from ...objectives.penalties import Penalty, radii
from ...problem import Point, Start, Status, measure
from ..log import Log
from ..loop import Outcome
from ..ridge import RidgeSolver
from ..status import of_search
from ..stopping import judge
from .frontier import likely_norm, lower_bound
from .table import MOST_FITS, Table, add_origin, begin_table, blend, conclude, consider, insert_fit, plan_fit
from .unpenalised import Tail, tidy

_FINEST = 1e-8  # The bound's grid resolves no more than this.
_LEAD = 4  # Each ridge fit aims at a gap this many times smaller than the search does.
_EARLY = 0.01  # Until that is near, a fit need only come to this share of the search's present gap.
_FAST, _SLOW = 0.5, 0.9  # A round that cuts the gap below the first share is good; above the second, a stall.
_PATIENCE, _CONVERGED_PATIENCE = 6, 4  # Stalls in a row.
_FIRST_LAM = 1e-2  # Over curvature · k(x, x). A fit there is well conditioned, yet far from f = 0.


class _Round(NamedTuple):
    table: Table
    lam: Any  # Of the next fit.
    start: Point
    outward: Any  # Whether that λ is below all the others.
    tail: Tail
    failure: Any  # The status of the last ridge fit that failed, or 0.
    stalls: Any
    steps: Any
    log: Log


def search(solver: RidgeSolver, Q: Penalty, start: Start, progress: bool | None) -> Outcome:
    survey, problem, goals = solver.problem.survey, solver.at(0), solver.goals
    ridge_goals = goals._replace(smooth=goals.smooth / _LEAD, kinked=goals.kinked / _LEAD)
    if solver.settings.tol is None:
        coarser = partial(namespace(goals).maximum, _FINEST)
        goals = goals._replace(smooth=coarser(goals.smooth), kinked=coarser(goals.kinked))
    verdict, farthest = partial(judge, goals, survey), to_device(radii()[-1])

    def step(state: _Round, first: bool = False) -> _Round:
        # 1. Make one more ridge fit, and keep the best function so far.
        xp, (before, target) = fetch((state.table.best.gap, verdict(state.table.best).target))
        cap = xp.maximum(target, _EARLY * before) / _LEAD
        fit = solver.solve(state.lam, start.point if first else state.start, ridge_goals._replace(cap=cap))
        table = consider(insert_fit(state.table, fit.best, fit.lam), fit.best, fit.lam, Q)
        alpha, beta, blend_lam = blend(table, likely := likely_norm(table.fits, Q))
        table = consider(table, measure(problem, alpha, beta), blend_lam, Q)
        # In these cases the survey's constant is not the best β.
        if not solver.convex or survey.assembled or len(fit.best.beta) > 1:
            table = consider(table, measure(problem, problem.zero[0], fit.best.beta), to_device(np.inf), Q)
        table = consider(table, tidied := tidy(solver, fit) or fit.best, fit.lam, Q)
        tail = when(state.outward, lambda tail: tail.after(solver, fit, tidied), state.tail)

        # 2. Bound the optimum from below, and find the norm at which that bound is weakest.
        xp, (reach, failed) = fetch((table.fits.norm, fit.status != Status.CONVERGED))
        limit = to_device(xp.where(tail.exhausted, xp.max(reach), fetch(farthest)[1]))
        bound, weakest = lower_bound(table.fits, table.filled, to_device(tail.floor), Q, limit)
        table, flat, _ = conclude(table, bound, Q, farthest, survey.floor)

        # 3. Choose the next λ: below all the others, or to learn about that norm.
        now, (xp, (gap, flat, radius)) = verdict(table.best), fetch((table.best.gap, flat, weakest))
        tail = tail.review(flat, now.converged, goals.smooth)
        outward = (radius > xp.max(reach)) & ~now.finished | tail.wanted
        outward &= ~tail.exhausted & ~(flat & tail.falling & now.converged)
        trust = (gap < _FAST * before) | (state.stalls % 2 == 0) & (gap >= _SLOW * before)
        point, lam = plan_fit(table, weakest, likely, xp.asarray(trust), xp.asarray(outward))
        stalls = xp.where(state.outward | (gap < _SLOW * before), 0, state.stalls + 1).astype(np.int32)
        failure, steps = xp.where(failed, fit.status, state.failure).astype(np.int32), state.steps + fit.steps
        advance_bar(bar, 1, gap, now.target)
        log = state.log.add(steps, table.best)
        return _Round(table, lam, point, outward, tail, failure, stalls, steps, log)

    def going(state: _Round) -> Array:
        now, (_, count) = verdict(state.table.best), fetch(state.table.filled)
        patience = namespace(now).where(now.converged, _CONVERGED_PATIENCE, _PATIENCE)
        return (count < MOST_FITS) & (state.outward | (~now.finished & (state.stalls < patience)))

    table, zero = begin_table(measure(problem, *problem.zero), survey.floor), np.int32(0)
    tail, log = Tail.begin(survey.floor), Log.blank().add(0, table.best)
    first = _Round(table, first_lam(solver, start.lam), problem.zero, np.True_, tail, zero, zero, zero, log)
    with progress_bar(progress, "ridge fits") as bar:
        last = while_loop(going, step, step(first, first=True))
    bound, _ = lower_bound(last.table.fits, last.table.filled, to_device(last.tail.floor), Q, farthest)
    table, _, attained = conclude(last.table, bound, Q, farthest, survey.floor)
    now, tail = verdict(table.best), last.tail._replace(falling=last.tail.falling & ~fetch(attained)[1])
    status = of_search(last.table.best, tail, last.failure, now, verdict(last.table.best).converged)
    best, records = add_origin(table.best, last.log.table, Q)
    return Outcome(best, status, last.steps, now.required, table.lam, last.log._replace(table=records))


def first_lam(solver: RidgeSolver, given: Scalar | None) -> Array:
    """The given λ if it is usable, and otherwise one that suits the scales."""
    diagonals = [span.diagonal for span in solver.problem.spans]
    xp, (survey, diagonals, lam) = fetch((solver.problem.survey, diagonals, 0 if given is None else given))
    size = xp.mean(xp.stack(diagonals)[:, solver.factors[0].real])
    usual = xp.maximum(_FIRST_LAM * xp.mean(survey.curvature) * size, TINY)
    return to_device(xp.where((lam > 0) & xp.isfinite(lam), lam, usual))
