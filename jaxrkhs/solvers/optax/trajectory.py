"""An optax optimiser's path through the coordinates θ.

It sees a scalar loss with its kinks rounded by the prox, and the multipliers that centre the rounding
follow its iterates, so that it converges to the true optimum.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ...core import PyTree, Scalar, dot, epsilon, jit, jit_pass, sums, to_device
from ...core.capture import capture
from ...core.jaxprs import content
from ...objectives.pieces import STIFF, gather, smooth_all, times, typical_curvature
from ...objectives.terms import join
from ...problem import Iterate, RidgeProblem, row_sums
from ..stopping import Optimiser
from .adapter import adapt
from .coordinates import Coordinates, Spectrum, make_coordinates

# The Hessian in θ is only roughly I, so the decrease that a gradient promises gets this benefit of doubt.
_DOUBT = 30
_RHO = 10  # In the survey's curvature. Zones this wide leave the rounded problem well conditioned.
_MEMORY = 9  # The average then reaches back over about the last fifth of the steps.


class _Path(NamedTuple):
    theta: Array
    optimiser: Any
    average: Array
    best: Array
    best_value: Array
    steps: Array
    multiplier: Array
    sharp: Array
    unmoved: Array  # Steps since θ last changed.


class Proposal(NamedTuple):
    alpha: Array
    beta: Array
    residual: Array  # How far the point is from stationary, in the units of the objective.
    undefined: Array
    slope: Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Optimiser:
    """Equal to any other whose update computes the same. So it compiles once, and no schedule goes stale."""

    update: Any = dataclasses.field(compare=False)
    key: Hashable
    local: bool


class Trajectory(NamedTuple):
    path: _Path
    coordinates: Coordinates
    optimiser: _Optimiser

    def advance(self, problem: RidgeProblem, count: Scalar) -> tuple["Trajectory", Proposal]:
        path, proposal = _advance(self.optimiser, problem, self.coordinates, self.path, count)
        return self._replace(path=path), proposal


def make_trajectory(
    problem: RidgeProblem, spectra: Sequence[Spectrum], optimiser: Optimiser, start: Iterate, local: bool
) -> Trajectory:
    """A trajectory proposes its lowest point so far; if `local`, the one that is nearest to stationary.

    Without an optimiser it uses L-BFGS.
    """
    init, update = adapt(optimiser or optax.lbfgs(), "solver")
    theta = to_device(np.zeros((problem.survey.constant.size, len(start.alpha) + len(start.beta))))
    state = jax.tree.map(lambda x: to_device(x, jnp.result_type(x)), init(theta))
    zero, slopes = to_device(0, np.int32), _slopes(problem.bare, start)
    path = _Path(theta, state, theta, theta, to_device(np.inf), zero, slopes, problem.survey.sharp, zero)
    own = _Optimiser(update, optimiser and _fingerprint(update, state, theta), local)
    return Trajectory(path, make_coordinates(problem.bare, spectra, start), own)


def _fingerprint(update: Callable[..., PyTree], state: PyTree, theta: Array) -> Hashable:
    """What `update` computes now, traced on an objective that is quick to trace."""
    objectives = {"value_fn": jnp.sum, "obj_fn": lambda theta: jnp.sum(theta**2)}
    step = lambda grad, value, *rest: update(grad, *rest, value=value, grad=grad, **objectives)
    traced = capture(step, theta, to_device(0), state, theta)
    return traced.program, *map(content, traced.constants)


@jit_pass
def _slopes(problem: RidgeProblem, start: Iterate) -> Array:
    return problem.slopes(start.alpha)


class _Rows(NamedTuple):
    """Each row's loss as the optimiser sees it."""

    value: Array
    slope: Array
    curvature: Array
    kink: Array
    line: Array  # The value at z of the true loss's tangent with that slope.
    undefined: Array


class _Seen(NamedTuple):
    true: Array  # The objective with its kinks.
    slack: Array  # How far the losses are from their tangents.
    rows: _Rows


def _smooth_rows(problem: RidgeProblem, z: Array, path: _Path) -> _Rows:
    loss, pieces, assembled = problem.loss, problem.survey.pieces, problem.survey.assembled
    sharp = gather(pieces, z.shape, lambda piece: piece.sharp) > 0 if assembled else path.sharp
    rho = typical_curvature(pieces, z.shape) * jnp.where(sharp, _RHO, STIFF)
    found = smooth_all(loss, pieces, z, jnp.zeros_like(z), path.multiplier, rho)
    line = loss(found.point).value + row_sums(found.slope * (away := z - found.point))
    diagonal = join([jnp.diagonal(H, 0, 1, 2) if H.ndim > 2 else H for H in found.stiffness], z.shape)
    value, undefined = (
        line - row_sums(rho * away**2) / 2,
        found.undefined.reshape(len(away), -1).any(1) | jnp.isnan(line),
    )
    kink = jnp.any((found.jump > 0) | (found.pressure != 0))
    return _Rows(value, found.slope, diagonal if assembled else found.stiffness[0], kink, line, undefined)


