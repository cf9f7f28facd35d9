"""Choose a method for a problem, and run it."""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ..core.arrays import to_device
from ..linalg.definite import require_valid_operator
from ..linalg.lowrank import Factor, factorise
from ..objectives.convexity import require_convex, require_defined
from . import newton
from .descent import Descent
from .gap import certify
from .loop import Method, Outcome, Stopping, run
from .problem import Problem

# Up to this many rows, accuracy is cheap: fits go on to near rounding, and optax gets a full factor.
_SMALL = 2048


class Options(NamedTuple):
    solver: Any
    tol: float | None
    max_steps: int | None
    init: tuple[Array, Array] | None
    rng: np.random.Generator
    max_rank: int
    progress: bool | None
    check_definite: bool


def solve(problem: Problem, options: Options) -> Outcome:
    loss, data = problem
    n = len(data.share)

    def factor(rank: int) -> Factor:
        noise = to_device(options.rng.exponential(size=n) + 1e-30)
        return factorise(data.operator, noise, rank=min(rank, n, options.max_rank))

    # At this rank, rebuilding the preconditioner costs about as much as a few products with K.
    rank = min(max(128 * round(math.sqrt(n) / 16), 512), 2048)
    default = newton.Newton(problem, factor(rank))
    if options.check_definite:
        require_valid_operator(data.operator, default.factor, options.rng)
    method: Method = default
    if options.solver is not None:
        method = Descent(problem, factor(_SMALL) if n > rank else default.factor, options.solver, default)

    start = certify(problem, to_device(np.zeros(n)), data.survey.constant)
    if options.init is not None:
        warm = certify(problem, *options.init)
        start = warm if float(warm.objective) < float(start.objective) else start
    outcome = run(method, start, data.survey, _stopping(options, n), options.progress)

    z = np.asarray(outcome.best.Ka) + np.asarray(outcome.best.intercept)
    require_defined(loss, outcome.best.undefined, z)
    require_convex(loss, z)
    return outcome


def _stopping(options: Options, n: int) -> Stopping:
    default = options.solver is None
    max_steps = (newton.MAX_STEPS if default else 10_000) if options.max_steps is None else options.max_steps
    if options.tol is not None:
        return Stopping(options.tol, None, max_steps)
    goals = (1e-3, 1e-3) if not default else (1e-10, 1e-10) if n <= _SMALL else (1e-6, 1e-3)
    return Stopping(1e-3, goals, max_steps)
