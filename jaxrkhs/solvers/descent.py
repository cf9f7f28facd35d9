"""Any optax optimiser as a method.

The optimiser moves the coordinates θ. It sees the losses with their kinks rounded by the prox, and the
multipliers that centre the rounding follow its iterates, so that it converges to the true optimum.
The result is always its own: the best of its iterates and of their running average.

Far from the optimum its slopes give a poor lower bound. So the default method runs beside it as a
witness, only as far as is needed to bring the gap within a small factor of the true excess.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ..core.arrays import dot, epsilon, sums, to_device
from ..core.capture import Captured, capture
from ..core.compiling import jit
from ..linalg.lowrank import Factor
from ..objectives.prox import resolve
from . import newton
from .coordinates import Coordinates, make_coordinates
from .gap import Iterate, certify, tighten
from .problem import Problem
from .solution import Status


class _Path(NamedTuple):
    theta: Array
    optimiser: Any
    average: Array
    best: Array
    best_value: Array
    steps: Array
    multiplier: Array
    sharp: Array


class State(NamedTuple):
    best: Iterate
    status: Status
    path: _Path
    coordinates: Coordinates
    advance: Captured
    witness: newton.State
    unmoved: int


class Descent:
    stride = 20

    def __init__(self, problem: Problem, factor: Factor, optimiser: Any, witness: newton.Newton) -> None:
        self.problem, self.factor, self.witness = problem, factor, witness
        self.optimiser = optax.with_extra_args_support(optimiser)

    def init(self, start: Iterate) -> State:
        coordinates = make_coordinates(self.problem.data, self.factor, start)
        witness, theta = self.witness.init(start), to_device(np.zeros(len(start.alpha) + 1))
        path = _Path(
            theta=theta,
            optimiser=jax.tree.map(lambda x: to_device(x, jnp.result_type(x)), self.optimiser.init(theta)),
            average=theta,
            best=theta,
            best_value=to_device(np.inf),
            steps=to_device(0, np.int32),
            multiplier=witness.smoothing.multiplier,
            sharp=witness.smoothing.sharp,
        )
        # Captured, so that an equal optimiser compiles once and a changed schedule is never stale.
        advance = capture(self._advance, self.problem, coordinates, path, np.int32(0))
        return State(start, Status.MAX_STEPS, path, coordinates, advance, witness, 0)

    def step(self, state: State, target: Callable[[Iterate], float], count: int) -> State:
        path, alpha, intercept = _call(
            state.advance, self.problem, state.coordinates, state.path, np.int32(count)
        )
        best, witness = state.best, state.witness
        if float(path.best_value) < float(state.path.best_value):
            new = certify(self.problem, alpha, intercept)
            old_value, new_value = (float(each.objective) + float(each.noise) for each in (best, new))
            best = tighten(new, best) if new_value <= old_value else best
        goal = target(best)
        for _ in range(newton.MAX_STEPS):
            best = tighten(best, witness.best)
            proven_excess = float(best.objective) - float(witness.best.objective)
            if float(best.gap) <= max(goal, 2 * proven_excess) or int(witness.status) != Status.MAX_STEPS:
                break
            witness = self.witness.step(witness, lambda _: goal / 4)

        theta = np.asarray(path.theta)
        unmoved = state.unmoved + count if np.array_equal(theta, state.path.theta) else 0
        status = Status.STUCK if unmoved >= 500 else Status.MAX_STEPS
        limit = float(witness.best.gap) if int(witness.status) == Status.PRECISION else 0
        if goal < limit and float(best.gap) <= 2 * limit:
            status = Status.PRECISION
        status = status if np.isfinite(theta).all() else Status.DIVERGED
        path = path._replace(sharp=witness.smoothing.sharp)
        return state._replace(best=best, status=status, path=path, witness=witness, unmoved=unmoved)

    def _advance(self, problem: Problem, coordinates: Coordinates, path: _Path, count: Array) -> Any:
        loss, data = problem
        multiplier = path.multiplier
        rho = data.survey.slope / data.survey.span * jnp.where(path.sharp, 10, 1e6)

        # Rounding makes K slightly indefinite. Without this guard, α would run off along its null space.
        guard = epsilon(rho) * math.sqrt(len(multiplier)) * data.operator.row_size

        def measure(theta: Array) -> tuple[Array, tuple[Array, Array]]:
            """The objective with its kinks rounded; then the true one, and the rounded losses' slopes."""
            alpha, Ka, intercept = coordinates.point(data, theta)
            z = jax.lax.stop_gradient(Ka + intercept)
            cut = resolve(loss, z, multiplier, rho, data.survey.slope)
            # The slope carries the derivative, so autodiff never meets the loss or its kinks.
            rounded = (
                cut.value
                + cut.slope * (Ka + intercept - cut.point)
                - (cut.slope - multiplier) ** 2 / (2 * rho)
            )
            means = sums(data.share * rounded, data.share * loss(z).value) + data.lam * dot(
                alpha, Ka + guard * alpha
            )
            value, true = (means - data.survey.start) / coordinates.unit
            return value, (true, cut.slope)

        def consider(path: _Path, theta: Array, value: Array) -> _Path:
            best = jnp.where(value < path.best_value, theta, path.best)
            return path._replace(best=best, best_value=jnp.fmin(value, path.best_value))

        def update(_: Array, path: _Path) -> _Path:
            (value, (true, _)), grad = jax.value_and_grad(measure, has_aux=True)(path.theta)
            extras = {"value": value, "grad": grad, "value_fn": lambda theta: measure(theta)[0]}
            updates, optimiser = self.optimiser.update(grad, path.optimiser, path.theta, **extras)
            theta = path.theta + updates
            # This weight makes the average reach back over about the last fifth of the steps.
            weight = 9 / (path.steps.astype(theta.dtype) + 9)
            average = path.average + weight * (theta - path.average)
            path = consider(path, path.theta, true)
            return path._replace(theta=theta, optimiser=optimiser, average=average, steps=path.steps + 1)

        path = jax.lax.fori_loop(0, count, update, path)
        values, (true, slopes) = jax.lax.map(measure, jnp.stack([path.theta, path.average]))
        path = consider(consider(path, path.theta, true[0]), path.average, true[1])
        path = path._replace(multiplier=jnp.where(values[1] < values[0], slopes[1], slopes[0]))
        alpha, _, intercept = coordinates.point(data, path.best)
        return path, alpha, intercept


@jit
def _call(fn: Captured, *args: Any) -> Any:
    return fn(*args)
