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
from typing import Any, NamedTuple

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
    Box,
    Rounded,
    Separable,
    Whole,
    bend_all,
    gather,
    look_ahead_all,
    search,
    secant,
    typical_curvature,
)
from ...objectives.prox import Line, shift_line
from ...objectives.term import row_sums
from ...objectives.terms import inward, violations
from ...problem import Iterate, RidgeProblem, Status, better, certify, measure
from ...problem.system import eigenvectors
from ..loop import watch_progress
from ..status import RUNNING
from ..stopping import Judge
from .dual import Dual
from .linear import SMOOTH_FORCING, Accuracy, Direction, LinearSolver, Quadratic, forcing_term
from .truncated import refine


class _Smoothing(NamedTuple):
    multiplier: Array
    rho: Array
    margin: Array  # Moves the ends of the loss's domain inwards, so that iterates come to lie within it.
    sharp: Array  # For each prediction, whether its term has shown a corner.


class _State(NamedTuple):
    best: Iterate
    status: Array
    current: Iterate
    z: Array  # The current predictions.
    dual: Array  # The estimate of −C ℓ′. In an exact span it is α itself.
    smoothing: _Smoothing
    wanted: Array  # The slopes that the last direction asked for.
    forcing: Array  # The relative accuracy of the next direction.
    damping: Array
    stalls: Array
    missed: Array  # The violation when the multipliers last moved,
    stubborn: Array  # and how many moves in a row have failed to lower it.
    # Each array that a compiled call takes costs time, so these two stay out of most.
    preconditioner: PyTree = None
    searches: Any = None

    @property
    def sharp(self) -> Array:
        return self.smoothing.sharp.any()


class _Searches(NamedTuple):
    """Arguments that never change. Making them anew would take a call at each step."""

    balancing: Line  # Along the intercept.
    still: Line
    slack_rho: Array
    zeros: Array


class _Step(NamedTuple):
    direction: Direction
    shift: Array  # Of the intercept, before the direction.
    dz: Array
    descent: Array  # Minus the derivative of the objective along the direction.
    length: Array
    before: Rounded
    after: Rounded


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Newton:
    """A step alternates searches, which know the loss, with passes that all plain losses share.

    Below, rho is in units of each piece's typical curvature. Of a pair of values, the second is for a loss
    that is assembled from terms. If the loss is not convex, a step must lower the smoothed objective.
    """

    linear: LinearSolver
    convex: bool = dataclasses.field(default=True, metadata={"static": True})
    closeness: Any = None  # The objective's height over its floor, in units of the start's excess, if known.

    stride = 1
    first_rho = 2, 100  # Its range. A warm start has its rows nearly sorted, so its zones can be narrow.
    late_rho = 10  # For a kink that the survey missed; and where the prox must outweigh negative curvature.
    growth, direct_growth = 5, 8  # Of rho, as the multipliers move: usually, and after a direct solve.
    descent_left = 0.1  # By an accurate direction, which lets the multipliers move sooner.
    kinked_forcing = 3e-2  # The accuracy of a direction among kinks, which the model knows little of.
    least_forcing = 1e-8
    quadratic_forcing = 1e-6  # The model of a quadratic loss is exact, so one accurate step is cheapest.
    forgone, quadratic_forgone = 0.1, 0.8  # Of the target, what a direction may leave undone.
    slack, full_slack = 0.03, 0.3  # Of the descent, what a line search may leave. See `_aim`.
    longest, longest_if_sharp = 16, 1.5  # Of a step. Beyond 2, an error along K's null space would grow.
    damping = 1e-3, 1e2  # Its first and greatest value. The least curvature is that times slope / distance.
    short = 0.3  # A step below this raises the damping tenfold, and one as near to full length lowers it.
    wall_cost, reach = 0.1, 1e-2  # A margin costs this share of the gap, within this of the distance.
    roundings = 3  # Of a constrained number: the room to leave for them. So many times that is a real miss.
    negligible = 0.01  # A gain below this share of the noise shows that the smoothed problem is solved.
    doubt = 30  # If the loss is not convex, so many times a step's gain stands for the gap.
    patience = 5, 8  # Steps without progress.
    stubbornness = 3  # Moves of the multipliers that leave a stiff constraint as far from met.

    def init(self, problem: RidgeProblem, start: Iterate) -> _State:
        return _init(problem.bare, self, start)

    def step(self, problem: RidgeProblem, state: _State, verdict: Judge, count: Scalar) -> _State:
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
        step = _Step(direction, shift, line.direction, descent, length, at, reached)
        length, alpha, beta, dual = _move(
            without_K, state, step, exact=problem.span.exact, convex=self.convex
        )
        current = certify(problem, alpha, beta, dual) if self.convex else measure(problem, alpha, beta)
        # 4. If the smoothed problem is solved, move the multipliers and narrow the zones.
        direct = isinstance(self.linear, Dual) and self.linear.factors is None
        taken = state._replace(dual=dual), step._replace(length=length), current
        state = _adapt(shared, *taken, convex=self.convex, direct=direct)
        return state._replace(preconditioner=preconditioner, searches=searches)


