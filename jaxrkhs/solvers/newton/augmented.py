"""Newton steps on an augmented Lagrangian, for a loss that has pieces.

It is the method of `scalar.py`, with a rho for each prediction and each term rounded by its own piece. For a
loss that is not convex, a step must lower the rounded objective.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...core import PyTree, Scalar, by_row, dot, epsilon, jit_briefly, jit_pass, safe_divide, select
from ...objectives.pieces import (
    Box,
    Rounded,
    Whole,
    bend_all,
    gather,
    look_ahead_all,
    search,
    typical_curvature,
)
from ...objectives.prox import Line, shift_line
from ...objectives.term import row_sums
from ...objectives.terms import inward, violations
from ...problem import Iterate, RidgeProblem, Status, better, certify, measure
from ...problem.minorants import STIFF
from ..loop import RUNNING, watch_progress
from ..stopping import Judge
from .linear import SMOOTH_FORCING, Accuracy, Direction, Quadratic, forcing_term
from .rotated import Rotated
from .scalar import Newton
from .system import eigenvectors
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
    still: Line
    preconditioner: PyTree = None

    @property
    def sharp(self) -> Array:
        return self.smoothing.sharp.any()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AugmentedNewton:
    """Its other constants are those of `Newton`. Below, rho is in units of each piece's typical curvature."""

    linear: Any  # A `LinearSolver`, or `Rotated`.
    convex: bool = dataclasses.field(metadata={"static": True})

    stride = 1
    first_rho = 2, 100  # Its range, as the start is far from the optimum or near it.
    local_rho = 10  # At least, if the loss is not convex: the prox must outweigh its negative curvature.
    growth = 5
    damping = 1e-3, 1e2  # Its first and greatest value. The least curvature is that times slope / distance.
    short = 0.3  # A step below this raises the damping tenfold, and one as near to full length lowers it.
    roundings = 3  # Of a constrained number: the room to leave for them. So many times that is a real miss.
    doubt = 30  # If the loss is not convex, so many times a step's gain stands for the gap.
    patience = 8  # Steps without progress.
    stubbornness = 3  # Moves of the multipliers that leave a stiff constraint as far from met.

    def init(self, problem: RidgeProblem, start: Iterate) -> _State:
        return _init(problem.bare, self, start)

    def step(self, problem: RidgeProblem, state: _State, verdict: Judge, count: Scalar) -> _State:
        bare, light, preconditioner = problem.bare, problem._replace(spans=()), state.preconditioner
        state, (multiplier, rho, margin, _) = state._replace(preconditioner=None), state.smoothing
        along = lambda line: search(
            problem.loss, problem.survey.pieces, state.z, margin, multiplier, rho, line
        )
        # 1. Round the losses, and minimise a quadratic model.
        at, model, V = _model(light, state, along(state.still)[1], verdict(state.best).target)
        if isinstance(self.linear, Rotated):
            solve = lambda model, _: (self.linear.solve(bare, model, V), None)
        else:
            solve = lambda model, old: self.linear.solve(bare, model, old)
        if not self.convex or any(isinstance(piece, Whole) for piece in problem.survey.pieces):
            direction, preconditioner = refine(problem, at, model, solve, preconditioner)
        else:
            direction, preconditioner = solve(model, preconditioner)
        # 2. Search along that direction, and bound the error there.
        line, descent = _aim(bare, state, direction, at.slope)
        length, reached = along(line)
        length, alpha, beta, dual = _move(
            light, state, direction, length, at, reached, exact=problem.span.exact, convex=self.convex
        )
        current = certify(problem, alpha, beta, dual) if self.convex else measure(problem, alpha, beta)
        # 3. If the rounded problem is solved, move the multipliers and narrow the zones.
        taken = _Step(direction, line.direction, descent, length, at, reached)
        state = _adapt(problem, state._replace(dual=dual), taken, current, convex=self.convex)
        return state._replace(preconditioner=preconditioner)


