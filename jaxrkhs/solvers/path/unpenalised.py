"""The far end of the ridge path, where λ → 0."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import Scalar, dot, epsilon, fetch, if_concrete, jit_pass, namespace, to_device
from ...objectives.pieces import STIFF
from ...objectives.prox import Line
from ...objectives.search import line_search
from ...objectives.term import VectorTerm, mean_loss
from ...problem import CAUTION, Iterate, RidgeProblem, Status, measure, row_sums
from ..loop import Outcome
from ..ridge import RidgeSolver

_DECADES = 30  # Of λ, at most.
_SURPLUS = 4  # Further decades, once the gap has closed, to let the norm settle.
_SETTLED, _SETTLED_AT_LAST = 1e-2, 5e-2  # Changes in the norm. A further decade would shrink one tenfold.
_TELLING = 30  # A fit within this many times its required gap still tells how the norm moves.
_ABOVE_NOISE = 100  # A fit that fails with a gap this far above its noise has another fault than rounding.
_SCALINGS = 0.5, 1.5, 2, 1e3  # Of the predictions, to see whether the loss keeps falling.
_RHO, _NEWTON_STEPS = 100, 20  # Of the search for level lines. Its rho is in the survey's curvature.


class Tail(NamedTuple):
    """What the fits at ever smaller λ have shown."""

    floor: Any  # On the loss of any function.
    norm: Any
    change: Any  # In the norm over the last tenfold step in λ, as a fraction.
    falling: Any  # Whether the loss falls as the predictions are scaled up, however far.
    decades: Any
    surplus: Any  # Steps since the gap closed.
    exhausted: Any
    cause: Any  # Of that.
    unsettled: Any  # Q is flat from here on, and the minimiser of least norm has not been reached.
    wanted: Any

    @classmethod
    def begin(cls, floor: Array) -> "Tail":
        zero, no, none = np.zeros((), floor.dtype), np.False_, np.int32(0)
        return cls(fetch(floor)[1], zero, zero + 1, no, none, none, no, np.int32(Status.PRECISION), no, no)

    def after(self, solver: RidgeSolver, fit: Outcome, tidied: Iterate) -> "Tail":
        best, floor = fit.best, -np.inf if (least := _least_loss(solver, fit)) is None else least
        falling = _keeps_falling(solver.problem, best, self.falling)
        numbers = tidied.norm2, best.loss, best.gap, best.noise, fit.lam, fit.status, falling, self
        xp, (norm2, loss, gap, noise, lam, status, falling, _) = fetch(numbers)
        norm, solved = xp.sqrt(norm2), status == Status.CONVERGED
        change = xp.abs(norm - self.norm) / xp.maximum(norm, np.finfo(norm.dtype).tiny)
        if not solver.convex:  # A fit that λ no longer holds back is stationary without it.
            free = solved & (change <= _SETTLED) & (lam * norm2 <= fit.required)
            floor = xp.where(free, loss - noise, -np.inf)
        # Near the limit of precision the norm wanders. That does not undo what an earlier step has shown.
        change = xp.where(solved & (self.surplus == 0), change, xp.minimum(change, self.change))
        telling = solved | ((gap <= _TELLING * fit.required) & (change > 0))
        faulty = ~solved & (gap > _ABOVE_NOISE * noise) & (status != Status.STUCK)
        return self._replace(
            floor=xp.maximum(self.floor, floor).astype(norm.dtype),
            norm=norm,
            change=xp.where(telling, change, self.change),
            falling=falling,
            decades=self.decades + 1,
            exhausted=~solved | (self.decades >= _DECADES),
            cause=xp.where(faulty, status, self.cause),
        )

    def review(self, flat: Array, closed: Array, goal: Scalar) -> "Tail":
        surplus = (self.surplus + closed).astype(np.int32)
        moving = self.change > namespace(self).where(self.exhausted, _SETTLED_AT_LAST, _SETTLED)
        wanted = flat & closed & (self.change > goal**0.5) & ~self.falling & (surplus <= _SURPLUS)
        return self._replace(surplus=surplus, unsettled=flat & (self.falling | moving), wanted=wanted)


@jit_pass
def _keeps_falling(problem: RidgeProblem, fit: Iterate, before: Array) -> Array:
    """Judged by slopes, which outlast the values. Once they too are faint, the last answer stands."""
    loss, survey, z = problem.loss, problem.survey, problem.predictions(fit.Ka, fit.beta)
    at = jax.vmap(lambda t: loss(t * z)[:2])(np.array(_SCALINGS, z.dtype))
    values, rates = dot(at[0], loss.share), dot(jax.vmap(row_sums)(at[1] * z[None]), loss.share)
    faint = jnp.abs(rates[0]) < epsilon(z) * jnp.sum(survey.distance * survey.slope)
    return jnp.where(faint, before, (rates[1] < 0) & (rates[2] < 0) & (values[3] <= values[2]))


@if_concrete
def tidy(solver: RidgeSolver, fit: Outcome) -> Iterate | None:
    """The fit without the part of α in K's null space, which grows as λ falls and brings rounding."""
    ranges = [found[0] for each in solver.factors if not each.axes and (found := each.exact_range())]
    if len(ranges) < len(solver.factors) or any(U.shape[1] == solver.factors[0].real.sum() for U in ranges):
        return None
    alpha = np.asarray(fit.best.alpha, float)
    columns = np.split(alpha.reshape(len(alpha), -1), len(ranges), 1)
    projected = np.hstack([U @ (U.T @ own) for U, own in zip(ranges, columns, strict=True)])
    tidied = measure(solver.at(0), to_device(projected.reshape(alpha.shape)), fit.best.beta)
    return tidied._replace(slope=to_device(_slopes(solver, fit)))


