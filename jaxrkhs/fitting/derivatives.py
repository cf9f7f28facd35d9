"""The model of a traced fit, with its derivatives."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ..core import PyTree, T, dot, frozen, is_traced, jit_pass, retyped, surely, with_leaves, working_dtype
from ..core.errors import PrecisionWarning, warn
from ..core.widening import with_float64_derivative
from ..inference.derivative import attach
from ..inference.optimum import Fitted, Optimum
from ..objectives.penalties import Penalty, Ridge
from ..objectives.pieces import typical_curvature
from ..operators.features import FeatureDesign
from ..problem import Problem, RidgeProblem
from ..solvers.loop import Outcome
from ..space.stack import parts_of
from .model import Coefficients, Model, make_model

_SWAMPING = 0.2  # From this much `_rounding`, errors were measured to be as large as the derivatives.


def differentiable(
    problem: Problem, padded: Problem, Q: Penalty, outcome: Outcome, optimum: Optimum, numbers: PyTree
) -> tuple[Model, Fitted]:
    """`numbers` are λ, the norm and the objective. The optimum may have more digits than the problem."""
    variables, explicit = padded.variables(Q), isinstance(padded.design, FeatureDesign)

    def optimal() -> Array:
        return retyped((optimum if padded.design.is_primal else outcome).best.alpha)

    def attached(variables: Problem) -> Fitted:
        beta, *rest = retyped((outcome.best.beta, *numbers))
        fitted = attach(variables, own := retyped(optimum), Fitted(optimal(), beta, *rest))
        if not padded.design.is_primal:  # An exact fit falls short of tol before its derivatives fail.
            return fitted
        # These need no linear solve: the objective by the envelope theorem, and a ridge's own λ.
        sound = {"objective": fitted.objective} | ({"lam": fitted.lam} if isinstance(Q, Ridge) else {})
        return _unless_swamped(fitted, _rounding(own.problem))._replace(**sound)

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


@jit_pass
def _rounding(problem: RidgeProblem) -> Array:
    """The error in a change of α, as f feels it. Most of that change lies in K's null space, and cancels."""
    shape = (len(problem.share), *problem.survey.constant.shape)
    curvature = typical_curvature(problem.survey.pieces, shape).reshape(shape[0], -1).mean(1)
    diagonal = jnp.stack([span.diagonal for span in problem.spans]).max(0)
    return problem.span.epsilon * dot(problem.C * curvature, diagonal)


@jax.custom_jvp
def _unless_swamped(tree: T, rounding: Array) -> T:
    return tree


@_unless_swamped.defjvp
def _refuse(primals: PyTree, tangents: PyTree) -> PyTree:
    if surely(swamped := frozen(primals[1]) > _SWAMPING):
        warn(
            "penalty is so small beside k(x, x) that rounding swamps the derivatives of this fit, so all but "
            "those of its objective are NaN. Raise penalty, or centre and scale the columns of X.",
            PrecisionWarning,
        )
    return _unless_swamped(*primals), jax.tree.map(
        lambda own: own * jnp.where(swamped, jnp.nan, 1), tangents[0]
    )


def _weights(model: Model) -> list[Array]:
    parts: Any = parts_of(model.function)
    return [own._weights for own in parts]
