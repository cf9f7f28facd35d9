"""The model in the caller's precision, wherever that holds it within tol; and what that adds to the gap."""

import enum
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ..core import (
    Scalar,
    callers_dtype,
    fetch,
    in_callers_precision,
    is_eager,
    on_host,
    retyped,
    surely,
    to_device,
    working_dtype,
)
from ..core.errors import PrecisionWarning, muting
from ..core.padding import with_zeros
from ..objectives.penalties import Penalty, Ridge, tabulate
from ..objectives.term import row_values, sides
from ..operators.design import Design
from ..operators.features import FeatureDesign, slips
from ..problem import CAUTION, Iterate, Problem, RidgeProblem
from ..problem.iterate import evaluate
from ..solvers.loop import Outcome
from ..solvers.stopping import ROUNDINGS, SLIGHT, SMALL_MOVE, TOL, Settings, allowance
from ..space.explicit import Explicit
from ..space.stack import Stack, parts_of
from ..space.wide import kept_wide
from .model import Model

_NEGLIGIBLE = 0.1  # Of one rounding of the objective's range.


class Keeping(enum.Enum):
    """How a model may keep float64."""

    NOTHING = enum.auto()
    HOST = enum.auto()  # Any part that needs it, as NumPy arrays. These cannot have derivatives.
    DIGITS = enum.auto()  # The function, as `InDigits`.


class Narrowed(NamedTuple):
    model: Model
    objective: Any
    gap: Any
    holds: Scalar  # Whether the model's own rounding is within tol.
    negligible: bool = False  # Whether the solver's gap is far below the caller's last digit.


class _Form(NamedTuple):
    """One way to hold the function and the trend."""

    model: Model
    errors: list[np.ndarray]  # In the predictions, by each way of computing them.
    spread: Any  # The likely size of such errors.
    eps: float
    caution: float = 1  # On the cost of errors that are only estimated, as in the solver's own margin.


def _norm_doubt(best: Iterate, eps: float) -> Any:
    """The share by which rounding α may raise ‖f‖."""
    xp, (alpha, Ka, norm2) = fetch((best.alpha, best.Ka, best.norm2))
    return eps * (1 + xp.linalg.norm(alpha * Ka) / xp.where(norm2 > 0, norm2, np.inf))


def is_measured(design: Design, best: Iterate) -> bool:
    """Whether the model's rounding can and must be measured, by `narrowed`."""
    # A function in features has an α too, whose rounding the solver knows nothing of.
    rounds = callers_dtype() != working_dtype() or isinstance(design, FeatureDesign)
    return rounds and working_dtype() == np.float64 and is_eager(best)


def candidates(
    best: Iterate, ridge: RidgeProblem, Q: Penalty, design: Design, settings: Settings
) -> Iterator[tuple[Iterate, Scalar, Keeping]]:
    """The ways to deliver the optimum, in order of preference, each with its price in the objective."""
    short, long = callers_dtype(), working_dtype()
    if short == long and not is_measured(design, best):
        yield best, 0, Keeping.NOTHING
    elif not settings.exacting:
        yield from ((*each, Keeping.HOST) for each in _below_jumps(best, ridge, Q, short, long))
    else:
        digits = settings.any_form and short != long
        # The weights on centres can cancel so far that rounding would swamp derivatives.
        if not (digits and design.centers):
            yield *next(_below_jumps(best, ridge, Q, short)), Keeping.NOTHING
        if digits:
            yield *next(_below_jumps(best, ridge, Q, long)), Keeping.DIGITS