def is_tied(problem: RidgeProblem) -> bool:
    """Whether a step's system is along the eigenvectors of the rows' curvatures."""
    return bool(problem.survey.constant.ndim) or not all(piece.is_diagonal for piece in problem.survey.pieces)


@jit_pass
def _init(problem: RidgeProblem, method: Newton, start: Iterate) -> _State:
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
    level = jnp.clip(closeness, *method.first_rho) if method.convex else method.late_rho
    sharp, typical = (
        gather(pieces, zeros.shape, lambda piece: piece.sharp) > 0,
        typical_curvature(pieces, zeros.shape),
    )
    rho = typical * jnp.where(sharp, level, STIFF)
    # A constraint must be stiff enough to move f against the penalty.
    rho = jnp.where(
        _is_box(problem, zeros), jnp.maximum(rho, safe_divide(1, _stiffness(problem, zeros + 1))), rho
    )
    slopes, one, none = problem.slopes(dual), jnp.ones_like(start.objective), jnp.int32(0)
    z, smoothing = problem.predictions(start.Ka, start.beta), _Smoothing(slopes, rho, zeros, sharp)
    forcing = one * jnp.where(sharp.any(), method.kinked_forcing, SMOOTH_FORCING)
    # Where a search settles the intercept, rows may have no curvature at all, and products then skip them.
    damping = one * method.damping[0] * bool(survey.assembled or survey.constant.ndim)
    balancing, still = (shift_line(v, jnp.max(survey.distance)) for v in (problem.level, zeros))
    searches = _Searches(balancing, still, Separable.slack_rho * typical, zeros)
    numbers, blank = (
        (forcing, damping, none, jnp.inf * one, none),
        method.linear.blank(problem, is_tied(problem)),
    )
    return _State(start, jnp.int32(RUNNING), start, z, dual, smoothing, slopes, *numbers, blank, searches)


def _is_box(problem: RidgeProblem, z: Array) -> Array:
    return (gather(problem.survey.pieces, z.shape, lambda piece: isinstance(piece, Box)) > 0) & by_row(
        problem.share > 0, z
    )


@jit_briefly
def _model(problem: RidgeProblem, state: _State, at: Rounded, goal: PyTree, target: Array) -> PyTree:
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
    slope, distance = gather(pieces, z.shape, lambda piece: piece.slope), _distance(problem, z)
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
    problem: RidgeProblem, state: _State, model: Quadratic, direction: Direction, shift: Array, slope: Array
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


def _rounded_mean(problem: RidgeProblem, z: Array, at: Rounded, rho: Array) -> Array:
    away = z - at.point
    return dot(problem.share, problem.loss(at.point).value + row_sums((at.slope - rho * away / 2) * away))


