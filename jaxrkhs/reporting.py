"""A solver's outcome as a `Solution`, with a warning if it fell short."""

from typing import Any, NamedTuple

import numpy as np

from .core.arrays import is_traced, to_device, working_dtype
from .core.control import fetch, frozen
from .core.errors import ENABLE_FLOAT64, ConvergenceWarning, PrecisionWarning, warn
from .core.wide import is_wide
from .objectives.diagnosis import Kind
from .objectives.penalties import Penalty, ridge_weight, tabulate
from .objectives.rounding import cost_of_rounding
from .objectives.rowloss import Rows, mean_loss
from .objectives.survey import Survey
from .solvers.derivative import Fitted
from .solvers.iterate import blurred_loss
from .solvers.loop import Outcome
from .solvers.solution import History, Solution, Status
from .solvers.space import Space
from .solvers.stopping import SLIGHT, cautious_gap
from .task import Task


class Fit(NamedTuple):
    """The result for one penalty. Its intercept may be a float64 NumPy array, if it needs the digits."""

    outcome: Outcome
    fitted: Fitted
    function: Any  # A `Function` or a `Stack`.
    kind: Kind
    survey: Survey
    unresolved: int = 0  # How many of the centres rounding hid.
    coarse: bool = False  # Whether the rounding of y takes up most of tol.

    @property
    def gap(self) -> Any:
        return cautious_gap(self.survey, self.outcome.best, self.outcome.required)

    @property
    def converged(self) -> Any:
        _, status = fetch(self.outcome.status)
        return (status == Status.CONVERGED) | (status == Status.STATIONARY)


def as_returned(fit: Fit, task: Task, blur: Any = None) -> Fit:
    """The fit with the task's origin in its intercept, and a gap that allows for rounding that, and y.

    `blur` is any other error in the predictions that the gap leaves out.
    """
    fit = _for_given_y(fit, task)
    if task.origin is None and blur is None:
        return fit
    best, eps = fit.outcome.best, np.finfo(working_dtype()).eps
    xp, (Ka, b) = fetch((best.Ka, best.intercept))
    origin = np.zeros(b.shape) if task.origin is None else task.origin
    z, blur = to_device(Ka + b[None]), xp.zeros(Ka.shape) if blur is None else blur

    def summed(eps: float) -> Fit:
        own = 4 * xp.minimum(eps * xp.abs(origin + b)[None], xp.abs(Ka) + xp.abs(b)[None])
        return _widened(fit, _cost_of_blur(task.loss, z, blur + own))

    intercept: Any = fetch(fit.fitted.intercept)[1] + origin
    result = summed(eps)
    short = (result.converged != fit.converged) | (result.outcome.best.gap > result.outcome.required)
    if not is_traced(short, intercept) and short and is_wide(np.asarray(intercept)):
        intercept, result = np.asarray(intercept), summed(np.finfo(float).eps)
    else:
        intercept, b = to_device(intercept), b + origin
    outcome = result.outcome._replace(best=result.outcome.best._replace(intercept=b))
    return result._replace(outcome=outcome, fitted=fit.fitted._replace(intercept=intercept))


def _for_given_y(fit: Fit, task: Task) -> Fit:
    """The fit with a gap that holds for y as it was before rounding."""
    if not any(error is not None for error in task.lost) or is_traced(fit, task):
        return fit
    z = np.asarray(fit.outcome.best.Ka) + np.asarray(fit.outcome.best.intercept)
    if not (cost := cost_of_rounding(task.loss, task.lost, z, fit.survey)):
        return fit
    result = _widened(fit, z.dtype.type(cost))
    return result._replace(coarse=bool(cost > result.outcome.required / 2))


def _widened(fit: Fit, added: Any) -> Fit:
    """The fit with that much more for rounding in its gap."""
    outcome, best = fit.outcome, fit.outcome.best
    xp, (gap, noise, required, trivial, added) = fetch(
        (best.gap, best.noise, outcome.required, fit.survey.trivial, added)
    )
    required = required + xp.where(trivial & (added < SLIGHT), 2 * added, 0)
    short = added > required - xp.nan_to_num(gap)
    status = xp.where(fit.converged & short, Status.PRECISION, outcome.status)
    best = best._replace(gap=gap + added, noise=noise + added)
    return fit._replace(outcome=outcome._replace(best=best, status=status, required=required))


def _cost_of_blur(loss: Rows, z: Any, blur: Any) -> Any:
    """A slight blur may cross the end of the loss's domain. Past a large one, the gap is infinite."""
    cost = fetch(blurred_loss(loss, z, to_device(blur))[1])[1]
    if is_traced(cost) or np.max(blur) <= 1e-3 * np.max(np.abs(z := np.asarray(z))):
        return cost
    finite = all(np.isfinite(float(mean_loss(loss, to_device(z + side * blur)))) for side in (1, -1))
    return cost if finite else cost + np.inf


