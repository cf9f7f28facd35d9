"""The arguments of `fit`, checked and assembled."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .core.arrays import to_device
from .core.checks import as_count, as_numeric, require_optimiser
from .core.control import fetch
from .linalg.gram import as_coefficients
from .linalg.slabs import count_points
from .objectives.recording import record_loss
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
        xp, alpha = fetch(alpha)
        return to_device(
            xp.concatenate([np.zeros((self.shape[0] - shape[0], *shape[1:])), alpha.reshape(shape)])
        )

    def restricted(self, X: Any, weights: Any, centers: Any, key: Any) -> "Task":
        """The same exact task, within the span of some centres."""
        space, _ = make_space(
            list(self.space.kernels), self.space.listed, X, (None, weights), centers, None, key
        )
        return Task(space, _with_idle_rows(self.loss, space.extra))

    def warm_start(self, init: Any, intercept: bool) -> tuple[Point | None, Any]:
        """α and b; and λ, if `init` has one."""
        if init is None:
            return None, None
        alpha = self.coefficients(
            init.alpha if isinstance(init, Solution | Function | Stack) else init, "init"
        )
        solved = isinstance(init, Solution)
        constant = fetch(init.intercept)[1].reshape(self.shape[1:]) if intercept and solved else 0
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
    space, (y, weights) = make_space(kernels, listed, X, (y, weights), centers, mesh, key)
    rows = record_loss(loss, y, weights, count_points(space.points[0], space.layout), outputs)
    return Task(space, _with_idle_rows(rows, space.extra) if space.extra else rows)


def _with_idle_rows(loss: Rows, count: int) -> Rows:
    """The loss with further rows, which have no share."""

    def extend(column: Array, like: Any = lambda first: first) -> Array:
        xp, own = fetch(column)
        return to_device(xp.concatenate([own, xp.repeat(like(own[:1]), count, 0)]), column.dtype)

    return loss.replace_rows(
        extend(loss.share, lambda first: 0 * first), lambda tree: jax.tree.map(extend, tree)
    )


def make_settings(intercept: Any, solver: Any, tol: Any, max_steps: Any, memory: Any) -> Settings:
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(f"intercept is {intercept!r}. Pass True to fit a constant, or False.")
    require_optimiser(solver, "solver")
    for name, value in (("tol", tol), ("memory", memory)):
        if value is not None and (np.ndim(value) or not 0 <= as_numeric(value, name) < np.inf):
            raise ValueError(f"{name} is {value!r}. Pass None, or a finite number that is at least 0.")
    max_steps = None if max_steps is None else as_count(max_steps, "max_steps", least=0)
    return Settings(bool(intercept), solver, None if tol is None else float(tol), max_steps)
