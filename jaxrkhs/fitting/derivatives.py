"""The model of a fit, with its derivatives."""

import dataclasses
from typing import Any, NamedTuple

from ..core import PyTree, callers_dtype, retyped, working_dtype
from ..core.padding import take
from ..core.widening import widely
from ..inference.derivative import attach
from ..inference.optimum import Fitted, Optimum
from ..objectives.penalties import Penalty
from ..operators.design import Design
from ..operators.nystrom import on_centres
from ..operators.observed.design import ObservedDesign
from ..operators.span import Span
from ..problem import Iterate, Problem
from ..space.digits import InDigits, delicate_leaves, digits_of
from ..space.function import Function
from ..space.stack import Stack, parts_of
from .model import Coefficients, Model, make_function, make_model


class Anchor(NamedTuple):
    """What the derivatives need from the solver. `spans` and `found` have the caller's precision."""

    optimum: Optimum
    wide: bool  # Whether the rest has more digits.
    spans: tuple[Span, ...]  # Those of centres or features.
    found: Coefficients
    unrounded: Coefficients | None  # If the function is to be `InDigits`.

    @classmethod
    def of(cls, optimum: Optimum, best: Iterate, in_digits: bool) -> "Anchor":
        """`best` is the fit that the user gets."""
        spans = () if optimum.problem.span.exact else optimum.problem.spans
        own, dual = (on_centres(spans, best.alpha), optimum.best.alpha) if spans else (best.alpha,) * 2
        found = Coefficients(dual, own, dual, best.beta)
        narrow = retyped((spans, found), callers_dtype())
        return cls(optimum, callers_dtype() != working_dtype(), *narrow, found if in_digits else None)


def differentiable(
    problem: Problem, padded: Problem, Q: Penalty, anchor: Anchor, numbers: PyTree
) -> tuple[Model, Fitted]:
    """`numbers` are λ, the norm and the objective."""
    variables, found, size = padded.variables(Q), anchor.found, problem.design.size
    fitted = Fitted(found.alpha, found.beta, *numbers)
    given = anchor.optimum, fitted, anchor.unrounded

    def parts(design: Design, spans: tuple[Span, ...], found: Coefficients) -> tuple[Function, ...]:
        return parts_of(make_function(_cropped(design, size), design, spans, found))

    # The kernel and the points of such a function must come out of the same operation as its coefficients.
    like = parts(variables.design, anchor.spans, found) if anchor.unrounded else ()
    positions = list(map(delicate_leaves, like))

    def attached(variables: Problem, given: tuple[Optimum, Fitted, Any]) -> tuple[Fitted, PyTree]:
        optimum, fitted, unrounded = given
        fitted = retyped(fitted._replace(alpha=unrounded.alpha) if unrounded else fitted)
        fitted = attach(variables, optimum, fitted)
        if not unrounded:
            return fitted, []
        own = parts(variables.design, optimum.problem.spans, unrounded._replace(alpha=fitted.alpha))
        return fitted, list(map(digits_of, own, positions))

    fitted, digits = widely(attached, variables, given) if anchor.wide else attached(variables, given)
    found = found._replace(alpha=fitted.alpha, beta=fitted.beta)
    model = make_model(problem, variables.design, anchor.spans, found)
    if like:
        own = tuple(map(InDigits.of, like, digits))
        model = model._replace(function=Stack(own) if problem.design.listed else own[0])
    return model, fitted


def _cropped(design: Design, size: int) -> Design:
    """Without its padding, where a function shows its points as those of the user."""
    if design.centers or isinstance(design, ObservedDesign) or design.size == size:
        return design
    return dataclasses.replace(design, points=take(design.points, slice(size)), layout=None)
