"""`fit`, `path` and `objective`."""

import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .core.arithmetic import safe_sqrt
from .core.arrays import is_traced
from .core.checks import as_numeric
from .core.compiling import is_staging
from .core.control import frozen
from .core.devices import on_one_device
from .core.progress import progress_bar
from .core.threads import few_threads
from .kernels.parameters import check_parameters
from .linalg.ondisk import OnDisk
from .objectives.diagnosis import Kind
from .objectives.penalties import Penalty, Ridge, as_penalty, radii, ridge_weight, tabulate
from .objectives.rowloss import mean_loss
from .placement import bring_home, budget_for, require_agreement
from .reporting import make_solution, warn_if_short
from .solvers.derivative import Model, attach, summarise, without_lift
from .solvers.ridge import Settings
from .solvers.solution import Solution
from .solvers.solve import Solver, examine_loss
from .solvers.space import make_rng
from .task import Task, make_settings, make_task


def fit(
    kernel: Any,
    X: Any,
    y: Any,
    *,
    loss: Any,
    penalty: Any,
    weights: Any = None,
    intercept: bool = False,
    outputs: int | None = None,
    solver: Any = None,
    centers: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    init: Any = None,
    key: Any = None,
    memory: float | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Solution:
    """Minimise J(f) = mean of loss(y_i, f(x_i)) + Q(‖f‖) over the kernel's space, and bound the error.

    It works under jit and vmap, and has first derivatives in everything that it reads.

    Args:
        kernel: a kernel, or a function of one pair of points; or a list of them, one for each output.
        X: the points, counted along the first axis.
        y: an array with one row for each point, or a dict, tuple or DataFrame of such fields.
        loss: `loss(y_i, f_i)` for one sample, written with jax.numpy. Or a list of n functions of
            f_i, with `y=None`. It must be finite at f = 0. Kinks are allowed, and so is jnp.inf outside an
            interval. A convex loss gets a gap; for any other, `status` says what was found.
        penalty: a number λ for λ‖f‖², a nondecreasing function Q(r) of r = ‖f‖, or one of `rk.penalties`.
        weights: turn the mean into Σ w_i ℓ_i / Σ w_i.
        intercept: whether to fit an unpenalised constant as well.
        outputs: c gives f values in R^c. The loss sees the whole vector, and ‖f‖² sums over the outputs.
        solver: an optax optimiser, in place of the default method.
        centers: restrict f to the span of these points, or of this many rows of X chosen uniformly. The gap
            is then that of the restricted problem. X may then be a NumPy memmap, which stays on disk.
        tol: stop once gap ≤ tol · (J − mean of inf ℓ_i), up to rounding. By default the fit has converged
            at 1e-3, and the default method goes further on smooth losses and on small problems.
        max_steps: for each ridge fit. By default 200, or 10,000 for an optax optimiser.
        init: a warm start: a `Solution` or `Function` on as many centres, or coefficients α.
        key: a JAX key or an integer seed for the preconditioner and the centres. The default is fixed.
        memory: a budget in bytes on each device for K and its factor. If K does not fit, it is recomputed
            at each use.
        mesh: a `jax.sharding.Mesh`, whose devices share the rows of K. If it spans several processes, each
            passes its own rows of X, y and weights.
        progress: whether to show a bar. By default, long fits show one in a terminal or a notebook.

    Returns:
        A `Solution`. If it missed `tol`, `converged` is false and a `ConvergenceWarning` says why.
    """
    options = {"weights": weights, "intercept": intercept, "outputs": outputs, "solver": solver, "tol": tol}
    options |= {"max_steps": max_steps, "init": init, "key": key, "memory": memory, "progress": progress}
    return path(kernel, X, y, loss=loss, penalties=[penalty], centers=centers, mesh=mesh, **options)[0]


@on_one_device
def path(
    kernel: Any,
    X: Any,
    y: Any,
    *,
    loss: Any,
    penalties: Iterable[Any],
    weights: Any = None,
    intercept: bool = False,
    outputs: int | None = None,
    solver: Any = None,
    centers: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    init: Any = None,
    key: Any = None,
    memory: float | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> list[Solution]:
    """`fit` for each of the penalties, in the order given. The fits share K, its factor and warm starts."""
    settings = make_settings(intercept, solver, tol, max_steps, memory)
    if not np.iterable(penalties) or not (given := list(penalties)):
        raise TypeError(f"penalties is {penalties!r}. Pass a list of them, such as np.logspace(-6, -1, 20).")
    memory = budget_for(kernel, X, outputs, centers, mesh, memory)
    Qs, task = (
        list(map(as_penalty, given)),
        make_task(kernel, X, y, loss, weights, outputs, centers, mesh, key),
    )
    return solve_task(task, Qs, settings, init, key, memory, progress)


def solve_task(
    task: Task, Qs: list[Penalty], settings: Settings, init: Any, key: Any, memory: Any, progress: bool | None
) -> list[Solution]:
    padded = task.padded(memory)
    (space, loss), fixed, start = frozen((padded, Qs, task.warm_start(init, settings.intercept, padded)))
    for kernel in space.kernels:
        check_parameters(kernel)
    lams, restricted = list(map(ridge_weight, fixed)), bool(space.centers)
    diagnosis, traced = examine_loss(loss, settings.intercept), is_traced(task, Qs)
    _refuse_traced_memmap(task, Qs)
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
    solver, solutions = Solver(diagnosis, matrices, settings), []
    with few_threads(math.prod(padded.shape)):
        outcomes = solver.solve_all(fixed, lams, *start, progress)
    for i, outcome in enumerate(outcomes):
        if not is_traced(outcome):
            warn_if_short(outcome, solver.ridge.diagnosis.kind, fixed[i], settings.optimiser, restricted)
        fitted = summarise(outcome)
        if restricted:
            fitted = without_lift(fitted, outcome.best.loss, fixed[i], tuple(m.operator for m in matrices))
        if traced:
            anchor = solver.anchor(outcome, fixed[i], lams[i])
            fitted = fitted._replace(alpha=anchor.optimum.alpha) if restricted else fitted
            fitted = attach(Model(*padded, Qs[i]), anchor, fitted)
        function = (padded if restricted else task).space.function(fitted.alpha, outcome.best.alpha, matrices)
        solutions.append(make_solution(outcome, fitted, function, Qs[i], restricted))
    return bring_home(space, solutions)


def _refuse_traced_memmap(task: Task, *others: Any) -> None:
    if isinstance(task.space.points[0], OnDisk) and (is_traced(task, others) or is_staging()):
        raise TypeError("X is a memmap, which cannot be read under jit, vmap or grad. Pass np.array(X).")


@on_one_device
def objective(
    kernel: Any,
    X: Any,
    y: Any,
    alpha: Any,
    *,
    loss: Any,
    penalty: Any,
    weights: Any = None,
    intercept: Any = 0.0,
    centers: Any = None,
) -> Array:
    """J at f = Σ alpha[j] k(X[j], ·) + intercept, for any loss and any penalty Q(‖f‖).

    It works under jit, vmap and grad. Here `intercept` is the value of the constant. An `alpha` of shape
    (n, c) gives f values in R^c. With `centers`, alpha weights those points in place of X.
    """
    shape = as_numeric(alpha, "alpha").shape
    if np.isscalar(centers):
        raise TypeError(f"centers is {centers!r}. Pass the points themselves, such as sol.function.centers.")
    task = make_task(kernel, X, y, loss, weights, shape[1] if len(shape) == 2 else None, centers)
    alpha = task.coefficients(alpha, "alpha")
    if isinstance(intercept, bool) or np.shape(intercept) not in ((), shape[1:]):
        raise TypeError(f"intercept is {intercept!r}. Pass the value of the constant, such as sol.intercept.")
    _refuse_traced_memmap(task, alpha, intercept, penalty)
    Ka = task.space.evaluate(alpha)
    Q, norm2 = as_penalty(penalty), jnp.sum(alpha * Ka)
    # Ridge needs no root, which would lose its second derivative at α = 0.
    cost = Q.lam * norm2 if isinstance(Q, Ridge) else Q(safe_sqrt(norm2))
    value = mean_loss(task.loss, Ka + jnp.broadcast_to(jnp.asarray(intercept, Ka.dtype), Ka.shape)) + cost
    # A memmap can be read only while this call holds it.
    return value.block_until_ready() if isinstance(task.space.points[0], OnDisk) else value
