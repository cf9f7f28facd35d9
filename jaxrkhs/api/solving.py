"""A problem's way through the solver, and back out as functions that carry their derivatives."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from ..core import Batch, fetch, frozen, is_eager, is_traced, jit, jit_briefly, surely, take_rows
from ..core.division import dividing
from ..core.padding import fold, take
from ..core.progress import progress_bar
from ..core.threads import few_threads
from ..inference.derivative import attach
from ..inference.optimum import Fitted, locate
from ..kernels import Points
from ..kernels.parameters import check_parameters
from ..objectives.penalties import Penalty, ridge_weight
from ..objectives.probe.assumed import examine_loss
from ..objectives.probe.diagnosis import Kind
from ..operators.design import Design
from ..operators.nystrom import CentreSpan
from ..operators.ondisk import OnDisk
from ..operators.span import Span
from ..problem import Problem, Start
from ..solvers.choice import demand
from ..solvers.ridge import RidgeSolver
from ..solvers.solve import Solver
from ..solvers.stopping import Settings
from ..space.function import Function
from ..space.stack import Stack
from .arguments import as_start
from .placement import require_agreement
from .rounding import Fit


def solve(problem: Problem, padded: Problem, settings: Settings, init: Batch = None) -> list[Fit]:
    """A fit for each penalty. Its intercept still lacks the problem's origin."""
    fixed, start = frozen((padded, as_start(problem, padded, init)))
    require_agreement(fixed, settings, start)
    with dividing(padded.design.division):
        return _solve(problem, padded, fixed, start, settings)


def _solve(problem: Problem, padded: Problem, fixed: Problem, start: Start, settings: Settings) -> list[Fit]:
    solver = Solver(_prepare(problem, fixed, start, settings))
    with few_threads(math.prod(fixed.loss.shape)):
        outcomes = solver.solve_all(fixed.penalties, start, settings.progress)
    ridge, fits = solver.ridge, []
    spans, unresolved = ridge.problem.spans, sum(each.unresolved() for each in ridge.factors)
    for outcome, Q, given in zip(outcomes, fixed.penalties, problem.penalties, strict=True):
        fitted = Fitted.of(outcome)
        if problem.design.centers:
            fitted = _without_lift(fitted, outcome.best.loss, Q, spans)
        if is_traced(problem):
            optimum = locate(ridge, outcome, Q)
            fitted = fitted._replace(alpha=optimum.best.alpha) if problem.design.centers else fitted
            fitted = attach(padded.variables(given), optimum, fitted)
        design = padded.design if problem.design.centers else problem.design
        function = _function(design, spans, fitted.alpha, outcome.best.alpha)
        numbers = take(fitted.beta, 0), fitted.norm, fitted.objective, fitted.lam
        fits.append(Fit(outcome, function, *numbers, ridge.diagnosis.kind, ridge.problem.survey, unresolved))
    return fits


def _prepare(problem: Problem, fixed: Problem, start: Start, settings: Settings) -> RidgeSolver:
    """Check what the arguments alone could not show, probe the loss, and build K."""
    design, loss, basis, Qs, *_ = fixed
    for kernel in design.kernels:
        check_parameters(kernel)
    for Q in Qs:
        ridge_weight(Q)  # It raises for a Q that decreases.
    diagnosis = examine_loss(loss, bool(basis.intercept))
    refuse_traced_memmap(problem)
    # A traced fit could not change its method, if direct steps or working sets were to stall.
    settings = settings._replace(direct=is_eager(fixed, start))
    once = is_eager(problem) and len(Qs) == 1 and ridge_weight(Qs[0])  # Derivatives take more products.
    with progress_bar(settings.progress, None, "preparing K"):
        needs = surely(diagnosis.survey.quadratic), demand(diagnosis, settings) if once else None
        factors = design.build(settings.key, settings.memory, *needs)
    if diagnosis.kind == Kind.DISCONTINUOUS and not is_eager(problem):
        raise TypeError(
            "loss has no useful slope, so its fit is a heuristic search that cannot run under jit, vmap or "
            "grad. Fit a surrogate, such as the hinge for the 0-1 loss."
        )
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

    def part(j: int, v: Array, fixed: Array) -> Function:
        if not design.centers:
            return Function(*design.pairs[j], fold(v, design.size))
        c = spans[j].weights(fixed)
        if is_traced(v):
            moving = design.following(j, spans[j]).coefficients(v)
            c += moving - jax.lax.stop_gradient(moving)
        centres = _only_kept(design.centers[j], spans[j]) if design.drawn else design.centers[j]
        return Function(design.kernels[j], centres, c)

    if not design.listed:
        return part(0, alpha, optimum)
    return Stack(tuple(map(part, range(len(spans)), fetch(alpha)[1].T, fetch(optimum)[1].T)))


@jit_briefly
def _only_kept(centres: Points, span: CentreSpan) -> Points:
    """The centres, with a repeat in place of each that was left out. Their span is then the one certified."""
    return take_rows(centres, jnp.where(span.kept, jnp.arange(len(span.kept)), jnp.argmax(span.kept)))
