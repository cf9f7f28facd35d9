"""The optax loop over θ."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

from ..core import PyTree, Tensor, is_traced, to_device
from ..solvers.optax.adapter import adapt
from ..solvers.stopping import Optimiser
from .criterion import Read, Reading, Schedule
from .parameters import Parameters


class Result(NamedTuple):
    theta: np.ndarray
    reading: Reading
    history: list[float]
    settled: bool
    overshot: bool  # Whether every step since the last gain was well above the best.


class _NeedsValues(Exception):
    """The optimiser has a line search."""


def descend(
    read: Read, learnt: Parameters, theta: np.ndarray, schedule: Schedule, max_steps: int, bar: tqdm
) -> Result:
    (optimizer, patience, gain), best, lowest = schedule, theta, read(theta)

    def guarded(theta: Tensor) -> tuple[Array, Array]:
        """Where the fit fails, a higher value and a gradient that leads back."""
        theta = learnt.clip(np.asarray(theta, float))
        value, _, _, gradient, *_ = read(theta)
        if not np.isfinite(value):
            value, gradient = lowest.value + lowest.scale, (theta - best) * lowest.scale
        pressing = (learnt.clip(theta - np.sign(gradient) * 1e-5) == theta) & (np.abs(theta) < 1e6)
        return to_device(value), to_device(np.where(pressing, 0, gradient))

    optimizer = adapt(optimizer, "optimizer")
    update, state = _updater(optimizer, guarded), optimizer.init(to_device(theta))
    state = jax.tree.map(lambda x: to_device(x, jnp.result_type(x)), state)
    history, mark, quiet, nearest = [lowest.score], lowest.value, 0, np.inf
    while len(history) <= max_steps and quiet < patience:
        change, state = update(*guarded(theta), state, to_device(theta))
        if not np.isfinite(np.asarray(change)).all():
            break
        now = read(theta := learnt.clip(theta + np.asarray(change, float)))
        best, lowest = (theta, now) if now.value < lowest.value else (best, lowest)
        gained = mark - lowest.value >= gain * lowest.scale
        mark, quiet = (lowest.value, 0) if gained else (mark, quiet + 1)
        history.append(now.score)
        nearest = np.inf if gained else min(nearest, now.value)
        bar.set_postfix_str(f"score {lowest.score:.5g}", refresh=False)
        bar.update()
    return Result(best, lowest, history, quiet >= patience, nearest > lowest.value + 0.01 * lowest.scale)


def _updater(optimizer: Optimiser, evaluate: Callable[[Tensor], tuple[Array, Array]]) -> Callable[..., Any]:
    """The optimiser's update: compiled, unless it evaluates the criterion, which runs from Python."""

    def concretely(theta: Array) -> tuple[Array, Array]:
        if is_traced(theta):
            raise _NeedsValues
        with jax.disable_jit(False):
            return evaluate(theta)

    value_fn = jax.custom_vjp(lambda theta: concretely(theta)[0])
    value_fn.defvjp(concretely, lambda gradient, seed: (seed * gradient,))

    def plain(value: Array, grad: Array, state: PyTree, theta: Array) -> Any:
        return optimizer.update(grad, state, theta, value=value, grad=grad, value_fn=value_fn)

    ways = [jax.jit(plain)]

    def update(*args: PyTree) -> Any:
        if ways:
            with suppress(_NeedsValues):
                return ways[0](*args)
            ways.clear()
        with jax.disable_jit():
            return plain(*args)

    return update
