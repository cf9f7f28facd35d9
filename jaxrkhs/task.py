"""The arguments of `fit`, checked and assembled."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from .core.alignment import warn_if_misaligned
from .core.arrays import to_device
from .core.checks import as_count, as_numeric, require_optimiser
from .core.control import fetch
from .core.padding import rearrange, with_zeros
from .kernels.inputs import listed_points
from .linalg.gram import as_coefficients
from .objectives.recording import record_loss
from .objectives.rounding import Lost
from .objectives.rowloss import Rows, VectorLoss
from .placement import make_space
from .solvers.ridge import Point, Settings
from .solvers.solution import Solution
from .solvers.space import Space
from .space.function import Function, Stack


class Task(NamedTuple):
    """The space and the loss."""

    space: Space
    loss: Rows
    origin: np.ndarray | None = None  # An offset that was taken out of y, and belongs to the intercept.
    lost: Lost = ()  # What rounding took from y.

    @property
    def shape(self) -> tuple[int, ...]:
        """Of α."""
        return len(self.loss.share), *((self.loss.outputs,) if isinstance(self.loss, VectorLoss) else ())

    def coefficients(self, given: Any, name: str) -> Array:
        """A function's weights on its centres, as α."""
        alpha = as_coefficients(given, name, (self.space.centers or self.space.points)[0])
        shape = len(alpha), *self.shape[1:]
        if alpha.size != np.prod(shape):
            raise ValueError(f"{name} has shape {alpha.shape}. Pass coefficients of shape {shape}.")
        if alpha.shape == self.shape:
            return alpha
        ends = [(self.shape[0] - shape[0], 0)] + [(0, 0)] * len(shape[1:])
        return rearrange(lambda xp, alpha: xp.pad(alpha.reshape(shape), ends), alpha)

    def restricted(self, X: Any, weights: Any, centers: Any, key: Any) -> "Task":
        """The same exact task, within the span of some centres."""
        X = listed_points(kernels := list(self.space.kernels), X)
        space, _ = make_space(kernels, self.space.listed, X, (None, weights), centers, None, key)
        return self._replace(space=space, loss=self.loss.with_idle_rows(space.extra, space.size))

    def padded(self, memory: float | None) -> "Task":
        """The same task on a number of rows that others share, and so share its compiled code."""
        space, n = self.space.padded(memory), self.space.size
        return self._replace(space=space, loss=self.loss.with_idle_rows(space.size - n, n))

    def relative(self, intercept: Any) -> Any:
        """An intercept as the loss sees it."""
        return intercept if self.origin is None else fetch(intercept)[1] - self.origin

    def warm_start(self, init: Any, intercept: bool, padded: "Task") -> tuple[Point | None, Any]:
        """α and b for the `padded` task; and λ, if `init` has one."""
        if init is None:
            return None, None
        given = init.alpha if isinstance(init, Solution | Function | Stack) else init
        alpha = (padded if self.space.centers else self).coefficients(given, "init")
        alpha = with_zeros(alpha, padded.shape[0])
        solved = isinstance(init, Solution)
        constant = (
            self.relative(fetch(init.intercept)[1].reshape(self.shape[1:])) if intercept and solved else 0
        )
        return (alpha, to_device(constant + np.zeros(self.shape[1:]))), init.lam if solved else None


def make_task(
    kernel: Any,
    X: Any,
    y: Any,
    loss: Any,
    weights: Any,
    outputs: Any,
    centers: Any = None,
    mesh: Any = None,
    key: Any = None,
    intercept: bool = False,
) -> Task:
    outputs, listed = (
        None if outputs is None else as_count(outputs, "outputs"),
        isinstance(kernel, list | tuple),
    )
    if listed:
        if not kernel or outputs not in (None, len(kernel)):
            raise ValueError(f"kernel lists {len(kernel)} kernels, but outputs is {outputs}. Give one each.")
        outputs = len(kernel)
    kernels = list(kernel) if listed else [kernel]
    X = listed_points(kernels, X)
    warn_if_misaligned(X=X, y=y, weights=weights)
    space, (y, weights) = make_space(kernels, listed, X, (y, weights), centers, mesh, key)
    rows, origin, lost = record_loss(loss, y, weights, space.size, outputs, intercept)
    return Task(space, rows.with_idle_rows(space.extra, space.size), origin, lost)


def make_settings(intercept: Any, solver: Any, tol: Any, max_steps: Any, memory: Any) -> Settings:
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(f"intercept is {intercept!r}. Pass True to fit a constant, or False.")
    require_optimiser(solver, "solver")
    for name, value in (("tol", tol), ("memory", memory)):
        if value is not None and (np.ndim(value) or not 0 <= as_numeric(value, name) < np.inf):
            raise ValueError(f"{name} is {value!r}. Pass None, or a finite number that is at least 0.")
    max_steps = None if max_steps is None else as_count(max_steps, "max_steps", least=0)
    return Settings(bool(intercept), solver, None if tol is None else float(tol), max_steps)
