"""`fit` and `objective`: check the arguments, assemble the problem, and report the outcome."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .core.arrays import as_count, as_numeric, count_rows, dot, is_traced, safe_sqrt, to_device, working_dtype
from .core.compiling import is_staging
from .core.errors import ENABLE_FLOAT64, ConvergenceWarning, TooLargeError, warn
from .core.userfunction import explain_tracing
from .kernels.inputs import prepare
from .kernels.points import Points
from .linalg.gram import as_coefficients, matvec
from .linalg.memory import available_bytes, show_bytes
from .linalg.operators import make_operator
from .objectives.convexity import require_usable
from .objectives.penalties import Ridge, as_penalty, as_ridge
from .objectives.rowloss import make_row_loss, mean_loss
from .objectives.survey import survey
from .solvers.loop import Outcome
from .solvers.problem import Data, Problem
from .solvers.solution import Solution, Status
from .solvers.solve import Options, solve
from .space.function import Function


def fit(
    kernel: Any,
    X: Any,
    y: Any,
    *,
    loss: Any,
    penalty: Any,
    weights: Any = None,
    intercept: bool = False,
    solver: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    init: Any = None,
    key: Any = None,
    memory: float | None = None,
    progress: bool | None = None,
) -> Solution:
    """Minimise J(f) = mean of loss(y_i, f(x_i)) + λ‖f‖² over the kernel's space, and bound the error.

    Args:
        kernel: a kernel, or a function of one pair of points.
        X: the points, counted along the first axis.
        y: an array with one row for each point, or a dict, tuple or DataFrame of such fields.
        loss: `loss(y_i, f_i)` for one sample, written with jax.numpy. It must be convex in f and finite
            at f = 0. Kinks are allowed, and so is jnp.inf outside an interval.
        penalty: λ > 0, as a number, as `penalties.Ridge(λ)` or as `lambda r: λ * r**2`.
        weights: turn the mean into Σ w_i ℓ_i / Σ w_i.
        intercept: whether to fit an unpenalised constant as well.
        solver: an optax optimiser, in place of the default method.
        tol: stop once gap ≤ tol · (J − mean of inf ℓ_i), up to rounding. By default the fit has converged
            at 1e-3, and the default method goes further on smooth losses and on small problems.
        max_steps: by default 200, or 10,000 for an optax optimiser.
        init: a warm start: a `Solution` or `Function` on as many points, or coefficients α.
        key: a JAX key or an integer seed for the preconditioner. The default is fixed.
        memory: a budget in bytes for K and its factor. If K does not fit, it is recomputed at each use.
        progress: whether to show a bar. By default, long fits show one in a terminal.

    Returns:
        A `Solution`. If it missed `tol`, `converged` is false and a `ConvergenceWarning` says why.
    """
    _check_options(intercept, solver, tol, memory)
    max_steps = None if max_steps is None else as_count(max_steps, "max_steps", least=0)
    kernel, points = prepare(kernel, X)
    n = count_rows(points.values)
    rows = make_row_loss(loss, y, weights, n)
    if is_traced(kernel, points, rows, penalty, init, key) or is_staging():
        raise TypeError(
            "fit cannot run under jit, vmap or grad. Call it outside; the Solution that it returns, "
            "rk.gram and rk.objective all work under them."
        )
    ridge = as_ridge(penalty)
    start = None if init is None else _warm_start(init, points, intercept)
    store, max_rank = _plan_memory(n, memory)

    require_usable(rows)
    found = survey(rows, intercept)
    data = Data(
        make_operator(kernel, points, store), rows.share, ridge.lam, to_device(intercept, bool), found
    )
    options = Options(solver, tol, max_steps, start, _rng(key), max_rank, progress, not kernel._proven())
    outcome = solve(Problem(rows, data), options)

    if outcome.status != Status.CONVERGED:
        warn(_explain(outcome, ridge, solver), ConvergenceWarning)
    best = outcome.best
    return Solution(
        function=Function(kernel, points, best.alpha),
        intercept=best.intercept,
        penalty=ridge,
        norm=to_device(np.sqrt(max(np.asarray(best.alpha, float) @ np.asarray(best.Ka, float), 0))),
        objective=best.objective,
        gap=best.gap,
        converged=to_device(outcome.status == Status.CONVERGED, bool),
        steps=to_device(outcome.steps, np.int32),
        history=outcome.history,
        _status=to_device(outcome.status, np.int32),
    )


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
) -> Array:
    """J at f = Σ alpha[j] k(X[j], ·) + intercept, for any loss and any penalty Q(‖f‖).

    It works under jit, vmap and grad. Here `intercept` is the value of the constant.
    """
    kernel, points = prepare(kernel, X)
    n = count_rows(points.values)
    alpha = as_coefficients(alpha, "alpha", points)
    if alpha.size != n:
        raise ValueError(f"alpha has shape {alpha.shape}. Pass one coefficient for each of the {n} points.")
    if np.ndim(intercept) or isinstance(intercept, bool):
        raise TypeError(f"intercept is {intercept!r}. Pass the value of the constant, such as sol.intercept.")
    Ka = matvec(kernel, points, None, alpha.reshape(n))
    Q, norm2 = as_penalty(penalty), dot(alpha.reshape(n), Ka)
    with explain_tracing("penalty"):
        # Ridge needs no root, which would lose its second derivative at α = 0.
        cost = Q.lam * norm2 if isinstance(Q, Ridge) else Q(safe_sqrt(norm2))
    return mean_loss(make_row_loss(loss, y, weights, n), Ka + intercept) + cost


def _check_options(intercept: Any, solver: Any, tol: Any, memory: Any) -> None:
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(f"intercept is {intercept!r}. Pass True to fit a constant, or False.")
    if solver is not None and not (hasattr(solver, "init") and hasattr(solver, "update")):
        raise TypeError(f"solver is {solver!r}. Pass None, or an optax optimiser such as optax.adam(0.05).")
    for name, value in (("tol", tol), ("memory", memory)):
        if value is not None and (np.ndim(value) or not 0 <= as_numeric(value, name) < np.inf):
            raise ValueError(f"{name} is {value!r}. Pass None, or a finite number that is at least 0.")


def _warm_start(init: Any, points: Points, intercept: bool) -> tuple[Array, Array]:
    alpha = as_coefficients(init.alpha if isinstance(init, Solution | Function) else init, "init", points)
    if alpha.size != len(alpha):
        raise ValueError(f"init has shape {alpha.shape}. Pass one coefficient for each point.")
    constant = init.intercept if intercept and isinstance(init, Solution) else 0.0
    return to_device(np.ravel(np.asarray(alpha))), to_device(constant)


def _plan_memory(n: int, memory: float | None) -> tuple[bool, int]:
    """Whether to store K, and the largest rank of a factor, counting its working copies."""
    budget = 0.8 * available_bytes() if memory is None else memory
    row = n * working_dtype().itemsize
    store = row * (n + 4 * min(n, 1024)) <= budget
    rank = int(min((budget - store * n * row) / (4 * row), n))
    if rank < min(n, 8):
        raise TooLargeError(
            f"A fit on {n} rows needs at least {show_bytes(4 * min(n, 8) * row)}, and memory allows "
            f"{show_bytes(budget)}. The unit of memory is bytes; raise it, or use fewer rows."
        )
    return store, rank if rank == n or rank < 128 else rank - rank % 128


def _rng(key: Any) -> np.random.Generator:
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    seed = np.ravel(np.asarray(0 if key is None else key))
    if seed.dtype.kind not in "iu":
        raise TypeError(f"key is {key!r}. Pass jax.random.key(0) or an integer.")
    return np.random.default_rng(seed.astype(np.uint64))


def _explain(outcome: Outcome, ridge: Ridge, solver: Any) -> str:
    lam, dtype = float(ridge.lam), working_dtype()
    more_digits = f", or {ENABLE_FLOAT64}" if dtype != np.float64 else " or tol"
    precision = f"At λ = {lam:.3g} the problem needs more digits than {dtype} has. Raise λ{more_digits}."
    if abs(float(outcome.best.intercept)) > 1e3 * np.std(np.asarray(outcome.best.Ka)) > 0:
        precision += " The intercept takes up most of the digits, so first subtract an offset from y."
    tuning = "" if solver is None else ", change the learning rate or let it decay, or use solver=None"
    remedy = {
        Status.MAX_STEPS: f"Raise max_steps{tuning}; init=sol continues from here.",
        Status.PRECISION: precision,
        Status.STUCK: f"Write the loss so that it cannot overflow, raise λ{more_digits}."
        if solver is None
        else "Lengthen its schedule, or use solver=None.",
        Status.DIVERGED: "Lower the learning rate, or use solver=None.",
    }[outcome.status]
    if outcome.status != Status.PRECISION and float(outcome.best.noise) > outcome.required:
        remedy += f" {precision}"
    return (
        f"{outcome.status.message} After {outcome.steps} steps the objective is "
        f"{float(outcome.best.objective):.6g} and the gap is {float(outcome.best.gap):.3g}, "
        f"where tol needs {outcome.required:.3g}. {remedy}"
    )
