"""Preconditioned conjugate gradients, in a form that can pause and resume."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core import PyTree, Scalar, dot, safe_divide

Map = Callable[[Array], Array]


class Estimate(NamedTuple):
    x: PyTree  # Whatever is linear in the solution. Products that are wanted later ride along for free.
    residual: Array


class Progress(NamedTuple):
    latest: Estimate
    best: Estimate
    right: Array  # The first residual.
    search: Array
    size: Array  # The residual's squared norm, in the preconditioner's metric.
    steps: Array
    done: Array

    @classmethod
    def begin(cls, x: PyTree, residual: Array) -> "Progress":
        start, zeros = Estimate(x, residual), jnp.zeros_like(residual)
        return cls(start, start, residual, zeros, zeros[0], jnp.int32(0), jnp.bool(False))


class ConjugateGradients(NamedTuple):
    """For a symmetric positive definite A."""

    apply: Callable[[Array], tuple[Array, PyTree]]  # From v to A v, and to what a move by v adds to x.
    precondition: Map
    is_enough: Callable[[Estimate, Array], Array]  # Of the best estimate and the first residual.
    project: Callable[[Estimate], Estimate] = lambda estimate: estimate  # Restores a linear constraint.
    smooth: bool = False  # Whether `best` blends the iterates to the least residual.
    max_steps: int = 100

    def run(self, state: Progress, quota: Scalar | None = None) -> Progress:
        """Iterate until done, or for `quota` more steps."""
        within = lambda now: True if quota is None else now.steps < state.steps + quota
        return jax.lax.while_loop(lambda now: ~now.done & within(now), self._step, state)

    def _step(self, state: Progress) -> Progress:
        preconditioned = self.precondition(state.latest.residual)
        size = dot(state.latest.residual, preconditioned)
        search = preconditioned + safe_divide(size, state.size) * state.search
        image, move = self.apply(search)
        length = size / dot(search, image)
        usable = (size > 0) & (length > 0) & jnp.isfinite(length)
        advance = lambda old, change: jnp.where(usable, old + length * change, old)
        best = latest = self.project(jax.tree.map(advance, state.latest, Estimate(move, -image)))
        if self.smooth:
            fall = state.best.residual - latest.residual
            kept = jnp.clip(-safe_divide(dot(latest.residual, fall), dot(fall, fall)), 0, 1)
            best = jax.tree.map(lambda old, new: new + kept * (old - new), state.best, latest)
        done = self.is_enough(best, state.right) | ~usable | (state.steps + 1 >= self.max_steps)
        return Progress(latest, best, state.right, search, size, state.steps + 1, done)
