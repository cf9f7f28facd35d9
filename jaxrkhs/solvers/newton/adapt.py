"""After a Newton step: move the multipliers, narrow the zones, and set the next step's accuracy and damping.

rho is in units of each piece's typical curvature. Of two patiences, the second is for a loss with terms.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array

from ...core import by_row, dot, epsilon, jit_pass, select
from ...objectives.pieces import Box, Smoothed, bend_all, gather, typical_curvature
from ...objectives.term import row_sums
from ...objectives.terms import inward, violations
from ...problem import Iterate, RidgeProblem, Status, better
from ..loop import watch_progress
from .linear import forcing_term
from .state import Smoothing, State, Step, is_box, relative_stiffness, typical_distance

LATE_RHO = 10  # For a kink that the survey missed; and where the prox must outweigh negative curvature.
_GROWTH, _DIRECT_GROWTH = 5, 8  # Of rho, as the multipliers move: usually, and after a direct solve.
_DESCENT_LEFT = 0.1  # By an accurate direction, which lets the multipliers move sooner.
KINKED_FORCING = 3e-2  # The accuracy of a direction among kinks, which the model knows little of.
_LEAST_FORCING = 1e-8
DAMPING = 1e-3, 1e2  # Its first and greatest value. The least curvature is that times slope / distance.
_SHORT = 0.3  # A step below this raises the damping tenfold, and one as near to full length lowers it.
_WALL_COST, _REACH = 0.1, 1e-2  # A margin costs this share of the gap, within this of the distance.
_ROUNDINGS = 3  # Of a constrained number: the room to leave for them. So many times that is a real miss.
_NEGLIGIBLE = 0.01  # A gain below this share of the noise shows that the smoothed problem is solved.
_DOUBT = 30  # If the loss is not convex, so many times a step's gain stands for the gap.
_PATIENCE = 5, 8  # Steps without progress.
_STUBBORNNESS = 3  # Moves of the multipliers that leave a stiff constraint as far from met.


def _mean(problem: RidgeProblem, v: Array) -> Array:
    return dot(problem.share, row_sums(v))


@jit_pass
def adapt(
    problem: RidgeProblem, state: State, step: Step, current: Iterate, *, convex: bool, direct: bool
) -> State:
    """The next state: its smoothing, its accuracy and damping, and whether the steps have stalled."""
    z, mean = problem.predictions(current.Ka, current.beta), partial(_mean, problem)
    (multiplier, rho, _, sharp), length, eps = state.smoothing, step.length, epsilon(z)
    before, after, box = step.before, select(length > 0, step.after, step.before), is_box(problem, z)
    gained, assembled = length * step.descent / 2, bool(problem.survey.assembled)
    noise = jnp.nan_to_num(current.noise, posinf=0) + eps * mean(jnp.abs(after.slope * z))
    if not convex:
        apart = mean(jnp.abs((after.slope - problem.loss.beside(z).slope) * (z - after.point)))
        residual = jnp.nan_to_num(_DOUBT * jnp.abs(step.descent) + apart, nan=jnp.inf, posinf=jnp.inf)
        undefined = (after.undefined & (after.pressure != 0)).reshape(len(z), -1).any(1)
        current = current._replace(gap=residual, slope=after.slope, undefined=undefined)
    # A point that misses a constraint can lie below the optimum, so there each has only its own gap.
    own = select(~(current.gap > state.best.gap), current, state.best)
    best = select(box.any() | (not convex), own, better(state.best, current))

    progress = mean((after.slope - multiplier) ** 2 / rho)
    # Rows that press on the end of the domain upset multipliers that hurry.
    hurry = assembled or direct & ~jnp.any(after.pressure != 0)
    left = step.descent * jnp.where(hurry, _DESCENT_LEFT, 1)
    # A step that was cut short shows a poor model, whose descent understates what is left.
    solved = (left <= progress * jnp.minimum(length, 1) ** 2) | ~(gained > _NEGLIGIBLE * noise)
    growth = _DIRECT_GROWTH if direct and not assembled else _GROWTH
    moved = _tightened(problem, state.smoothing, after, best.gap, jnp.isfinite(current.objective), growth)
    # Without kinks the objective must fall. If it does not, rounding has spoilt the direction.
    wandering = ~state.sharp & (current.objective >= state.best.objective) & jnp.isfinite(current.objective)
    real, infeasible = (gained > noise) & ~wandering, jnp.bool(False)
    if any(isinstance(piece, Box) for piece in problem.survey.pieces):
        error = _ROUNDINGS * problem.span.rounding(current.alpha)
        moved = moved._replace(margin=jnp.where(box, inward(problem.loss, z, error), moved.margin))
        state, real = _watch_constraints(
            problem, state, step._replace(after=after), z, error, gained - noise, solved, moved
        )
        infeasible = state.stubborn >= _STUBBORNNESS
    smoothing = select(solved, moved, state.smoothing)
    late = ~sharp & jnp.any(
        ~sharp & by_row(problem.share > 0, z) & ((after.jump > 0) | (after.pressure != 0))
    )
    softer = LATE_RHO * typical_curvature(problem.survey.pieces, z.shape)
    smoothing = smoothing._replace(rho=jnp.where(late, softer, smoothing.rho), sharp=sharp | late)

    stalls, status = watch_progress(state.best, best, real, state.stalls, _PATIENCE[assembled])
    status = jnp.where(infeasible, Status.INFEASIBLE, status).astype(jnp.int32)

    change, distance = after.slope - before.slope, typical_distance(problem, z)
    surprise = change - length * bend_all(problem.loss, problem.survey.pieces, before, step.dz)
    misfit = jnp.nan_to_num(mean(jnp.abs(surprise * distance)) / mean(jnp.abs(change * distance)), nan=1)
    forcing = jnp.where(sharp.any(), KINKED_FORCING, forcing_term(misfit, _LEAST_FORCING))
    factor = jnp.where(length < _SHORT, 10, jnp.where(length > 1 - _SHORT, 0.1, 1))
    damping = jnp.clip(state.damping * factor, eps * (state.damping > 0), DAMPING[1])
    wanted = problem.slopes(step.direction.dual)
    rest = stalls, state.missed, state.stubborn
    return State(best, status, current, z, state.dual, smoothing, wanted, forcing, damping, *rest)


def _watch_constraints(
    problem: RidgeProblem,
    state: State,
    step: Step,
    z: Array,
    error: Array,
    gained: Array,
    solved: Array,
    moved: Smoothing,
) -> tuple[State, Array]:
    """Constraints that no f meets push back ever harder, to no effect. Also whether the step was progress."""
    rho, box, after, mean = state.smoothing.rho, is_box(problem, z), step.after, partial(_mean, problem)
    missed, unmet = (
        violations(problem.loss, z)[1],
        violations(problem.loss, z, _ROUNDINGS * error)[1] > 1,
    )
    stiffness = relative_stiffness(problem, rho)
    firm = jnp.all(~box | (stiffness == 0) | (stiffness >= problem.span.epsilon**-0.5 / _GROWTH))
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
    problem: RidgeProblem, old: Smoothing, at: Smoothed, gap: Array, inside: Array, growth: float
) -> Smoothing:
    """With the multipliers at these slopes, and narrower zones."""
    pieces, eps, grown = problem.survey.pieces, problem.span.epsilon, growth * old.rho
    most = typical_curvature(pieces, grown.shape) / eps ** gather(pieces, grown.shape, lambda p: p.rho_power)
    soft = is_box(problem, grown) & (relative_stiffness(problem, old.rho) < eps**-0.5)
    cost = _WALL_COST * gap / _mean(problem, jnp.abs(at.pressure))
    margin = jnp.sign(at.pressure) * jnp.fmin(cost, _REACH * typical_distance(problem, grown))
    margin = jnp.where(at.pressure != 0, margin, jnp.where(inside, old.margin / 2, old.margin))
    return Smoothing(at.slope, jnp.where(soft, grown, jnp.clip(most, old.rho, grown)), margin, old.sharp)
