"""A task's way through the solver."""

import math
from typing import Any, NamedTuple

from .core.arrays import is_traced
from .core.compiling import is_staging
from .core.control import frozen
from .core.progress import progress_bar
from .core.threads import few_threads
from .kernels.parameters import check_parameters
from .linalg.ondisk import OnDisk
from .objectives.diagnosis import Kind
from .objectives.penalties import Penalty, radii, ridge_weight, tabulate
from .placement import require_agreement
from .reporting import Fit
from .solvers.derivative import Model, attach, summarise, without_lift
from .solvers.ridge import Settings
from .solvers.solve import Solver, examine_loss
from .solvers.space import make_rng
from .task import Task


class Options(NamedTuple):
    """The arguments of `fit` that say how to solve."""

    settings: Settings
    key: Any
    memory: float | None
    progress: bool | None


def solve(task: Task, padded: Task, Qs: list[Penalty], how: Options, init: Any = None) -> list[Fit]:
    """A fit for each penalty. Its intercept still lacks the task's origin."""
    settings, key, memory, progress = how
    (space, loss, *_), fixed, start = frozen((padded, Qs, task.warm_start(init, settings.intercept, padded)))
    for kernel in space.kernels:
        check_parameters(kernel)
    lams, restricted = list(map(ridge_weight, fixed)), bool(space.centers)
    diagnosis, traced = examine_loss(loss, settings.intercept), is_traced(task, Qs)
    refuse_traced_memmap(task, Qs)
    options = settings._replace(optimiser=settings.optimiser is None), start, make_rng(key).random()
    require_agreement(space, lambda: (loss, diagnosis.survey, [tabulate(Q, radii()) for Q in fixed], options))
    with progress_bar(progress, None, "preparing K"):
        matrices = space.matrices(key, memory, diagnosis.survey.quadratic)
    if diagnosis.kind == Kind.STEPPED and (traced or is_staging()):
        raise TypeError(
            "loss has no useful slope, so its fit is a heuristic search that cannot run under jit, vmap or "
            "grad. Fit a surrogate, such as the hinge for the 0-1 loss."
        )
    # A traced fit could not change its method, if direct steps were to stall.
    settings = settings._replace(direct=not (is_traced(space, loss, fixed, start) or is_staging()))
    solver, fits = Solver(diagnosis, matrices, settings), []
    unresolved = sum(m.unresolved() for m in matrices if restricted and not is_traced(m.operator))
    with few_threads(math.prod(padded.shape)):
        outcomes = solver.solve_all(fixed, lams, *start, progress)
    for i, outcome in enumerate(outcomes):
        fitted = summarise(outcome)
        if restricted:
            fitted = without_lift(fitted, outcome.best.loss, fixed[i], tuple(m.operator for m in matrices))
        if traced:
            anchor = solver.anchor(outcome, fixed[i], lams[i])
            fitted = fitted._replace(alpha=anchor.optimum.alpha) if restricted else fitted
            fitted = attach(Model(padded.space, padded.loss, Qs[i]), anchor, fitted)
        function = (padded if restricted else task).space.function(fitted.alpha, outcome.best.alpha, matrices)
        fits.append(Fit(outcome, fitted, function, solver.ridge.diagnosis.kind, diagnosis.survey, unresolved))
    return fits


def refuse_traced_memmap(task: Task, *others: Any) -> None:
    if isinstance(task.space.points[0], OnDisk) and (is_traced(task, others) or is_staging()):
        raise TypeError("X is a memmap, which cannot be read under jit, vmap or grad. Pass np.array(X).")