class _Step(NamedTuple):
    direction: Direction
    dz: Array
    descent: Array  # Minus the derivative of the objective along the direction.
    length: Array
    before: Rounded
    after: Rounded


@jit_pass
def _init(problem: RidgeProblem, method: AugmentedNewton, start: Iterate) -> _State:
    survey, zeros, dual = problem.survey, jnp.zeros_like(start.alpha), start.alpha
    if not problem.span.exact:
        dual = jnp.where(jnp.any(dual != 0), jnp.nan_to_num(problem.dual(start.slope)), 0)
    closeness = jnp.nan_to_num(jnp.abs(start.objective - survey.floor) / start.gap, nan=1, posinf=1)
    level = jnp.clip(closeness, *method.first_rho) if method.convex else method.local_rho
    sharp = gather(survey.pieces, zeros.shape, lambda piece: piece.sharp) > 0
    rho = typical_curvature(survey.pieces, zeros.shape) * jnp.where(sharp, level, STIFF)
    # A constraint must be stiff enough to move f against the penalty.
    least = safe_divide(1, _stiffness(problem, zeros + 1))
    rho = jnp.where(_is_box(problem, zeros), jnp.maximum(rho, least), rho)
    slopes, one, none = problem.slopes(dual), jnp.ones_like(start.objective), jnp.int32(0)
    z, smoothing = problem.predictions(start.Ka, start.beta), _Smoothing(slopes, rho, zeros, sharp)
    blank = None if isinstance(method.linear, Rotated) else method.linear.blank(problem)
    numbers = SMOOTH_FORCING * one, method.damping[0] * one, none, jnp.inf * one, none
    return _State(
        start, jnp.int32(RUNNING), start, z, dual, smoothing, slopes, *numbers, shift_line(zeros, 0), blank
    )


def _is_box(problem: RidgeProblem, z: Array) -> Array:
    return (gather(problem.survey.pieces, z.shape, lambda piece: isinstance(piece, Box)) > 0) & by_row(
        problem.share > 0, z
    )


@jit_briefly
def _model(problem: RidgeProblem, state: _State, at: Rounded, target: Array) -> PyTree:
    """The rounded loss, with the model's stiffness; the model; and the eigenvectors of its D."""
    pieces, z, (_, rho, margin, sharp) = problem.survey.pieces, state.z, state.smoothing
    at = at._replace(stiffness=look_ahead_all(problem.loss, pieces, z + margin, at, state.wanted, rho))
    curvature, V = eigenvectors(at.stiffness, z.shape)
    slope, distance = gather(pieces, z.shape, lambda piece: piece.slope), _distance(problem, z)
    # A loss that is linear far out has no curvature there, and a step could have no end.
    steep = jnp.sqrt(V.mixed((at.slope / distance) ** 2))
    D = by_row(problem.C, z) * jnp.maximum(jnp.abs(curvature), state.damping * steep)
    price = by_row(problem.share, z) * jnp.where(sharp & (curvature > rho / 2), slope, 0)
    exact = problem.survey.quadratic & ~state.sharp
    relative = jnp.where(exact, jnp.minimum(Newton.quadratic_forcing, state.forcing), state.forcing)
    allowed = jnp.where(jnp.isfinite(state.best.gap), jnp.maximum(target, state.best.noise), 0)
    accuracy = Accuracy(relative, Newton.forgone * allowed, price)
    return at, Quadratic(state.current.alpha, problem.dual(at.slope), D, accuracy, state.sharp), V


