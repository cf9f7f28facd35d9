"""What the criteria share: warm-started fits, and gradients in the hyperparameters."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from ..core import PyTree, Scalar, callers_dtype, fetch, jit, to_device, with_leaves
from ..inference.optimum import Fitted, Optimum, locate
from ..objectives.penalties import Ball, multiple, ridge_weight
from ..objectives.probe.diagnosis import Diagnosis, Kind
from ..objectives.probe.examine import examine_loss
from ..objectives.probe.survey import Survey
from ..objectives.term import DataTerm
from ..operators.factors import Factors
from ..operators.nystrom import through
from ..operators.span import Span
from ..problem import CAUTION, Problem, Start, Status
from ..solvers.loop import Outcome
from ..solvers.ridge import RidgeSolver
from ..solvers.solve import Solver
from ..solvers.status import final_status, is_converged
from ..solvers.stopping import TOL, Settings, judge, largest_scale
from .parameters import Parameters

# In float32, centres that are only just distinct keep the gap near TOL over a wide range of lengthscales.
# Predictions there are still accurate, and a search must be able to cross it.
_CENTRES_TOL = 10 * TOL


class Bias(NamedTuple):
    # This much of the optimism, by which the training loss flatters, is added to the score. A criterion
    # can be level where the fit merely memorises, as when K is nearly I.
    caution: float = 1e-3
    silenced: bool = False  # Whether to raise Q until f is about 0.
    rough: bool = False  # Whether the fits may stop short of their last digits.


class Reading(NamedTuple):
    value: float  # What is minimised. Infinite where the fit cannot be trusted.
    score: float  # The criterion itself.
    scale: float  # Against which a change in the value counts as small.
    gradient: np.ndarray
    fault: Status | None = None  # Why the value is infinite; or PRECISION, if it has few digits.
    objective: float = np.inf  # Of the last of its fits.


Read = Callable[[np.ndarray], Reading]  # The criterion as a function of θ.
Score = Callable[..., tuple[Array, Array]]  # Of one fit: a score, and its optimism.


class Schedule(NamedTuple):
    """The loop stops once `patience` steps have gained under `gain` of the criterion's scale."""

    optimizer: Any
    patience: int
    gain: float = 1e-4


class Setup(NamedTuple):
    learnt: Parameters
    settings: Settings
    score: DataTerm | None
    weight: float  # Σw of the rows in use.
    part: float  # Their share of all the rows'.


def on_part(problem: Problem, share: Array, part: Scalar) -> Problem:
    """The problem on a part of the data. What carries over between sizes is Q · Σw, not Q."""
    Q = multiple(problem.penalty, 1 / part)
    return problem._replace(loss=problem.loss.with_share(share), penalties=(Q,))


def predictions(problem: Problem, optimum: Optimum, fitted: Fitted) -> Array:
    """At every row, with the derivatives of `problem` and of the attached fit."""
    Ka = problem.design.products(fitted.alpha, optimum.problem.spans)[0]
    if problem.design.is_primal:  # The solver's own values have rounded far less.
        Ka = optimum.best.Ka + (Ka - jax.lax.stop_gradient(Ka))
    return Ka + problem.basis(fitted.beta)


class Fitter:
    """Fits on one set of rows. Each starts from the one before."""

    def __init__(self, setup: Setup, rows: np.ndarray | float = 1.0) -> None:
        """`rows` picks from those of X. Further terms stay whole, and keep their weight against Q."""
        main, *others = (loss := setup.learnt.problem.loss).terms
        kept = np.asarray(main.share, float) * rows
        share = np.asarray(loss.with_terms([main.with_share(to_device(kept)), *others]).share, float)
        self.share, self.part = to_device(share / kept.sum()), to_device(setup.part * kept.sum())
        self._settings = Settings(tol=setup.settings.tol)
        self._usual_tol = TOL
        self._last: Outcome | None = None
        self._intercept = setup.learnt.problem.intercept
        self._loss_moves = any(parameter.name.startswith("loss.") for parameter in setup.learnt.parameters)
        self.diagnosis = self._diagnose(loss.with_share(self.share))

    def _diagnose(self, loss: DataTerm) -> Diagnosis:
        if (diagnosis := examine_loss(loss, self._intercept)).kind >= Kind.NONSMOOTH:
            raise ValueError(
                "loss has no useful slope, or an edge that ties outputs together, so its fit has no "
                "derivative. Tune with a surrogate, such as rk.losses.Hinge() or rk.losses.Softmax()."
            )
        return diagnosis

    def __call__(
        self, problem: Problem, factors: tuple[Factors, ...], rough: bool
    ) -> tuple[Optimum, Fitted] | Status:
        """The fit; or the reason, if it did not converge, or only just."""
        _, loss, basis, (Q,), *_ = on_part(problem, self.share, np.asarray(self.part))
        diagnosis = self._diagnose(loss) if self._loss_moves else self.diagnosis
        rough = rough and ridge_weight(Q) is not None and diagnosis.kind == Kind.CONVEX
        single = problem.design.centers and factors[0].span.dtype == np.float32
        self._usual_tol, provisional = _CENTRES_TOL if single else TOL, bool(factors[0].wider)
        factors = tuple(dataclasses.replace(each.reweighted(), wider=None) for each in factors)
        settings = self._settings._replace(rough=rough)
        solver = Solver(RidgeSolver(diagnosis, basis, factors, settings))
        solver.ridge.goals = solver.ridge.goals._replace(provisional=provisional)
        if settings.tol is None:
            solver.ridge.goals = solver.ridge.goals._replace(tol=max(solver.ridge.goals.tol, self._usual_tol))
        outcome = solver.solve(Q, self._carried(solver.ridge.problem.spans))
        assert outcome.facts
        if not is_converged(status := final_status(outcome.status, outcome.facts)):
            return (
                Status.PRECISION if CAUTION * outcome.best.noise > outcome.required else Status(int(status))
            )
        # Without a margin, a search that ends at the limit of precision leaves a final fit that misses tol.
        final = judge(solver.ridge.goals._replace(tol=self._usual_tol), diagnosis.survey, outcome.best)
        if self._settings.tol is None and CAUTION * outcome.best.noise > final.required / 2:
            return Status.PRECISION
        if solver.ridge.convex:
            self._last = outcome
        outcome, optimum = locate(solver.ridge, outcome, Q)
        fitted = Fitted.of(outcome)
        return optimum, fitted._replace(alpha=optimum.best.alpha) if problem.design.is_primal else fitted

    def _carried(self, spans: tuple[Span, ...]) -> Start:
        if (last := self._last) is None:
            return Start()
        alpha = last.best.alpha if spans[0].exact else through(spans, last.best.Ka)
        return Start((alpha, last.best.beta), last.lam)

    def has_few_digits(self, optimum: Optimum) -> bool:
        """Whether only the allowance for rounding lets this fit converge, as when its loss is nearly 0."""
        above = float(optimum.best.objective) - float(self.diagnosis.survey.floor)
        return float(optimum.best.noise) > (self._settings.tol or self._usual_tol) * above


