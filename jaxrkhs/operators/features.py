"""The span of a kernel with few explicit features, k(x, z) = Φ(x)·Φ(z). Its fits cost O(n).

K = ΦΦᵀ squares the spread of the features' scales, and at a small λ most of α lies in its null space. The
weights w in f = w·Φ have neither fault. So the span is that of some centres: one on each axis of Φ.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, by_row, count_rows, dot, jit, retyped, safe_divide, take_rows
from ..core.padding import padded_size
from ..kernels import Kernel, Points
from ..kernels.explicit import count_features, features
from ..linalg.blocks import GROUP, block_entries, times_transpose
from ..linalg.small import pseudo_inverse
from .design import Design
from .factors import Factors
from .nystrom import CentreSpan, with_sizes
from .slabs import Computed, times
from .span import Span, by_kernel, require_finite_rows

_FEWEST = 32  # Columns of zeros bring Φ to one of a few widths, which share their compiled code.
_CHEAP = 128  # Up to this width, Φ is used even if it has more columns than rows.
_REFINEMENTS = 3
_NULL = 256  # An eigenvalue within this many roundings counts as 0.
_SLIP = 3  # Roundings of each term of a sum.
_CANCELLING = 0.45  # Terms may exceed their sum by eps to minus this power.


class _Features(Computed):
    """Φ between the points and the axes."""

    kernel: Kernel
    points: Points
    lengths: Array  # Of the axes.

    def block(self, index: Array, finish: Callable[[Array], PyTree]) -> Any:
        own = features(self.kernel, take_rows(self.points, index).fullest)
        return finish(jnp.pad(own, ((0, 0), (0, len(self.lengths) - own.shape[1]))) * self.lengths[None])


def _slab(kernel: Kernel, points: Points, lengths: Array) -> _Features:
    size = GROUP * max(block_entries() // (GROUP * len(lengths)), 1)
    return _Features(count_rows(points), size, kernel, points, lengths)


class FeatureDesign(Design):
    width: int = eqx.field(static=True, kw_only=True)

    @property
    def rows(self) -> int:
        return self.size + self.width

    @property
    def generating(self) -> Design:
        return Design(self.kernels, self.points, self.count, self.listed)

    def _needs_float64(self) -> bool:
        return True  # Φ is thin, so that costs little on any device.

    def _build(self, *args: Any) -> tuple[Factors, ...]:
        return tuple(dataclasses.replace(each, axes=self.width) for each in super()._build(*args))

    def _span(self, j: int, rng: np.random.Generator, store: bool) -> Span:
        return require_finite_rows(_feature_span(*self.pairs[j], width=self.width, store=store))

    def following(self, j: int, span: Span) -> CentreSpan:
        assert isinstance(span, CentreSpan)
        slab = _slab(retyped(self.kernels[j]), self.points[j], jnp.diagonal(span.F))
        return dataclasses.replace(span, slab=slab)


def in_features(design: Design) -> Design:
    """The same span by its features, if the kernels have few enough."""
    if type(design) is not Design or design.centers or not design.is_local:
        return design
    counts = [count_features(kernel, points.values) for kernel, points in design.pairs]
    if not min(counts) or max(counts) > max(design.size, _CHEAP):
        return design
    return FeatureDesign(**vars(design), width=padded_size(max(*counts, _FEWEST)))


@jit
def _feature_span(kernel: Kernel, points: Points, *, width: int, store: bool) -> CentreSpan:
    # With axes of these lengths, every coefficient has about the size of the predictions.
    squares = _slab(kernel, points, jnp.ones(width)).sweep(
        lambda K, v: (None, dot(v, K**2)), jnp.full(count_rows(points), 1 / count_rows(points))
    )[1]
    lengths = jnp.where((squares > 0) & jnp.isfinite(squares), squares, 1) ** -0.5
    slab, own = _slab(kernel, points, lengths), lengths**2
    matrices = jnp.diag(own), 0 * own, own > 0, jnp.diag(1 / lengths), jnp.diag(lengths)
    return with_sizes(CentreSpan(own, own, slab.stored() if store else slab, *matrices))


@jit
def expansion(span: CentreSpan, c: Array, dual: Array, real: Array) -> tuple[Array, Array]:
    """For the function with the weights c on the axes: its w, and α on the `real` points with Φᵀα = w.

    α is the `dual` with a slight correction; or the shortest of all, where the terms of that would cancel.
    """
    lengths, real = by_row(jnp.diagonal(span.F), c), real.astype(c.dtype)
    wanted = lengths**2 * c
    gram = span.slab.sweep(lambda K, v: (None, dot(K.T, v[:, None] * K)), real)[1]
    terms = span.slab.sweep(lambda K, v: (None, times_transpose(jnp.abs(K), v)), jnp.abs(dual))[1]
    cancelling = safe_divide(jnp.max(terms / lengths**2, 0), jnp.max(jnp.abs(c), 0))
    alpha = jnp.where(((cancelling < span.epsilon**-_CANCELLING) & jnp.any(c != 0, 0))[None], dual, 0)
    inverse = pseudo_inverse(gram := jax.lax.stop_gradient(gram))
    if c.dtype == np.float64:
        # The points may not span all of w. Of the weights with the same predictions, they span the shortest.
        values, vectors = jnp.linalg.eigh(gram)
        null = (
            jax.lax.stop_gradient(jnp.diagonal(span.F))[:, None]
            * vectors
            * (values <= _NULL * span.epsilon * values[-1])[None]
        )
        wanted -= lengths * dot(null, jnp.linalg.lstsq(null, jax.lax.stop_gradient(lengths * c))[0])
    for _ in range(_REFINEMENTS):
        rest = wanted - span.slab.sweep(lambda K, v: (None, times_transpose(K, v)), alpha)[1]
        alpha += by_row(real, alpha) * times(span.slab, dot(inverse, rest))
    return lengths * c, alpha


@jit
def slips(spans: tuple[CentreSpan, ...], alpha: Array) -> Array:
    """Two draws of the error that rounding in Φᵀα leaves in the predictions. It does not cancel over rows."""

    def draw(signs: Array, span: CentreSpan, v: Array) -> Array:
        squares = span.slab.sweep(lambda K, v: (None, times_transpose(K**2, v**2)), v[: -span.centres])[1]
        slip = by_row(signs / jnp.diagonal(span.F) ** 2, v) * (_SLIP * span.epsilon * jnp.sqrt(squares))
        return jnp.concatenate([times(span.slab, slip), 0 * slip])

    signs = np.random.default_rng(0).choice([-1.0, 1.0], (2, spans[0].centres))
    return jax.lax.map(lambda own: by_kernel(partial(draw, own), spans, alpha), signs)