@jit_pass
def _aim(problem: RidgeProblem, state: _State, direction: Direction, slope: Array) -> tuple[Line, Array]:
    """The equation of the line search, and the descent."""
    dz, weighted = problem.change(direction.K_delta, direction.beta), 2 * problem.lam * direction.K_delta
    pulls, offset = by_row(problem.share, dz) * slope * dz, jnp.sum(state.current.alpha * weighted)
    descent, one = -(jnp.sum(pulls) + offset), jnp.ones_like(offset)
    # Where the objective is flat to rounding, take the full step: it still aligns α with the slopes.
    flat = ~(descent > 4 * epsilon(dz) * jnp.sum(jnp.abs(pulls)))
    tolerance = jnp.where(flat, float(jnp.finfo(dz.dtype).max) / 4, Newton.slack * descent)
    longest = one * jnp.where(state.sharp, Newton.longest_if_sharp, Newton.longest)
    bend = jnp.sum(direction.delta * weighted)
    return Line(dz, offset, jnp.maximum(bend, 0), tolerance, one, 0 * one, longest, one), descent


def _rounded_mean(problem: RidgeProblem, z: Array, at: Rounded, rho: Array) -> Array:
    away = z - at.point
    return dot(problem.share, problem.loss(at.point).value + row_sums((at.slope - rho * away / 2) * away))


@jit_briefly
def _move(
    problem: RidgeProblem,
    state: _State,
    direction: Direction,
    length: Array,
    *ends: Rounded,
    exact: bool,
    convex: bool,
) -> PyTree:
    """The length that is taken; α, β and the dual."""
    now, (_, rho, margin, _) = state.current, state.smoothing
    usable = jnp.isfinite(jnp.sum(ends[1].slope) + jnp.sum(direction.delta) + jnp.sum(direction.beta))
    if not convex:  # The search may have passed over a ridge.
        z, dz = state.z + margin, problem.change(direction.K_delta, direction.beta)
        before = _rounded_mean(problem, z, ends[0], rho)
        after = _rounded_mean(problem, z + length * dz, ends[1], rho)
        cost = problem.lam * length * jnp.sum((2 * now.alpha + length * direction.delta) * direction.K_delta)
        usable &= after + cost <= before + 8 * (now.noise + now.rounding + epsilon(z) * jnp.abs(before))
    alpha, beta = now.alpha + length * direction.delta, now.beta + length * direction.beta
    dual = alpha if exact else state.dual + length * (direction.dual - state.dual)
    return select(usable, (length, alpha, beta, dual), (0 * length, *now.point, state.dual))


def _mean(problem: RidgeProblem, v: Array) -> Array:
    return dot(problem.share, row_sums(v))


