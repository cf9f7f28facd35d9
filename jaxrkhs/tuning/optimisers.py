"""The default optimisers of θ. Neither has a learning rate."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ..core import PyTree, dot, to_device
from .parameters import Parameters


def resilient(learnt: Parameters, theta: np.ndarray) -> optax.GradientTransformation:
    """Rprop: each entry has its own step, which grows while its gradient keeps its sign.

    It needs no learning rate, and a gradient that is tiny or jumps does not upset it. `optax.rprop` applies
    each step one update late.
    """
    sizes, first = _sizes(learnt, theta), np.full_like(theta, 0.2)
    for parameter in learnt.parameters:
        if parameter.positive and not parameter.name.startswith("loss."):  # A scale can be far from its best.
            first[parameter.entries] = 0.7

    def update(gradient: Array, state: PyTree, params: PyTree = None) -> Any:
        steps, before = state
        agreement = jnp.sign(gradient) * before
        steps = jnp.minimum(steps * jnp.where(agreement > 0, 1.25, jnp.where(agreement < 0, 0.5, 1)), 1)
        signs = jnp.sign(gradient)
        return -signs * steps * to_device(sizes), (steps, jnp.where(agreement < 0, 0, signs))

    return optax.GradientTransformation(lambda _: (to_device(first), to_device(0 * theta)), update)


def quasi_newton(learnt: Parameters, theta: np.ndarray) -> optax.GradientTransformationExtraArgs:
    """L-BFGS that undoes part of a step that went uphill, so that each update needs one evaluation."""
    lbfgs, sizes = optax.scale_by_lbfgs(), to_device(_sizes(learnt, theta))

    def update(gradient: Array, state: PyTree, params: PyTree = None, *, value: Array, **_: object) -> Any:
        memory, lowest, accepted = state
        direction, following = lbfgs.update(gradient * sizes, memory, params / sizes)
        # Curvature that is negative would turn the direction uphill; the memory then starts afresh.
        sound = dot(direction, gradient * sizes) > 0
        direction = jnp.where(sound, direction, 0.2 * jnp.sign(gradient))
        following = optax.tree.where(sound, following, lbfgs.init(params))
        forward = -sizes * direction / jnp.maximum(jnp.max(jnp.abs(direction)), 1), (following, value, params)
        return optax.tree.where(value <= lowest, forward, (0.7 * (accepted - params), state))

    return optax.GradientTransformationExtraArgs(lambda at: (lbfgs.init(at), to_device(np.inf), at), update)  # type: ignore[arg-type]


def _sizes(learnt: Parameters, theta: np.ndarray) -> np.ndarray:
    """The longest step in each entry."""
    sizes = np.ones_like(theta)
    for parameter in learnt.parameters:
        if not parameter.positive:  # Such as a network's weights, which move in proportion to their size.
            sizes[parameter.entries] = 0.1 * (np.sqrt(np.mean(theta[parameter.entries] ** 2)) or 0.1)
    return sizes
