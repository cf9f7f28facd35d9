"""The default method: primal-dual Newton steps on an augmented Lagrangian.

The prox rounds each kink off over a zone whose width is the jump in slope divided by rho, centred by a
multiplier. Newton's method with a line search minimises the rounded problem. When it has nearly done so,
the multipliers move to the new slopes and rho grows. The multipliers converge for a finite rho, so the
result solves the original problem. A loss without corners starts at a huge rho: plain Newton's method.

Outside its zone a row has no curvature, and a step built on that alone would be cut short by the first
kink that it meets. So each row's curvature is at least the secant to the point where the loss has the
slope that the previous step asked for. This keeps steps near full length, as in an interior-point method.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import PyTree, Scalar, dot, epsilon, fetch, jit_pass, safe_divide, select, sums, surely
from ...objectives.prox import Cut, Line, line_search, shift_line, stiffness
from ...problem import Iterate, RidgeProblem, better, certify
from ...problem.minorants import STIFF
from ..loop import RUNNING, watch_progress
from ..stopping import Judge
from .cholesky import Cholesky
from .linear import SMOOTH_FORCING, Accuracy, Direction, LinearSolver, Quadratic, forcing_term


class _Smoothing(NamedTuple):
    multiplier: Array
    rho: Array  # The same in every row.
    margin: Array  # Moves the ends of the loss's domain inwards, so that iterates come to lie within it.
    sharp: Array  # Whether the loss has shown a corner.


class _Searches(NamedTuple):
    """Arguments that never change. Making them anew would take a call at each step."""

    balancing: Line  # Along the intercept.
    still: Line
    slack_rho: Array
    zero_rho: Array


class _State(NamedTuple):
    best: Iterate
    status: Array
    current: Iterate
    z: Array  # The current predictions, with the margin.
    dual: Array  # The estimate of −C ℓ′. In an exact span it is α itself.
    smoothing: _Smoothing
    wanted: Array  # The slopes that the last direction asked for.
    forcing: Array  # The relative accuracy of the next direction.
    stalls: Array
    # Each array that a compiled call takes costs time, so these two stay out of most.
    preconditioner: PyTree = None
    searches: Any = None

    @property
    def sharp(self) -> Array:
        return self.smoothing.sharp


class _Step(NamedTuple):
    direction: Direction
    shift: Array  # Of the intercept, before the direction.
    z: Array  # After that shift.
    line: Line
    descent: Array  # Minus the derivative of the objective along the direction.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Newton:
    """A step alternates compiled pieces that know the loss with pieces that know K.

    The second kind is the slow one to compile, and it is shared by all losses. Below, rho is in units of the
    survey's curvature.
    """

    linear: LinearSolver

    stride = 1
    first_rho = 2, 100  # Its range. A warm start has its rows nearly sorted, so its zones can be narrow.
    late_rho = 10  # For a kink that the survey missed, which needs wide zones after all.
    slack_rho = 1e-3  # So soft that the prox only clips a slope to those that the loss has.
    rho_growth, direct_rho_growth = 5, 8  # As the multipliers move, after an iterative or a direct solve.
    rho_power = 0.75  # Beyond eps to minus this power, the zones would be only a few roundings wide.
    descent_left = 0.1  # By an exact direction, which lets the multipliers move sooner.
    kinked_forcing = 3e-2  # The accuracy of a direction among kinks, which the model knows little of.
    least_forcing = 1e-8
    quadratic_forcing = 1e-6  # The model of a quadratic loss is exact, so one accurate step is cheapest.
    forgone, quadratic_forgone = 0.1, 0.8  # Of the target, what a direction may leave undone.
    slack, full_slack = 0.03, 0.3  # Of the descent, what a line search may leave. See `_aim`.
    longest, longest_if_sharp = 16, 1.5  # Of a step. Beyond 2, an error along K's null space would grow.
    wall_cost, reach = 0.1, 1e-2  # A margin costs this share of the gap, within this of the distance.
    negligible = 0.01  # A gain below this share of the noise shows that the rounded problem is solved.
    patience = 5  # Steps without progress.

    def init(self, problem: RidgeProblem, start: Iterate, closeness: Array | None = None) -> _State:
        """`closeness` is the objective's height over its floor, in units of the start's excess."""
        return _init(problem.bare, self.linear, start, closeness)

    def step(self, problem: RidgeProblem, state: _State, verdict: Judge, count: Scalar) -> _State:
        loss, bare, scale = problem.loss, problem.bare, problem.survey.slope
        preconditioner, searches = state.preconditioner, state.searches
        state = state._replace(preconditioner=None, searches=None)
        multiplier, rho, _, sharp = state.smoothing

        # 1. Round the losses, with the best intercept. Among kinks, find where they have the wanted slopes.
        shift, cut = line_search(loss, state.z, multiplier, rho, scale, searches.balancing)
        goal = cut
        if not surely(~fetch(sharp)[1]):
            _, clipped = line_search(loss, state.z, state.wanted, searches.slack_rho, scale, searches.still)
            _, goal = line_search(loss, state.z, clipped.slope, searches.zero_rho, scale, searches.still)
        # 2. Minimise a quadratic model.
        model = _model(bare, state, cut, goal, verdict(state.best).target)
        direction, preconditioner = self.linear.solve(bare, model, preconditioner)
        # 3. Search along that direction, and bound the error there.
        step = _Step(direction, shift, *_aim(bare, state.z, model, direction, shift, cut))
        length, reached = line_search(loss, step.z, multiplier, rho, scale, step.line)
        alpha, beta, dual = _move(bare, state, step, length)
        current = certify(problem, alpha, beta, dual)
        # 4. If the rounded problem is solved, move the multipliers and narrow the zones.
        direct = isinstance(self.linear, Cholesky)
        state = _adapt(bare, state._replace(dual=dual), step, (length, cut, reached), current, direct=direct)
        return state._replace(preconditioner=preconditioner, searches=searches)


@jit_pass
def _init(problem: RidgeProblem, linear: LinearSolver, start: Iterate, closeness: Array | None) -> _State:
    survey, zeros, dual = problem.survey, jnp.zeros_like(start.alpha), start.alpha
    if not problem.span.exact:
        dual = jnp.where(jnp.any(dual != 0), problem.dual(start.slope), 0)
    if closeness is None:
        closeness = jnp.nan_to_num((start.objective - survey.floor) / start.gap, nan=1, posinf=1)
    rho = survey.curvature * jnp.where(survey.sharp, jnp.clip(closeness, *Newton.first_rho), STIFF)
    smoothing = _Smoothing(slopes := problem.slopes(dual), rho + zeros, zeros, survey.sharp)
    forcing = jnp.where(survey.sharp, Newton.kinked_forcing, SMOOTH_FORCING).astype(rho.dtype)
    balancing, still = (shift_line(v, survey.distance) for v in (problem.basis.columns[:, 0], zeros))
    searches = _Searches(balancing, still, zeros + Newton.slack_rho * survey.slope / survey.distance, zeros)
    z, status, blank = problem.predictions(start.Ka, start.beta), jnp.int32(RUNNING), linear.blank(problem)
    return _State(start, status, start, z, dual, smoothing, slopes, forcing, jnp.int32(0), blank, searches)


@jit_pass
def _model(problem: RidgeProblem, state: _State, cut: Cut, goal: Cut, target: Array) -> Quadratic:
    survey, rho, rise = problem.survey, state.smoothing.rho, cut.slope - goal.slope
    secant = jnp.clip(safe_divide(rise, cut.point - goal.point + rise / rho), 0, rho)
    D = problem.C * jnp.maximum(stiffness(cut, rho), jnp.where(state.sharp, secant, 0))
    exact = survey.quadratic
    relative = jnp.where(exact, jnp.minimum(Newton.quadratic_forcing, state.forcing), state.forcing)
    forgone = jnp.where(exact, Newton.quadratic_forgone, Newton.forgone)
    price = jnp.where(jnp.isinf(cut.curvature), problem.share * survey.slope, 0)
    left = jnp.where(exact, state.current.objective - survey.floor, jnp.inf)
    accuracy = Accuracy(relative, forgone * jnp.maximum(target, state.best.noise), price, left)
    return Quadratic(state.current.alpha, problem.dual(cut.slope), D, accuracy, state.sharp)


@jit_pass
def _aim(
    problem: RidgeProblem, z: Array, model: Quadratic, direction: Direction, shift: Array, cut: Cut
) -> tuple[Array, Line, Array]:
    """Where the line search sets out, its equation, and the descent."""
    dz = problem.change(direction.K_delta, direction.beta)
    pulls, weighted = problem.share * cut.slope * dz, 2 * problem.lam * direction.K_delta
    pull, size, offset, bend = sums(pulls, jnp.abs(pulls), model.alpha * weighted, direction.delta * weighted)
    descent, one = -(pull + offset), jnp.ones_like(offset)
    # Once most rows have settled, a full step puts them exactly at their bounds, and products skip them.
    # In a working set, it also lets them leave.
    settled = model.sharp & ((4 * jnp.count_nonzero(model.D) < len(dz)) | (problem.offset is not None))
    slack = jnp.where(settled, Newton.full_slack, Newton.slack)
    # Where the objective is flat to rounding, take the full step: it still aligns α with the slopes.
    tolerance = jnp.where(descent > 4 * epsilon(dz) * size, slack * descent, jnp.inf)
    longest = one * jnp.where(model.sharp, Newton.longest_if_sharp, Newton.longest)
    line = Line(dz, offset, jnp.maximum(bend, 0), tolerance, start=one, low=0 * one, high=longest, reach=one)
    return z + shift * problem.basis.columns[:, 0], line, descent


@jit_pass
def _move(problem: RidgeProblem, state: _State, step: _Step, length: Array) -> tuple[Array, Array, Array]:
    """α, β and the dual."""
    alpha = state.current.alpha + length * step.direction.delta
    shift = step.shift * (np.arange(len(state.current.beta)) == 0)
    beta = state.current.beta + (shift + length * step.direction.beta)
    dual = alpha if problem.span.exact else state.dual + length * (step.direction.dual - state.dual)
    finite = jnp.isfinite(dot(alpha, alpha) + jnp.sum(beta))
    return select(finite, (alpha, beta, dual), (*state.current.point, state.dual))


@jit_pass
def _adapt(
    problem: RidgeProblem, state: _State, step: _Step, searched: PyTree, current: Iterate, *, direct: bool
) -> _State:
    """The next state: its smoothing, its forcing term, and whether the steps have stalled."""
    (length, before, after), survey, share, eps = searched, problem.survey, problem.share, epsilon(step.z)
    (multiplier, rho, margin, sharp), best = state.smoothing, better(state.best, current)
    change = after.slope - before.slope
    size, outer_progress, pressure, surprise, changed, kinks = sums(
        share * jnp.abs(after.slope * step.z),
        share * (after.slope - multiplier) ** 2 / rho,
        share * jnp.abs(after.wall * (after.slope - after.tangent)),
        share * jnp.abs(change - length * stiffness(before, rho) * step.line.direction),
        share * jnp.abs(change),
        share * jnp.isinf(after.curvature),
    )
    gained, noise = length * step.descent / 2, current.noise + eps * size

    # Rows that press on the end of the domain upset multipliers that hurry.
    left = jnp.where(direct & (pressure == 0), Newton.descent_left * step.descent, step.descent)
    solved = (left <= outer_progress) | ~(gained > Newton.negligible * noise)
    growth = Newton.direct_rho_growth if direct else Newton.rho_growth
    grown = jnp.minimum(growth * rho, survey.curvature / eps**Newton.rho_power)
    inward = jnp.minimum(safe_divide(Newton.wall_cost * best.gap, pressure), Newton.reach * survey.distance)
    margin = jnp.where(after.wall != 0, after.wall * inward, margin / 2)
    moved = _Smoothing(after.slope, jnp.maximum(rho, grown), margin, sharp)
    smoothing = select(solved, moved, state.smoothing)
    missed = ~sharp & (kinks > 0)
    rho = jnp.where(missed, Newton.late_rho * survey.slope / survey.distance, smoothing.rho)
    smoothing = smoothing._replace(rho=rho, sharp=sharp | missed)

    forcing = forcing_term(jnp.nan_to_num(surprise / changed, nan=1), Newton.least_forcing)
    forcing = jnp.where(sharp, Newton.kinked_forcing, forcing)
    stalls, status = watch_progress(state.best, best, gained > noise, state.stalls, Newton.patience)
    z, wanted = problem.predictions(current.Ka, current.beta), problem.slopes(step.direction.dual)
    return _State(best, status, current, z + smoothing.margin, state.dual, smoothing, wanted, forcing, stalls)