def _below_jumps(
    best: Iterate, ridge: RidgeProblem, Q: Penalty, *dtypes: np.dtype
) -> Iterator[tuple[Iterate, Scalar]]:
    """The optimum, shrunk so that rounding α cannot take it over a jump of Q; and the price of that.

    If that is needed in one precision, one for the next follows.
    """
    xp, (own, share) = fetch((best, ridge.share))
    read: Any = functools.partial(tabulate, Q) if xp is np else Q
    costs = lambda *factors: read(own.norm2**0.5 * xp.array(factors))

    def scaled(factor: Any) -> tuple[Iterate, Scalar]:
        Ka, norm2 = factor * own.Ka, factor**2 * own.norm2
        before, after = fetch([row_values(ridge.loss, ridge.predictions(v, own.beta)) for v in (own.Ka, Ka)])[
            1
        ]
        rise = xp.sum(share * xp.nan_to_num(after - before, posinf=0))
        price = rise + xp.diff(costs(1, factor))[0]
        new = {"alpha": factor * own.alpha, "Ka": Ka, "norm2": norm2, "loss": own.loss + rise}
        new["objective"] = own.objective + price
        return best._replace(**{name: to_device(value) for name, value in new.items()}), xp.maximum(price, 0)

    for dtype in dtypes:
        doubt = _norm_doubt(best, float(np.finfo(dtype).eps))
        below, here, above = costs(1 - 3 * doubt, 1, 1 + 3 * doubt)
        jumps = above - here > 4 * (here - below) + 1e-12 * abs(here)
        if isinstance(Q, Ridge) or surely(~jumps):
            yield best, 0
            break
        yield scaled(1 - 3 * doubt * jumps)


def as_it_is(
    model: Model, problem: Problem, ridge: RidgeProblem, outcome: Outcome, price: Scalar, keeping: Keeping
) -> Narrowed:
    """For a fit in the caller's precision, or a traced one, which is simply rounded to that.

    The solver has counted the rounding in its own precision, except in the terms of a trend.
    """
    best, eps, cost, spare = (
        outcome.best,
        float(np.finfo(callers_dtype()).eps),
        to_device(price),
        to_device(0),
    )
    if (rounds := callers_dtype() != working_dtype()) or model.trend:
        spread: Any = eps * sum(_sizes(problem, best))
        if rounds:
            spread += eps * abs(best.Ka) if keeping == Keeping.DIGITS else _likely_error(ridge, best, eps)
        at = sides(ridge.loss, to_device(ridge.predictions(best.Ka, best.beta)), to_device(spread))
        at, share = fetch((at, ridge.share))[1]
        cost = cost + (CAUTION if rounds else 1) * at.noise(share)
    if rounds:
        cost, spare = (
            cost + eps * abs(best.objective),
            allowance(ridge.survey, eps * abs(best.objective), eps),
        )
    numbers = best.gap, best.margin, best.rounding, cost, outcome.required + spare
    _, (gap, margin, rounding, cost, required) = fetch(numbers)
    holds = ~(gap + margin + cost > required) | (cost == 0)
    return Narrowed(model, best.objective, gap + margin + rounding + cost, holds)


def _likely_error(ridge: RidgeProblem, best: Iterate, eps: float) -> Array:
    """In each prediction, if K and α are rounded to this precision."""
    return fetch(evaluate(ridge.bare, to_device(best.alpha), sparse=False).error)[1] * (
        eps / ridge.span.epsilon
    )


