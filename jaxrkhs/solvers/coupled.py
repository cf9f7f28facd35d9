"""Newton's method and the gap, for a smooth convex loss that ties several outputs together.

In the eigenvectors of each row's Hessian the curvature is diagonal, so a step is the scalar method's step
on n · c rows. The gap is the scalar one too, with each loss's tangent plane as the line below it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.arithmetic import dot, norm
from ..core.arrays import epsilon, to_device
from ..core.compiling import jit, jit_briefly, jit_pass
from ..linalg.lowrank import Factor
from ..linalg.operators import Product
from ..linalg.small import eigh_each, pseudo_inverse
from ..objectives.minimum import mean_derivatives
from ..objectives.rowloss import Derivatives, VectorLoss, nudge
from .dense import dense_direction
from .direction import Accuracy, Direction, newton_direction
from .iterate import Iterate, better, multiply, prediction_error, predictions, unbounded, with_gap
from .problem import Data, Problem
from .solution import Status
from .stages import Stage, in_stages
from .stopping import Verdict
from .systems import rotated_system


class State(NamedTuple):
    best: Iterate
    status: Array
    current: Iterate
    quiet: Array  # Steps in a row that neither cut the gap nor gained more than rounding.
    forcing: Array


class CoupledNewton:
    stride = 1

    def __init__(self, problem: Problem, factors: tuple[Factor, ...] | None) -> None:
        self.problem, self.factors = problem, factors

    def init(self, start: Iterate) -> State:
        return State(
            start, to_device(Status.MAX_STEPS, np.int32), start, to_device(0, np.int32), to_device(1e-2)
        )

    def step(self, state: State, verdict: Callable[[Iterate], Verdict], count: int = 1) -> State:
        (loss, data), now = self.problem, state.current
        at = _derivatives(loss, now)
        direction, _ = in_stages(data, partial(_direction, data, self.factors, now.alpha, at, state.forcing))
        alpha, intercept, gained, forcing = _line_search(loss, data, now, at, direction)
        return _adapt(state, certify(self.problem, alpha, intercept), gained, forcing)


def _beside(loss: VectorLoss, z: Array) -> Derivatives:
    """Autodiff can be wrong exactly where a formula switches, as it often does at 0."""
    return loss(z + nudge(z))


@jit_pass
def _derivatives(loss: VectorLoss, now: Iterate) -> Derivatives:
    return _beside(loss, predictions(now.Ka, now.intercept))


@jit
def _direction(
    data: Data,
    factors: tuple[Factor, ...] | None,
    alpha: Array,
    at: Derivatives,
    forcing: Array,
    earlier: Any,
    stage: Stage,
) -> tuple[tuple[Direction, Any], Any]:
    curvatures, V = eigh_each(jnp.nan_to_num(at.curvature, posinf=0, neginf=0))
    # A loss that is linear far out has no curvature there, and a step without any could have no end.
    least = 1e-3 * forcing * jnp.sqrt(jnp.sum(at.slope**2, 1, keepdims=True)) / jnp.max(data.survey.span)
    D = data.C[:, None] * jnp.maximum(curvatures, least)
    system = rotated_system(data, factors, V, D, earlier and earlier[1])
    own, wanted = system.inward(alpha), system.inward(-data.C[:, None] * at.slope)
    accuracy = Accuracy(forcing, 0.0, jnp.zeros_like(own))
    if factors is None:
        found, paused = dense_direction(system, own, wanted, D.ravel()), None
    else:
        found, paused = newton_direction(system, data.lam, own, wanted, D.ravel(), accuracy, stage)
    delta, K_delta, dual = map(system.outward, (found.delta, found.K_delta, found.dual))
    return (Direction(delta, K_delta, found.intercept, dual), system.root), paused


@jit_briefly
def _line_search(
    loss: VectorLoss, data: Data, now: Iterate, at: Derivatives, direction: Direction
) -> tuple[Array, Array, Array, Array]:
    """The next α and b, the decrease, and how accurately to find the next direction."""
    z, dz = predictions(now.Ka, now.intercept), predictions(direction.K_delta, direction.intercept)
    weighted, pulls = 2 * data.lam * direction.K_delta, data.share[:, None] * dz
    offset, quadratic = jnp.sum(now.alpha * weighted), jnp.maximum(jnp.sum(direction.delta * weighted), 0)
    descent = -(jnp.sum(pulls * at.slope) + offset)
    # Where the objective is flat to rounding, take the full step: it still aligns α with the slopes.
    flat = descent <= 4 * epsilon(z) * jnp.sum(jnp.abs(pulls * at.slope))

    def refine(s: Any) -> Any:
        t, low, high, _, steps = s
        value, slope, _ = loss(z + t * dz)
        rate = jnp.where(jnp.isfinite(value).all(), jnp.sum(pulls * slope) + offset + t * quadratic, jnp.nan)
        done = (jnp.abs(rate) <= 0.05 * descent) | (flat & jnp.isfinite(rate)) | ((rate < 0) & (t >= 4))
        low, high = jnp.where(rate < 0, t, low), jnp.where(rate < 0, high, t)
        following = jnp.where(jnp.isinf(high), 2 * t, jnp.where(low > 0, (low + high) / 2, t / 4))
        return jnp.where(done, t, following), low, high, done, steps + 1

    one = jnp.ones_like(descent)
    first = one, 0 * one, jnp.inf * one, one < 0, jnp.int32(0)
    t, low, _, done, _ = jax.lax.while_loop(lambda s: ~s[3] & (s[4] < 40), refine, first)
    t = jnp.where(done, t, low)
    move = lambda x, dx: jnp.where(t > 0, x + t * dx, x)

    # The better the quadratic model predicted the slopes, the more it pays to solve it accurately.
    change = loss(z + t * dz).slope - at.slope
    surprise = change - t * jnp.sum(at.curvature * dz[:, None], 2)
    misfit = jnp.nan_to_num(
        jnp.sum(dot(data.share, jnp.abs(surprise))) / jnp.sum(dot(data.share, jnp.abs(change)))
    )
    forcing = jnp.clip(misfit**2 / 10, 1e-6, 1e-2)
    return (
        move(now.alpha, direction.delta),
        move(now.intercept, direction.intercept),
        t * descent / 2,
        forcing,
    )


@jit_pass
def _adapt(state: State, current: Iterate, gained: Array, forcing: Array) -> State:
    best = better(state.best, current)
    moving = (best.gap < 0.8 * state.best.gap) | (gained > current.noise + current.rounding)
    quiet = jnp.where(moving, 0, state.quiet + 1)
    status = jnp.where(quiet >= 4, Status.PRECISION, Status.MAX_STEPS).astype(jnp.int32)
    return State(best, status, current, quiet, forcing)


def certify(problem: Problem, alpha: Array, intercept: Array) -> Iterate:
    loss, data = problem
    product = multiply(data, alpha)
    values, slope, excess, move = _planes(loss, data, alpha, product.Kv, intercept)
    return _bound(data, alpha, intercept, product, values, slope, excess, multiply(data, move))


@jit_pass
def _planes(loss: VectorLoss, data: Data, alpha: Array, Ka: Array, intercept: Array) -> tuple[Array, ...]:
    """The losses; the slopes of planes below them, balanced for an intercept; their distance; and α − a."""
    z = predictions(Ka, intercept)

    def newton(z: Array) -> tuple[Array, Array]:
        _, slope, curvature = mean_derivatives(loss, z + nudge(z))
        shift = jnp.where(data.intercept, -dot(pseudo_inverse(curvature), slope), 0)
        return shift, jnp.abs(dot(slope, shift))

    # One step of the intercept is taken in full. The next is small enough to follow to first order.
    shift, first = newton(z)
    at = _beside(loss, z + shift[None])
    shift, second = newton(z + shift[None])
    slope = at.slope + jnp.where(data.intercept, jnp.sum(at.curvature * shift[None, None], 2), 0)
    eps, survey = epsilon(z), data.survey
    balanced = jnp.abs(dot(data.share, slope)) <= 32 * eps * (dot(data.share, jnp.abs(slope)) + survey.slope)
    small = second <= 1e-2 * first + eps * dot(survey.span, survey.slope)
    valid = jnp.isfinite(at.value).all() & (balanced.all() & small | ~data.intercept)
    return loss(z).value, slope, jnp.where(valid, first + second, jnp.inf), alpha + data.C[:, None] * slope


@jit_pass
def _bound(
    data: Data,
    alpha: Array,
    intercept: Array,
    product: Product,
    values: Array,
    slope: Array,
    excess: Array,
    difference: Product,
) -> Iterate:
    a, (apart, _, error) = -data.C[:, None] * slope, difference
    gap = excess + data.lam * jnp.abs(jnp.sum((alpha - a) * apart))
    pull = norm((data.share[:, None] * slope * prediction_error(product, intercept)).ravel())
    noise = jnp.nan_to_num(jnp.maximum(pull, 2 * data.lam * product.error), nan=jnp.inf)
    iterate = unbounded(data, alpha, intercept, product, values)
    return with_gap(data, iterate, gap, a, product.Kv - apart, noise, jnp.hypot(noise, data.lam * error))
