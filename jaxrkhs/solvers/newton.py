"""The default method: primal-dual Newton steps on an augmented Lagrangian.

The prox rounds each kink off over a zone whose width is the jump in slope divided by rho, centred by a
multiplier. Newton's method with a line search minimises the rounded problem. When it has nearly done so,
the multipliers move to the new slopes and rho grows. The multipliers converge for a finite rho, so the
result solves the original problem. A loss without corners starts at a huge rho: plain Newton's method.

Outside its zone a row has no curvature, and a step built on that alone would be cut short by the first
kink that it meets. So each row's curvature is at least the secant to the point where the loss has the
slope that the previous step asked for. This keeps steps near full length, as in an interior-point method.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core.arithmetic import dot, safe_divide, sums
from ..core.arrays import epsilon, is_traced
from ..core.compiling import jit, jit_pass
from ..linalg.lowrank import Factor, Preconditioner, precondition
from ..objectives.prox import Cut, Line, intercept_line, search, stiffness
from .dense import dense_direction
from .direction import Accuracy, Direction, newton_direction
from .gap import certify
from .iterate import Iterate, better
from .primal import Sketch, blank_preconditioner, primal_direction, sample_hessian
from .problem import Data, Problem
from .solution import Status
from .stages import Stage, in_stages
from .stopping import Verdict
from .systems import scalar_system

MAX_STEPS = 200
_LOOSE = 3e-2  # The accuracy of a direction among kinks, which the quadratic model knows little of.


class _Smoothing(NamedTuple):
    multiplier: Array
    rho: Array  # The same in every row.
    margin: Array  # Moves the ends of the loss's domain inwards, so that iterates come to lie within it.
    sharp: Array  # Whether the loss has shown a corner.


class State(NamedTuple):
    best: Iterate
    status: Array
    current: Iterate
    dual: Array  # The estimate of −C ℓ′. Without centres it is α itself.
    smoothing: _Smoothing
    wanted: Array  # The slopes that the last direction asked for.
    forcing: Array  # The relative accuracy of the next direction.
    quiet: Array  # Steps in a row that neither cut the gap nor gained more than rounding.
    z: Array  # The current predictions, with the margin.
    preconditioner: Preconditioner | None = None
    fixed: Any = None


class _Fixed(NamedTuple):
    """The arguments of a step's first three searches that never change."""

    balancing: Line
    still: Line
    slack_rho: Array
    zero_rho: Array


class _Model(NamedTuple):
    """The quadratic that a direction minimises."""

    a: Array
    D: Array
    accuracy: Accuracy


class _Plan(NamedTuple):
    dual: Array
    z: Array
    line: Line
    descent: Array


class Newton:
    """A step alternates compiled pieces that know the loss with pieces that know K.

    The second kind is the slow one to compile, and it is shared by all losses.
    """

    stride = 1

    def __init__(self, problem: Problem, factor: Factor | Sketch | None) -> None:
        """Without a factor to precondition it, each step's system is solved directly."""
        self.problem, self.factor = problem, factor

    def init(self, start: Iterate) -> State:
        return _init(self.problem.data, self.factor, start)

    def step(self, state: State, verdict: Callable[[Iterate], Verdict], count: int = 1) -> State:
        loss, data = self.problem
        (multiplier, rho, _, sharp), scale = state.smoothing, data.survey.slope
        # Each array that a compiled call takes costs time, so these two stay out of most.
        z, fixed, kept, state = state.z, state.fixed, state.preconditioner, State(*state[:-2])
        shift, cut = search(loss, z, multiplier, rho, scale, fixed.balancing)

        def find_aim() -> Cut:
            # The first search clips the wanted slopes to those that the loss has; the second finds them.
            _, clipped = search(loss, z, state.wanted, fixed.slack_rho, scale, fixed.still)
            return search(loss, z, clipped.slope, fixed.zero_rho, scale, fixed.still)[1]

        aim = find_aim() if is_traced(sharp) or sharp else cut
        target = verdict(state.best).target
        model = _model(data, state, cut, aim, target)
        if self.factor is None:
            direction = _direct(data, state.current.alpha, model)
        else:
            direction, kept = in_stages(data, partial(_iterative, data, self.factor, kept, state, model))
        plan = _plan(data, state, model, direction, shift, cut)
        length, reached = search(loss, plan.z, multiplier, rho, scale, plan.line)
        alpha, intercept, dual = _move(data, state, shift, direction, length)
        current = certify(self.problem, alpha, intercept, dual)
        state = _adapt(
            data, state._replace(dual=dual), plan, length, cut, reached, current, exact=self.factor is None
        )
        return state._replace(preconditioner=kept, fixed=fixed)


