"""`fit`, `path` and `objective`."""

from collections.abc import Iterable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from jax import Array
from jax.sharding import Mesh

from ..core import (
    Batch,
    Key,
    Numbers,
    callers_dtype,
    eagerly,
    frozen,
    if_concrete,
    is_eager,
    is_traced,
    on_host,
    retyped,
)
from ..core.checks import as_numeric
from ..core.devices import on_one_device
from ..core.differentiated import Differentiated, told_if_differentiated
from ..core.dtypes import in_float64_unless_traced
from ..core.tracing import require_eager
from ..fitting.folds import Folds
from ..fitting.pipeline import Built, Fit, refuse_traced_memmap, solve
from ..kernels import Kernels
from ..objectives.losses import LossLike
from ..objectives.penalties import PenaltyLike, as_penalty
from ..operators.ondisk import OnDisk
from ..problem import Problem, Solution, Start
from ..problem.split import Split
from ..solvers.stopping import Optimiser, Settings
from .arguments import Arguments, additions, as_alpha, as_start, checked
from .intervals import Intervals, intervals_of, measured, throughout
from .placement import bring_home, budget_for, require_agreement
from .report import report
from .terms import Constraint, Observe, Term


def fit(
    kernel: Kernels,
    X: Batch,
    y: Batch,
    *,
    loss: LossLike,
    penalty: PenaltyLike,
    weights: Batch = None,
    intercept: bool | Sequence[bool] = False,
    observe: Observe | None = None,
    terms: Sequence[Term] = (),
    constraints: Sequence[Constraint] = (),
    basis: Any = None,
    outputs: int | None = None,
    solver: Optimiser | None = None,
    centers: Batch = None,
    tol: float | None = None,
    max_steps: int | None = None,
    init: Batch = None,
    key: Key = None,
    memory: float | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    warn: bool = True,
) -> Solution:
    """Minimise J(f) = mean of loss(y_i, f(x_i)) + Q(‖f‖) over the kernel's space, and bound the error.

    It works under jit and vmap, and has derivatives in everything that it reads.

    Args:
        kernel: a kernel, or a function of one pair of points; or a list of them, one for each output.
        X: the points, counted along the first axis.
        y: an array with one row for each point, or a dict, tuple or DataFrame of such fields.
        loss: `loss(y_i, f_i)` for one sample, written with jax.numpy. Or a list of n functions of
            f_i, with `y=None`. Or an `rk.losses.Coupled`. Kinks are allowed, and so is jnp.inf outside an
            interval. A convex loss gets a gap; for any other, `status` says what was found.
        penalty: a number λ for λ‖f‖², a nondecreasing function Q(r) of r = ‖f‖, or one of `rk.penalties`.
        weights: turn the mean into Σ w_i ℓ_i / Σ w_i.
        intercept: whether to fit an unpenalised constant as well; or a list, with an entry for each output.
        observe: `observe(f, x)` gives what a row's loss sees in place of f(x): a number or a short vector,
            linear in f, such as `jax.grad(f)(x)`. Here f is the whole model, at one point.
        terms: each `rk.Term` adds a loss on other rows to J.
        constraints: each `rk.Constraint`, or one of `rk.constraints`, bounds f or an observation of it.
            With one input the latter hold between their points too, except under jit and vmap.
        basis: a function of one point, whose values are fitted without a penalty; or a list, with a function
            or None for each output.
        outputs: c gives f values in R^c. The loss sees the whole vector, and ‖f‖² sums over the outputs.
        solver: an optax optimiser, in place of the default method.
        centers: restrict f to the span of these points, or of this many rows of X chosen uniformly. The gap
            is then that of the restricted problem. X may then be a NumPy memmap, which stays on disk.
        tol: stop once gap ≤ tol · (J − mean of inf ℓ_i), up to rounding. By default the fit has converged
            at 1e-3, and the default method goes further on smooth losses and on small problems.
        max_steps: for each ridge fit. By default 200, or 10,000 for an optax optimiser.
        init: a warm start: a `Solution` or `Function` on as many centres, or coefficients α.
        key: a JAX key or an integer seed for the preconditioner and the centres. The default is fixed.
        memory: a budget in bytes on each device for K and its factor. K is recomputed at each use if it
            does not fit, or if that is quicker.
        mesh: a `jax.sharding.Mesh`, whose devices share the rows of K and of the solver's vectors. If it
            spans several processes, each passes its own rows of X, y and weights.
        progress: whether to show a bar. By default, long fits show one in a terminal or a notebook.
        warn: whether a fit that falls short says so. Under jit and vmap that takes a callback, which
            `jax.export` refuses.

    Returns:
        A `Solution`. If it missed `tol`, `converged` is false and a `ConvergenceWarning` says why.
    """
    options = {"weights": weights, "intercept": intercept, "outputs": outputs, "solver": solver, "tol": tol}
    options |= {"max_steps": max_steps, "init": init, "key": key, "memory": memory, "progress": progress}
    options |= {"observe": observe, "terms": terms, "constraints": constraints, "basis": basis, "warn": warn}
    return path(kernel, X, y, loss=loss, penalties=[penalty], centers=centers, mesh=mesh, **options)[0]


