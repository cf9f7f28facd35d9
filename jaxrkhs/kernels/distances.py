"""Sums over the features for all pairs of points: term by term, or for a distance by a matrix product."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Scalar, dot, epsilon
from .base import Skip

# Features added in one fused pass over the matrix: if that is all of them, and if there are more passes.
_ONE_PASS, _CHUNK = 12, 8
# Up to this many features, direct differences are as fast as a matrix product.
FEW_FEATURES = 4


class Normed(NamedTuple):
    points: Array  # In lengthscales.
    norm2: Array


def about_centre(X: Array, reference: Array) -> Array:
    return X - jax.lax.stop_gradient(reference.mean(0, keepdims=True))


def expanded(A: Normed, B: Normed, least: Scalar = 0.0) -> Array:
    """r², as ‖x‖² + ‖z‖² − 2 x·z."""
    return _clamp(_expand(A, B), least)


def cancels(A: Normed, B: Normed, steepness: Scalar, skip: Skip) -> Array:
    """`Kernel._cancels`, for a profile of `expanded` with this bound on |dk/dr²|."""
    # The expansion errs by about eps · (‖x‖² + ‖z‖²). That is harmless if the points are near the
    # centre, and also if they are far from each other, since the error is then small beside r².
    roundings = 32.0 if epsilon(A.points) > 1e-10 else 1024.0
    near = roundings / steepness
    # A point well within `near` is far from any point that takes the pair beyond it.
    a, b = A.norm2.max(), B.norm2.max()
    safe = (a + b <= near) | (jnp.minimum(a, b) <= 0.35 * near)
    # In one pass, the careful formula costs less than the search for a close pair.
    if skip is None or A.points.shape[1] <= _ONE_PASS:
        return ~safe

    def has_close_pair() -> Array:
        size = A.norm2[:, None] + B.norm2[None, :]
        harmless = (size <= near) | (size <= roundings * _expand(A, B))
        return ~jnp.all(harmless | skip())

    return jax.lax.cond(safe, lambda: jnp.bool(False), has_close_pair)


def _expand(A: Normed, B: Normed) -> Array:
    return (A.norm2[:, None] + B.norm2[None, :]) + dot(-2 * A.points, B.points.T)


@jax.custom_jvp
def _clamp(r2: Array, least: Scalar) -> Array:
    """max(r², least). It only removes rounding, so derivatives pass through."""
    return jnp.where(r2 < least, least, r2)


_clamp.defjvp(lambda primals, tangents: (_clamp(*primals), tangents[0]))


def sum_differences(term: Callable[[Array], Array], X: Array, Z: Array, scale: Array) -> Array:
    """Σ_j term((X[a, j] − Z[b, j]) · scale[j]) for all a and b.

    Subtracting before scaling keeps close points exact however far they lie from the origin.
    """
    scale = jnp.broadcast_to(scale, X.shape[1:])
    return fold_features(
        lambda x, z, s: term((x - z) * s), (jnp.add, np.zeros((), X.dtype)), [X], [Z], [scale]
    )


def fold_features(
    term: Callable[..., Array],
    reduction: tuple[Callable[[Array, Array], Array], np.ndarray],
    rows: Sequence[Array],
    columns: Sequence[Array],
    shared: Sequence[Array],
    verbatim: bool = False,
) -> Array:
    """term(*rows[a, j], *columns[b, j], *shared[j]) for all a and b, reduced over the features j.

    A reduction is a function of two terms, and the term that changes nothing. Unless `verbatim`, the columns
    must be floats, an infinite one may become finite, and a nan spreads to the point's other features.
    """
    (n, d), (combine, neutral) = rows[0].shape, reduction

    def terms(*groups: Sequence[Array]) -> Iterator[Array]:
        left, right, others = (list(map(jnp.unstack, group)) for group in groups)
        for j in range(len(left[0])):
            yield term(*(x[j][:, None] for x in left), *(z[j][None] for z in right), *(p[j] for p in others))

    if d <= _ONE_PASS:
        return functools.reduce(
            combine, terms([X.T for X in rows], [_transposed(Z, verbatim) for Z in columns], shared)
        )
    passes = -(-d // _CHUNK)
    size = -(-d // passes)
    live = np.arange(passes * size).reshape(passes, size) < d

    def split(array: Array) -> Array:
        padding = [(0, passes * size - d)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array.T, padding, "edge").reshape(passes, size, *array.shape[:-1])

    @jax.checkpoint
    def add(chunk: Sequence[Sequence[Array]], used: Array) -> Array:
        own = [t if live[-1, j] else jnp.where(used[j], t, neutral) for j, t in enumerate(terms(*chunk))]
        return functools.reduce(combine, own)

    step = lambda total, chunk: (combine(total, add(*chunk)), None)
    start = jnp.full((n, len(columns[0])), neutral)
    return jax.lax.scan(step, start, (jax.tree.map(split, (rows, columns, shared)), live))[0]


def _transposed(Z: Array, verbatim: bool) -> Array:
    """The loop needs contiguous columns. XLA would fuse a plain transpose into it, even past a barrier."""
    if verbatim:
        column = lambda j: jax.lax.dynamic_index_in_dim(Z, j, 1, keepdims=False)
        return jax.lax.map(column, np.arange(Z.shape[1], dtype=np.int32))
    largest = jnp.finfo(Z.dtype).max  # Zero times infinity would be NaN.
    return dot(jnp.eye(Z.shape[1], dtype=Z.dtype), jnp.clip(Z, -largest, largest).T)
