"""What the criteria share: warm-started fits, and gradients in the knobs."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array

from ..core.arrays import to_device, with_leaves, working_dtype
from ..core.compiling import jit
from ..objectives.diagnosis import Diagnosis, Kind
from ..objectives.penalties import Ball, multiple, ridge_weight
from ..objectives.rowloss import Rows
from ..solvers.derivative import Anchor, Fitted, Model, summarise
from ..solvers.matrices import Matrix
from ..solvers.ridge import TOL, Settings
from ..solvers.solution import Status
from ..solvers.solve import Solver, examine_loss
from ..solvers.stopping import judge
from .knobs import Knobs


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


class Schedule(NamedTuple):
    """The loop stops once `patience` steps have gained under `gain` of the criterion's scale."""

    optimizer: Any
    patience: int
    gain: float = 1e-4


class Setup(NamedTuple):
    knobs: Knobs
    intercept: bool
    tol: float | None
    score: Rows | None
    weight: float  # Σw of the rows in use.
    part: float  # Their share of all the rows'.
    key: Any
    memory: float | None


def with_share(loss: Rows, share: Array) -> Rows:
    return eqx.tree_at(lambda rows: rows.share, loss, share)


def restricted(model: Model, share: Array, part: Any) -> Model:
    """The problem on a part of the data. What carries over between sizes is Q · Σw, not Q."""
    return Model(model.space, with_share(model.loss, share), multiple(model.penalty, 1 / part))


class Fitter:
    """Fits on one set of rows. Each starts from the one before."""

    def __init__(self, setup: Setup, rows: np.ndarray | float = 1.0) -> None:
        share = np.asarray(setup.knobs.model.loss.share, float) * rows
        self.share, self.part = to_device(share / share.sum()), to_device(setup.part * share.sum())
        self._settings, self._start = Settings(setup.intercept, tol=setup.tol), (None, None)
        self._loss_moves = any(knob.name.startswith("loss.") for knob in setup.knobs.knobs)
        self.diagnosis = self._diagnose(with_share(setup.knobs.model.loss, self.share))

    def _diagnose(self, loss: Rows) -> Diagnosis:
        if (diagnosis := examine_loss(loss, self._settings.intercept)).kind >= Kind.CREASED:
            raise ValueError(
                "loss has no useful slope, or has kinks that tie outputs together, so its fit has no "
                "derivative. Tune with a surrogate, such as rk.losses.Hinge() or rk.losses.Softmax()."
            )
        return diagnosis

    def __call__(
        self, model: Model, matrices: tuple[Matrix, ...], rough: bool
    ) -> tuple[Anchor, Fitted] | Status:
        """The fit; or the reason, if it did not converge, or only just."""
        _, loss, Q = restricted(model, self.share, np.asarray(self.part))
        diagnosis = self._diagnose(loss) if self._loss_moves else self.diagnosis
        lam = ridge_weight(Q)
        settings = self._settings._replace(rough=rough and lam is not None and diagnosis.kind == Kind.CONVEX)
        solver = Solver(diagnosis, tuple(m.reweighted() for m in matrices), settings)
        outcome = solver.solve(Q, lam, *self._start, False)
        if outcome.status not in (Status.CONVERGED, Status.STATIONARY):
            return Status.PRECISION if outcome.best.noise > outcome.required else Status(int(outcome.status))
        # Without a margin, a search that ends at the limit of precision leaves a final fit that misses tol.
        final = judge(solver.ridge.goals._replace(tol=TOL), diagnosis.survey, outcome.best)
        if self._settings.tol is None and outcome.best.noise > final.required / 2:
            return Status.PRECISION
        if solver.ridge.convex:
            self._start = outcome.best[:2], outcome.lam  # type: ignore[assignment]
        return solver.anchor(outcome, Q, lam), summarise(outcome)

    def has_few_digits(self, anchor: Anchor) -> bool:
        """Whether only the allowance for rounding lets this fit converge, as when its loss is nearly 0."""
        above = float(anchor.optimum.objective) - float(self.diagnosis.survey.floor)
        return float(anchor.optimum.noise) > (self._settings.tol or TOL) * above


class Criterion(abc.ABC):
    extra = 0  # Entries of θ beyond the knobs'.
    undefined = Status.DIVERGED  # The fault if the fits converge and yet the score is not finite.

    def __init__(self, setup: Setup) -> None:
        self.setup, self.knobs = setup, setup.knobs
        self.rows = int(np.count_nonzero(np.asarray(self.knobs.model.loss.share)))

    @abc.abstractmethod
    def __call__(self, theta: np.ndarray, bias: Bias) -> Reading: ...

    @abc.abstractmethod
    def default(self, theta: np.ndarray, steps: int) -> Schedule:
        """The optimiser that suits this criterion."""

    def fitted(
        self, theta: np.ndarray, bias: Bias, fn: Callable[..., Any], parts: list[tuple[Fitter, Any]]
    ) -> Reading:
        """The sum over the parts of fn(model, anchor, fitted, the part's data), a score and its optimism."""
        model, totals, gradient = self.knobs.decode(theta), np.zeros(2), np.zeros(len(theta))
        if bias.silenced:
            Q = model.penalty
            model = model._replace(penalty=Ball(0.0) if isinstance(Q, Ball) else multiple(Q, 1e12))
        matrices, fault = model.space.matrices(self.setup.key, self.setup.memory), None
        for fitter, data in parts:
            if isinstance(fit := fitter(model, matrices, bias.rough), Status):
                return Reading(np.inf, np.inf, np.inf, gradient, fit)
            self.inspect(fit[0], fitter)
            fault = Status.PRECISION if fitter.has_few_digits(fit[0]) else fault
            numbers, gradients = _differentiate(
                model, fitter.share, fitter.part, bias.caution, *fit, data, fn=fn, moving=self.knobs.moving
            )
            totals += np.asarray(numbers)
            gradient[: self.knobs.size] += self.knobs.pull_back(theta, gradients)
        if not np.isfinite([*totals, *gradient]).all():
            return Reading(np.inf, np.inf, np.inf, gradient, self.undefined)
        value, score = totals
        floor = float(parts[0][0].diagnosis.survey.floor) if self.setup.score is None else 0
        scale = abs(score - floor) if np.isfinite(floor) else abs(score)
        return Reading(value, score, scale, gradient, fault)

    def is_perfect(self, reading: Reading) -> bool:
        """Whether the score is above the least loss by no more than the rounding of a constant's loss."""
        survey = examine_loss(self.setup.score or self.knobs.model.loss, True).survey
        floor, constant = float(survey.floor), float(survey.start)
        return bool(reading.score - floor <= 4 * np.finfo(working_dtype()).eps * (constant - floor) < np.inf)

    def inspect(self, anchor: Anchor, fitter: Fitter) -> None:  # noqa: B027
        """Raise if the fit shows that this criterion does not apply."""


@jit
def _differentiate(
    model: Model,
    share: Array,
    part: Array,
    caution: float,
    *rest: Any,
    fn: Callable[..., Any],
    moving: tuple[int, ...],
) -> tuple[Any, list[Array]]:
    def total(values: list[Array]) -> tuple[Array, Array]:
        score, optimism = fn(restricted(with_leaves(model, moving, values), share, part), *rest)
        return score + caution * optimism, score

    return jax.value_and_grad(total, has_aux=True)([jax.tree.leaves(model)[i] for i in moving])