def _bend(curvature: Array, dz: Array) -> Array:
    """The second derivative of each row's loss along dz."""
    return row_sums(times(curvature, dz) * dz)


def _promise(problem: RidgeProblem, coordinates: Coordinates, grad: Array, curvature: Array) -> Array:
    """The decrease from a step down the gradient, by the lesser of the true and the assumed curvature."""
    size = jnp.sum(grad**2)
    _, (alpha, Ka, beta) = jax.jvp(partial(coordinates.point, problem), (grad,), (grad / size**0.5,))
    dz = problem.predictions(Ka, beta)
    along = dot(problem.share, jnp.abs(_bend(curvature, dz))) + 2 * problem.lam * jnp.abs(jnp.sum(alpha * Ka))
    return jnp.where(size == 0, 0, coordinates.unit * size / 2 / jnp.fmin(along / coordinates.unit, 1))


@jit
@jax.default_matmul_precision("highest")
def _advance(
    optimiser: _Optimiser, problem: RidgeProblem, coordinates: Coordinates, first: _Path, count: Array
) -> tuple[_Path, Proposal]:
    loss, local = problem.loss, optimiser.local
    # Rounding makes K slightly indefinite. Without this guard, α would run off along its null space.
    sizes = jnp.stack([span.row_size for span in problem.spans], 1)
    guard = epsilon(sizes) * math.sqrt(len(sizes)) * (sizes if first.multiplier.ndim > 1 else sizes[:, 0])

    def measure(theta: Array, twice: bool = False) -> tuple[Array, _Seen]:
        alpha, Ka, beta = coordinates.point(problem, theta)
        z = problem.predictions(Ka, beta)
        fixed = jax.lax.stop_gradient(z)
        rows = _smooth_rows(problem, fixed, first)
        # The slope carries the derivative, so autodiff never meets the loss or its kinks.
        rounded, exact = rows.value + row_sums(rows.slope * (z - fixed)), loss(fixed).value
        if twice:  # This term is 0, and carries the second derivative in the same way.
            rounded += _bend(jnp.nan_to_num(rows.curvature, posinf=0, neginf=0), z - fixed) / 2
        means = sums(*(problem.share * each for each in (rounded, exact, jnp.abs(exact - rows.line))))
        penalty = problem.lam * dot(alpha.ravel(), (Ka + guard * alpha).ravel())
        value, true = means[:2] + penalty - problem.survey.start
        true = jnp.where(jnp.isfinite(true), true, jnp.inf)
        return value / coordinates.unit, _Seen(true, means[2], rows)

    def consider(path: _Path, theta: Array, value: Array) -> _Path:
        best = jnp.where(value < path.best_value, theta, path.best)
        return path._replace(best=best, best_value=jnp.fmin(value, path.best_value))

    def update(_: Array, path: _Path) -> _Path:
        (value, seen), grad = jax.value_and_grad(measure, has_aux=True)(path.theta)
        extras = {"value": value, "grad": grad, "value_fn": lambda theta: measure(theta)[0]}
        extras["obj_fn"] = lambda theta: measure(theta, twice=True)[0]
        updates, state = optimiser.update(grad, path.optimiser, path.theta, **extras)
        theta = path.theta + updates
        weight = _MEMORY / (path.steps.astype(theta.dtype) + _MEMORY)
        average = path.average + weight * (theta - path.average)
        unmoved = jnp.where(jnp.all(theta == path.theta), path.unmoved + 1, 0)
        path = consider(path, path.theta, seen.true)._replace(theta=theta, optimiser=state)
        return path._replace(average=average, steps=path.steps + 1, unmoved=unmoved)

    def examine(theta: Array) -> tuple[Array, _Seen, Array]:
        if not local:
            return *measure(theta), jnp.zeros_like(coordinates.unit)
        (value, seen), grad = jax.value_and_grad(measure, has_aux=True)(theta)
        residual = _DOUBT * _promise(problem, coordinates, grad, seen.rows.curvature) + seen.slack
        return value, seen, jnp.nan_to_num(residual, nan=jnp.inf, posinf=jnp.inf)

    path = jax.lax.fori_loop(0, count, update, first)
    points = jnp.stack([path.theta, path.average, path.best][: 2 + local])
    values, seen, residuals = jax.lax.map(examine, points)
    path = consider(consider(path, path.theta, seen.true[0]), path.average, seen.true[1])
    path = path._replace(multiplier=jnp.where(values[1] < values[0], seen.rows.slope[1], seen.rows.slope[0]))
    if local:  # Rounding steepens a concave stretch, and can undo a minimum. So only kinks call for it.
        path = path._replace(sharp=seen.rows.kink[0])
    chosen = jnp.argmin(seen.true + residuals)
    alpha, _, beta = coordinates.point(problem, points[chosen] if local else path.best)
    rows = seen.rows
    return path, Proposal(alpha, beta, residuals[chosen], rows.undefined[chosen], rows.slope[chosen])
