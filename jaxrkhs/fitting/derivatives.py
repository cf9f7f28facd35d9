"""The model of a traced fit, with its derivatives."""

from typing import Any

import equinox as eqx
import jax
from jax import Array

from ..core import PyTree, frozen, is_traced, retyped, with_leaves, working_dtype
from ..core.widening import with_float64_derivative
from ..inference.derivative import attach
from ..inference.optimum import Fitted, Optimum
from ..objectives.penalties import Penalty
from ..operators.features import FeatureDesign
from ..problem import Problem
from ..solvers.loop import Outcome
from ..space.stack import parts_of
from .model import Coefficients, Model, make_model


def differentiable(
    problem: Problem, padded: Problem, Q: Penalty, outcome: Outcome, optimum: Optimum, numbers: PyTree
) -> tuple[Model, Fitted]:
    """`numbers` are λ, the norm and the objective. The optimum may have more digits than the problem."""
    variables, explicit = padded.variables(Q), isinstance(padded.design, FeatureDesign)

    def optimal() -> Array:
        return retyped((optimum if padded.design.is_primal else outcome).best.alpha)

    def attached(variables: Problem) -> Fitted:
        beta, *rest = retyped((outcome.best.beta, *numbers))
        return attach(variables, retyped(optimum), Fitted(optimal(), beta, *rest))

    def model(given: Problem, variables: Problem, fitted: Fitted) -> Model:
        found = Coefficients(fitted.alpha, retyped(outcome.best.alpha), optimal(), fitted.beta)
        return make_model(given, variables.design, retyped(optimum.problem.spans), found)

    if optimum.best.alpha.dtype == working_dtype():
        return model(problem, variables, fitted := attached(variables)), fitted
    leaves, fixed, given = jax.tree.leaves(variables), *frozen((variables, problem))
    moving = [i for i, leaf in enumerate(leaves) if is_traced(leaf)]

    def results(values: list[Array]) -> tuple[Fitted, list[Array]]:
        """With features, most of α lies in K's null space, and its rounding would swamp the weights."""
        fitted = attached(own := with_leaves(retyped(fixed), moving, values))
        return fitted, _weights(model(given, own, fitted)) if explicit else []

    fitted, weights = with_float64_derivative(results, [leaves[i] for i in moving])
    found = model(problem, variables, fitted)
    return eqx.tree_at(_weights, found, weights) if explicit else found, fitted


def _weights(model: Model) -> list[Array]:
    parts: Any = parts_of(model.function)
    return [own._weights for own in parts]
