"""A solver's outcome as a `Solution`, with a warning if it fell short."""

from typing import Any

import numpy as np

from .core.arrays import to_device, working_dtype
from .core.control import fetch
from .core.errors import ENABLE_FLOAT64, ConvergenceWarning, warn
from .objectives.diagnosis import Kind
from .objectives.penalties import Penalty, ridge_weight, tabulate
from .solvers.derivative import Fitted
from .solvers.loop import Outcome
from .solvers.solution import History, Solution, Status
from .space.function import Function, Stack


def make_solution(
    outcome: Outcome, fitted: Fitted, function: Function | Stack, Q: Penalty, restricted: bool
) -> Solution:
    best, (xp, (status, table)) = outcome.best, fetch((outcome.status, outcome.log.table))
    return Solution(
        function=function,
        intercept=fitted.intercept,
        penalty=Q,
        lam=fitted.lam,
        norm=fitted.norm,
        objective=fitted.objective,
        gap=best.gap,
        converged=to_device((status == Status.CONVERGED) | (status == Status.STATIONARY), bool),
        steps=to_device(outcome.steps, np.int32),
        history=History(to_device(table[:, 0], np.int32), to_device(table[:, 1]), to_device(table[:, 2])),
        _status=to_device(
            xp.where(restricted & (status == Status.CONVERGED), Status.RESTRICTED, status), np.int32
        ),
    )


def warn_if_short(outcome: Outcome, kind: Kind, Q: Penalty, optimiser: Any, restricted: bool) -> None:
    status, best = Status(int(outcome.status)), outcome.best
    if status in (Status.CONVERGED, Status.STATIONARY):
        return
    figures = f"After {outcome.steps} steps the objective is {float(best.objective):.6g}"
    if kind == Kind.CONVEX:
        figures += f" and the gap is {float(best.gap):.3g}, where tol needs {float(outcome.required):.3g}"
        figures += ", within the span of the centres" * restricted
    remedy = (
        _why_heuristic(outcome, kind, Q) if status == Status.HEURISTIC else _remedy(outcome, Q, optimiser)
    )
    remedy += " Fewer centres round less, too." * (restricted and status == Status.PRECISION)
    local = " The loss is not convex, and no stationary point was reached." if kind == Kind.NONCONVEX else ""
    warn(f"{status.message}{local} {figures}. {remedy}", ConvergenceWarning)


def _remedy(outcome: Outcome, Q: Penalty, optimiser: Any) -> str:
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
    if np.any((np.abs(np.asarray(best.intercept)) > 1e3 * spread) & (spread > 0)):
        precision += " The intercept takes up most of the digits, so first subtract an offset from y."
    remedies = {
        Status.MAX_STEPS: "Raise max_steps; rk.fit with init=sol continues from here.",
        Status.PRECISION: precision,
        Status.STUCK: f"Write the loss so that it cannot overflow or jump, raise the penalty{otherwise}",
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
