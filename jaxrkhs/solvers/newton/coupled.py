"""Newton's method for a smooth convex loss that ties several outputs together."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import PyTree, Scalar, dot, epsilon, jit, jit_briefly, jit_pass, select, to_device
from ...objectives.term import Derivatives
from ...problem import Iterate, RidgeProblem, better, certify
from ..loop import RUNNING, watch_progress
from ..stopping import Judge
from .linear import SMOOTH_FORCING, Accuracy, Direction, Quadratic, forcing_term
from .rotated import Rotated
from .system import Rotation, eigenvectors


class _State(NamedTuple):
    best: Iterate
    status: Array
    current: Iterate
    forcing: Array  # The relative accuracy of the next direction.
    stalls: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CoupledNewton:
    linear: Rotated

    stride = 1
    damping = 1e-3  # A loss that is linear far out has no curvature there, and a step could have no end.
    slack = 0.05  # Of the descent, what the line search may leave.
    longest, trials = 4, 40  # Of the line search. It doubles, then bisects.
    least_forcing = 1e-6
    patience = 4  # Steps without progress.

    def init(self, problem: RidgeProblem, start: Iterate) -> _State:
        status, forcing = to_device(RUNNING, np.int32), to_device(SMOOTH_FORCING)
        return _State(start, status, start, forcing, to_device(0, np.int32))

    def step(self, problem: RidgeProblem, state: _State, verdict: Judge, count: Scalar) -> _State:
        now, at = state.current, _derivatives(problem, state.current)
        direction = self.linear.solve(problem.bare, *_model(problem.bare, now.alpha, at, state.forcing))
        point, gained, forcing = _line_search(problem, now, at, direction)
        return _adapt(state, certify(problem, *point), gained, forcing)


@jit_pass
def _derivatives(problem: RidgeProblem, now: Iterate) -> Derivatives:
    return problem.loss.beside(problem.predictions(now.Ka, now.beta))


@jit
def _model(
    problem: RidgeProblem, alpha: Array, at: Derivatives, forcing: Array
) -> tuple[Quadratic, Rotation]:
    curvatures, V = eigenvectors([jnp.nan_to_num(at.curvature, posinf=0, neginf=0)], alpha.shape)
    steepness = jnp.sqrt(jnp.sum(at.slope**2, 1, keepdims=True))
    least = CoupledNewton.damping * forcing * steepness / jnp.max(problem.survey.distance)
    D = problem.C[:, None] * jnp.maximum(curvatures, least)
    return Quadratic(alpha, problem.dual(at.slope), D, Accuracy(forcing, 0.0, jnp.zeros_like(D))), V


@jit_briefly
def _line_search(problem: RidgeProblem, now: Iterate, at: Derivatives, direction: Direction) -> PyTree:
    """The next α and β, the decrease, and how accurately to find the next direction."""
    z, dz = problem.predictions(now.Ka, now.beta), problem.predictions(direction.K_delta, direction.beta)
    weighted, pulls = 2 * problem.lam * direction.K_delta, problem.share[:, None] * dz
    offset, quadratic = jnp.sum(now.alpha * weighted), jnp.maximum(jnp.sum(direction.delta * weighted), 0)
    descent = -(jnp.sum(pulls * at.slope) + offset)
    # Where the objective is flat to rounding, take the full step: it still aligns α with the slopes.
    flat = descent <= 4 * epsilon(z) * jnp.sum(jnp.abs(pulls * at.slope))

    def refine(search: PyTree) -> PyTree:
        t, low, high, _, steps = search
        value, slope, _ = problem.loss(z + t * dz)
        rate = jnp.where(jnp.isfinite(value).all(), jnp.sum(pulls * slope) + offset + t * quadratic, jnp.nan)
        done = (jnp.abs(rate) <= CoupledNewton.slack * descent) | (flat & jnp.isfinite(rate))
        done |= (rate < 0) & (t >= CoupledNewton.longest)
        low, high = jnp.where(rate < 0, t, low), jnp.where(rate < 0, high, t)
        following = jnp.where(jnp.isinf(high), 2 * t, jnp.where(low > 0, (low + high) / 2, t / 4))
        return jnp.where(done, t, following), low, high, done, steps + 1

    one, going = jnp.ones_like(descent), lambda search: ~search[3] & (search[4] < CoupledNewton.trials)
    first = one, 0 * one, jnp.inf * one, one < 0, jnp.int32(0)
    t, low, _, done, _ = jax.lax.while_loop(going, refine, first)
    t = jnp.where(done, t, low)
    point = select(t > 0, (now.alpha + t * direction.delta, now.beta + t * direction.beta), now.point)

    change = problem.loss(z + t * dz).slope - at.slope
    surprise = change - t * jnp.sum(at.curvature * dz[:, None], 2)
    size = lambda v: jnp.sum(dot(problem.share, jnp.abs(v)))
    misfit = jnp.nan_to_num(size(surprise) / size(change))
    return point, t * descent / 2, forcing_term(misfit, CoupledNewton.least_forcing)


@jit_pass
def _adapt(state: _State, current: Iterate, gained: Array, forcing: Array) -> _State:
    best, moving = better(state.best, current), gained > current.noise + current.rounding
    stalls, status = watch_progress(state.best, best, moving, state.stalls, CoupledNewton.patience)
    return _State(best, status, current, forcing, stalls)
