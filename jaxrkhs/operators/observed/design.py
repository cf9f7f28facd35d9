"""The design of a fit that observes functionals of f. Its α has one entry for each, whatever the outputs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import PyTree, count_rows, epsilon, in_precision, is_traced, jit, retyped, safe_divide, safe_sqrt
from ...kernels import Kernel, Points
from ...kernels.explicit import rank_bound
from ...kernels.points import concatenate
from ...linalg.blocks import GROUP, block_entries
from ...linalg.lowrank import race_times
from ..budget import plan_memory
from ..cost import Demand
from ..design import Design
from ..factors import Factors
from ..nystrom import CentreSpan, span_of
from ..slabs import Computed, Slab
from ..span import Span, Stored, in_own_precision, require_finite_rows
from .functionals import Functionals, Weights, diagonals, product, rows
from .jets import Sites
from .padding import originals, padded
from .smoothness import check_smoothness

_FEW_ROWS = 4096  # Up to this, K takes little time and memory to store.
_PAIR = 12  # The time for a pair of sites, in reads of a stored entry.
_SAMPLE = 128  # Rows that tell the size of a streamed K's entries.

Kernels = tuple[Kernel, ...]


class _Factored(Span):
    """K is never formed."""

    kernels: Kernels
    functionals: Functionals

    @property
    def entries(self) -> int:
        return self.functionals.work(self.functionals)

    @in_own_precision
    def matvec(self, v: Array) -> Array:
        return _product(self.kernels, self.functionals, v)

    def rows(self, index: Array) -> Array:
        return rows(self.kernels, self.functionals, index.astype(jnp.int32), self.functionals)


_product = jit(product)  # As a call, it is traced once, however many programs use it.


class _OnCentres(Computed):
    kernels: Kernels
    functionals: Functionals
    centres: Functionals

    def block(self, index: Array, finish: Callable[[Array], PyTree]) -> Any:
        return finish(rows(self.kernels, self.functionals, index, self.centres))


class ObservedDesign(Design):
    """`points` holds each kernel's `Sites`. A centre has a row of α for each output."""

    weights: Weights = eqx.field(kw_only=True)
    outputs: int | None = eqx.field(static=True, kw_only=True)
    counts: Any = eqx.field(default=None, kw_only=True)  # The user's rows in each block, if it is padded.

    @property
    def functionals(self) -> Functionals:
        return Functionals(self.weights, self.points)

    @property
    def generators(self) -> tuple[Points, ...]:
        return self.centers or tuple(
            functools.reduce(concatenate, own.points.values()) for own in self.points
        )

    @property
    def generating(self) -> Design:
        return Design(self.kernels, own := self.generators, np.int32(count_rows(own[0])), self.listed)

    @property
    def size(self) -> int:
        return self.weights.size

    @property
    def rows(self) -> int:
        return self.size + (count_rows(self.centers[0]) * self.weights.outputs if self.centers else 0)

    @property
    def samples(self) -> Any:
        return self.weights.shapes[0][0] if self.counts is None else self.counts[0]

    @property
    def originals(self) -> tuple[np.ndarray, np.ndarray]:
        """For each functional: which of the user's it repeats, and whether it is that one itself."""
        return originals(
            self.counts if self.counts is not None else [n for n, _ in self.weights.shapes], self.weights
        )

    @property
    def real(self) -> Any:
        if is_traced(self.counts):
            sizes = enumerate(self.weights.shapes)
            own = [jnp.arange(n * q) < self.counts[j] * q for j, (n, q) in sizes]
            return jnp.concatenate([*own, np.ones(self.rows - self.size, bool)])
        return np.append(self.originals[1], np.ones(self.rows - self.size, bool))

    def padded(self, memory: float | None) -> Design:
        L, counts = padded(self.functionals), np.array([n for n, _ in self.weights.shapes], np.int32)
        if L.weights.size == self.size or self.counts is not None:
            return self
        return dataclasses.replace(self, weights=L.weights, points=L.sites, counts=counts)

    def _build(
        self, rng: np.random.Generator, memory: float | None, quadratic: bool, demand: Demand | None
    ) -> tuple[Factors, ...]:
        L, n, m = self.functionals, self.size, self.rows - self.size
        smooth = check_smoothness(self.kernels, L)
        wanted = bool(m) or n <= _FEW_ROWS or n * n <= _PAIR * L.work(L)
        store, room = plan_memory(n, m, 1, memory, None, wanted)
        if m:
            span = _centre_span(self, race_times(rng, m), store=store, least=self._resolution)
        else:
            span = _exact_span(self.kernels, L, store=store)

        def bound() -> int:
            if not m and L.sites[0].directions is not None:
                return n
            ranks = sum(rank_bound(kernel, own.fullest) for kernel, own in self.generating.pairs)
            return min(ranks * self.weights.outputs // len(self.kernels), m or n)

        factors = Factors(require_finite_rows(span, "observation"), self.real, rng, room, bound, quadratic)
        factors.check(all(kernel._proven() for kernel in self.kernels))
        factors.valid &= smooth
        return (factors,)

    def matvec(self, alpha: Array) -> Array:
        return _product(self.kernels, self.functionals, alpha)

    def matrix(self) -> Array:
        return _whole(self.kernels, self.functionals)

    def following(self, j: int, span: Span) -> CentreSpan:
        assert isinstance(span, CentreSpan)
        own = retyped(self, span.dtype)
        with in_precision(span.dtype):
            return span.over(*own.centre_matrices(False))

    def centre_matrices(self, store: bool) -> tuple[Slab, Array]:
        """The functionals at the centres, and the centres' own matrix."""
        assert self.centers
        c, m = self.weights.outputs, count_rows(self.centers[0])
        centres = values_at(self.centers, c)
        size = GROUP * max(block_entries() // (GROUP * m * c), 1)
        slab = _OnCentres(self.size, size, self.kernels, self.functionals, centres)
        return slab.stored() if store else slab, _whole(self.kernels, centres)


def values_at(points: Sequence[Points], c: int) -> Functionals:
    """Each of c outputs at each point. Every kernel has the points in its own form."""
    each = jnp.broadcast_to(jnp.eye(c)[None, :, None, :, None], (count_rows(points[0]), c, 1, c, 1))
    return Functionals(Weights(({0: each},)), tuple(Sites({0: own}, None) for own in points))


def _whole(kernels: Kernels, L: Functionals) -> Array:
    K = rows(kernels, L, jnp.arange(L.weights.size, dtype=jnp.int32), L)
    return (K + K.T) / 2


def _may_cancel(L: Functionals) -> bool:
    return any(own.shape[2] > 1 for _, _, _, own in L.weights.parts())


@jit
def _exact_span(kernels: Kernels, L: Functionals, *, store: bool) -> Span:
    n = L.weights.size
    index = np.arange(n) if store else np.sort(np.random.default_rng(0).permutation(n)[:_SAMPLE])
    K = _whole(kernels, L) if store else rows(kernels, L, jnp.asarray(index, jnp.int32), L)
    diagonal, gross = [jnp.diagonal(K)] * 2 if store and not _may_cancel(L) else diagonals(kernels, L)
    # An entry rounds with its terms, which can be far larger than it is, and in the units of its two rows.
    units = safe_divide(1, safe_sqrt(jnp.maximum(diagonal, 16 * epsilon(K) * gross)))
    correlation = (
        jnp.sqrt(jnp.einsum("ij,ij,i->j", K, K, units[index] ** 2, precision="highest") / len(K)) * units
    )
    size, typical = safe_sqrt(gross), jnp.sqrt(jnp.mean(gross))
    fields = jnp.diagonal(K) if store else diagonal, size * typical * jnp.maximum(correlation, n**-0.5)
    columns = {"column_size": safe_divide(size, typical)}
    return Stored(*fields, K, **columns) if store else _Factored(*fields, kernels, L, **columns)


@jit
def _centre_span(design: ObservedDesign, noise: Array, *, store: bool, least: float) -> CentreSpan:
    span = span_of(*design.centre_matrices(store), noise, least)
    if not _may_cancel(design.functionals):
        return span
    diagonal, gross = diagonals(design.kernels, design.functionals)
    factor = safe_sqrt(safe_divide(gross, jnp.maximum(diagonal, epsilon(gross) * gross)))
    return dataclasses.replace(
        span, row_size=span.row_size * jnp.pad(factor, (0, span.centres), constant_values=1)
    )