@jit_briefly
def _adapt(problem: RidgeProblem, state: _State, step: _Step, current: Iterate, *, convex: bool) -> _State:
    """The next state: its smoothing, its accuracy and damping, and whether the steps have stalled."""
    z, method, mean = problem.predictions(current.Ka, current.beta), AugmentedNewton, partial(_mean, problem)
    (multiplier, rho, _, sharp), length, eps = state.smoothing, step.length, epsilon(z)
    before, after, box = step.before, select(length > 0, step.after, step.before), _is_box(problem, z)
    gained = length * step.descent / 2
    noise = jnp.nan_to_num(current.noise, posinf=0) + eps * mean(jnp.abs(after.slope * z))
    if not convex:
        apart = mean(jnp.abs((after.slope - problem.loss.beside(z).slope) * (z - after.point)))
        residual = jnp.nan_to_num(method.doubt * jnp.abs(step.descent) + apart, nan=jnp.inf, posinf=jnp.inf)
        undefined = row_sums(after.undefined & (after.pressure != 0)) > 0
        current = current._replace(gap=residual, slope=after.slope, undefined=undefined)
    # A point that misses a constraint can lie below the optimum, so there each has only its own gap.
    own = select(~(current.gap > state.best.gap), current, state.best)
    best = select(box.any() | (not convex), own, better(state.best, current))

    progress = mean((after.slope - multiplier) ** 2 / rho)
    solved = (Newton.descent_left * step.descent <= progress) | ~(gained > Newton.negligible * noise)
    error = method.roundings * problem.span.rounding(current.alpha)
    moved = _tightened(problem, state.smoothing, after, best.gap, jnp.isfinite(current.objective))
    moved = moved._replace(margin=jnp.where(box, inward(problem.loss, z, error), moved.margin))
    smoothing = select(solved, moved, state.smoothing)
    late = ~sharp & jnp.any(~sharp & ((after.jump > 0) | (after.pressure != 0)))
    softer = Newton.late_rho * typical_curvature(problem.survey.pieces, z.shape)
    smoothing = smoothing._replace(rho=jnp.where(late, softer, smoothing.rho), sharp=sharp | late)

    # Constraints that no f meets push back ever harder, and to no effect.
    missed = violations(problem.loss, z)[1]
    unmet = violations(problem.loss, z, method.roundings * error)[1] > 1
    stiffness = _stiffness(problem, rho)
    firm = jnp.all(~box | (stiffness == 0) | (stiffness >= eps**-0.5 / method.growth))
    # If they can be met, the multipliers' price of the miss cannot stay above all that the fit can gain.
    worth = gather(problem.survey.pieces, z.shape, lambda piece: piece.slope * piece.distance)
    costly = mean(jnp.where(box, jnp.abs(after.slope * (z - after.point)) - worth, 0)) > 0
    vain = firm & costly & (length > 0) & unmet & (missed > state.missed / 1.1)
    stubborn = jnp.where(solved, (state.stubborn + 1) * vain, state.stubborn)
    pushing = solved & unmet & jnp.any(moved.rho > rho)
    # Against a stiff constraint that is met, a step gains much by undoing the rounding of the last.
    met = box & (before.slope != 0) & ~unmet
    real = gained > noise + mean(jnp.where(met, rho * error**2 / 2, 0))
    stalls, status = watch_progress(state.best, best, real | pushing, state.stalls, method.patience)
    status = jnp.where(stubborn >= method.stubbornness, Status.INFEASIBLE, status).astype(jnp.int32)

    change, distance = after.slope - before.slope, _distance(problem, z)
    surprise = change - length * bend_all(problem.loss, problem.survey.pieces, before, step.dz)
    misfit = jnp.nan_to_num(mean(jnp.abs(surprise * distance)) / mean(jnp.abs(change * distance)), nan=1)
    forcing = jnp.where(sharp.any(), Newton.kinked_forcing, forcing_term(misfit, Newton.least_forcing))
    factor = jnp.where(length < method.short, 10, jnp.where(length > 1 - method.short, 0.1, 1))
    damping = jnp.clip(state.damping * factor, eps, method.damping[1])
    wanted = problem.slopes(step.direction.dual)
    rest = stalls, jnp.where(solved, missed, state.missed), stubborn, state.still
    return _State(best, status, current, z, state.dual, smoothing, wanted, forcing, damping, *rest)


def _tightened(problem: RidgeProblem, old: _Smoothing, at: Rounded, gap: Array, inside: Array) -> _Smoothing:
    """With the multipliers at these slopes, and narrower zones."""
    pieces, eps, grown = problem.survey.pieces, epsilon(at.slope), AugmentedNewton.growth * old.rho
    most = typical_curvature(pieces, grown.shape) / eps ** gather(pieces, grown.shape, lambda p: p.rho_power)
    growing = (grown <= most) | (_is_box(problem, grown) & (_stiffness(problem, old.rho) < eps**-0.5))
    cost = Newton.wall_cost * gap / _mean(problem, jnp.abs(at.pressure))
    margin = jnp.sign(at.pressure) * jnp.fmin(cost, Newton.reach * _distance(problem, grown))
    margin = jnp.where(at.pressure != 0, margin, jnp.where(inside, old.margin / 2, old.margin))
    return _Smoothing(at.slope, jnp.where(growing, grown, old.rho), margin, old.sharp)


def _stiffness(problem: RidgeProblem, rho: Array) -> Array:
    """How much more each row resists a move than the penalty does."""
    return by_row(problem.C * problem.span.diagonal, rho) * rho


def _distance(problem: RidgeProblem, z: Array) -> Array:
    return gather(problem.survey.pieces, z.shape, lambda piece: piece.distance)
