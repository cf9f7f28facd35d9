"""The result of a fit."""

import enum
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jax import Array

from ..core import Batch, Module, is_traced, show, to_device
from ..objectives.penalties import Penalty
from ..operators.ondisk import slices
from ..space.function import Function
from ..space.stack import Stack
from ..space.trend import Trend
from ..space.wide import combined


class Status(enum.IntEnum):
    """Why a fit ended."""

    CONVERGED = 0
    MAX_STEPS = 1
    PRECISION = 2
    STUCK = 3
    DIVERGED = 4
    STATIONARY = 5
    HEURISTIC = 6
    NOT_ATTAINED = 7
    INVALID = 8
    RESTRICTED = 9
    INFEASIBLE = 10
    BETWEEN = 11

    @property
    def message(self) -> str:
        return {
            Status.CONVERGED: "The gap is within tol.",
            Status.MAX_STEPS: "The fit reached max_steps before it was within tol.",
            Status.PRECISION: "Rounding error keeps the fit from coming within tol.",
            Status.STUCK: "The solver stopped moving before the fit was within tol.",
            Status.DIVERGED: "The optimiser's iterates became nan or inf.",
            Status.STATIONARY: "The loss is not convex. This is a stationary point; a lower one may exist.",
            Status.HEURISTIC: "The result is heuristic: the best that was found, with no bound on its error.",
            Status.NOT_ATTAINED: "The minimum is not attained: the objective falls as the model grows.",
            Status.INVALID: "Traced arguments failed a check, so the result is nan.",
            Status.RESTRICTED: "The gap is within tol for the problem restricted to the span of the centres. "
            "The exact problem's optimum may be lower.",
            Status.INFEASIBLE: "No function that the solver can reach meets the constraints.",
            Status.BETWEEN: "A constraint holds at its points, but fails between them.",
        }[self]


class History(NamedTuple):
    """The best objective and its gap after `step` steps.

    The arrays have a fixed length. Unused entries are −1 in `step`, and NaN in the other two.
    """

    step: Array
    objective: Array
    gap: Array


class Tuning(NamedTuple):
    """What `tune` found. The score is the criterion's value, and lower is better."""

    parameters: dict[str, Array]  # The learnt ones, by name.
    score: Array
    history: Array  # The score at each step.


class Extras(NamedTuple):
    """What only a fit with a basis, `observe`, `terms` or `constraints` has."""

    trend: Trend | None
    alpha: Array | None  # One for each number that was observed.
    violation: Array


class Solution(Module):
    """A fitted function and a bound on its error. It predicts function(X) + intercept + beta·basis."""

    function: Function | Stack
    intercept: Array
    penalty: Penalty
    lam: Array
    norm: Array
    objective: Array
    gap: Array
    converged: Array
    steps: Array
    history: History
    _status: Array = eqx.field(repr=False)
    tuning: Tuning | None = None
    _extras: Extras | None = eqx.field(default=None, repr=False)
    _proved: Array | None = eqx.field(default=None, repr=False)

    def __call__(self, X: Batch) -> Array:
        if isinstance(X, np.memmap) and X.size and len(parts := slices(X)) > 1:
            values = combined(lambda xp, *f: xp.concatenate(f), *(self._varying(X[part]) for part in parts))
        else:
            values = self._varying(X)
        return combined(lambda xp, f, b: f + b[None], values, self.intercept)

    def _varying(self, X: Batch) -> Array:
        values = self.function(X)
        return combined(lambda xp, a, b: a + b, values, self._trend(X)) if self._trend else values

    @property
    def _trend(self) -> Trend | None:
        return self._extras.trend if self._extras else None

    def at(self, x: Batch) -> Array:
        """The prediction at one point."""
        terms = self.function.at(x), *([self._trend.at(x)] if self._trend else [])
        return combined(lambda xp, *each: sum(each[1:], each[0]), *terms, self.intercept)

    @property
    def alpha(self) -> Array:
        """One for each centre; or, if the fit observes more than f at X, for each number observed."""
        return self._extras.alpha if self._extras and self._extras.alpha is not None else self.function.alpha

    @property
    def beta(self) -> Array:
        """One coefficient for each function of the basis, and none without one."""
        batch, outputs = self.norm.shape, self.intercept.shape[self.norm.ndim :]
        return self._trend.beta if self._trend else to_device(np.zeros((*batch, 0, *outputs)))

    @property
    def violation(self) -> Array:
        """The most by which a constraint is missed."""
        return self._extras.violation if self._extras else to_device(np.zeros(self.norm.shape))

    @property
    def proved(self) -> Array:
        """Whether the loss's formula shows that it is convex. Otherwise any gap rests on samples of it."""
        return to_device(np.zeros(self.norm.shape), bool) if self._proved is None else self._proved

    @property
    def kernel(self) -> Any:
        return self.function.kernel

    @property
    def status(self) -> Any:
        """A `Status`; under a JAX transformation, the integer that stands for it."""
        return self._status if is_traced(self._status) or self._status.ndim else Status(int(self._status))

    def __repr__(self) -> str:
        names = ("kernel", "lam", "intercept", "norm", "objective", "gap", "converged", "steps")
        fields = ", ".join(f"{name}={show(getattr(self, name))}" for name in names)
        return f"Solution({fields}, status={getattr(self.status, 'name', None) or show(self.status)})"


Model = Solution | Function | Stack  # What can be saved and drawn.