def _slopes(solver: RidgeSolver, fit: Outcome) -> np.ndarray:
    """The fit's multipliers, or else those that α implies."""
    alpha, slope, share = (
        np.asarray(v, float) for v in (fit.best.alpha, fit.best.slope, solver.problem.share)
    )
    return np.where(np.isnan(slope), -2 * float(fit.lam) * (alpha.T / np.where(share > 0, share, 1)).T, slope)


@if_concrete
def _least_loss(solver: RidgeSolver, fit: Outcome) -> float | None:
    """A lower bound on the loss of any function of the space, if one can be had.

    A ridge fit's line always slopes down, so it bounds nothing at r = ∞. But if K's range is known exactly,
    the slopes can be shifted until they are orthogonal to it, and then their line is level.
    """
    best, parts = jax.device_get(fit.best), solver.parts or [solver]
    if not solver.convex or solver.problem.survey.assembled or isinstance(parts[0].problem.loss, VectorTerm):
        return None
    both = _slopes(solver, fit), solver.problem.predictions(best.Ka, best.beta)
    excess = sum(map(_excess, parts, *(v.reshape(len(v), -1).T for v in both)))
    return float(best.loss) - excess - CAUTION * float(best.noise) - float(best.rounding)


def _excess(solver: RidgeSolver, slope: np.ndarray, z: np.ndarray) -> float:
    """How far one output's mean loss at z lies above a level line, by Newton's method from these slopes."""
    if (found := solver.factors[0].exact_range()) is None:
        return np.inf
    (U, angle), loss, survey = found, solver.problem.loss, solver.problem.survey
    for column in np.asarray(solver.problem.basis.columns, float).T * solver.factors[0].real:
        rest = column - U @ (column @ U)
        if np.linalg.norm(rest) > 10 * angle * np.linalg.norm(column):
            U = np.column_stack([U, rest / np.linalg.norm(rest)])
    share, dtype, direction = np.asarray(loss.share, float), z.dtype, np.zeros(len(z))
    rho = _RHO * float(survey.slope) / float(survey.distance)
    for _ in range(_NEWTON_STEPS):
        line = Line._make([direction.astype(dtype), *map(dtype.type, (0, 0, 0, 1, 0, np.inf, 1))])
        searched = line_search(loss, z, slope.astype(dtype), np.full_like(z, rho), survey.slope, line)
        t, cut = jax.device_get(searched)
        slope, pulls = slope + rho * float(t) * direction, share * cut.slope
        if not np.isfinite(pulls).all():
            break
        if np.all(np.abs(pulls @ U) <= 16 * np.finfo(dtype).eps * (np.abs(pulls) @ np.abs(U))):
            own, away = float(mean_loss(loss, z)), z - cut.point.astype(float)
            lines = share @ (cut.value + cut.slope * away - np.abs(cut.slope - cut.tangent) * cut.width)
            return max(own - lines, 0) + angle * float(np.linalg.norm(pulls) * np.linalg.norm(away))
        weights = share * (rho / (1 + rho / np.maximum(cut.curvature.astype(float), rho / STIFF)))
        direction = -U @ np.linalg.lstsq((U.T * weights) @ U, pulls @ U)[0]
    return np.inf