class Criterion(abc.ABC):
    extra = 0  # Entries of θ beyond the hyperparameters'.
    undefined = Status.DIVERGED  # The fault if the fits converge and yet the score is not finite.

    def __init__(self, setup: Setup) -> None:
        self.setup, self.learnt = setup, setup.learnt
        self.rows = int(np.count_nonzero(np.asarray(self.learnt.problem.loss.terms[0].share)))

    @abc.abstractmethod
    def __call__(self, theta: np.ndarray, bias: Bias) -> Reading: ...

    @abc.abstractmethod
    def default(self, theta: np.ndarray, steps: int) -> Schedule:
        """The optimiser that suits this criterion."""

    def problem_at(self, theta: np.ndarray, bias: Bias) -> Problem:
        problem = self.learnt.decode(theta)
        if not bias.silenced:
            return problem
        Q = problem.penalty
        return problem.variables(Ball(0.0) if isinstance(Q, Ball) else multiple(Q, 1e12))

    def fitted(self, theta: np.ndarray, bias: Bias, fn: Score, parts: list[tuple[Fitter, PyTree]]) -> Reading:
        """The sum over the parts of fn(problem, optimum, fitted, its data), a score and its optimism."""
        problem = self.problem_at(theta, bias)
        factors = problem.design.build(self.setup.settings.key, self.setup.settings.memory)
        reading, wider = self._read(theta, problem, factors, bias, fn, parts), factors[0].wider
        del factors
        blurred = reading.fault in (Status.PRECISION, Status.STUCK)
        return self._read(theta, problem, wider(), bias, fn, parts) if wider and blurred else reading

    def _read(
        self,
        theta: np.ndarray,
        problem: Problem,
        factors: tuple[Factors, ...],
        bias: Bias,
        fn: Score,
        parts: list[tuple[Fitter, PyTree]],
    ) -> Reading:
        totals, gradient, fault = np.zeros(2), np.zeros(len(theta)), None
        objective = np.inf
        for fitter, data in parts:
            if isinstance(fit := fitter(problem, factors, bias.rough), Status):
                return Reading(np.inf, np.inf, np.inf, gradient, fit)
            self.inspect(fit[0], fitter)
            objective = float(fit[1].objective)
            fault = Status.PRECISION if fitter.has_few_digits(fit[0]) else fault
            held = fitter.share, fitter.part, bias.caution
            numbers, gradients = differentiate(problem, held, *fit, data, fn=fn, moving=self.learnt.moving)
            totals += np.asarray(numbers)
            gradient[: self.learnt.size] += self.learnt.pull_back(theta, gradients)
        if not np.isfinite([*totals, *gradient]).all():
            return Reading(np.inf, np.inf, np.inf, gradient, self.undefined)
        value, score = totals
        diagnosis = parts[0][0].diagnosis
        survey = (diagnosis.terms[0].own if diagnosis.terms else diagnosis).survey
        floor = 0 if self.setup.score else float(survey.floor)
        scale = min(
            abs(score - floor) if np.isfinite(floor) else abs(score), float(largest_scale(self._survey))
        )
        return Reading(value, score, scale, gradient, fault, objective)

    @functools.cached_property
    def _survey(self) -> Survey:
        """Of the score, on all the rows."""
        return fetch(examine_loss(self.setup.score or self.learnt.problem.loss.terms[0], True).survey)[1]

    def is_perfect(self, reading: Reading) -> bool:
        """Whether the score is above the least loss by no more than the rounding of a constant's loss."""
        floor, constant = float(self._survey.floor), float(self._survey.start)
        return bool(reading.score - floor <= 4 * np.finfo(callers_dtype()).eps * (constant - floor) < np.inf)

    def inspect(self, optimum: Optimum, fitter: Fitter) -> None:  # noqa: B027
        """Raise if the fit shows that this criterion does not apply."""


@jit
def differentiate(
    problem: Problem, held: tuple[Array, Array, float], *rest: PyTree, fn: Score, moving: tuple[int, ...]
) -> PyTree:
    share, part, caution = held

    def total(values: list[Array]) -> tuple[Array, Array]:
        score, optimism = fn(on_part(with_leaves(problem, moving, values), share, part), *rest)
        return score + caution * optimism, score

    return jax.value_and_grad(total, has_aux=True)([jax.tree.leaves(problem)[i] for i in moving])
