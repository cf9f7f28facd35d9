"""The steps of a fit: probe the loss, build K, solve, and make the model that the user gets."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import (
    callers_dtype,
    eagerly,
    fetch,
    frozen,
    in_float64,
    is_eager,
    jit,
    on_host,
    retyped,
    surely,
    working_dtype,
)
from ..core.division import dividing
from ..core.progress import progress_bar
from ..core.threads import few_threads
from ..core.widening import sealed
from ..inference.optimum import Fitted, locate
from ..inference.refinement import refined
from ..kernels.explicit import off_zero
from ..kernels.parameters import check_parameters
from ..objectives.penalties import Penalty, ridge_weight
from ..objectives.probe.diagnosis import Kind
from ..objectives.probe.examine import examine_loss, with_pieces
from ..objectives.terms import Bounds
from ..operators.design import Design
from ..operators.factors import Factors
from ..operators.features import FeatureDesign
from ..operators.nystrom import CentreSpan
from ..operators.ondisk import OnDisk
from ..operators.span import Span
from ..problem import Problem, Start
from ..solvers.choice import demand
from ..solvers.loop import Outcome
from ..solvers.recession import recedes
from ..solvers.ridge import RidgeSolver
from ..solvers.solve import Solver, without_constraints
from ..solvers.status import final_status, is_converged
from ..solvers.stopping import Settings
from .derivatives import Anchor, differentiable
from .model import Coefficients, Model, make_model
from .narrowing import Keeping, Narrowed, as_it_is, candidates, is_measured, narrowed

Built = tuple[Factors, ...] | None  # K, if other fits on the same points have it already.


class Fit(NamedTuple):
    """The result for one penalty. The model and the next three carry any derivatives."""

    model: Model
    norm: Any
    objective: Any
    lam: Any
    gap: Any
    violation: Any
    outcome: Outcome
    z: Any  # What the loss sees.
    kind: Kind
    spans: tuple[Span, ...]  # Only those of centres, since an exact K is too large to keep.
    unresolved: Any  # How many of the centres rounding hid.
    allowed: tuple[Any, ...]  # For each constraint, a row of the misses that count as none.
    in_digits: bool = False  # Whether a function with derivatives is to keep float64.

    @property
    def status(self) -> Array:
        assert self.outcome.facts
        return final_status(self.outcome.status, self.outcome.facts._replace(restricted=bool(self.spans)))

    @property
    def converged(self) -> Array:
        return is_converged(self.status)


def solve(
    problem: Problem, padded: Problem, settings: Settings, start: Start, built: Built = None
) -> list[Fit]:
    """A fit for each penalty, in the caller's precision. `padded` is the solver's form of the problem.

    The work has float64, unless jit or vmap traces it and no derivative is taken. Float32 cannot tell which
    rows sit at kinks, and at a small λ its rounding in K swamps a derivative long before it does the fit.
    """
    if isinstance(padded.design, FeatureDesign):
        problem, padded = (own._replace(design=_off_zero(own.design)) for own in (problem, padded))
    given, fixed, start = frozen((problem, padded, start))
    eager, differentiated = is_eager(fixed, start), settings.exacting  # Under grad alone, both are true.

    def run() -> dict[int, tuple[Fit, Anchor | None]]:
        own, first = retyped((fixed, start))
        found: dict[int, tuple[Fit, Anchor | None]] = {}
        for i, ridge, outcome in _outcomes(problem, own, settings, first, built):
            if not differentiated:
                found[i] = _delivered(given, own, ridge, outcome, own.penalties[i]), None
                continue
            outcome, optimum = locate(ridge, outcome, own.penalties[i])
            if own.design.centers:
                outcome, optimum = refined(outcome, optimum, own.loss, own.penalties[i])
            fit = _delivered(given, own, ridge, outcome, own.penalties[i])
            anchor = Anchor.of(optimum, fit.outcome.best, fit.in_digits)
            found[i] = retyped(fit._replace(spans=fit.spans and anchor.spans), callers_dtype()), anchor
        return found

    with dividing(padded.design.division):
        if not eager:
            found = sealed(run) if differentiated and working_dtype() == np.float32 else run()
        else:
            # Each step would otherwise pass through grad's machinery, though there is nothing in it to trace.
            with in_float64() if built is None else nullcontext():
                found = eagerly(run)() if differentiated else run()
        return [_attached(problem, padded, Q, *found[i]) for i, Q in enumerate(problem.penalties)]


def _off_zero(design: Design) -> Design:
    return dataclasses.replace(design, kernels=off_zero(design.kernels))


def trial_fits(
    problem: Problem, padded: Problem, settings: Settings, start: Start, built: Built
) -> list[Fit]:
    """The same for a concrete problem, but left in the working precision."""
    with dividing(padded.design.division):
        each = _outcomes(problem, padded, settings, start, built)
        found = {i: _fit(problem, padded, ridge, outcome, padded.penalties[i]) for i, ridge, outcome in each}
    return [found[i] for i in range(len(found))]


def _outcomes(
    problem: Problem, fixed: Problem, settings: Settings, start: Start, built: Built
) -> Iterator[tuple[int, RidgeSolver, Outcome]]:
    """Each with its penalty's number, and the solver that found it."""
    solver = Solver(_prepare(problem, fixed, start, settings, built))
    with few_threads(math.prod(fixed.loss.shape)):
        for i, outcome in solver.solve_all(fixed.penalties, start, settings.progress):
            yield i, solver.ridge, outcome


