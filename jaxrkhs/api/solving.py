"""A problem's way through the solver, and back out as functions that carry their derivatives."""

import dataclasses
import math
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array

from ..core import (
    Batch,
    count_rows,
    fetch,
    frozen,
    is_eager,
    is_traced,
    jit,
    jit_briefly,
    surely,
    take_rows,
    to_device,
)
from ..core.division import dividing
from ..core.padding import fold, take
from ..core.progress import progress_bar
from ..core.threads import few_threads
from ..inference.derivative import attach
from ..inference.optimum import Fitted, locate
from ..kernels import Points
from ..kernels.parameters import check_parameters
from ..objectives.penalties import Penalty, ridge_weight
from ..objectives.probe.diagnosis import Kind
from ..objectives.probe.examine import examine_loss, with_pieces
from ..operators.design import Design
from ..operators.factors import Factors
from ..operators.nystrom import CentreSpan
from ..operators.observed.design import ObservedDesign
from ..operators.ondisk import OnDisk
from ..operators.span import Span
from ..problem import Extras, Problem, Start
from ..solvers.choice import demand
from ..solvers.ridge import RidgeSolver
from ..solvers.solve import Solver, without_constraints
from ..solvers.stopping import Settings
from ..space.derived import representers
from ..space.function import Function
from ..space.stack import Stack
from .arguments import as_start
from .placement import require_agreement
from .rounding import Fit

Built = tuple[Factors, ...] | None  # K, if other fits on the same points have it already.


def solve(
    problem: Problem, padded: Problem, settings: Settings, init: Batch = None, built: Built = None
) -> list[Fit]:
    """A fit for each penalty. Its intercept still lacks the problem's origin."""
    fixed, start = frozen((padded, as_start(problem, padded, init)))
    require_agreement(fixed, settings, start)
    with dividing(padded.design.division):
        solver = Solver(_prepare(problem, fixed, start, settings, built))
        return _solve(solver, problem, padded, fixed, start, settings)


def _solve(
    solver: Solver, problem: Problem, padded: Problem, fixed: Problem, start: Start, settings: Settings
) -> list[Fit]:
    with few_threads(math.prod(fixed.loss.shape)):
        outcomes = solver.solve_all(fixed.penalties, start, settings.progress)
    ridge, fits = solver.ridge, []
    spans, unresolved = ridge.problem.spans, sum(each.unresolved() for each in ridge.factors)
    for outcome, Q, given in zip(outcomes, fixed.penalties, problem.penalties, strict=True):
        outcome, violation = without_constraints(ridge, outcome, fixed.loss, Q)
        fitted = Fitted.of(outcome)
        if problem.design.centers:
            fitted = _without_lift(fitted, outcome.best.loss, Q, spans)
        if is_traced(problem):
            optimum = locate(ridge, outcome, Q)
            fitted = fitted._replace(alpha=optimum.best.alpha) if problem.design.centers else fitted
            fitted = attach(padded.variables(given), optimum, fitted)
        design = padded.design if problem.design.centers else problem.design
        function = _function(design, spans, fitted.alpha, outcome.best.alpha)
        beta = problem.frame.coefficients(fitted.beta) if problem.frame else fitted.beta
        numbers = take(beta, 0), fitted.norm, fitted.objective, fitted.lam
        fit = Fit(outcome, function, *numbers, ridge.diagnosis.kind, ridge.problem.survey, unresolved)
        fits.append(fit._replace(extras=_extras(problem, fitted.alpha, beta, violation)))
    return fits


def _extras(problem: Problem, alpha: Array, beta: Array, violation: Array) -> Extras | None:
    if not problem.frame:
        return None
    trend = problem.frame.trend and dataclasses.replace(problem.frame.trend, beta=take(beta, slice(1, None)))
    observed = isinstance(problem.design, ObservedDesign) and not problem.design.centers
    return Extras(trend, to_device(alpha) if observed else None, violation)


def _prepare(problem: Problem, fixed: Problem, start: Start, settings: Settings, built: Built) -> RidgeSolver:
    """Check what the arguments alone could not show, probe the loss, and build K."""
    design, loss, basis, Qs, *_ = fixed
    for kernel in design.kernels:
        check_parameters(kernel)
    for Q in Qs:
        ridge_weight(Q)  # It raises for a Q that decreases.
    diagnosis = examine_loss(loss, fixed.intercept)
    refuse_traced_memmap(problem)
    # A traced fit could not change its method, if direct steps or working sets were to stall.
    settings = settings._replace(direct=is_eager(fixed, start))
    once = is_eager(problem) and len(Qs) == 1 and ridge_weight(Qs[0])  # Derivatives take more products.
    with progress_bar(settings.progress, None, "preparing K"):
        needs = surely(diagnosis.survey.quadratic), demand(diagnosis, settings) if once else None
        factors = built or design.build(settings.key, settings.memory, *needs)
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


@jit
def _without_lift(fitted: Fitted, loss: Array, Q: Penalty, spans: tuple[CentreSpan, ...]) -> Fitted:
    """The true norm and objective of a fit on centres."""
    columns = jnp.split(fitted.alpha.reshape(len(fitted.alpha), -1), len(spans), 1)
    added = sum(span.lifted(span.weights(own)) for span, own in zip(spans, columns, strict=True))
    norm = jnp.sqrt(jnp.maximum(fitted.norm**2 - added, 0))
    return fitted._replace(norm=norm, objective=loss + Q(norm))


def _function(design: Design, spans: tuple[Span, ...], alpha: Array, optimum: Array) -> Function | Stack:
    """With centres, the function's values come from `optimum`, and only its derivatives from `alpha`."""

    def weights(j: int, v: Array, fixed: Array) -> Array:
        if not design.centers:
            return fold(v, design.size)
        c = spans[j].weights(fixed)
        if is_traced(v):
            moving = design.following(j, spans[j]).coefficients(v)
            c += moving - jax.lax.stop_gradient(moving)
        return c

    def part(j: int, c: Array) -> Function:
        points = design.generators[j]
        return Function(
            design.kernels[j],
            _only_kept(points, cast(CentreSpan, spans[j % len(spans)]).kept) if design.drawn else points,
            c,
        )

    if not isinstance(design, ObservedDesign):
        columns = (fetch(own)[1].T if design.listed else [own] for own in (alpha, optimum))
        parts = [part(j, weights(j, *pair)) for j, pair in enumerate(zip(*columns, strict=True))]
    elif design.centers:
        c = fetch(weights(0, alpha, optimum))[1].reshape(-1, *[design.outputs] if design.outputs else ())
        parts = [part(j, own) for j, own in enumerate(c.T if design.listed else [c])]
    else:
        parts = representers(design, alpha)
    return Stack(tuple(parts)) if design.listed else parts[0]


@jit_briefly
def _only_kept(centres: Points, kept: Array) -> Points:
    """The centres, with a repeat in place of each that was left out. Their span is then the one certified."""
    kept = kept.reshape(count_rows(centres), -1).any(1)
    return take_rows(centres, jnp.where(kept, jnp.arange(len(kept)), jnp.argmax(kept)))
