"""The kernel's matrices between what a fit has seen and the values of f at new points."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from ...core import count_rows, in_float64, jit, retyped, working_dtype
from ...core.padding import repeat_rows, size_for
from ...kernels import Kernel, Points
from ...operators.design import Design
from ...operators.gram import diagonal, padded_matrix
from ...operators.observed.design import ObservedDesign, values_at
from ...operators.observed.functionals import Weights, rows

_rows, _whole = jit(rows), jit(ObservedDesign.matrix)


class Prior(NamedTuple):
    """Its results are on the host and in float64. Values are numbered point by point, and then by output."""

    kernels: tuple[Kernel, ...]  # One that the outputs share, or one each.
    points: tuple[Any, ...]  # For each kernel; or its `Sites`, if there are `weights`.
    outputs: int
    weights: Weights | None = None
    wide: bool = False  # Whether the kernel is evaluated in float64, whatever the working precision.

    def widest(self) -> "Prior":
        """A variance is a small difference, and gains from every digit."""
        return self._replace(wide=True)

    @property
    def epsilon(self) -> float:
        return float(np.finfo(np.float64 if self.wide else working_dtype()).eps)

    @property
    def design(self) -> Design:
        if self.weights is None:
            return Design(self.kernels, self.points, np.int32(count_rows(self.points[0])), False)
        size = np.int32(self.weights.size)
        return ObservedDesign(self.kernels, self.points, size, False, weights=self.weights, outputs=None)

    def at(self, queries: Sequence[Points]) -> "Prior":
        """That of the values at these points, which each kernel takes in its own form."""
        return self._replace(points=tuple(queries), weights=None)

    def matrix(self) -> np.ndarray:
        with self._promoted(()) as (own, _):
            if own.weights is not None:
                return np.asarray(_whole(own.design), float)
            return self._by_output([padded_matrix(*pair, None) for pair in own.design.pairs])

    def diagonal(self) -> np.ndarray:
        """For values only."""
        with self._promoted(()) as (own, _):
            each = np.stack([diagonal(*pair) for pair in own.design.pairs], 1, dtype=float)
        return np.broadcast_to(each, (len(each), self.outputs)).ravel()

    def cross(self, queries: Sequence[Points]) -> np.ndarray:
        """With a column for each value at the queries."""
        with self._promoted(queries) as (own, queries):
            if not isinstance(design := own.design, ObservedDesign):
                triples = zip(own.kernels, queries, own.points, strict=True)
                return self._by_output([padded_matrix(*triple) for triple in triples]).T
            values = values_at(repeat_rows(queries, size_for(queries)), self.outputs)
            found = _rows(
                own.kernels, values, np.arange(values.weights.size, dtype=np.int32), design.functionals
            )
            return np.asarray(found, float)[: count_rows(queries) * self.outputs].T

    def _by_output(self, matrices: list[Any]) -> np.ndarray:
        if (c := self.outputs) == 1:
            return np.asarray(matrices[0], float)
        whole = np.zeros(c * np.array(matrices[0].shape))
        for a in range(c):
            whole[a::c, a::c] = matrices[a % len(matrices)]
        return whole

    @contextmanager
    def _promoted(self, queries: Sequence[Points]) -> Iterator[tuple["Prior", Sequence[Points]]]:
        with in_float64() if self.wide else nullcontext():
            kernels, points, weights = retyped((self.kernels, self.points, self.weights))
            yield self._replace(kernels=kernels, points=points, weights=weights), queries