@np.errstate(over="ignore", invalid="ignore")
def narrowed(
    model: Model,
    problem: Problem,
    design: Design,
    ridge: RidgeProblem,
    outcome: Outcome,
    Q: Penalty,
    price: Scalar,
    keeping: Keeping,
) -> Narrowed:
    """For a concrete fit in float64. Parts of the result stay in that if they must, as `keeping` allows."""
    wide, in_digits = keeping == Keeping.HOST, keeping == Keeping.DIGITS
    best, survey, share = fetch((outcome.best, ridge.survey, ridge.share))[1]
    z, eps = np.asarray(ridge.predictions(best.Ka, best.beta)), float(np.finfo(callers_dtype()).eps)
    around = lambda f, radius: fetch(sides(ridge.loss, f, radius))[1]
    gap, usual = best.gap + best.margin, TOL * abs(float(best.objective))
    required = np.nan_to_num(outcome.required, nan=usual)
    room = gap if gap > required else required - np.nan_to_num(gap)
    spare = SLIGHT if survey.trivial else allowance(survey, best.rounding, eps)
    (level, trend), intercept = _sizes(problem, best), retyped(model.intercept, callers_dtype())
    shift = np.asarray(intercept) - np.asarray(model.intercept)  # It is the same in all the rows.
    norms = best.norm2**0.5 * np.array([1, 1 + (0 if in_digits else _norm_doubt(best, eps))])

    short = best.objective.astype(callers_dtype())
    last_digit = np.nan_to_num(eps * abs(best.objective) + abs(short - best.objective), posinf=np.inf)
    wide_numbers = wide and np.isfinite(best.objective)

    def cost_of(form: _Form, rounded: bool) -> tuple[float, float]:
        """With the intercept `rounded` or not. Also the most that tol allows in the caller's precision."""
        own = np.minimum(eps * level, np.abs(best.Ka) + trend + np.abs(shift).max()) / 2 if rounded else 0
        at = around(z, CAUTION * (spread := form.spread + form.eps * trend + own))
        errors = [error + shift for error in form.errors] if rounded and not problem.frame else form.errors
        changes = [around(z + error, 0 * z).value - at.value for error in errors if error.any()]
        if spread.max() <= SMALL_MOVE * np.abs(z).max():
            changes = [np.nan_to_num(own, posinf=0) for own in changes]
        cost = np.max([0, *(share @ own for own in changes)])
        cost += form.caution * at.noise(share) if spread.any() else 0
        cost += price + (np.diff(tabulate(Q, norms))[0] if form.eps == eps else 0)
        # If the predictions have all the digits that they can have, so much for rounding is within tol.
        full = survey.trivial or spread.max() <= ROUNDINGS * eps * np.abs(best.Ka).max()
        return float(np.nan_to_num(cost, nan=np.inf)), float(room + full * spare)

    if in_digits:  # Only its predictions are rounded.
        forms = iter([_Form(retyped(model, callers_dtype()), [], eps * np.abs(best.Ka) / 2, eps)])
    else:
        forms = _forms(model, problem, design, ridge, best)
    options = (
        (form, rounded) for form in forms for rounded in (True, False) if form.eps == eps or not rounded
    )
    for form, rounded in options if wide else [next(options)]:
        cost, allowed = cost_of(form, rounded)
        # Only an objective in the caller's precision is spared that precision's rounding.
        narrow = cost + last_digit * wide_numbers <= allowed
        if holds := bool(narrow or cost <= (allowed if survey.trivial else room)):
            break
    model = form.model._replace(intercept=intercept if rounded else on_host(model.intercept))
    negligible = bool(narrow and gap <= _NEGLIGIBLE * eps * min(survey.energy, survey.start - survey.floor))
    # A cost that does not hold is most of the gap, and is only an estimate.
    gap = gap + best.rounding + cost * (1 if holds else 2)
    if wide_numbers and not narrow and (holds or last_digit > cost):
        return Narrowed(model, np.asarray(best.objective), np.asarray(gap), holds)
    objective, gap = retyped((best.objective, (1 + eps) * (gap + last_digit)), callers_dtype())
    return Narrowed(model, objective, gap, holds, negligible)


def _sizes(problem: Problem, best: Iterate) -> tuple[Any, ...]:
    """In each prediction, the size of the intercept's term and of the trend's terms."""
    xp, (frame, beta) = fetch((problem.frame, best.beta))
    if not frame:
        return xp.broadcast_to(abs(beta), best.Ka.shape), 0 * fetch(best.Ka)[1]
    coefficients = abs(fetch(frame.coefficients(beta))[1])
    first = (np.arange(len(coefficients)) == 0).reshape(-1, *[1] * len(frame.outputs))
    each = (
        frame.sizes @ (coefficients * own).reshape(frame.sizes.shape[1], *beta.shape[1:])
        for own in (first, ~first)
    )
    return tuple(fetch(with_zeros(to_device(own), len(best.Ka)))[1] for own in each)


