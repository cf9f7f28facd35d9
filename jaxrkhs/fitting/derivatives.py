"""The model of a traced fit, with its derivatives."""

import jax
from jax import Array

from ..core import PyTree, frozen, is_traced, retyped, with_leaves, working_dtype
from ..core.widening import with_float64_derivative
from ..inference.derivative import attach
from ..inference.optimum import Fitted, Optimum
from ..objectives.penalties import Penalty
from ..problem import Problem
from ..solvers.loop import Outcome
from .model import Coefficients, Model, make_model


def differentiable(
    problem: Problem, padded: Problem, Q: Penalty, outcome: Outcome, optimum: Optimum, numbers: PyTree
) -> tuple[Model, Fitted]:
    """`numbers` are λ, the norm and the objective. The optimum may have more digits than the problem."""
    variables, alpha = padded.variables(Q), (optimum if padded.design.is_primal else outcome).best.alpha

    def attached(variables: Problem) -> Fitted:
        return attach(variables, *retyped((optimum, Fitted(alpha, outcome.best.beta, *numbers))))

    if optimum.best.alpha.dtype == working_dtype():
        fitted = attached(variables)
    else:
        leaves, fixed = jax.tree.leaves(variables), frozen(variables)
        moving = [i for i, leaf in enumerate(leaves) if is_traced(leaf)]

        def of(values: list[Array]) -> Fitted:
            return attached(with_leaves(retyped(fixed), moving, values))

        fitted = with_float64_derivative(of, [leaves[i] for i in moving])
    found = Coefficients(fitted.alpha, *retyped((outcome.best.alpha, alpha)), fitted.beta)
    return make_model(problem, variables.design, retyped(optimum.problem.spans), found), fitted
