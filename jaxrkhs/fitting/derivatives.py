"""The model of a traced fit, with its derivatives."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, dot, eagerly, frozen, in_float64, is_traced, retyped, with_leaves, working_dtype
from ..inference.derivative import attach
from ..inference.optimum import Fitted, Optimum
from ..objectives.penalties import Penalty
from ..operators.features import FeatureDesign
from ..problem import Problem
from ..solvers.loop import Outcome
from ..space.stack import parts_of
from .model import Coefficients, Model, make_model

Moving = tuple[Model, Fitted]

_LARGEST_JACOBIAN = 2**26


def differentiable(
    problem: Problem, padded: Problem, Q: Penalty, outcome: Outcome, optimum: Optimum, numbers: PyTree
) -> Moving:
    """`numbers` are λ, the norm and the objective. The optimum may have more digits than the problem."""

    def at(variables: Problem, given: Problem) -> Moving:
        best, own, rest = retyped((outcome.best, optimum, numbers))
        alpha = own.best.alpha if variables.design.is_primal else best.alpha
        fitted = attach(variables, own, Fitted(alpha, best.beta, *rest))
        found = Coefficients(fitted.alpha, best.alpha, alpha, fitted.beta)
        return make_model(given, variables.design, own.problem.spans, found), fitted

    found = at(variables := padded.variables(Q), problem)
    if not isinstance(padded.design, FeatureDesign) or optimum.best.alpha.dtype == working_dtype():
        return found
    # Most of α lies in K's null space, and in float32 the rounding of its derivative swamps that of w.
    leaves, fixed, given = jax.tree.leaves(variables), *frozen((variables, problem))
    moving = [i for i, leaf in enumerate(leaves) if is_traced(leaf)]
    few = lambda values: _few(at(with_leaves(retyped(fixed), moving, values), given))
    return eqx.tree_at(_few, found, _sharpened(few, _few(found), [leaves[i] for i in moving]))


def _few(found: Moving) -> list[Array]:
    """All that a fit in features gives, except α."""
    (function, intercept, trend, _), fitted = found
    parts: Any = parts_of(function)
    rest = intercept, fitted.norm, fitted.objective, *([trend.beta] if trend else [])
    return [*(own._weights for own in parts), *rest]


def _sharpened(fn: Callable[[list[Array]], list[Array]], results: list[Array], values: list[Array]) -> Any:
    """results = fn(values), with a first derivative from the Jacobian in float64, unless that is large."""
    if sum(map(jnp.size, results)) * sum(map(jnp.size, values)) > _LARGEST_JACOBIAN:
        return results

    @eagerly
    def jacobian(values: list[Array]) -> PyTree:
        with in_float64():
            return jax.tree.map(np.asarray, jax.jacrev(fn)(retyped(values)))

    def derivative(primals: PyTree, tangents: PyTree) -> PyTree:
        if is_traced(primals):  # A derivative of this derivative is being taken.
            return same(*primals), tangents[0]
        along = lambda J, v, like: dot(retyped(J).reshape(like.size, -1), v.ravel()).reshape(like.shape)
        rows = zip(jacobian(primals[1]), primals[0], strict=True)
        changes = [[along(J, v, like) for J, v in zip(row, tangents[1], strict=True)] for row, like in rows]
        return primals[0], list(map(sum, changes))

    same = jax.custom_jvp(lambda results, values: results)
    same.defjvp(derivative)
    return same(results, values)