@jit_pass
def _init(data: Data, factor: Factor | Sketch | None, start: Iterate) -> State:
    survey, zeros, dual = data.survey, jnp.zeros_like(start.alpha), start.alpha
    if data.operator.extra:
        dual = jnp.where(jnp.any(dual != 0), -data.C * start.slope, 0)
    slopes = data.slopes(dual)
    # A warm start has its rows nearly sorted among the pieces of the loss, so its zones can be narrow.
    closeness = jnp.nan_to_num((start.objective - survey.floor) / start.gap, nan=1, posinf=1)
    rho = survey.slope / survey.span * jnp.where(survey.sharp, jnp.clip(closeness, 2, 100), 1e6)
    unbuilt = None
    if isinstance(factor, Sketch):
        unbuilt = blank_preconditioner(data.operator, factor)
    elif factor is not None:
        unbuilt = Preconditioner(zeros - 1, zeros, jnp.zeros((len(factor.F),) * 2, zeros.dtype))
    smoothing, forcing = (
        _Smoothing(slopes, rho + zeros, zeros, survey.sharp),
        jnp.where(survey.sharp, _LOOSE, 1e-2).astype(rho.dtype),
    )
    balancing, still = (intercept_line(zeros, survey.span, enabled) for enabled in (data.intercept, False))
    fixed = _Fixed(balancing, still, zeros + 1e-3 * survey.slope / survey.span, zeros)
    status, quiet, z = jnp.int32(Status.MAX_STEPS), jnp.int32(0), start.Ka + start.intercept
    return State(start, status, start, dual, smoothing, slopes, forcing, quiet, z, unbuilt, fixed)


@jit_pass
def _model(data: Data, state: State, cut: Cut, aim: Cut, target: Array) -> _Model:
    rho = state.smoothing.rho
    rise = cut.slope - aim.slope
    secant = jnp.clip(safe_divide(rise, cut.point - aim.point + rise / rho), 0, rho)
    D = data.C * jnp.maximum(stiffness(cut, rho), jnp.where(state.smoothing.sharp, secant, 0))
    exact = data.survey.quadratic  # Then one accurate step is cheapest.
    accuracy = Accuracy(
        relative=jnp.where(exact, jnp.minimum(1e-6, state.forcing), state.forcing),
        absolute=jnp.where(exact, 0.8, 0.1) * jnp.maximum(target, state.best.noise),
        price=jnp.where(jnp.isinf(cut.curvature), data.share * data.survey.slope, 0),
        scale=jnp.where(exact, state.current.objective - data.survey.floor, jnp.inf),
    )
    return _Model(-data.C * cut.slope, D, accuracy)


@jit
def _direct(data: Data, alpha: Array, model: _Model) -> Direction:
    return dense_direction(scalar_system(data, None, None), alpha, model.a, model.D)


@jit
def _iterative(
    data: Data,
    factor: Factor | Sketch,
    old: Preconditioner,
    state: State,
    model: _Model,
    earlier: Any,
    stage: Stage,
) -> tuple[tuple[Direction, Preconditioner], Any]:
    (a, D, accuracy), alpha = model, state.current.alpha
    S = jnp.sqrt(D)
    current = jnp.all(jnp.abs(S - old.S) <= 0.1 * S)

    def refreshed(current: Array, build: Callable[[], Preconditioner]) -> Preconditioner:
        return earlier[1] if earlier else jax.lax.cond(current, lambda: old, build)

    paused: Any
    if isinstance(factor, Sketch):
        # A sample is no more accurate than this to begin with.
        current |= (
            ~state.smoothing.sharp & (old.S[0] >= 0) & (jnp.sum(jnp.abs(D - old.S**2)) < 0.3 * jnp.sum(D))
        )
        preconditioner = refreshed(current, lambda: sample_hessian(data, factor, S))
        direction, paused = primal_direction(data, preconditioner, alpha, a, D, accuracy, stage)
    else:
        preconditioner = refreshed(current, lambda: precondition(factor, data.operator.diagonal, S))
        system = scalar_system(data, factor, preconditioner)
        direction, paused = newton_direction(system, data.lam, alpha, a, D, accuracy, stage)
    return (direction, preconditioner), paused


