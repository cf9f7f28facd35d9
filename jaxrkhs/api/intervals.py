"""With one input, the shortcuts in `rk.constraints` hold between their points, by the exchange method.

The problem is posed again with the points at which a fit fails, until there are none.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from ..core import Batch, PyTree, callers_dtype, fetch, frozen, surely, to_device
from ..core.checks import as_rows
from ..core.padding import take
from ..core.times import TIMES
from ..fitting.between import Interval
from ..fitting.pipeline import Fit
from ..objectives.terms import Bounds
from ..problem import Problem, Status
from .arguments import Arguments
from .sites import numeric_columns
from .terms import Constraint, Shortcut

_ROUNDS = 24  # About six are usual.
_AIM = 0.5  # Of the miss that is allowed. The points themselves may take the rest.

Intervals = dict[int, Interval]  # By the number of the constraint.


def intervals_of(problem: Problem, arguments: Arguments) -> Intervals:
    return dict(_intervals(problem, arguments)) if arguments.constraints else {}


def _intervals(problem: Problem, arguments: Arguments) -> Iterator[tuple[int, Interval]]:
    kernels, leaves = list(problem.design.kernels), jax.tree.leaves(problem.design.generators)
    if any(kernel._encodes() for kernel in kernels) or any(leaf.dtype.kind != "f" for leaf in leaves):
        return  # Nothing lies between discrete inputs.
    for i, (own, bounds) in enumerate(zip(arguments.constraints, _bounds(problem), strict=True)):
        if not isinstance(own, Shortcut):
            continue
        X = numeric_columns(kernels, own.X, arguments.X)
        first, *others = jax.tree.leaves(rows := as_rows(X, "X", TIMES))
        _, limits = fetch(frozen((bounds.low, bounds.high)))
        # Bounds that vary by row say nothing of what lies between the rows.
        level = all(
            not np.shape(cast(Any, a)) or surely((b == b[:1]).all())
            for a, b in zip((own.low, own.high), limits, strict=True)
        )
        if level and not others and first.size == len(first) > 1:
            points, (low, high) = fetch(frozen(first))[1].ravel(), limits
            rough = any(0 < own._order < kernel._smoothness() <= own._order + 1 for kernel in kernels)
            yield i, Interval(points, partial(_like, X, rows), own._order, own._read, low[0], high[0], rough)


def _bounds(problem: Problem) -> list[Bounds]:
    return [term for term in problem.loss.terms if isinstance(term, Bounds)]


def _like(X: Batch, rows: PyTree, t: Any) -> Batch:
    if hasattr(X, "columns"):
        return type(X)(dict.fromkeys(X.columns, t))
    return jax.tree.map(lambda leaf: t.reshape(-1, *leaf.shape[1:]), rows)


def throughout(
    problem: Problem, arguments: Arguments, *solvers: Callable[[Problem], list[Fit]]
) -> tuple[Problem, Intervals, list[Fit]]:
    """The problem with enough points for the fits of each solver in turn; and those of the last, measured."""
    posed, given, fits = problem, intervals_of(problem, arguments), list[Fit]()
    intervals = dict(given)
    for solver in solvers:
        for left in reversed(range(_ROUNDS)):
            fits, failures = measured(solver(posed), intervals)
            new = {i: intervals[i].mended(t, miss, len(given[i].points)) for i, (t, miss) in failures.items()}
            if not left or all(own is intervals[i] for i, own in new.items()):
                break
            intervals |= new
            posed = _posed_again(problem, arguments, intervals)
    return posed, intervals, fits


def measured(fits: list[Fit], intervals: Intervals) -> tuple[list[Fit], dict[int, np.ndarray]]:
    """The fits with their true violations; and where those that are concrete fail, and by how much."""
    results, failures = [], dict[int, list[np.ndarray]]()
    for fit in fits:
        for i, interval in intervals.items():
            t, miss, excess = interval.misses(*frozen((fit.model, fit.allowed[i])))
            xp, (violation, _) = fetch((fit.violation, miss))
            violation = to_device(xp.maximum(violation, miss.max()), callers_dtype())
            facts = fit.outcome.facts
            facts = facts and facts._replace(strays=facts.strays | (excess > 1).any())
            fit = fit._replace(violation=violation, outcome=fit.outcome._replace(facts=facts))
            if xp is np and (fit.converged or fit.status == Status.BETWEEN) and (bad := excess > _AIM).any():
                failures.setdefault(i, []).append(np.stack([t[bad], miss[bad]]))
        results.append(fit)
    return results, {i: np.hstack(own) for i, own in failures.items()}


def _posed_again(problem: Problem, arguments: Arguments, intervals: Intervals) -> Problem:
    """It keeps the problem's kernels, losses and penalties, which `tune` may have changed."""
    constraints = list(arguments.constraints)
    for i, own in intervals.items():
        given, observe = _bounds(problem)[i], constraints[i].observe
        low, high = take((given.low, given.high), np.zeros(len(own.places), int))
        observe = partial(_difference, own.order, own.step) if own.step else observe
        constraints[i] = Constraint(own.as_rows(own.places), observe=observe, low=low, high=high)
    bounds = _bounds(new := arguments._replace(constraints=constraints).pose())
    loss = new.loss.with_terms([*problem.loss.terms[: -len(bounds)], *bounds])
    design = dataclasses.replace(new.design, kernels=problem.design.kernels)
    return new._replace(design=design, loss=loss, penalties=problem.penalties)


def _difference(order: int, step: float, f: Callable[[PyTree], Any], x: PyTree) -> Any:
    values = [f(jax.tree.map(partial(jnp.add, (j - order / 2) * step), x)) for j in range(order + 1)]
    return jnp.diff(jnp.stack(values), order, 0)[0] / step**order