def _prepare(problem: Problem, fixed: Problem, start: Start, settings: Settings, built: Built) -> RidgeSolver:
    """Check what the arguments alone could not show, probe the loss, and build K."""
    design, loss, basis, Qs, _ = fixed
    for kernel in design.kernels:
        check_parameters(kernel)
    for Q in Qs:
        ridge_weight(Q)  # It raises for a Q that decreases.
    diagnosis = examine_loss(loss, fixed.intercept)
    refuse_traced_memmap(problem)
    # A traced fit could not change its method, if direct steps or working sets were to stall.
    settings = settings._replace(direct=is_eager(fixed, start))
    once = is_eager(problem) and len(Qs) == 1 and ridge_weight(Qs[0])  # Derivatives take more products.
    if settings.exacting and not settings.any_form:
        # The function will be rounded, so it keeps only the centres that it kept when it was first traced.
        design = dataclasses.replace(design, drawn=True)
    with progress_bar(settings.progress, None, "preparing K"):
        needs = surely(diagnosis.survey.quadratic), demand(diagnosis, settings) if once else None
        factors = built or design.build(settings.key, settings.memory, *needs, settings.exacting)
    if diagnosis.kind == Kind.DISCONTINUOUS and not is_eager(problem):
        raise TypeError(
            "loss has no useful slope, so its fit is a heuristic search that cannot run under jit, vmap or "
            "grad. Fit a surrogate, such as the hinge for the 0-1 loss."
        )
    # Outputs that have only unpenalised parameters, or a basis, leave optax's coordinates badly scaled.
    tied = diagnosis.kind == Kind.NONCONVEX and loss.shape[1:] and not diagnosis.parts
    if tied and (fixed.frame or any(surely(~fetch(each.span.diagonal)[1].any()) for each in factors)):
        diagnosis = with_pieces(diagnosis)
    return RidgeSolver(diagnosis, basis, factors, settings)


def refuse_traced_memmap(problem: Problem, *others: object) -> None:
    if isinstance(problem.design.points[0], OnDisk) and not is_eager(problem, others):
        raise TypeError("X is a memmap, which cannot be read under jit, vmap or grad. Pass np.array(X).")