_DEFAULTS: dict[str, Any] = dict(fit.__kwdefaults__ or {})


@on_one_device
@in_float64_unless_traced
def path(
    kernel: Kernels,
    X: Batch,
    y: Batch,
    *,
    loss: LossLike,
    penalties: Iterable[PenaltyLike],
    weights: Batch = None,
    intercept: bool | Sequence[bool] = False,
    observe: Observe | None = None,
    terms: Sequence[Term] = (),
    constraints: Sequence[Constraint] = (),
    basis: Any = None,
    outputs: int | None = None,
    solver: Optimiser | None = None,
    centers: Batch = None,
    tol: float | None = None,
    max_steps: int | None = None,
    init: Batch = None,
    key: Key = None,
    memory: float | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    warn: bool = True,
) -> list[Solution]:
    """`fit` for each of the penalties, in the order given. The fits share K, its factor and warm starts."""
    options = {name: value for name, value in locals().items() if name in _DEFAULTS}
    arguments, settings = read_call(kernel, X, y, loss, penalties, options)
    return solutions(arguments.pose(), arguments, settings, init)


def read_call(
    kernel: Kernels,
    X: Batch,
    y: Batch,
    loss: LossLike,
    penalties: Iterable[PenaltyLike],
    options: dict[str, Any],
) -> tuple[Arguments, Settings]:
    """`options` has any of those of `fit`. The caller deals with `init`."""
    if unknown := sorted(set(options) - set(_DEFAULTS)):
        raise TypeError(f"{unknown[0]} is not an argument here. The further ones are {', '.join(_DEFAULTS)}.")
    o = SimpleNamespace(**(_DEFAULTS | options))
    settings = checked(Settings(o.solver, o.tol, o.max_steps, o.key, o.memory, o.progress, o.warn))
    if not np.iterable(penalties) or not (given := list(penalties)):
        raise TypeError(f"penalties is {penalties!r}. Pass a list of them, such as np.logspace(-6, -1, 20).")
    settings = settings._replace(memory=budget_for(kernel, X, o.outputs, o.centers, o.mesh, o.memory))
    usual = o.weights, o.intercept, o.outputs, o.centers, o.mesh, o.key, given
    return Arguments(
        kernel, X, y, loss, *usual, **additions(o.observe, o.terms, o.constraints, o.basis)
    ), settings


def pose_concrete(name: str, arguments: Arguments) -> Problem:
    """For a function that decides on the host, in one process."""
    require_eager(name, problem := arguments.pose())
    if problem.design.is_shared:
        raise TypeError(
            f"{name} cannot use a mesh of several processes. Run it in one, with centers for many rows."
        )
    return problem


