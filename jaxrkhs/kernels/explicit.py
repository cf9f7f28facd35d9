"""What a kernel's formula tells of its features Φ, with k(x, z) = Φ(x)·Φ(z): their values, and their rank."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, T, as_table, count_rows, is_traced, jit, working_dtype
from .algebra import Constant, OfOne, Power, Product, Scaled, Sum
from .base import Kernel, flatten
from .monomials import MOST_DEGREE, monomials
from .standard import Linear, Polynomial
from .stationary import Stationary
from .transforms import Mapped

_MOST = 1024
_SLIGHT = 1e-18  # It changes no digit of a fit, and float32 still holds its square.


class _TooMany(Exception):
    pass


def count_features(kernel: Kernel, X: PyTree) -> int:
    """0 unless the kernel's formula gives at most `_MOST` features."""
    if _has_lengthscale(kernel):  # The usual case needs no tracing.
        return 0
    try:
        return jax.eval_shape(features, kernel, X).shape[1]
    except _TooMany:
        return 0


def _has_lengthscale(kernel: Kernel) -> bool:
    return isinstance(kernel, Stationary) or any(map(_has_lengthscale, kernel._parts()))


@jit
def features(kernel: Kernel, X: PyTree) -> Array:
    """A row for each point."""
    return _features(kernel, X)


def _features(kernel: Kernel, X: PyTree) -> Array:
    root = lambda value: jnp.full((count_rows(X), 1), jnp.sqrt(value.astype(float)))
    match kernel:
        case Constant():
            return root(kernel.value)
        case Linear():
            return _join([jax.vmap(flatten)(X)])
        case Polynomial():
            return _power(_join([jax.vmap(flatten)(X), root(kernel.offset)]), kernel.degree)
        case Mapped():
            return _features(kernel.kernel, jax.vmap(lambda x: kernel._map(x))(X))
        case Scaled():
            return root(kernel.scale) * _features(*kernel._each(X)[0])
        case Power():
            return _power(_features(*kernel._each(X)[0]), kernel.exponent)
        case Sum():
            return _join([_features(*pair) for pair in kernel._each(X)])
        case Product():
            return functools.reduce(_outer, (_features(*pair) for pair in kernel._each(X)))
    raise _TooMany


def _join(parts: list[Array]) -> Array:
    _require_few(sum(part.shape[1] for part in parts))
    return jnp.concatenate(parts, 1)


def _outer(left: Array, right: Array) -> Array:
    _require_few(left.shape[1] * right.shape[1])
    return (left[:, :, None] * right[:, None]).reshape(len(left), -1)


def _power(base: Array, degree: int) -> Array:
    # One variable has one monomial, whatever the degree.
    _require_few(_count_monomials(base.shape[1], degree) if degree <= MOST_DEGREE else math.inf)
    return monomials(base, degree, 0.0)


def _require_few(count: float) -> None:
    if count > _MOST:
        raise _TooMany


def rank_bound(kernel: Kernel, X: PyTree) -> int:
    """An upper bound on the rank of K in exact arithmetic."""
    bound = distinct = count_distinct(X)
    if isinstance(kernel, Constant):
        bound = 1
    elif isinstance(kernel, Linear | Polynomial):
        table = as_table(X)
        unit = table / np.maximum(np.linalg.norm(table, axis=0), np.finfo(float).tiny)
        bound = int(np.linalg.matrix_rank(unit, rtol=max(8 * np.finfo(working_dtype()).eps, 1e-13)))
        if isinstance(kernel, Polynomial):
            bound = _count_monomials(bound + bool(kernel.offset), kernel.degree)
    elif isinstance(kernel, Mapped):
        bound = rank_bound(kernel.kernel, jax.vmap(lambda x: kernel._map(x))(X))
    elif isinstance(kernel, Sum | Product | OfOne):
        parts = [rank_bound(part, own) for part, own in kernel._each(X)]
        bound = math.prod(parts) if isinstance(kernel, Product) else sum(parts)
        bound = _count_monomials(bound, kernel.exponent) if isinstance(kernel, Power) else bound
    return min(bound, distinct)


def count_distinct(X: PyTree) -> int:
    return len(np.unique(as_table(X), axis=0))


def _count_monomials(variables: int, degree: int) -> int:
    return math.comb(variables + degree - 1, degree)


@jax.custom_jvp
def _off_zero(value: Array) -> Array:
    return value


_off_zero.defjvp(lambda values, changes: (jnp.where(values[0] == 0, _SLIGHT, values[0]), changes[0]))


def off_zero(kernels: T) -> T:
    """Features hold the roots of scales and offsets. So one that is differentiated at 0 moves just off it."""
    movable = lambda leaf: is_traced(leaf) and not leaf.ndim and jnp.issubdtype(leaf.dtype, jnp.floating)
    return jax.tree.map(lambda leaf: _off_zero(leaf) if movable(leaf) else leaf, kernels)