def report(fit: Fit, Q: Penalty, optimiser: Any, space: Space) -> Solution:
    outcome, fitted, restricted = fit.outcome, fit.fitted, bool(space.centers)
    if fit.unresolved and not space.drawn:
        warn(
            f"In {working_dtype()}, {fit.unresolved} of the centers cannot be told from combinations of the "
            "others. They get weight 0, and the gap is for the span of the rest. Spread them out with "
            f"rk.choose_centers(kernel, centers, m), or {ENABLE_FLOAT64}.",
            PrecisionWarning,
        )
    if not is_traced(outcome) and not fit.converged:
        _warn_short(fit, frozen(Q), optimiser, space)
    ending = frozen((fitted.objective, gap := fit.gap))
    xp, (status, table, ending) = fetch((outcome.status, outcome.log.table, ending))
    last = np.arange(len(table)) == xp.sum(table[:, 0] >= 0) - 1
    objectives, gaps = (to_device(xp.where(last, end, table[:, i])) for i, end in enumerate(ending, 1))
    return Solution(
        function=fit.function,
        intercept=fitted.intercept,
        penalty=Q,
        lam=to_device(fitted.lam),
        norm=to_device(fitted.norm),
        objective=to_device(fitted.objective),
        gap=to_device(gap),
        converged=to_device(fit.converged, bool),
        steps=to_device(outcome.steps, np.int32),
        history=History(to_device(table[:, 0], np.int32), objectives, gaps),
        _status=to_device(
            xp.where(restricted & (status == Status.CONVERGED), Status.RESTRICTED, status), np.int32
        ),
    )


def _warn_short(fit: Fit, Q: Penalty, optimiser: Any, space: Space) -> None:
    outcome, kind, restricted = fit.outcome, fit.kind, bool(space.centers)
    status, best = Status(int(outcome.status)), outcome.best
    figures = f"After {outcome.steps} steps the objective is {float(best.objective):.6g}"
    if kind == Kind.CONVEX:
        figures += f" and the gap is {float(fit.gap):.3g}, where tol needs {float(outcome.required):.3g}"
        figures += ", within the span of the centres" * restricted
    remedy = _why_heuristic(outcome, kind, Q) if status == Status.HEURISTIC else _remedy(fit, Q, optimiser)
    if status == Status.PRECISION:
        remedy += " Fewer centres round less, too." * restricted
        bounded = all(kernel._stationary() for kernel in space.kernels)
        remedy += " If the columns of X are far from unit size, scale them." * (not bounded)
    local = " The loss is not convex, and no stationary point was reached." if kind == Kind.NONCONVEX else ""
    warn(f"{status.message}{local} {figures}. {remedy}", ConvergenceWarning)


def _remedy(fit: Fit, Q: Penalty, optimiser: Any) -> str:
    outcome = fit.outcome
    status, best, dtype = Status(int(outcome.status)), outcome.best, working_dtype()
    otherwise = f", or {ENABLE_FLOAT64 if dtype != np.float64 else 'raise tol'}."
    norm = float(best.norm2) ** 0.5
    precision = (
        f"At λ = {float(outcome.lam):.3g} the problem needs more digits than {dtype} has. Raise λ{otherwise}"
    )
    if not ridge_weight(Q) and not np.diff(tabulate(Q, [norm, 2 * norm]))[0] > np.nan_to_num(float(best.gap)):
        precision = (
            f"The optimum may lie at a norm beyond {norm:.3g}, and beyond the precision of {dtype}. "
            f"Use a penalty that grows faster{otherwise}"
        )
    spread = np.std(np.asarray(best.Ka, float), 0)
    if np.any((np.abs(np.asarray(best.intercept)) > 1e3 * spread) & (spread > 0)) or fit.survey.trivial:
        precision += " The intercept takes up most of the digits, so first subtract an offset from y."
    if fit.coarse:
        precision = (
            f"Rounding y, or the constants in a list of losses, to {dtype} changes the objective too much. "
            f"Subtract any offset from them first{otherwise}"
        )
    remedies = {
        Status.MAX_STEPS: "Raise max_steps; rk.fit with init=sol continues from here.",
        Status.PRECISION: precision,
        Status.STUCK: f"Scale X to about unit size, raise the penalty{otherwise} If the loss is your own, "
        "check that it cannot overflow or jump.",
        Status.DIVERGED: "The objective may have no lower bound; raise the penalty.",
        Status.NOT_ATTAINED: "A logistic loss does this on separable classes. Use a penalty such as λ > 0.",
    }
    if optimiser is not None:
        remedies |= {
            Status.MAX_STEPS: "Raise max_steps, change the learning rate or let it decay, or use "
            "solver=None; init=sol continues from here.",
            Status.STUCK: "Lengthen its schedule, or use solver=None.",
            Status.DIVERGED: "Lower the learning rate, or use solver=None.",
        }
    blurred = status not in (Status.PRECISION, Status.NOT_ATTAINED) and float(best.noise) > outcome.required
    return f"{remedies[status]} {precision}" if blurred else remedies[status]


def _why_heuristic(outcome: Outcome, kind: Kind, Q: Penalty) -> str:
    if kind == Kind.CREASED:
        return "The loss has kinks that tie several outputs together, or such a constraint. Smooth them."
    if kind != Kind.STEPPED:
        return "The loss is not convex round the result, or has no slope there. Pass a start as init."
    text = "The loss has no useful slope, so this is the best of several fits to convex surrogates."
    r = float(outcome.best.norm2) ** 0.5
    if np.diff(tabulate(Q, [0.999 * r, r]))[0] > 0:
        text += (
            " Where shrinking f keeps the loss, as with the 0-1 loss, a rising penalty leaves no minimiser; "
            "f has the surrogate's scale."
        )
    return text