def solutions(
    problem: Problem, arguments: Arguments, settings: Settings, init: Batch = None
) -> list[Solution]:
    def solved(told: Differentiated, problem: Problem, padded: Problem, start: Start) -> list[Solution]:
        own = settings._replace(exacting=bool(told), any_form=told == Differentiated.AT_ONCE)
        fits, _ = measured(fits_of(problem, padded, own, start), held or intervals_of(problem, arguments))
        return reported(fits, problem, own)

    held: Intervals = {}
    if intervals_of(problem, arguments) and is_eager(frozen((problem, init))):
        problem, held, fits = throughout(problem, arguments, partial(_without_derivatives, settings, init))
        if not is_traced(problem):
            return reported(fits, problem, settings)
    padded = problem.padded(settings.memory)
    start = frozen(as_start(problem, padded, init))
    return told_if_differentiated(solved, problem, padded, start, closes=settings.optimiser is not None)


def _without_derivatives(settings: Settings, init: Batch, problem: Problem) -> list[Fit]:
    problem, init = frozen((problem, init))
    return eagerly(fits_of)(problem, problem.padded(settings.memory), settings, init)


def held_in_folds(problem: Problem, arguments: Arguments, settings: Settings, split: Split) -> Problem:
    """With the points that its constraints need, to hold between them in its own fit and in every fold's."""
    whole = partial(_without_derivatives, settings, None)
    each = lambda own: [*whole(own), *(fit.alone for fit in Folds(own, settings, split).fits() if fit.alone)]
    return throughout(problem, arguments, whole, each)[0] if intervals_of(problem, arguments) else problem


def fits_of(
    problem: Problem, padded: Problem, settings: Settings, init: Batch, built: Built = None
) -> list[Fit]:
    start = as_start(problem, padded, init)
    require_agreement(frozen(padded), settings, frozen(start))
    return solve(problem, padded, settings, start, built)


def reported(fits: list[Fit], problem: Problem, settings: Settings) -> list[Solution]:
    pairs = zip(fits, problem.penalties, strict=True)
    reports = [report(*pair, settings, problem.design, bool(problem.frame)) for pair in pairs]
    return bring_home(problem.design, reports)


@on_one_device
@in_float64_unless_traced
def objective(
    kernel: Kernels,
    X: Batch,
    y: Batch,
    alpha: Numbers,
    *,
    loss: LossLike,
    penalty: PenaltyLike,
    weights: Batch = None,
    intercept: Any = 0.0,
    centers: Batch = None,
) -> Array:
    """J at f = Σ alpha[j] k(X[j], ·) + intercept, for any loss and any penalty Q(‖f‖).

    It works under jit, vmap and grad. Here `intercept` is the value of the constant. An `alpha` of shape
    (n, c) gives f values in R^c. With `centers`, alpha weights those points in place of X.
    """
    shape = as_numeric(alpha, "alpha").shape
    if np.isscalar(centers):
        raise TypeError(f"centers is {centers!r}. Pass the points themselves, such as sol.function.centers.")
    outputs, is_zero = shape[1] if len(shape) == 2 else None, if_concrete(lambda b: not np.asarray(b).any())
    problem = Arguments(kernel, X, y, loss, weights, not is_zero(intercept), outputs, centers).pose()
    design, alpha = retyped(problem.design), as_alpha(problem, alpha, "alpha")
    if isinstance(intercept, bool) or np.shape(intercept) not in ((), shape[1:]):
        raise TypeError(f"intercept is {intercept!r}. Pass the value of the constant, such as sol.intercept.")
    refuse_traced_memmap(problem, alpha, intercept, penalty)
    value = problem._replace(design=design, penalties=(as_penalty(penalty),)).objective(alpha, intercept)
    if value.dtype != (dtype := callers_dtype()):
        limits, size = np.finfo(dtype), abs(float(value))
        return (
            on_host(value) if 0 < size < limits.tiny or limits.max < size < np.inf else retyped(value, dtype)
        )
    # A memmap can be read only while this call holds it.
    return value.block_until_ready() if isinstance(design.points[0], OnDisk) else value
