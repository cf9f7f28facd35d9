"""Any optax optimiser as a method.

The optimiser moves the coordinates θ, and the result is always its own: an iterate, or an average of
its iterates. While that average beats the latest iterate, the optimiser is jittering round the optimum
and its updates are scaled down, so that a constant learning rate converges at kinks too.

The optimiser supplies no slopes for a lower bound,
and at a kink they cannot be read off a nearly optimal point. So the default method runs beside it as a
witness, only as far as is needed to make the gap within a small factor of the true excess.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ..core.arrays import dot, to_device
from ..core.capture import Captured, capture
from ..linalg.lowrank import Factor
from ..objectives.rowloss import mean_loss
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
    damping: Array
    count: Array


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
        dtype = start.alpha.dtype
        theta = to_device(np.zeros(len(start.alpha) + 1))
        path = _Path(
            theta, self.optimiser.init(theta), theta, theta, *np.array([np.inf, 1], dtype), np.int32(0)
        )
        path = jax.tree.map(lambda leaf: to_device(leaf, jnp.result_type(leaf)), path)
        # Captured, so that an equal optimiser compiles once and a changed schedule is never stale.
        advance = capture(self._advance, self.problem, coordinates, path, np.int32(0))
        return State(start, Status.MAX_STEPS, path, coordinates, advance, self.witness.init(start), 0)

    def step(self, state: State, target: float, count: int) -> State:
        path, alpha, intercept = _call(
            state.advance, self.problem, state.coordinates, state.path, np.int32(count)
        )
        best, witness = state.best, state.witness
        if not path.best_value.item() >= state.path.best_value.item():
            new = certify(self.problem, alpha, intercept)
            best = tighten(new, best) if float(new.objective) <= float(best.objective) else best
        for _ in range(newton.MAX_STEPS):
            best = tighten(best, witness.best)
            proven_excess = float(best.objective) - float(witness.best.objective)
            if float(best.gap) <= max(target, 2 * proven_excess) or int(witness.status) != Status.MAX_STEPS:
                break
            witness = self.witness.step(witness, target / 4)

        theta = np.asarray(path.theta)
        unmoved = state.unmoved + count if np.array_equal(theta, state.path.theta) else 0
        status = Status.STUCK if unmoved >= 500 else Status.MAX_STEPS
        if (
            int(witness.status) == Status.PRECISION
            and float(best.gap) <= 2 * float(witness.best.gap) > 2 * target
        ):
            status = Status.PRECISION
        status = status if np.isfinite(theta).all() else Status.DIVERGED
        return state._replace(best=best, status=status, path=path, witness=witness, unmoved=unmoved)

    def _advance(self, problem: Problem, coordinates: Coordinates, path: _Path, count: Array) -> Any:
        loss, data = problem

        def value_fn(theta: Array) -> Array:
            alpha, Ka, intercept = coordinates.point(data, theta)
            value = mean_loss(loss, Ka + intercept) + data.lam * dot(alpha, Ka)
            return (value - data.survey.start) / coordinates.unit

        def consider(path: _Path, theta: Array, value: Array) -> _Path:
            wins = value < path.best_value
            return path._replace(
                best=jnp.where(wins, theta, path.best), best_value=jnp.fmin(value, path.best_value)
            )

        def update(_: Array, path: _Path) -> _Path:
            value, grad = jax.value_and_grad(value_fn)(path.theta)
            extras = {"value": value, "grad": grad, "value_fn": value_fn}
            updates, optimiser = self.optimiser.update(grad, path.optimiser, path.theta, **extras)
            theta = path.theta + path.damping * updates
            # This weight makes the average reach back over about the last fifth of the steps.
            weight = 9 / (path.count.astype(theta.dtype) + 9)
            average = path.average + weight * (theta - path.average)
            path = consider(path, path.theta, value)
            return path._replace(theta=theta, optimiser=optimiser, average=average, count=path.count + 1)

        path = jax.lax.fori_loop(0, count, update, path)
        candidates = jnp.stack([path.theta, path.average])
        values = jax.lax.map(value_fn, candidates)
        path = consider(consider(path, path.theta, values[0]), path.average, values[1])
        factor = jnp.where(values[1] < values[0], 0.5, 1.25)
        path = path._replace(damping=jnp.clip(factor * path.damping, 1e-4, 1))
        alpha, _, intercept = coordinates.point(data, path.best)
        return path, alpha, intercept


@jax.jit
def _call(fn: Captured, *args: Any) -> Any:
    return fn(*args)
