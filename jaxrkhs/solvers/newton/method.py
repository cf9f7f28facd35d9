"""The default method: primal-dual Newton steps on an augmented Lagrangian.

Each term's piece smooths its kinks by the prox, over a zone whose width is the jump in slope divided by rho,
centred by a multiplier. Newton's method with a line search minimises the smoothed problem. When it has nearly
done so, the multipliers move to the new slopes and rho grows. The multipliers converge for a finite rho, so
the result solves the original problem. A loss without corners starts at a huge rho: plain Newton's method.

Outside its zone a row has no curvature, and a step built on that alone would be cut short by the first kink
that it meets. So each row's curvature is at least the secant to the point where the loss has the slope that
the previous step asked for. This keeps steps near full length, as in an interior-point method.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import (
    PyTree,
    Scalar,
    by_row,
    dot,
    epsilon,
    fetch,
    jit_briefly,
    jit_pass,
    safe_divide,
    select,
    sums,
    surely,
)
from ...objectives.pieces import (
    STIFF,
    Separable,
    Smoothed,
    Whole,
    gather,
    look_ahead_all,
    secant,
    typical_curvature,
)
from ...objectives.prox import Line, shift_line
from ...objectives.search import search
from ...objectives.term import row_sums
from ...problem import Iterate, RidgeProblem, certify, measure
from ...problem.system import eigenvectors
from ..status import RUNNING
from ..stopping import Judge
from .adapt import DAMPING, KINKED_FORCING, LATE_RHO, adapt
from .dual import Dual
from .linear import SMOOTH_FORCING, Accuracy, Direction, LinearSolver, Quadratic
from .state import Searches, Smoothing, State, Step, is_box, relative_stiffness, typical_distance
from .truncated import refine


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Newton:
    """A step alternates searches, which know the loss, with passes that all plain losses share.

    Below, rho is in units of each piece's typical curvature. If the loss is not convex, a step must lower the
    smoothed objective.
    """

    linear: LinearSolver
    convex: bool = dataclasses.field(default=True, metadata={"static": True})
    closeness: Any = None  # The objective's height over its floor, in units of the start's excess, if known.

    stride = 1
    first_rho = 2, 100  # Its range. A warm start has its rows nearly sorted, so its zones can be narrow.
    quadratic_forcing = 1e-6  # The model of a quadratic loss is exact, so one accurate step is cheapest.
    forgone, quadratic_forgone = 0.1, 0.8  # Of the target, what a direction may leave undone.
    slack, full_slack = 0.03, 0.3  # Of the descent, what a line search may leave. See `_aim`.
    longest, longest_if_sharp = 16, 1.5  # Of a step. Beyond 2, an error along K's null space would grow.

    def init(self, problem: RidgeProblem, start: Iterate) -> State:
        return _init(problem.bare, self, start)

    def step(self, problem: RidgeProblem, state: State, verdict: Judge, count: Scalar) -> State:
        pieces, preconditioner, searches = problem.survey.pieces, state.preconditioner, state.searches
        state, (multiplier, rho, margin, _) = (
            state._replace(preconditioner=None, searches=None),
            state.smoothing,
        )
        shared, along = problem.shared, partial(search, problem.loss, pieces, state.z)
        without_K = shared._replace(spans=())

        # 1. Smooth the losses, with the best intercept. Among kinks, find where they have the wanted slopes.
        (shift, at, *_), goal = along(margin, multiplier, rho, searches.balancing), None
        if not (
            problem.survey.assembled
            or problem.loss.shape[1:]
            or surely(~fetch(state.smoothing.sharp)[1].any())
        ):
            clipped = along(margin, state.wanted, searches.slack_rho, searches.still).at
            goal = along(margin, clipped.slope, searches.zeros, searches.still).at[:2]
        # 2. Minimise a quadratic model.
        at, model = _model(without_K, state, at, goal or at[:2], verdict(state.best).target)
        solve = partial(self.linear.solve, problem.bare)
        if not self.convex or any(isinstance(piece, Whole) for piece in pieces):
            direction, preconditioner = refine(problem, at, model, solve, preconditioner)
        else:
            direction, preconditioner = solve(model, preconditioner)
        # 3. Search along that direction, and bound the error there.
        moved, line, descent = _aim(without_K, state, model, direction, shift, at.slope)
        length, reached, *_ = along(moved, multiplier, rho, line)
        step = Step(direction, shift, line.direction, descent, length, at, reached)
        length, alpha, beta, dual = _move(
            without_K, state, step, exact=problem.span.exact, convex=self.convex
        )
        current = certify(problem, alpha, beta, dual) if self.convex else measure(problem, alpha, beta)
        # 4. If the smoothed problem is solved, move the multipliers and narrow the zones.
        direct = isinstance(self.linear, Dual) and self.linear.factors is None
        taken = state._replace(dual=dual), step._replace(length=length), current
        state = adapt(shared, *taken, convex=self.convex, direct=direct)
        return state._replace(preconditioner=preconditioner, searches=searches)


def is_tied(problem: RidgeProblem) -> bool:
    """Whether a step's system is along the eigenvectors of the rows' curvatures."""
    return bool(problem.survey.constant.ndim) or not all(piece.is_diagonal for piece in problem.survey.pieces)


@jit_pass
def _init(problem: RidgeProblem, method: Newton, start: Iterate) -> State:
    survey, pieces, zeros, dual = (
        problem.survey,
        problem.survey.pieces,
        jnp.zeros_like(start.alpha),
        start.alpha,
    )
    if not problem.span.exact:
        dual = jnp.where(jnp.any(dual != 0), jnp.nan_to_num(problem.dual(start.slope)), 0)
    if (closeness := method.closeness) is None:
        closeness = jnp.nan_to_num(jnp.abs(start.objective - survey.floor) / start.gap, nan=1, posinf=1)
    level = jnp.clip(closeness, *method.first_rho) if method.convex else LATE_RHO
    sharp, typical = (
        gather(pieces, zeros.shape, lambda piece: piece.sharp) > 0,
        typical_curvature(pieces, zeros.shape),
    )
    rho = typical * jnp.where(sharp, level, STIFF)
    # A constraint must be stiff enough to move f against the penalty.
    rho = jnp.where(
        is_box(problem, zeros), jnp.maximum(rho, safe_divide(1, relative_stiffness(problem, zeros + 1))), rho
    )
    slopes, one, none = problem.slopes(dual), jnp.ones_like(start.objective), jnp.int32(0)
    z, smoothing = problem.predictions(start.Ka, start.beta), Smoothing(slopes, rho, zeros, sharp)
    forcing = one * jnp.where(sharp.any(), KINKED_FORCING, SMOOTH_FORCING)
    # Where a search settles the intercept, rows may have no curvature at all, and products then skip them.
    damping = one * DAMPING[0] * bool(survey.assembled or survey.constant.ndim)
    balancing, still = (shift_line(v, jnp.max(survey.distance)) for v in (problem.level, zeros))
    searches = Searches(balancing, still, Separable.slack_rho * typical, zeros)
    numbers, blank = (
        (forcing, damping, none, jnp.inf * one, none),
        method.linear.blank(problem, is_tied(problem)),
    )
    return State(start, jnp.int32(RUNNING), start, z, dual, smoothing, slopes, *numbers, blank, searches)


@jit_briefly
def _model(problem: RidgeProblem, state: State, at: Smoothed, goal: PyTree, target: Array) -> PyTree:
    """The smoothed loss, with the model's stiffness; and the model. `goal` has a plain loss's look ahead."""
    survey, pieces, z, (_, rho, margin, sharp) = (
        problem.survey,
        problem.survey.pieces,
        state.z,
        state.smoothing,
    )
    if survey.assembled:
        at = at._replace(stiffness=look_ahead_all(problem.loss, pieces, z + margin, at, state.wanted, rho))
    own, V = eigenvectors(at.stiffness, z.shape)
    ahead = (
        own
        if survey.assembled or is_tied(problem)
        else jnp.where(sharp, secant(at._replace(stiffness=own), goal[0], goal[1], rho), own)
    )
    slope, distance = gather(pieces, z.shape, lambda piece: piece.slope), typical_distance(problem, z)
    # A loss that is linear far out has no curvature there, and a step could have no end.
    steep = jnp.sqrt(V.mixed((at.slope / distance) ** 2))
    D = by_row(problem.C, z) * jnp.maximum(jnp.abs(ahead), state.damping * steep)
    price = by_row(problem.share, z) * jnp.where(sharp & (own > rho / 2), slope, 0)
    exact = survey.quadratic & ~state.sharp
    relative = jnp.where(exact, jnp.minimum(Newton.quadratic_forcing, state.forcing), state.forcing)
    allowed = jnp.where(jnp.isfinite(state.best.gap), jnp.maximum(target, state.best.noise), 0)
    forgone = jnp.where(exact, Newton.quadratic_forgone, Newton.forgone) * allowed
    accuracy = Accuracy(
        relative, forgone, price, jnp.where(exact, state.current.objective - survey.floor, jnp.inf)
    )
    return at, Quadratic(
        state.current.alpha, problem.dual(at.slope), D, accuracy, state.sharp, V if is_tied(problem) else None
    )


@jit_pass
def _aim(
    problem: RidgeProblem, state: State, model: Quadratic, direction: Direction, shift: Array, slope: Array
) -> tuple[Array, Line, Array]:
    """How far from z the line search sets out; its equation; and the descent."""
    dz, weighted = problem.change(direction.K_delta, direction.beta), 2 * problem.lam * direction.K_delta
    pulls = by_row(problem.share, dz) * slope * dz
    terms = pulls, jnp.abs(pulls), model.alpha * weighted, direction.delta * weighted
    pull, size, offset, bend = sums(*(v.ravel() for v in terms))
    descent, one = -(pull + offset), jnp.ones_like(offset)
    # Once most rows have settled, a full step puts them exactly at their bounds, and products skip them.
    # In a working set, it also lets them leave.
    settled = model.sharp & ((4 * jnp.count_nonzero(model.D) < dz.size) | (problem.offset is not None))
    slack = jnp.where(settled & (state.damping == 0), Newton.full_slack, Newton.slack)
    # Where the objective is flat to rounding, take the full step: it still aligns α with the slopes.
    tolerance = jnp.where(
        descent > 4 * epsilon(dz) * size, slack * descent, float(jnp.finfo(dz.dtype).max) / 4
    )
    longest = one * jnp.where(model.sharp, Newton.longest_if_sharp, Newton.longest)
    line = Line(dz, offset, jnp.maximum(bend, 0), tolerance, start=one, low=0 * one, high=longest, reach=one)
    return state.smoothing.margin + shift * problem.level, line, descent


def _smoothed_mean(problem: RidgeProblem, z: Array, at: Smoothed, rho: Array) -> Array:
    away = z - at.point
    return dot(problem.share, problem.loss(at.point).value + row_sums((at.slope - rho * away / 2) * away))


@jit_pass
def _move(problem: RidgeProblem, state: State, step: Step, *, exact: bool, convex: bool) -> PyTree:
    """The length that is taken; α, β and the dual."""
    now, (_, rho, margin, _), direction, length = state.current, state.smoothing, step.direction, step.length
    usable = jnp.isfinite(
        jnp.sum(step.after.slope + direction.delta**2) + jnp.sum(direction.beta) + step.shift
    )
    if not convex:  # The search may have passed over a ridge.
        z = state.z + margin
        before = _smoothed_mean(problem, z, step.before, rho)
        after = _smoothed_mean(problem, z + length * step.dz, step.after, rho)
        cost = problem.lam * length * jnp.sum((2 * now.alpha + length * direction.delta) * direction.K_delta)
        usable &= after + cost <= before + 8 * (now.noise + now.rounding + epsilon(z) * jnp.abs(before))
    shift = step.shift * by_row(np.arange(len(now.beta)) == 0, now.beta)
    alpha, beta = now.alpha + length * direction.delta, now.beta + (shift + length * direction.beta)
    dual = alpha if exact else state.dual + length * (direction.dual - state.dual)
    return select(usable, (length, alpha, beta, dual), (0 * length, *now.point, state.dual))
