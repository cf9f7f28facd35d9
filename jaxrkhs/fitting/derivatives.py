"""The model of a fit, with its derivatives."""

from typing import NamedTuple

from ..core import PyTree, callers_dtype, retyped, working_dtype
from ..core.widening import widely
from ..inference.derivative import attach
from ..inference.optimum import Fitted, Optimum
from ..objectives.penalties import Penalty
from ..operators.nystrom import on_centres
from ..operators.span import Span
from ..problem import Iterate, Problem
from .model import Coefficients, Model, make_model


class Anchor(NamedTuple):
    """What the derivatives need from the solver. Only the optimum may have more digits than the caller."""

    optimum: Optimum
    wide: bool  # Whether it has.
    spans: tuple[Span, ...]  # Those of centres or features.
    found: Coefficients

    @classmethod
    def of(cls, optimum: Optimum, best: Iterate) -> "Anchor":
        """`best` is the fit that the user gets."""
        spans = () if optimum.problem.span.exact else optimum.problem.spans
        own, dual = (on_centres(spans, best.alpha), optimum.best.alpha) if spans else (best.alpha,) * 2
        narrow = retyped((spans, Coefficients(dual, own, dual, best.beta)), callers_dtype())
        return cls(optimum, callers_dtype() != working_dtype(), *narrow)


def differentiable(
    problem: Problem, padded: Problem, Q: Penalty, anchor: Anchor, numbers: PyTree
) -> tuple[Model, Fitted]:
    """`numbers` are λ, the norm and the objective."""
    variables, found = padded.variables(Q), anchor.found
    given = anchor.optimum, (fitted := Fitted(found.alpha, found.beta, *numbers))

    def attached(variables: Problem, given: tuple[Optimum, Fitted]) -> Fitted:
        return attach(variables, given[0], retyped(given[1]))

    fitted = widely(attached, variables, given, fitted) if anchor.wide else attached(variables, given)
    found = found._replace(alpha=fitted.alpha, beta=fitted.beta)
    return make_model(problem, variables.design, anchor.spans, found), fitted
