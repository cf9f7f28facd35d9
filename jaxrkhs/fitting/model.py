"""The solver's α and β as the user's function, intercept and trend."""

import dataclasses
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import count_rows, fetch, is_traced, jit_briefly, retyped, take_rows, to_device
from ..core.padding import sum_repeats, take
from ..kernels import Points
from ..operators.design import Design
from ..operators.features import FeatureDesign, expansion
from ..operators.nystrom import CentreSpan
from ..operators.observed.design import ObservedDesign
from ..operators.span import Span
from ..problem import Problem
from ..space.derived import representers
from ..space.explicit import Explicit
from ..space.function import Function
from ..space.stack import Stack
from ..space.trend import Trend


class Model(NamedTuple):
    function: Any  # A `Function` or a `Stack`.
    intercept: Any
    trend: Trend | None
    observed: Any  # α, if it has an entry for each number observed.


class Coefficients(NamedTuple):
    """All have the solver's rows."""

    alpha: Array  # It carries any derivatives.
    optimum: Array  # α as the solver left it. With centres, the function's values come from this.
    dual: Array  # −C ℓ′.
    beta: Array


def make_model(problem: Problem, design: Design, spans: tuple[Span, ...], found: Coefficients) -> Model:
    """`design` is the solver's form of the problem's own."""
    frame, observed = problem.frame, isinstance(design, ObservedDesign) and not design.centers
    beta = frame.coefficients(found.beta) if frame else found.beta
    trend = frame.trend if frame else None
    trend = trend and dataclasses.replace(trend, beta=take(beta, slice(1, None)))
    if observed and design.size > problem.design.size:
        found = found._replace(alpha=_on_originals(design, found.alpha))
    function = make_function(problem.design, design, spans, found)
    return Model(function, take(beta, 0), trend, to_device(found.alpha) if observed else None)


def _on_originals(design: Any, alpha: Array) -> Array:
    """Weights on the padding go to the functionals that it repeats."""
    index, real = design.originals
    return (
        to_device(np.bincount(index, np.asarray(alpha), real.sum()))
        if not is_traced(alpha)
        else jax.ops.segment_sum(alpha, index, real.sum())
    )


def make_function(
    given: Design, design: Design, spans: tuple[Span, ...], found: Coefficients
) -> Function | Stack:
    def weights(j: int, v: Array, fixed: Array) -> Array:
        c = spans[j].weights(fixed)
        return c + (v - jax.lax.stop_gradient(v))[-len(c) :] if is_traced(v) else c

    def on_centres(j: int, c: Array) -> Function:
        points, kept = design.generators[j], cast(CentreSpan, spans[j % len(spans)]).kept
        return Function(given.kernels[j], _only_kept(points, kept) if design.drawn else points, c)

    def part(j: int, v: Array, fixed: Array, dual: Array) -> Function:
        if not design.is_primal:
            return Function(*given.pairs[j], sum_repeats(v, given.size))
        if not isinstance(design, FeatureDesign):
            return on_centres(j, weights(j, v, fixed))
        span, points = design.following(j, spans[j]) if is_traced(v) else spans[j], slice(design.size)
        dual = (
            take(dual, points) + (v - jax.lax.stop_gradient(v))[points]
            if is_traced(v)
            else take(dual, points)
        )
        w, alpha = expansion(span, weights(j, v, fixed), dual, design.real[points])
        return Explicit.of(*given.pairs[j], take(alpha, slice(given.size)), w)

    if not isinstance(design, ObservedDesign):
        columns = (fetch(own)[1].T if design.listed else [own] for own in found[:3])
        parts = [part(j, *each) for j, each in enumerate(zip(*columns, strict=True))]
    elif design.centers:
        c = fetch(weights(0, *found[:2]))[1].reshape(-1, *[design.outputs] if design.outputs else ())
        parts = [on_centres(j, own) for j, own in enumerate(c.T if design.listed else [c])]
    else:
        parts = representers(cast(ObservedDesign, retyped(given)), found.alpha)
    return Stack(tuple(parts)) if design.listed else parts[0]


@jit_briefly
def _only_kept(centres: Points, kept: Array) -> Points:
    """The centres, with a repeat in place of each that was left out. Their span is then the one certified."""
    kept = kept.reshape(count_rows(centres), -1).any(1)
    return take_rows(centres, jnp.where(kept, jnp.arange(len(kept)), jnp.argmax(kept)))