def _forms(
    model: Model, problem: Problem, design: Design, ridge: RidgeProblem, best: Iterate
) -> Iterator[_Form]:
    """From the narrowest to the widest."""
    eps, zeros = float(np.finfo(callers_dtype()).eps), np.zeros(best.Ka.shape)

    @functools.cache
    def wide_alpha_errors() -> list[np.ndarray]:
        if not isinstance(design, FeatureDesign):
            return []
        found, each = _expanded(model, ridge, best), np.asarray(slips(ridge.spans, _alpha(model, best)))
        return [found + sign * slip for slip in each for sign in (-1, 1)]

    if callers_dtype() == working_dtype():
        yield _Form(model, wide_alpha_errors(), zeros, eps)
        return
    if not (design.has_wide_points or (model.trend and model.trend._is_wide)):
        narrow, caution = retyped(model, callers_dtype()), 1
        if ridge.span.dtype != working_dtype():  # The solver has counted the rounding of this K.
            error, spread = zeros, zeros
        elif type(design) in (Design, FeatureDesign) and design.is_local:
            spread = _pooled(error := _predicted(narrow, problem.design, best))
        else:
            error, spread = zeros, np.asarray(_likely_error(ridge, best, eps)) / CAUTION
            caution = CAUTION
        if not isinstance(design, FeatureDesign):
            measured = error.any() and not design.centers
            yield _Form(
                narrow, [error, _expanded(narrow, ridge, best) if measured else zeros], spread, eps, caution
            )
        else:
            if np.abs(rough := _expanded(narrow, ridge, best)).max() <= SMALL_MOVE * np.abs(best.Ka).max():
                yield _Form(narrow, [error, rough], np.maximum(spread, _pooled(rough) / CAUTION), eps)
            parts = [Explicit(*own) for own in _with_wide_alpha(narrow.function, model.function)]
            function = Stack(tuple(parts)) if design.listed else parts[0]
            yield _Form(narrow._replace(function=function), [error, *wide_alpha_errors()], spread, eps)
    yield _Form(kept_wide(model), wide_alpha_errors(), zeros, float(np.finfo(np.float64).eps))


def _with_wide_alpha(narrow: Any, wide: Any) -> Iterator[tuple[Any, ...]]:
    for own, other in zip(parts_of(narrow), parts_of(wide), strict=True):
        yield own.kernel, own._points, np.asarray(other.alpha), own._weights  # type: ignore[attr-defined]


def _pooled(error: np.ndarray) -> np.ndarray:
    """Another order of summation would give other errors, of about this size."""
    return np.maximum(np.abs(error), np.sqrt(np.mean(error**2, 0, keepdims=True)))


def _predicted(narrow: Model, given: Design, best: Iterate) -> np.ndarray:
    """The errors of the function's own predictions at the points."""
    with in_callers_precision(), muting(PrecisionWarning):
        each = [f._values(X) for f, X in zip(parts_of(narrow.function), given.points, strict=True)]
    values = np.stack(each, 1) if given.listed else np.asarray(each[0])
    return _error(values, best)


def _alpha(model: Model, best: Iterate) -> Array:
    each = [np.asarray(f.alpha, float) for f in parts_of(model.function)]
    return with_zeros(
        to_device(np.stack(each, 1) if isinstance(model.function, Stack) else each[0]), len(best.Ka)
    )


def _expanded(model: Model, ridge: RidgeProblem, best: Iterate) -> np.ndarray:
    """Those of Σ α_j k(x_j, ·), summed in float64."""
    values = evaluate(ridge.bare, _alpha(model, best), sparse=best.Ka.ndim == 1).Kv
    return _error(np.asarray(values)[: len(parts_of(model.function)[0].alpha)], best)


def _error(values: np.ndarray, best: Iterate) -> np.ndarray:
    error = np.zeros(best.Ka.shape)
    error[: len(values)] = values - best.Ka[: len(values)]
    return error