@jit_pass
def _plan(data: Data, state: State, model: _Model, direction: Direction, shift: Array, cut: Cut) -> _Plan:
    alpha, dz = state.current.alpha, direction.K_delta + direction.intercept[0]
    pulls, weighted = data.share * cut.slope * dz, 2 * data.lam * direction.K_delta
    pull, size, offset, quadratic = sums(pulls, jnp.abs(pulls), alpha * weighted, direction.delta * weighted)
    descent = -(pull + offset)
    # A full step puts the settled rows exactly at their bounds, and later products skip them.
    slack = jnp.where(state.smoothing.sharp & (4 * jnp.count_nonzero(model.D) < len(dz)), 0.3, 0.03)
    # Where the objective is flat to rounding, take the full step: it still aligns α with the slopes.
    tolerance = jnp.where(descent > 4 * epsilon(dz) * size, slack * descent, jnp.inf)
    one = jnp.ones_like(offset)
    # A step of over twice the length would magnify the error in α along K's null space.
    longest = jnp.where(state.smoothing.sharp, 1.5, 16 * one)
    line = Line(
        dz, offset, jnp.maximum(quadratic, 0), tolerance, start=one, low=0 * one, high=longest, reach=one
    )
    return _Plan(direction.dual, state.z + shift, line, descent)


@jit_pass
def _move(data: Data, state: State, shift: Array, direction: Direction, length: Array) -> tuple[Array, ...]:
    """α, b and the dual."""
    current = state.current
    alpha = current.alpha + length * direction.delta
    intercept = current.intercept + (shift + length * direction.intercept[0])
    dual = state.dual + length * (direction.dual - state.dual) if data.operator.extra else alpha
    finite = jnp.isfinite(dot(alpha, alpha) + intercept)
    pairs = (alpha, current.alpha), (intercept, current.intercept), (dual, state.dual)
    return tuple(jnp.where(finite, new, old) for new, old in pairs)


@jit_pass
def _adapt(
    data: Data,
    state: State,
    plan: _Plan,
    length: Array,
    before: Cut,
    after: Cut,
    current: Iterate,
    *,
    exact: bool,
) -> State:
    survey, share, eps = data.survey, data.share, epsilon(length)
    multiplier, rho, margin, sharp = state.smoothing
    best = better(state.best, current)

    change = after.slope - before.slope
    size, outer_progress, pressure, surprise, changed, kinks = sums(
        share * jnp.abs(after.slope * plan.z),
        share * (after.slope - multiplier) ** 2 / rho,
        share * jnp.abs(after.wall * (after.slope - after.tangent)),
        share * jnp.abs(change - length * stiffness(before, rho) * plan.line.direction),
        share * jnp.abs(change),
        share * jnp.isinf(after.curvature),
    )

    gained, noise = length * plan.descent / 2, current.noise + eps * size
    # An exact direction leaves little of the descent that it found. But a wall upsets multipliers that hurry.
    left = jnp.where(exact & (pressure == 0), plan.descent / 10, plan.descent)
    solved = (left <= outer_progress) | ~(gained > 0.01 * noise)
    # Beyond this limit the zones would be only a few roundings wide.
    grown = jnp.maximum(rho, jnp.minimum((8 if exact else 5) * rho, survey.slope / survey.span / eps**0.75))
    inward = after.wall * jnp.minimum(safe_divide(0.1 * best.gap, pressure), 1e-2 * survey.span)
    moved = _Smoothing(after.slope, grown, jnp.where(after.wall != 0, inward, margin / 2), sharp)
    smoothing = jax.tree.map(lambda new, old: jnp.where(solved, new, old), moved, state.smoothing)
    # A kink that the survey missed needs wide zones after all.
    missed = ~sharp & (kinks > 0)
    wide = 10 * survey.slope / survey.span
    smoothing = smoothing._replace(rho=jnp.where(missed, wide, smoothing.rho), sharp=sharp | missed)

    # The better the quadratic model predicted the slopes, the more it pays to solve it accurately.
    misfit = jnp.nan_to_num(surprise / changed, nan=1)
    forcing = jnp.where(sharp, _LOOSE, jnp.clip(misfit**2 / 10, 1e-8, 1e-2))

    quiet = jnp.where((best.gap < 0.8 * state.best.gap) | (gained > noise), 0, state.quiet + 1)
    status = jnp.where(quiet >= 5, Status.PRECISION, Status.MAX_STEPS).astype(jnp.int32)
    wanted, z = data.slopes(plan.dual), current.Ka + current.intercept + smoothing.margin
    return State(best, status, current, state.dual, smoothing, wanted, forcing, quiet, z)
