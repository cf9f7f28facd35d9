"""The far end of the ridge path, where λ → 0."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.arithmetic import dot
from ..core.arrays import epsilon, is_traced, to_device
from ..core.compiling import jit_pass
from ..core.control import fetch
from ..objectives.prox import Line, search
from ..objectives.rowloss import Rows, mean_loss
from ..objectives.survey import Survey
from .iterate import CAUTION, Iterate, measure, predictions, row_sums
from .loop import Outcome
from .ridge import RidgeSolver
from .solution import Status

_DECADES = 30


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
    def begin(cls, floor: Any) -> "Tail":
        zero, no = np.zeros((), floor.dtype), np.False_
        return cls(
            fetch(floor)[1],
            zero,
            zero + 1,
            no,
            np.int32(0),
            np.int32(0),
            no,
            np.int32(Status.PRECISION),
            no,
            no,
        )

    def after(self, solver: RidgeSolver, fit: Outcome, tidied: Iterate) -> "Tail":
        best, floor = fit.best, _least_loss(solver, fit)
        falling = _keeps_falling(solver.diagnosis.loss, solver.diagnosis.survey, best, self.falling)
        numbers = tidied.norm2, best.loss, best.gap, best.noise, fit.lam, fit.status, falling, self
        xp, (norm2, loss, gap, noise, lam, status, falling, _) = fetch(numbers)
        norm, solved = xp.sqrt(norm2), status == Status.CONVERGED
        change = xp.abs(norm - self.norm) / xp.maximum(norm, np.finfo(norm.dtype).tiny)
        if not solver.convex:  # A fit that λ no longer holds back is stationary without it.
            floor = xp.where(solved & (change <= 1e-2) & (lam * norm2 <= fit.required), loss - noise, -np.inf)
        # Near the limit of precision the norm wanders. That does not undo what an earlier step has shown.
        change = xp.where(solved & (self.surplus == 0), change, xp.minimum(change, self.change))
        telling = solved | ((gap <= 30 * fit.required) & (change > 0))
        return self._replace(
            floor=xp.maximum(self.floor, floor).astype(norm.dtype),
            norm=norm,
            change=xp.where(telling, change, self.change),
            falling=falling,
            decades=self.decades + 1,
            exhausted=~solved | (self.decades >= _DECADES),
            cause=xp.where(~solved & (gap > 100 * noise) & (status != Status.STUCK), status, self.cause),
        )

    def review(self, flat: Any, closed: Any, goal: float) -> "Tail":
        surplus = (self.surplus + closed).astype(np.int32)
        limit = 1e-2 + 4e-2 * self.exhausted  # A further step would shrink the change about tenfold.
        wanted = flat & closed & (self.change > goal**0.5) & ~self.falling & (surplus <= 4)
        return self._replace(
            surplus=surplus, unsettled=flat & (self.falling | (self.change > limit)), wanted=wanted
        )


@jit_pass
def _keeps_falling(loss: Rows, survey: Survey, fit: Iterate, before: Array) -> Array:
    """Judged by slopes, which outlast the values. Once they too are faint, the last answer stands."""
    z = predictions(fit.Ka, fit.intercept)
    at = jax.vmap(lambda t: loss(t * z)[:2])(np.array([0.5, 1.5, 2, 1e3], z.dtype))
    values, rates = dot(at[0], loss.share), dot(jax.vmap(row_sums)(at[1] * z[None]), loss.share)
    faint = jnp.abs(rates[0]) < epsilon(z) * jnp.sum(survey.span * survey.slope)
    return jnp.where(faint, before, (rates[1] < 0) & (rates[2] < 0) & (values[3] <= values[2]))


def tidy(solver: RidgeSolver, fit: Outcome) -> Iterate:
    """The fit without the part of α in K's null space, which grows as λ falls and brings rounding."""
    if is_traced(fit):
        return fit.best
    ranges = [matrix.exact_range() for matrix in solver.matrices]
    alpha, share = np.asarray(fit.best.alpha, float), np.asarray(solver.diagnosis.loss.share, float)
    if any(found is None or found[0].shape[1] == solver.matrices[0].real.sum() for found in ranges):
        return fit.best
    columns = np.split(alpha.reshape(len(alpha), -1), len(ranges), 1)
    projected = np.hstack(
        [found[0] @ (found[0].T @ own) for found, own in zip(ranges, columns, strict=True) if found]
    )
    slope = -2 * float(fit.lam) * (alpha.T / np.where(share > 0, share, 1)).T
    tidied = measure(solver.problem(0), to_device(projected.reshape(alpha.shape)), fit.best.intercept)
    return tidied._replace(
        slope=to_device(np.where(np.isnan(np.asarray(fit.best.slope)), slope, fit.best.slope))
    )


def _least_loss(solver: RidgeSolver, fit: Outcome) -> Any:
    """A lower bound on the loss of any function of the space, or −∞.

    A ridge fit's line always slopes down, so it bounds nothing at r = ∞. But if K's range is known exactly,
    the slopes can be shifted until they are orthogonal to it, and then their line is level.
    """
    if is_traced(fit) or not solver.convex or (solver.vector and not solver.parts):
        return -np.inf
    alpha, Ka, intercept = (np.asarray(v) for v in (fit.best.alpha, fit.best.Ka, fit.best.intercept))
    alpha, z = alpha.reshape(len(alpha), -1).T, (Ka + intercept).reshape(len(alpha), -1).T
    parts = solver.parts or [solver]
    excess = sum(_excess(part, float(fit.lam), *rows) for part, *rows in zip(parts, alpha, z, strict=True))
    return float(fit.best.loss) - excess - CAUTION * float(fit.best.noise) - float(fit.best.rounding)


def _excess(solver: RidgeSolver, lam: float, alpha: np.ndarray, z: np.ndarray) -> float:
    if (found := solver.matrices[0].exact_range()) is None:
        return np.inf
    (U, angle), (loss, data) = found, solver.problem(lam)
    rest = (ones := solver.matrices[0].real) - U @ (ones @ U)
    if solver.settings.intercept and np.linalg.norm(rest) > 10 * angle * ones.sum() ** 0.5:
        U = np.column_stack([U, rest / np.linalg.norm(rest)])
    share, dtype, scale = np.asarray(data.share, float), z.dtype, data.survey.slope
    rho = 100 * float(scale) / float(data.survey.span)
    slope, direction = -2 * lam * alpha / np.where(share > 0, share, 1), np.zeros_like(share)
    for _ in range(20):
        numbers = map(dtype.type, (0, 0, 0, 1, 0, np.inf, 1))
        line = Line(direction.astype(dtype), *numbers)  # type: ignore[arg-type]
        t, cut = jax.device_get(search(loss, z, slope.astype(dtype), np.full_like(z, rho), scale, line))
        slope, pulls = slope + rho * float(t) * direction, share * cut.slope
        if not np.isfinite(pulls).all():
            break
        if np.all(np.abs(pulls @ U) <= 16 * np.finfo(dtype).eps * (np.abs(pulls) @ np.abs(U))):
            own, away = float(mean_loss(loss, z)), z - cut.point.astype(float)
            lines = share @ (cut.value + cut.slope * away - np.abs(cut.slope - cut.tangent) * cut.width)
            return max(own - lines, 0) + angle * float(np.linalg.norm(pulls) * np.linalg.norm(away))
        stiffness = share * (rho / (1 + rho / np.maximum(cut.curvature.astype(float), 1e-6 * rho)))
        direction = -U @ np.linalg.lstsq((U.T * stiffness) @ U, pulls @ U)[0]
    return np.inf
