"""A solver's outcome as a `Solution`, with a warning if it fell short."""

import numpy as np

from ..core import fetch, frozen, or_float64, surely, to_device, working_dtype
from ..core.errors import ENABLE_FLOAT64, ConvergenceWarning, PrecisionWarning, warn
from ..objectives.penalties import Penalty, ridge_weight, tabulate
from ..objectives.probe.diagnosis import Kind
from ..operators.design import Design
from ..problem import History, Solution, Status
from ..solvers.loop import Outcome
from ..solvers.stopping import Optimiser, Settings
from .rounding import Fit


def report(fit: Fit, Q: Penalty, settings: Settings, design: Design) -> Solution:
    outcome, restricted = fit.outcome, bool(design.centers)
    warn_if_unresolved(fit, design)
    if surely(~fit.converged):
        warn(shortfall(fit, frozen(Q), settings.optimiser, design), ConvergenceWarning)
    ending = frozen((fit.objective, gap := fit.gap))
    xp, (status, table, ending) = fetch((outcome.status, outcome.log.table, ending))
    status = xp.where(restricted & (status == Status.CONVERGED), Status.RESTRICTED, status)
    last = np.arange(len(table)) == xp.sum(table[:, 0] >= 0) - 1
    objectives, gaps = (to_device(xp.where(last, end, table[:, i])) for i, end in enumerate(ending, 1))
    return Solution(
        function=fit.function,
        intercept=fit.intercept,
        penalty=Q,
        lam=to_device(fit.lam),
        norm=to_device(fit.norm),
        objective=to_device(fit.objective),
        gap=to_device(gap),
        converged=to_device(fit.converged, bool),
        steps=to_device(outcome.steps, np.int32),
        history=History(to_device(table[:, 0], np.int32), objectives, gaps),
        _status=to_device(status, np.int32),
        _extras=fit.extras,
    )


def warn_if_unresolved(fit: Fit, design: Design) -> None:
    if fit.unresolved and not design.drawn:
        warn(
            f"In {working_dtype()}, {fit.unresolved} of the centers cannot be told from combinations of the "
            "others. They get weight 0, and the gap is for the span of the rest. Spread them out with "
            f"rk.choose_centers(kernel, centers, m), or {ENABLE_FLOAT64}.",
            PrecisionWarning,
        )


def shortfall(fit: Fit, Q: Penalty, optimiser: Optimiser | None, design: Design) -> str:
    """Why a fit has not converged, and what to do."""
    outcome, kind, restricted = fit.outcome, fit.kind, bool(design.centers)
    status, best = Status(int(outcome.status)), outcome.best
    figures = f"After {outcome.steps} steps the objective is {float(best.objective):.6g}"
    if kind == Kind.CONVEX and status != Status.INFEASIBLE:
        figures += f" and the gap is {float(fit.gap):.3g}, where tol needs {float(outcome.required):.3g}"
        figures += ", within the span of the centres" * restricted
    if fit.extras and fit.extras.violation > 0:
        figures += f". A constraint is missed by {float(fit.extras.violation):.3g}"
    remedy = _why_heuristic(outcome, kind, Q) if status == Status.HEURISTIC else _remedy(fit, Q, optimiser)
    if status == Status.PRECISION:
        remedy += " Fewer centres round less, too." * restricted
        bounded = all(kernel._stationary() for kernel in design.kernels)
        remedy += " If the columns of X are far from unit size, scale them." * (not bounded)
    local = " The loss is not convex, and no stationary point was reached." if kind == Kind.NONCONVEX else ""
    return f"{status.message}{local} {figures}. {remedy}"


def _remedy(fit: Fit, Q: Penalty, optimiser: Optimiser | None) -> str:
    outcome = fit.outcome
    status, best, dtype = Status(int(outcome.status)), outcome.best, working_dtype()
    otherwise = f", or {ENABLE_FLOAT64 if dtype != np.float64 else 'raise tol'}."
    norm = float(best.norm2) ** 0.5
    precision = f"At λ = {float(outcome.lam):.3g} the problem needs more digits than {dtype} has. "
    precision += f"Raise λ{otherwise}"
    if not ridge_weight(Q) and not np.diff(tabulate(Q, [norm, 2 * norm]))[0] > np.nan_to_num(float(best.gap)):
        precision = (
            f"The optimum may lie at a norm beyond {norm:.3g}, and beyond the precision of {dtype}. "
            f"Use a penalty that grows faster{otherwise}"
        )
    spread = np.std(np.asarray(best.Ka, float), 0)
    if (
        np.any((np.abs(np.asarray(frozen(fit.intercept))) > 1e3 * spread) & (spread > 0))
        or fit.survey.trivial
    ):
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
        Status.INFEASIBLE: "Check that they do not contradict each other, the loss's domain or the penalty; "
        f"if they do not, use a more flexible kernel{or_float64()}.",
    }
    if optimiser is not None:
        remedies |= {
            Status.MAX_STEPS: "Raise max_steps, change the learning rate or let it decay, or use "
            "solver=None; init=sol continues from here.",
            Status.STUCK: "Lengthen its schedule, or use solver=None.",
            Status.DIVERGED: "Lower the learning rate, or use solver=None.",
        }
    noisy = status not in (Status.PRECISION, Status.NOT_ATTAINED) and float(best.noise) > outcome.required
    return f"{remedies[status]} {precision}" if noisy else remedies[status]


def _why_heuristic(outcome: Outcome, kind: Kind, Q: Penalty) -> str:
    if kind == Kind.NONSMOOTH:
        return "The loss is infinite beyond an edge that ties outputs together. Pass that as constraints=."
    if kind != Kind.DISCONTINUOUS:
        return "The loss is not convex round the result, or has no slope there. Pass a start as init."
    text = "The loss has no useful slope, so this is the best of several fits to convex surrogates."
    r = float(outcome.best.norm2) ** 0.5
    if np.diff(tabulate(Q, [0.999 * r, r]))[0] > 0:
        text += (
            " Where shrinking f keeps the loss, as with the 0-1 loss, a rising penalty leaves no minimiser; "
            "f has the surrogate's scale."
        )
    return text
