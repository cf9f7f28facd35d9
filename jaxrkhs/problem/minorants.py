"""Lines below the losses, with weighted slopes that are orthogonal to the basis. The gap rests on them.

Each kind of `DataTerm` has its own way to find them: by the prox for one output, and by tangent planes for
several.
"""

from functools import singledispatch
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..core import PyTree, dot, epsilon, jit_pass, norm, safe_divide, sums
from ..objectives.prox import Cut, Line, line_search, shift_line, stiffness
from ..objectives.term import DataTerm, Derivatives, Sides, VectorTerm, sides
from ..operators.span import Evaluation
from .basis import Basis
from .iterate import CAUTION, prediction_error
from .ridge import Point, RidgeProblem

STIFF = 1e6  # A rho this many times the loss's typical curvature makes the prox the identity.
_SEARCHES = 3  # One line search settles β for one column. Each further column gets this many more.
_LEAST_STIFFNESS = 1e-3  # Over rho. It keeps the searches' directions finite where the loss is linear.
# A row presses on the end of the domain if it lies within this share of the survey's distance, and its slope
# exceeds the tangent's by this share of a typical one.
_NEAR_WALL, _PRESSING = 0.05, 1e-3
_CONTRACTION = 1e-2  # Newton's method on β counts as converged once a step gains this much of the last one.


class Kinks(NamedTuple):
    noise: Array  # The likely error in the mean loss from rows at kinks, where errors do not cancel.
    cautious: Array  # A high estimate of the whole error in the mean loss.
    present: Array
    undefined: Array  # As in `Iterate`.


class Minorant(NamedTuple):
    values: Array  # ℓ_i(z_i).
    slope: Array
    excess: Array  # The mean height of the losses above the lines at z. Infinite if no lines were found.
    misfit: Array  # α − a.
    noise: Array  # The likely error in the mean loss from that in z, to first order.
    kinks: Kinks | None = None


@singledispatch
def minorant(
    loss: DataTerm, problem: RidgeProblem, point: Point, product: Evaluation, dual: Array
) -> Minorant:
    """For one output. `product` is Kα, and the slopes are sought near those that `dual` implies."""
    z, slope, rho, line = _first_search(problem, product.Kv, point[1], dual)
    length, cut = line_search(loss, z, slope, rho, problem.survey.slope, line)
    for _ in range(_SEARCHES * (len(point[1]) - 1)):
        slope, line = _next_search(problem, slope + rho * length * line.direction, rho, cut)
        length, cut = line_search(loss, z, slope, rho, problem.survey.slope, line)
    return _lines(problem, point, product, cut, sides(loss, z, product.error))


@jit_pass
def _first_search(problem: RidgeProblem, Ka: Array, beta: Array, dual: Array) -> PyTree:
    # With this rho the prox is a gradient step on the dual, short enough that it cannot do harm.
    natural, rho = problem.survey.curvature, safe_divide(1, problem.C * problem.span.trace)
    rho = jnp.where(rho > 0, jnp.minimum(rho, natural), natural)
    rho = jnp.where(problem.span.is_primal(dual), STIFF * natural, rho)
    line = shift_line(problem.basis.columns[:, 0], problem.survey.slope / dot(problem.share, rho))
    return problem.predictions(Ka, beta), problem.slopes(dual), rho, line


@jit_pass
def _next_search(problem: RidgeProblem, slope: Array, rho: Array, cut: Cut) -> tuple[Array, Line]:
    """Along Newton's direction for β."""
    weights = problem.share * jnp.maximum(stiffness(cut, rho), _LEAST_STIFFNESS * rho)
    return slope, shift_line(-problem.basis(problem.basis.solve(weights, problem.share * cut.slope)), 1)


def _balance(basis: Basis, share: Array, cut: Cut) -> tuple[Array, Array]:
    """Slopes that are orthogonal to the basis, and whether that could be reached.

    Each slope may move within its cut, by at most its `room`. The shortest move that cancels Bᵀ(share·slope),
    in the norm weighted by 1 / room, is room × Bγ, where γ solves a weighted least-squares problem.
    """
    pulls, sizes = share * cut.slope, abs(basis).transpose(share * jnp.abs(cut.slope))
    side = basis(basis.transpose(pulls))
    room = jnp.where(side > 0, cut.slope - cut.low, cut.high - cut.slope)
    room = jnp.minimum(room, jnp.abs(cut.slope) + jnp.max(sizes))
    fraction = jnp.clip(basis(basis.solve(share * room, pulls)), -1, 1)
    slope = cut.slope - jnp.where(fraction * jnp.sign(side) > 0, room * fraction, 0)
    return slope, jnp.all(jnp.abs(basis.transpose(share * slope)) <= 8 * epsilon(slope) * sizes)


