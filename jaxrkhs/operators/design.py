"""The kernels and the points of a fit. Its spans are built from them, and its derivatives flow into them."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import (
    Key,
    Module,
    callers_dtype,
    count_rows,
    in_callers_precision,
    in_precision,
    in_precision_of,
    is_eager,
    retyped,
    working_dtype,
)
from ..core.checks import make_rng
from ..core.division import Division
from ..core.errors import TooLargeError
from ..core.padding import repeat_rows, size_for, take
from ..kernels import Kernel, Points
from ..kernels.explicit import count_distinct, count_features, rank_bound
from ..linalg.lowrank import race_times
from .budget import default_memory, plan_memory
from .cost import Demand, storing_pays
from .definite import NotDefinite
from .factors import SMALL, Factors
from .gram import diagonal, matvec
from .layout import Layout
from .matrix import matrix
from .nystrom import CentreSpan, centre_matrices, centre_span, resolution
from .slabs import count_points, make_slab, take_points, times
from .span import NotFinite, Span, by_kernel, exact_span, require_finite_rows

_SAMPLE, _MOST_COPIES = 1024, 32  # Rows that tell how often a row is repeated; and the limit for float32.


class Design(Module):
    kernels: tuple[Kernel, ...]  # One that all outputs share, or one each.
    points: tuple[Any, ...]  # As each kernel takes them. With centres, they may be any `PointSet`.
    count: Any  # Of the user's points. Any beyond them are padding.
    listed: bool = eqx.field(static=True)  # Whether the kernels came as a list.
    centers: tuple[Points, ...] | None = None
    layout: Layout | None = None
    drawn: bool = eqx.field(static=True, default=False)  # Whether the user left the choice of centres to us.

    @property
    def pairs(self) -> list[tuple[Kernel, Points]]:
        return list(zip(self.kernels, self.points, strict=True))

    @property
    def generators(self) -> tuple[Points, ...]:
        """The points or centres that f is made of, for each kernel."""
        return self.centers or self.points

    @property
    def generating(self) -> "Design":
        """The exact design on those."""
        if not self.centers:
            return self
        return Design(self.kernels, self.centers, np.int32(count_rows(self.centers[0])), self.listed)

    @property
    def size(self) -> int:
        """The number of points, with the padding."""
        return count_points(self.points[0], self.layout)

    @property
    def rows(self) -> int:
        """The length of α: the points, and then any centres."""
        return self.size + (count_rows(self.centers[0]) if self.centers else 0)

    @property
    def samples(self) -> Any:
        """The rows of the user's X."""
        return self.count

    @property
    def is_primal(self) -> bool:
        """Whether α goes on beyond the points, with weights that give f directly."""
        return self.rows > self.size

    @property
    def real(self) -> Any:
        """Which rows of α are not padding."""
        return (np.arange(self.rows) < self.count) | (np.arange(self.rows) >= self.size)

    @property
    def is_local(self) -> bool:
        """Whether the points are plain arrays on one device."""
        return not self.layout and isinstance(self.points[0], Points)

    @property
    def is_shared(self) -> bool:
        """Whether several processes work on it."""
        return bool(self.layout and self.layout.mesh.is_multi_process)

    @property
    def division(self) -> Division | None:
        """Of the vectors, once the design is padded."""
        return self.layout.division(self.rows) if self.layout else None

    def padded(self, memory: float | None) -> "Design":
        """The same span, on a number of points that other fits share. Padding never costs K its storage.

        On a mesh, it is a number for which the devices have equal parts of α.
        """
        if (layout := self.layout) and (more := -self.rows % layout.mesh.size):
            if self.centers:
                return dataclasses.replace(self, layout=dataclasses.replace(layout, idle=more))
            layout = Layout.even(layout.mesh, [(self.size + more, layout.mesh.size)])
            return dataclasses.replace(self, points=repeat_rows(self.points, layout.rows), layout=layout)
        if self.is_local and (size := min(map(size_for, self.points))) > self.size:
            budget = default_memory(None) if memory is None else memory
            with suppress(TooLargeError), in_callers_precision():
                if self._plan(size, budget)[0] == self._plan(self.size, budget)[0]:
                    return dataclasses.replace(self, points=repeat_rows(self.points, size))
        return self

    def among(self, index: np.ndarray) -> "Design":
        """The design on these of the points, which every process then has.

        On no more points than centres, it is exact, since that is cheaper. Encoded points keep their centres,
        whose codes they share.
        """
        few = len(index) <= self.rows - self.size and not any(kernel._encodes() for kernel in self.kernels)
        points = tuple(take_points(X, index, self.layout) for X in self.points)
        layout = self.layout and Layout.even(self.layout.mesh, [(len(index), self.layout.mesh.size)])
        centers = None if few else self.centers
        return Design(self.kernels, points, np.int32(len(index)), self.listed, centers, layout, self.drawn)

    def mean_diagonals(self) -> np.ndarray:
        """Each kernel's k(x, x), over the points or centres that f is made of."""
        own = self.generating
        return np.array([np.asarray(diagonal(*pair), float).mean(where=own.real) for pair in own.pairs])

    def _plan(self, size: int, memory: float | None, store: bool = True) -> tuple[bool, int]:
        return plan_memory(size, self.rows - self.size, len(self.kernels), memory, self.layout, store)

    def build(
        self,
        key: Key,
        memory: float | None,
        quadratic: bool = False,
        demand: Demand | None = None,
        differentiated: bool = False,
    ) -> tuple[Factors, ...]:
        """Each kernel's span, checked. `quadratic` says that the loss is.

        K is stored if it fits, unless the `demand` is so small that streaming is quicker. Unless it is to be
        `differentiated`, a large K has the caller's precision, and its factors know how to get a `wider` one.
        """

        def at(dtype: np.dtype, demand: Demand | None = None) -> tuple[Factors, ...]:
            own = retyped(self, dtype)
            with in_precision(dtype):
                return own._build(make_rng(key), memory, quadratic, demand)

        def widest(demand: Demand | None = None) -> tuple[Factors, ...]:
            # A kernel that reads a table of float32 may be semidefinite only to that precision.
            with suppress(NotDefinite, *[] if differentiated else [TooLargeError]):
                return at(working_dtype(), demand)
            return at(callers_dtype(), demand)

        if callers_dtype() == working_dtype():
            return at(working_dtype(), demand)
        with suppress(NotFinite):
            built = () if differentiated or self._needs_float64() else at(callers_dtype(), demand)
            if built and (self._thins or not any(each.unresolved() for each in built)):
                return tuple(dataclasses.replace(each, wider=widest) for each in built)
            del built
        return widest(demand)

    @property
    def is_small(self) -> bool:
        return self.size * (self.rows - self.size or self.size) <= SMALL**2

    @property
    def has_wide_points(self) -> bool:
        nodes = jax.tree.leaves((self.points, self.centers), is_leaf=lambda node: isinstance(node, Points))
        return any(isinstance(node, Points) and node.is_wide for node in nodes)

    def _needs_float64(self) -> bool:
        if self.is_small or self.has_wide_points:
            return True
        if not self.is_local:
            return False
        # Copies of a row round alike, and the estimate of float32's rounding counts on errors that cancel.
        n = int(self.count)
        rows = np.random.default_rng(0).choice(n, size := min(n, _SAMPLE), replace=False)
        repeats = size - count_distinct(take(self.points[0].values, rows))
        return 2 * n * repeats >= min(_MOST_COPIES * size**2, n * size)

    def _build(
        self, rng: np.random.Generator, memory: float | None, quadratic: bool, demand: Demand | None
    ) -> tuple[Factors, ...]:
        (store, room), spare, built = self._plan(self.size, memory), None, []
        plain = self.is_local and not self.is_primal
        if store and plain and demand and not any(storing_pays(*pair, demand) for pair in self.pairs):
            spare, (store, room) = room, self._plan(self.size, memory, False)
        for j, (kernel, own) in enumerate(zip(self.kernels, self.generators, strict=True)):
            span, bound = self._span(j, rng, store), partial(_rank_bound, kernel, own)
            built.append(Factors(span, self.real, rng, room, bound, quadratic, spare))
            built[-1].check(kernel._proven())
        return tuple(built)

    def _span(self, j: int, rng: np.random.Generator, store: bool) -> Span:
        if not self.centers:
            return exact_span(*self.pairs[j], store, self.layout)
        own, noise = self.centers[j], race_times(rng, count_rows(self.centers[j]))
        span = centre_span(*self.pairs[j], own, noise, self.layout, store=store, least=self._resolution)
        return require_finite_rows(span)

    @property
    def _thins(self) -> bool:
        """Whether to leave out the centres that the caller's precision could not tell from the others.

        Not if the user chose them; nor if a kernel has few features, each of which may matter.
        """
        pairs = zip(self.kernels, self.generators, strict=True)
        return self.drawn and not any(count_features(kernel, Z.values) for kernel, Z in pairs)

    @property
    def _resolution(self) -> float:
        return resolution(self.rows - self.size, callers_dtype() if self._thins else working_dtype())

    def products(self, alpha: Array, spans: Sequence[Span]) -> tuple[Array, Array]:
        """Kα, and what α multiplies to give ‖f‖², in a form that can be differentiated without storing K.

        They are the same unless the design `is_primal`, where K is the `saddle` matrix. Both are computed in
        the precision of the fit's `spans`.
        """
        own = retyped(self, dtype := spans[0].dtype)
        if not self.is_primal:
            return (Ka := retyped(in_precision_of(dtype, type(self).matvec, own, alpha))), Ka
        moving = [own.following(j, span) for j, span in enumerate(spans)]
        return by_kernel(CentreSpan.saddle, moving, alpha), by_kernel(CentreSpan.metric, moving, alpha)

    def matvec(self, alpha: Array) -> Array:
        """Kα, for the exact K."""

        def product(j: int, v: Array) -> Array:
            if self.layout:
                return times(make_slab(*self.pairs[j], None, False, self.layout), v)
            return matvec(*self.pairs[j], None, v)

        return by_kernel(product, range(len(self.kernels)), alpha)

    def matrix(self) -> Array:
        """The exact K of one kernel."""
        return matrix(*self.pairs[0], None)

    def evaluate(self, alpha: Array) -> Array:
        """Kα, for an α that weights only the centres, if there are any."""
        if not (centers := self.centers):
            return retyped(self).matvec(alpha)

        def product(j: int, v: Array) -> Array:
            slab = make_slab(*self.pairs[j], centers[j], False, self.layout)
            return jnp.concatenate([times(slab, v), matvec(self.kernels[j], centers[j], None, v)])

        return by_kernel(product, range(len(self.kernels)), alpha[self.size :])

    def following(self, j: int, span: Span) -> CentreSpan:
        """The span of kernel j's centres, with derivatives in this design."""
        assert self.centers and isinstance(span, CentreSpan)
        kernel, (X, Z) = retyped(self.kernels[j], span.dtype), (self.points[j], self.centers[j])
        with in_precision(span.dtype):
            return span.over(*centre_matrices(kernel, X, Z, self.layout, False))


def _rank_bound(kernel: Kernel, points: Points) -> int:
    if is_eager(kernel, points):
        return rank_bound(kernel, points.fullest)
    return count_features(kernel, points.values) or count_rows(points)