def _fit(problem: Problem, fixed: Problem, ridge: RidgeSolver, outcome: Outcome, Q: Penalty) -> Fit:
    """In the working precision."""
    outcome, violation = without_constraints(ridge, outcome, fixed.loss, Q)
    fitted, best, design, spans = Fitted.of(outcome), outcome.best, fixed.design, ridge.problem.spans
    if design.centers:
        fitted = _without_lift(fitted, best.loss, Q, spans)
        outcome = outcome._replace(best=best._replace(objective=fitted.objective))
    alpha = best.alpha
    dual = _dual(ridge.at(outcome.lam).bare._replace(spans=()), best.slope) if design.is_primal else alpha
    model = make_model(problem, design, spans, Coefficients(alpha, alpha, dual, best.beta))
    _, errors = fetch((best.gap, best.margin, best.rounding))
    numbers = fitted.norm, fitted.objective, fitted.lam, sum(errors), violation
    z, unresolved = (
        ridge.problem.predictions(best.Ka, best.beta),
        sum(each.unresolved() for each in ridge.factors),
    )
    bounds = (term for term in ridge.problem.loss.terms if isinstance(term, Bounds))
    allowed = tuple(fetch(term.allowed)[1].mean(0, keepdims=True) for term in bounds)
    kept = spans if design.centers else ()
    return Fit(model, *numbers, outcome, z, ridge.diagnosis.kind, kept, unresolved, allowed)


def _delivered(problem: Problem, fixed: Problem, ridge: RidgeSolver, outcome: Outcome, Q: Penalty) -> Fit:
    """In the caller's precision, except for parts that must and may keep float64."""
    tried: list[tuple[Fit, Narrowed]] = []
    for best, price, keeping in candidates(outcome.best, ridge.problem, Q, fixed.design, ridge.settings):
        fit = _fit(problem, fixed, ridge, outcome._replace(best=best), Q)
        fit = fit._replace(in_digits=keeping == Keeping.DIGITS)
        if not is_measured(fixed.design, best):
            found = as_it_is(fit.model, fixed, ridge.problem, fit.outcome, price, keeping)
            break
        given = problem._replace(frame=fixed.frame)
        found = narrowed(fit.model, given, fixed.design, ridge.problem, fit.outcome, Q, price, keeping)
        tried.append((fit, found))
        if found.holds:
            break
    else:
        fit, found = min(tried, key=lambda pair: float(pair[1].gap))
    falls = bool(recedes(ridge.diagnosis, ridge.problem.basis, fit.z, outcome.best.beta))
    facts = fit.outcome.facts and fit.outcome.facts._replace(
        holds=found.holds, negligible=found.negligible, recedes=falls
    )
    norm, lam, violation = retyped((fit.norm, fit.lam, fit.violation), callers_dtype())
    outcome, z = on_host((fit.outcome._replace(facts=facts), fit.z))
    results = {"model": found.model, "objective": found.objective, "gap": found.gap}
    return fit._replace(norm=norm, lam=lam, violation=violation, outcome=outcome, z=z, **results)


def _attached(problem: Problem, padded: Problem, Q: Penalty, fit: Fit, anchor: Anchor | None) -> Fit:
    """With its derivatives, if they are asked for."""
    if anchor is None:
        return fit
    model, fitted = differentiable(problem, padded, Q, anchor, (fit.lam, fit.norm, fit.objective))
    return fit._replace(model=model, norm=fitted.norm, objective=fitted.objective, lam=fitted.lam)


@jit
def _dual(problem: Any, slope: Array) -> Array:
    return jnp.nan_to_num(problem.dual(slope), posinf=0, neginf=0)


@jit
def _without_lift(fitted: Fitted, loss: Array, Q: Penalty, spans: tuple[CentreSpan, ...]) -> Fitted:
    """The true norm and objective of a fit on centres."""
    columns = jnp.split(fitted.alpha.reshape(len(fitted.alpha), -1), len(spans), 1)
    added = sum(span.lifted(span.weights(own)) for span, own in zip(spans, columns, strict=True))
    norm = jnp.sqrt(jnp.maximum(fitted.norm**2 - added, 0))
    return fitted._replace(norm=norm, objective=loss + Q(norm))