@jit_pass
def _lines(problem: RidgeProblem, point: Point, product: Evaluation, cut: Cut, at: Sides) -> Minorant:
    (alpha, beta), share, survey = point, problem.share, problem.survey
    slope, balanced = _balance(problem.basis, share, cut)

    # How far each loss lies above its line. Slopes bound this without cancellation, even if the loss
    # carries a large constant; the values correct that bound wherever they can tell better.
    away = problem.predictions(product.Kv, beta) - cut.point
    by_value = at.value - cut.value - slope * away
    by_slope = jnp.nan_to_num((jnp.where(away > 0, at.above, at.below) - slope) * away, nan=jnp.inf)
    doubt = 2 * epsilon(alpha) * (jnp.abs(at.value) + jnp.abs(cut.value) + jnp.abs(slope * away))
    above = jnp.clip(by_slope, by_value - doubt, by_value + doubt) + jnp.abs(slope - cut.tangent) * cut.width

    # z is known only to within `error`. The errors in the rows cancel to first order, except at kinks.
    error = prediction_error(problem.basis, product, beta)
    turn = share * jnp.nan_to_num(jnp.abs(at.above - at.below), nan=0, posinf=0) * error
    slopes = jnp.stack([slope, problem.slopes(alpha), jnp.fmin(jnp.abs(at.above), jnp.abs(at.below))])
    noise = norm(share * jnp.max(jnp.nan_to_num(jnp.abs(slopes), posinf=0), 0) * error)
    excess, at_kinks, kinked = sums(share * jnp.maximum(above, 0), turn / 4, share * jnp.isinf(cut.curvature))
    # The kinks' term is twice its mean, which is ample unless they are few.
    cautious = at_kinks / 2 + jnp.hypot(CAUTION * noise, norm(turn))

    undefined = (cut.wall != 0) & cut.undefined & (-cut.wall * away < _NEAR_WALL * survey.distance)
    undefined &= jnp.abs(slope - cut.tangent) > _PRESSING * survey.slope
    excess, kinks = jnp.where(balanced, excess, jnp.inf), Kinks(at_kinks, cautious, kinked > 0, undefined)
    return Minorant(at.value, slope, excess, alpha - problem.dual(slope), noise, kinks)


@minorant.register(VectorTerm)
@jit_pass
def _planes(loss: DataTerm, problem: RidgeProblem, point: Point, product: Evaluation, _: Array) -> Minorant:
    """Tangent planes, at the predictions with the best β."""
    (alpha, beta), basis, share, survey = point, problem.basis, problem.share, problem.survey
    z, unused = problem.predictions(product.Kv, beta), jnp.all(basis.columns == 0)

    def newton(at: Derivatives) -> tuple[Array, Array]:
        """The change in z from a step on β, and twice the gain."""
        pulls = share[:, None] * at.slope
        step = jnp.where(unused, 0, -basis.solve(share[:, None, None] * at.curvature, pulls))
        return basis(step), jnp.abs(jnp.sum(basis.transpose(pulls) * step))

    # One step is taken in full. The next is small enough to follow to first order.
    shift, first = newton(loss.beside(z))
    shift, second = newton(at := loss.beside(z + shift))
    slope = at.slope + jnp.where(unused, 0, jnp.sum(at.curvature * shift[:, None], 2))
    pulls, eps = share[:, None] * slope, epsilon(z)
    sizes = abs(basis).transpose(jnp.abs(pulls) + jnp.outer(share, survey.slope))
    valid = jnp.isfinite(at.value).all() & jnp.all(jnp.abs(basis.transpose(pulls)) <= 32 * eps * sizes)
    valid &= second <= _CONTRACTION * first + eps * dot(survey.distance, survey.slope)
    noise = norm((pulls * prediction_error(basis, product, beta)).ravel())
    excess = jnp.where(valid, first + second, jnp.inf)
    return Minorant(loss(z).value, slope, excess, alpha - problem.dual(slope), noise)
