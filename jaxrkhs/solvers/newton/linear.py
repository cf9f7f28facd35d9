"""The linear system of a Newton step, and what its solvers have in common.

With a = −C ℓ′(z) and the curvatures D = C ℓ″(z), the step (δ, δβ) solves

    δ + D (Kδ + B δβ) = a − α,    Bᵀ(α + δ) = 0.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from ...core import PyTree, Scalar, T, in_precision_of, retyped
from ...linalg.cg import ConjugateGradients, Progress
from ...linalg.lowrank import Preconditioner
from ...problem import RidgeProblem
from ..pace import products_at_once

_DRIFT = 0.1  # A preconditioner is kept while no √D has moved by more than this share.
_LEAST_LEFT = 1e-4  # However much of the objective a direction gains, this share is taken to be left.
SMOOTH_FORCING = 1e-2  # The loosest accuracy of a direction for a smooth loss.


class Accuracy(NamedTuple):
    """The solve ends once what it forgoes, in units of the objective, meets either of the two bounds."""

    relative: Array  # As a fraction of the decrease that the direction promises.
    absolute: Array | float
    price: Array  # The cost of a unit error in each prediction; at a kink it is of first order.
    scale: Array | float = jnp.inf  # If `absolute` is in proportion to what is left of the objective, that.

    def allowed(self, gain: Array) -> Array:
        return self.absolute * jnp.clip(1 - gain / self.scale, _LEAST_LEFT, 1)


def forcing_term(misfit: Array, least: float) -> Array:
    """The better a model predicted the slopes, the more it pays to solve the next one accurately."""
    return jnp.clip(misfit**2 / 10, least, SMOOTH_FORCING)


class Quadratic(NamedTuple):
    """The model of the objective that a direction minimises."""

    alpha: Array
    a: Array
    D: Array
    accuracy: Accuracy
    sharp: Array | bool = False  # Whether the loss has corners, so that D can jump.
    V: Any = None  # The `Rotation` along which D is diagonal, if the loss ties several numbers together.


class Direction(NamedTuple):
    delta: Array
    K_delta: Array
    beta: Array
    dual: Array  # The −C ℓ′ that the full step expects.


class LinearSolver(Protocol):
    """A pytree that solves the system. It may keep a preconditioner from step to step."""

    def blank(self, problem: RidgeProblem, tied: bool) -> Preconditioner | None:
        """Zeros in the preconditioner's shapes, with S = −1; or None, if it keeps none."""

    def solve(self, problem: RidgeProblem, model: Quadratic, old: PyTree) -> tuple[Direction, PyTree]: ...


class Stage(NamedTuple):
    """A run of conjugate gradients: how many products it may take, and where the last one paused."""

    quota: Scalar | None
    progress: Progress | None = None
    preconditioner: PyTree = None

    def run(self, solver: ConjugateGradients, x: PyTree, residual: Array) -> Progress:
        return solver.run(Progress.begin(x, residual) if self.progress is None else self.progress, self.quota)

    def renew(self, old: Preconditioner, S: Array, build: Callable[[], T], keep: Scalar = False) -> T:
        """The preconditioner of the paused run; or else the old one, unless S has drifted."""
        keep |= jnp.all(jnp.abs(S - old.S) <= _DRIFT * S)
        return jax.lax.cond(keep, lambda: old, build) if self.preconditioner is None else self.preconditioner


def in_spans_precision(stage: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """For stage(linear, problem, ...). A direction needs no more digits than K has."""

    @functools.wraps(stage)
    def call(linear: PyTree, problem: RidgeProblem, *rest: PyTree) -> PyTree:
        direction, *kept = in_precision_of(problem.span.dtype, stage, linear, problem, *rest)
        return retyped(direction), *kept

    return call


def in_stages(
    problem: RidgeProblem, call: Callable[[Stage], tuple[Direction, T, Progress | None]]
) -> tuple[Direction, T]:
    """The direction and the preconditioner, from as many calls as conjugate gradients need."""
    pace = products_at_once(problem)
    stage = Stage(pace.count if pace else None)
    while True:
        direction, preconditioner, progress = call(stage)
        if pace is None or progress is None or progress.done:
            return direction, preconditioner
        pace.update()
        stage = Stage(pace.count, progress, preconditioner)
