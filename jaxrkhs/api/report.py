"""A solver's outcome as a `Solution`, with a warning if it fell short."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ..core import (
    callers_dtype,
    fetch,
    frozen,
    in_callers_precision,
    is_traced,
    is_wide,
    retyped,
    surely,
    to_device,
    working_dtype,
)
from ..core.errors import ENABLE_FLOAT64, ConvergenceWarning, PrecisionWarning, warn
from ..core.progress import progress_bar
from ..fitting.folds import FoldFit, Folds
from ..fitting.pipeline import Fit
from ..objectives.penalties import Penalty, ridge_weight, tabulate
from ..objectives.probe.diagnosis import Kind
from ..operators.design import Design
from ..problem import Extras, History, Solution, Status
from ..solvers.loop import Outcome
from ..solvers.status import is_converged
from ..solvers.stopping import Optimiser, Settings

_UNPENALISED = (
    "No penalty holds the intercept or the basis. Leave out the part that does it, or move it into the "
    "kernel, as rk.Linear().after(basis)."
)
_POINTWISE = "No points can be added under jit and vmap, so give it more, or fit outside them"


def report(fit: Fit, Q: Penalty, settings: Settings, design: Design, extras: bool) -> Solution:
    outcome, model, converged = fit.outcome, fit.model, is_converged(status := fit.status)
    if settings.warn or not is_traced(fit.unresolved):
        _warn_if_unresolved(fit, design)
    if settings.warn and is_traced(converged):
        _warn_when_run(converged, status, settings.exacting)
    elif settings.warn and surely(~converged):
        warn(_shortfall(fit, frozen(Q), settings.optimiser, design), ConvergenceWarning)
    xp, (status, table, ending) = fetch((status, outcome.log.table, frozen((fit.objective, fit.gap))))
    last = np.arange(len(table)) == xp.sum(table[:, 0] >= 0) - 1
    Q = retyped(Q, callers_dtype())
    with in_callers_precision(), np.errstate(over="ignore"):
        objectives, gaps = (to_device(xp.where(last, end, table[:, i])) for i, end in enumerate(ending, 1))
        number = lambda value: value if is_wide(value) else to_device(value)
        return Solution(
            function=model.function,
            intercept=model.intercept,
            penalty=Q,
            lam=to_device(fit.lam),
            norm=to_device(fit.norm),
            objective=number(fit.objective),
            gap=number(fit.gap),
            converged=to_device(converged, bool),
            steps=to_device(outcome.steps, np.int32),
            history=History(to_device(table[:, 0], np.int32), objectives, gaps),
            _status=to_device(status, np.int32),
            _extras=Extras(model.trend, model.observed, fit.violation) if extras else None,
            _proved=to_device(outcome.facts.proved if outcome.facts else False, bool),
        )


def fold_fits(folds: Folds) -> Iterator[FoldFit]:
    """With a progress bar. One warning tells of all those that fell short."""
    (design, _, _, Qs, _), settings, names, short = folds.problem, folds.settings, folds.split.names, []
    with progress_bar(settings.progress, "fits", "folds") as bar:
        bar.total = total = len(names) * len(Qs)
        for found in folds.fits():
            if (fit := found.alone) and not (found.penalty or found.fold):
                _warn_if_unresolved(fit, design)
            if fit and not fit.converged:
                why = _shortfall(fit, Q := Qs[found.penalty], settings.optimiser, design)
                short.append(f"For fold {names[found.fold]} and the penalty {Q!r}: {why}")
            bar.update()
            yield found
    if short and settings.warn:
        warn(f"{len(short)} of the {total} fits on folds fell short. {short[0]}", ConvergenceWarning)


def _warn_when_run(converged: jax.Array, status: jax.Array, has_float64: bool) -> None:
    """A traced fit calls back to Python if it falls short. Under vmap, each one calls back."""
    remedy = "The same call outside jit and vmap says why"
    if working_dtype() == np.float32:
        wider = "its model can keep float64" if has_float64 else "has float64"
        remedy += f", and {wider}. For that here too, {ENABLE_FLOAT64}"

    def tell(status: np.ndarray) -> None:
        why = _POINTWISE if status == Status.BETWEEN else remedy
        warn(f"{Status(int(status)).message} {why}. warn=False turns this off.", ConvergenceWarning)

    _call_if(~converged, tell, status)


def _call_if(flag: Any, tell: Callable[[np.ndarray], None], value: Any) -> None:
    """At once, or if the flag is traced, when the program runs."""

    def checked(flag: np.ndarray, value: np.ndarray) -> None:
        if flag:  # Under vmap, both branches run.
            tell(value)

    if is_traced(flag):
        jax.lax.cond(flag, lambda: jax.debug.callback(checked, flag, value), lambda: None)
    else:
        checked(flag, value)


def _warn_if_unresolved(fit: Fit, design: Design) -> None:
    if not fit.spans or design.drawn:
        return
    dtype = "float64" if fit.in_digits else fit.spans[0].dtype

    def tell(count: np.ndarray) -> None:
        warn(
            f"In {dtype}, {count} of the centers cannot be told from combinations of the others. They get "
            "weight 0, and the gap is for the span of the rest. Spread them out with "
            "rk.choose_centers(kernel, centers, m).",
            PrecisionWarning,
        )

    _call_if(fit.unresolved > 0, tell, fit.unresolved)


def _shortfall(fit: Fit, Q: Penalty, optimiser: Optimiser | None, design: Design) -> str:
    """Why a fit has not converged, and what to do."""
    outcome, kind, restricted = fit.outcome, fit.kind, bool(design.centers)
    status, best = Status(int(fit.status)), outcome.best
    figures = f"After {outcome.steps} steps the objective is {float(best.objective):.6g}"
    if kind == Kind.CONVEX and status != Status.INFEASIBLE:
        figures += f" and the gap is {float(fit.gap):.3g}, where tol needs {float(outcome.required):.3g}"
        figures += ", within the span of the centres" * restricted
    if frozen(fit.violation) > 0:
        figures += f". A constraint is missed by {float(frozen(fit.violation)):.3g}"
    remedy = _why_heuristic(outcome, kind, Q) if status == Status.HEURISTIC else _remedy(fit, Q, optimiser)
    if status == Status.PRECISION:
        remedy += " Fewer centres round less, too." * restricted
        bounded = all(kernel._stationary() for kernel in design.kernels)
        remedy += " If the columns of X are far from unit size, scale them." * (not bounded)
    local = " The loss is not convex, and no stationary point was reached." if kind == Kind.NONCONVEX else ""
    return f"{status.message}{local} {figures}. {remedy}"


def _remedy(fit: Fit, Q: Penalty, optimiser: Optimiser | None) -> str:
    outcome = fit.outcome
    status, best, dtype = Status(int(fit.status)), outcome.best, working_dtype()
    norm = float(best.norm2) ** 0.5
    precision = (
        f"At λ = {float(outcome.lam):.3g} the problem needs more digits than {dtype} has. Raise λ or tol."
    )
    if not ridge_weight(Q) and not np.diff(tabulate(Q, [norm, 2 * norm]))[0] > np.nan_to_num(float(best.gap)):
        precision = (
            f"The optimum may lie at a norm beyond {norm:.3g}, and beyond the precision of {dtype}. "
            "Use a penalty that grows faster, or raise tol."
        )
    spread = np.std(np.asarray(best.Ka, float), 0)
    if np.any(np.abs(np.asarray(frozen(fit.model.intercept))) > 1e3 * spread):
        precision += " The intercept takes up most of the digits, so first subtract an offset from y."
    remedies = {
        Status.MAX_STEPS: "Raise max_steps; rk.fit with init=sol continues from here.",
        Status.PRECISION: precision,
        Status.STUCK: "Scale X to about unit size, or raise the penalty or tol. If the loss is your own, "
        "check that it cannot overflow or jump.",
        Status.DIVERGED: "The objective may have no lower bound; raise the penalty.",
        Status.NOT_ATTAINED: "A logistic loss does this on separable classes, and a Poisson loss on a group "
        "of zeros. " + (_UNPENALISED if ridge_weight(Q) else "Use a penalty such as λ > 0."),
        Status.BETWEEN: "Use a smoother kernel, or give the constraint more points.",
        Status.INFEASIBLE: "Check that they do not contradict each other, the loss's domain or the penalty; "
        "if they do not, use a more flexible kernel.",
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
