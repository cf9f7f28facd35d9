"""A candidate solution, what is known of it, and how two of them compare."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..core import epsilon, jit, jit_pass, select, sums
from ..objectives.term import row_sums, sides
from ..operators.span import Evaluation
from .basis import Basis
from .ridge import Point, RidgeProblem

# `noise` counts 2 to 3 standard deviations of a random error. A cautious bound takes this multiple.
CAUTION = 3


class Iterate(NamedTuple):
    alpha: Array
    beta: Array
    Ka: Array
    loss: Array  # The mean loss.
    norm2: Array  # ‖f‖².
    norm2_error: Array
    objective: Array
    rounding: Array  # In the objective's own sums.
    gap: Array  # For a loss that is not convex, a measure of the distance from stationarity.
    noise: Array  # The part of the gap that allows for rounding in K.
    margin: Array  # What a cautious estimate of that rounding adds to it.
    dual2: Array  # aᵀKa, for the dual variable a that gives the gap.
    dual2_error: Array
    kinked: Array  # Whether some row is at a kink.
    undefined: Array  # The rows that press on a point beyond which the loss is NaN.
    slope: Array  # The losses' multipliers; NaN if they follow from α.

    @property
    def point(self) -> Point:
        return self.alpha, self.beta


def without_gap(problem: RidgeProblem, point: Point, product: Evaluation, values: Array) -> Iterate:
    """The iterate whose rows have these losses. Its gap is infinite."""
    (alpha, beta), share, eps = point, problem.share, epsilon(values)
    mean, size, norm2 = sums(share * values, share * jnp.abs(values), row_sums(alpha * product.Kv))
    norm2, zero = jnp.maximum(norm2, 0), jnp.zeros_like(mean)
    # Outside the loss's domain the mean is infinite, and has no rounding.
    mean, size = jnp.where(jnp.isnan(mean), jnp.inf, mean), jnp.nan_to_num(size, posinf=0)
    objective = jnp.nan_to_num(mean + problem.lam * norm2, nan=jnp.inf, posinf=jnp.inf)
    error, rounding = product.norm2_error + 2 * eps * norm2, 2 * eps * (size + problem.lam * norm2)
    bound = {"gap": zero + jnp.inf, "noise": zero, "margin": zero, "dual2": norm2, "dual2_error": error}
    rows = {"kinked": zero > 0, "undefined": share < 0, "slope": jnp.full_like(alpha, jnp.nan)}
    return Iterate(alpha, beta, product.Kv, mean, norm2, error, objective, rounding, **bound, **rows)


def prediction_error(basis: Basis, product: Evaluation, beta: Array) -> Array:
    """The likely error in each entry of Kα + Bβ. The sum cannot lose more than all of Kα."""
    size = abs(basis)(jnp.abs(beta))
    return product.error + jnp.minimum(epsilon(beta) * size, 4 * jnp.abs(product.Kv))


def measure(problem: RidgeProblem, alpha: Array, beta: Array) -> Iterate:
    """The objective at (α, β) and its rounding, for any loss."""
    return _measure(problem, (alpha, beta), evaluate(problem.bare, alpha, sparse=False))


@jit
def evaluate(problem: RidgeProblem, alpha: Array, *, sparse: bool) -> Evaluation:
    return problem.evaluate(alpha, sparse)


@jit_pass
def _measure(problem: RidgeProblem, point: Point, product: Evaluation) -> Iterate:
    z, error = problem.predictions(product.Kv, point[1]), prediction_error(problem.basis, product, point[1])
    values, noise = (at := sides(problem.loss, z, error)).value, at.noise(problem.share)
    return without_gap(problem, point, product, values)._replace(noise=noise, margin=(CAUTION - 1) * noise)


@jit_pass
def tighten(iterate: Iterate, other: Iterate) -> Iterate:
    """`iterate`, with the gap that the lower bound of `other` gives it, if that is smaller."""
    slack = jnp.maximum(iterate.rounding, other.rounding) + jnp.maximum(iterate.noise - other.noise, 0)
    borrowed = jnp.maximum((iterate.objective - other.objective) + other.gap + slack, iterate.noise)
    margin = jnp.maximum(iterate.margin, other.margin)  # The bound brings its doubt with it.
    theirs = iterate._replace(gap=borrowed, margin=margin, dual2=other.dual2, dual2_error=other.dual2_error)
    return select(borrowed < iterate.gap, theirs, iterate)


@jit_pass
def better(old: Iterate, new: Iterate) -> Iterate:
    """The iterate with the smaller gap, once each has had the benefit of the other's lower bound."""
    old, new = tighten(old, new), tighten(new, old)
    return select(jnp.where(new.gap == old.gap, new.objective < old.objective, new.gap < old.gap), new, old)