@jit_pass
def _move(problem: RidgeProblem, state: _State, step: _Step, *, exact: bool, convex: bool) -> PyTree:
    """The length that is taken; α, β and the dual."""
    now, (_, rho, margin, _), direction, length = state.current, state.smoothing, step.direction, step.length
    usable = jnp.isfinite(
        jnp.sum(step.after.slope + direction.delta**2) + jnp.sum(direction.beta) + step.shift
    )
    if not convex:  # The search may have passed over a ridge.
        z = state.z + margin
        before = _rounded_mean(problem, z, step.before, rho)
        after = _rounded_mean(problem, z + length * step.dz, step.after, rho)
        cost = problem.lam * length * jnp.sum((2 * now.alpha + length * direction.delta) * direction.K_delta)
        usable &= after + cost <= before + 8 * (now.noise + now.rounding + epsilon(z) * jnp.abs(before))
    shift = step.shift * by_row(np.arange(len(now.beta)) == 0, now.beta)
    alpha, beta = now.alpha + length * direction.delta, now.beta + (shift + length * direction.beta)
    dual = alpha if exact else state.dual + length * (direction.dual - state.dual)
    return select(usable, (length, alpha, beta, dual), (0 * length, *now.point, state.dual))


def _mean(problem: RidgeProblem, v: Array) -> Array:
    return dot(problem.share, row_sums(v))


@jit_pass
def _adapt(
    problem: RidgeProblem, state: _State, step: _Step, current: Iterate, *, convex: bool, direct: bool
) -> _State:
    """The next state: its smoothing, its accuracy and damping, and whether the steps have stalled."""
    z, method, mean = problem.predictions(current.Ka, current.beta), Newton, partial(_mean, problem)
    (multiplier, rho, _, sharp), length, eps = state.smoothing, step.length, epsilon(z)
    before, after, box = step.before, select(length > 0, step.after, step.before), _is_box(problem, z)
    gained, assembled = length * step.descent / 2, bool(problem.survey.assembled)
    noise = jnp.nan_to_num(current.noise, posinf=0) + eps * mean(jnp.abs(after.slope * z))
    if not convex:
        apart = mean(jnp.abs((after.slope - problem.loss.beside(z).slope) * (z - after.point)))
        residual = jnp.nan_to_num(method.doubt * jnp.abs(step.descent) + apart, nan=jnp.inf, posinf=jnp.inf)
        undefined = (after.undefined & (after.pressure != 0)).reshape(len(z), -1).any(1)
        current = current._replace(gap=residual, slope=after.slope, undefined=undefined)
    # A point that misses a constraint can lie below the optimum, so there each has only its own gap.
    own = select(~(current.gap > state.best.gap), current, state.best)
    best = select(box.any() | (not convex), own, better(state.best, current))

    progress = mean((after.slope - multiplier) ** 2 / rho)
    # Rows that press on the end of the domain upset multipliers that hurry.
    hurry = assembled or direct & ~jnp.any(after.pressure != 0)
    left = step.descent * jnp.where(hurry, method.descent_left, 1)
    # A step that was cut short shows a poor model, whose descent understates what is left.
    solved = (left <= progress * jnp.minimum(length, 1) ** 2) | ~(gained > method.negligible * noise)
    growth = method.direct_growth if direct and not assembled else method.growth
    moved = _tightened(problem, state.smoothing, after, best.gap, jnp.isfinite(current.objective), growth)
    # Without kinks the objective must fall. If it does not, rounding has spoilt the direction.
    wandering = ~state.sharp & (current.objective >= state.best.objective) & jnp.isfinite(current.objective)
    real, infeasible = (gained > noise) & ~wandering, jnp.bool(False)
    if any(isinstance(piece, Box) for piece in problem.survey.pieces):
        error = method.roundings * problem.span.rounding(current.alpha)
        moved = moved._replace(margin=jnp.where(box, inward(problem.loss, z, error), moved.margin))
        state, real = _watch_constraints(
            problem, state, step._replace(after=after), z, error, gained - noise, solved, moved
        )
        infeasible = state.stubborn >= method.stubbornness
    smoothing = select(solved, moved, state.smoothing)
    late = ~sharp & jnp.any(
        ~sharp & by_row(problem.share > 0, z) & ((after.jump > 0) | (after.pressure != 0))
    )
    softer = Newton.late_rho * typical_curvature(problem.survey.pieces, z.shape)
    smoothing = smoothing._replace(rho=jnp.where(late, softer, smoothing.rho), sharp=sharp | late)

    stalls, status = watch_progress(state.best, best, real, state.stalls, method.patience[assembled])
    status = jnp.where(infeasible, Status.INFEASIBLE, status).astype(jnp.int32)

    change, distance = after.slope - before.slope, _distance(problem, z)
    surprise = change - length * bend_all(problem.loss, problem.survey.pieces, before, step.dz)
    misfit = jnp.nan_to_num(mean(jnp.abs(surprise * distance)) / mean(jnp.abs(change * distance)), nan=1)
    forcing = jnp.where(sharp.any(), Newton.kinked_forcing, forcing_term(misfit, Newton.least_forcing))
    factor = jnp.where(length < method.short, 10, jnp.where(length > 1 - method.short, 0.1, 1))
    damping = jnp.clip(state.damping * factor, eps * (state.damping > 0), method.damping[1])
    wanted = problem.slopes(step.direction.dual)
    rest = stalls, state.missed, state.stubborn
    return _State(best, status, current, z, state.dual, smoothing, wanted, forcing, damping, *rest)


