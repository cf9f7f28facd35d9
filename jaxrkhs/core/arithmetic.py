"""Arithmetic that keeps its digits and its derivatives."""

import jax
import jax.numpy as jnp
from jax import Array

from .aliases import Scalar, T

TINY = 1e-30  # A divisor that stands in for 0. Its inverse is well within float32.


def dot(a: Array, b: Array) -> Array:
    """a @ b in full precision. By default recent GPUs round to TF32, which makes K indefinite."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def sums(*vectors: Array) -> Array:
    """The sum of each vector. One reduction compiles several times faster than one for each."""
    return jnp.sum(jnp.stack(vectors), 1)


def norm(v: Array) -> Array:
    """‖v‖, without the overflow or underflow of its square."""
    largest = jnp.max(jnp.abs(v))
    unit = safe_divide(v, largest)
    return largest * jnp.sqrt(dot(unit, unit))


def safe_sqrt(x: Array) -> Array:
    """√max(x, 0), with derivative 0 instead of infinity at 0."""
    at_zero = x <= 0
    return jnp.where(at_zero, 0, jnp.sqrt(jnp.where(at_zero, 1, x)))


def safe_divide(a: Scalar, b: Array) -> Array:
    """a / b, and 0 where b is 0."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def select(flag: Array, first: T, second: T) -> T:
    """`jnp.where`, for whole pytrees."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(flag, a, b), first, second)
