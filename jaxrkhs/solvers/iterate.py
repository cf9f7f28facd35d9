"""A candidate solution, what is known of it, and how two of them compare."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core.arithmetic import dot, norm, sums
from ..core.arrays import epsilon
from ..core.compiling import jit, jit_pass
from ..linalg.operators import Product
from ..objectives.rowloss import Rows
from .problem import Data, Problem

# `noise` counts 2 to 3 standard deviations of a random error. A cautious bound takes this multiple.
CAUTION = 3


class Iterate(NamedTuple):
    alpha: Array
    intercept: Array
    Ka: Array
    loss: Array  # The mean loss.
    norm2: Array  # ‖f‖².
    norm2_error: Array
    objective: Array
    gap: Array  # For a loss that is not convex, a measure of the distance from stationarity.
    dual2: Array  # aᵀKa, for the multipliers a that give the gap.
    dual2_error: Array
    noise: Array  # The part of the gap that allows for rounding in K.
    margin: Array  # What a cautious estimate of that rounding adds to it.
    rounding: Array  # The rounding in the objective itself.
    kinked: Array  # Whether some row is at a kink.
    undefined: Array  # The rows that press on a point beyond which the loss is NaN.
    slope: Array  # The losses' multipliers; NaN if they follow from α.


def unbounded(data: Data, alpha: Array, intercept: Array, product: Product, values: Array) -> Iterate:
    """The iterate whose rows have these losses, with an infinite gap."""
    eps, share, Ka = epsilon(alpha), data.share, product.Kv
    mean, size, norm2 = sums(share * values, share * jnp.abs(values), row_sums(alpha * Ka))
    norm2, zero = jnp.maximum(norm2, 0), jnp.zeros_like(mean)
    objective = jnp.nan_to_num(mean + data.lam * norm2, nan=jnp.inf, posinf=jnp.inf)
    error, rounding = product.error + 2 * eps * norm2, 2 * eps * (size + data.lam * norm2)
    return Iterate(
        alpha,
        intercept,
        Ka,
        mean,
        norm2,
        error,
        objective,
        zero + jnp.inf,
        norm2,
        error,
        zero,
        zero,
        rounding,
        zero > 0,
        share < 0,
        jnp.full_like(alpha, jnp.nan),
    )


def row_sums(terms: Array) -> Array:
    return terms if terms.ndim == 1 else jnp.sum(terms, 1)


def predictions(Ka: Array, intercept: Array) -> Array:
    return Ka + intercept[None]


def prediction_error(product: Product, intercept: Array) -> Array:
    """The likely error in each entry of Kα + b. The sum cannot lose more than all of Kα."""
    own = jnp.minimum(epsilon(intercept) * jnp.abs(intercept)[None], 4 * jnp.abs(product.Kv))
    return product.blur + own


def measure(problem: Problem, alpha: Array, intercept: Array) -> Iterate:
    """The objective at (α, b) and its rounding, for any loss."""
    return _measure(*problem, alpha, intercept, multiply(problem.data, alpha))


@jit
def multiply(data: Data, alpha: Array) -> Product:
    return data.operator.multiply(alpha)


@jit_pass
def _measure(loss: Rows, data: Data, alpha: Array, intercept: Array, product: Product) -> Iterate:
    value, noise = blurred_loss(
        loss, predictions(product.Kv, intercept), prediction_error(product, intercept)
    )
    return unbounded(data, alpha, intercept, product, value)._replace(
        noise=noise, margin=(CAUTION - 1) * noise
    )


@jit_pass
def blurred_loss(loss: Rows, z: Array, blur: Array) -> tuple[Array, Array]:
    """The losses at z, and the likely error in their mean if z is known only to within `blur`."""
    value, below, above = jax.vmap(lambda f: loss(f).value)(jnp.stack([z, z - blur, z + blur]))
    # To first order the rows' errors cancel. What is left comes from kinks and jumps.
    bend, tilt = (jnp.nan_to_num(jnp.abs(d), posinf=0) for d in (above + below - 2 * value, above - below))
    return value, jnp.sum(loss.share * bend) / 4 + norm(loss.share * tilt) / 2


def with_gap(
    data: Data, iterate: Iterate, gap: Array, a: Array, Ka: Array, noise: Array, both: Array
) -> Iterate:
    """The iterate with the bound from the multipliers a, or with that from the floor if it is smaller.

    `noise` is the likely error in the objective, and `both` adds that in the multipliers' bound.
    """
    by_floor = jnp.maximum(iterate.objective - data.survey.floor, 0) + iterate.rounding
    dual2 = jnp.maximum(dot(a.ravel(), Ka.ravel()), 0)
    error = jnp.maximum(iterate.norm2_error, data.operator.form_error(a, dual2))
    dual = gap + both <= by_floor + noise
    (dual2, error), noise = jnp.where(dual, jnp.stack([dual2, error]), 0), jnp.where(dual, both, noise)
    gap = jnp.nan_to_num(noise + jnp.where(dual, gap, by_floor), nan=jnp.inf, posinf=jnp.inf)
    return iterate._replace(
        gap=gap, dual2=dual2, dual2_error=error, noise=noise, margin=(CAUTION - 1) * noise
    )


@jit_pass
def tighten(iterate: Iterate, other: Iterate) -> Iterate:
    """`iterate`, with the gap that the lower bound of `other` gives it, if that is smaller."""
    slack = jnp.maximum(iterate.rounding, other.rounding) + jnp.maximum(iterate.noise - other.noise, 0)
    borrowed = jnp.maximum((iterate.objective - other.objective) + other.gap + slack, iterate.noise)
    theirs = iterate._replace(gap=borrowed, dual2=other.dual2, dual2_error=other.dual2_error)
    return jax.tree.map(
        lambda a, b: a if a is b else jnp.where(borrowed < iterate.gap, a, b), theirs, iterate
    )


@jit_pass
def better(old: Iterate, new: Iterate) -> Iterate:
    """The iterate with the smaller gap, once each has had the benefit of the other's lower bound."""
    old, new = tighten(old, new), tighten(new, old)
    wins = jnp.where(new.gap == old.gap, new.objective < old.objective, new.gap < old.gap)
    return jax.tree.map(lambda a, b: jnp.where(wins, a, b), new, old)