def _watch_constraints(
    problem: RidgeProblem,
    state: _State,
    step: _Step,
    z: Array,
    error: Array,
    gained: Array,
    solved: Array,
    moved: _Smoothing,
) -> tuple[_State, Array]:
    """Constraints that no f meets push back ever harder, to no effect. Also whether the step was progress."""
    rho, box, after, mean = state.smoothing.rho, _is_box(problem, z), step.after, partial(_mean, problem)
    missed, unmet = (
        violations(problem.loss, z)[1],
        violations(problem.loss, z, Newton.roundings * error)[1] > 1,
    )
    stiffness = _stiffness(problem, rho)
    firm = jnp.all(~box | (stiffness == 0) | (stiffness >= problem.span.epsilon**-0.5 / Newton.growth))
    # If they can be met, the multipliers' price of the miss cannot stay above all that the fit can gain.
    worth = gather(problem.survey.pieces, z.shape, lambda piece: piece.slope * piece.distance)
    costly = mean(jnp.where(box, jnp.abs(after.slope * (z - after.point)) - worth, 0)) > 0
    futile = firm & costly & (step.length > 0) & unmet & (missed > state.missed / 1.1)
    stubborn = jnp.where(solved, (state.stubborn + 1) * futile, state.stubborn)
    pushing = solved & unmet & jnp.any(moved.rho > rho)
    # Against a stiff constraint that is met, a step gains much by undoing the rounding of the last.
    met = box & (step.before.slope != 0) & ~unmet
    real = gained > mean(jnp.where(met, rho * error**2 / 2, 0))
    return state._replace(missed=jnp.where(solved, missed, state.missed), stubborn=stubborn), real | pushing


def _tightened(
    problem: RidgeProblem, old: _Smoothing, at: Rounded, gap: Array, inside: Array, growth: float
) -> _Smoothing:
    """With the multipliers at these slopes, and narrower zones."""
    pieces, eps, grown = problem.survey.pieces, problem.span.epsilon, growth * old.rho
    most = typical_curvature(pieces, grown.shape) / eps ** gather(pieces, grown.shape, lambda p: p.rho_power)
    soft = _is_box(problem, grown) & (_stiffness(problem, old.rho) < eps**-0.5)
    cost = Newton.wall_cost * gap / _mean(problem, jnp.abs(at.pressure))
    margin = jnp.sign(at.pressure) * jnp.fmin(cost, Newton.reach * _distance(problem, grown))
    margin = jnp.where(at.pressure != 0, margin, jnp.where(inside, old.margin / 2, old.margin))
    return _Smoothing(at.slope, jnp.where(soft, grown, jnp.clip(most, old.rho, grown)), margin, old.sharp)


def _stiffness(problem: RidgeProblem, rho: Array) -> Array:
    """How much more each row resists a move than the penalty does."""
    return by_row(problem.C * problem.span.diagonal, rho) * rho


def _distance(problem: RidgeProblem, z: Array) -> Array:
    return gather(problem.survey.pieces, z.shape, lambda piece: piece.distance)
