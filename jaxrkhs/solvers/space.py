"""The span in which a fit looks for f: that of the training points, or of some centres."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.arrays import count_rows, is_traced, take_rows, to_device
from ..core.compiling import jit_briefly
from ..core.control import eagerly, fetch
from ..core.errors import TooLargeError
from ..core.module import Module
from ..core.padding import fold, repeat_rows, size_for
from ..kernels.base import Kernel
from ..kernels.points import Points
from ..kernels.rank import rank_bound
from ..linalg.gram import matvec
from ..linalg.layout import Layout
from ..linalg.nystrom import Restricted, restrict, weights
from ..linalg.operators import Operator, by_kernel, make_operator, require_finite_rows
from ..linalg.slabs import count_points, make_slab, times
from ..space.function import Function, Stack
from .budget import default_memory, plan_memory
from .matrices import Matrix


class Space(Module):
    kernels: tuple[Kernel, ...]  # One that all outputs share, or one each.
    points: tuple[Any, ...]  # As each kernel takes them. With centres, they may be any kind of `Rows`.
    count: Any  # Of the user's points. Any beyond them are padding.
    listed: bool = eqx.field(static=True)  # Whether the kernels came as a list.
    centers: tuple[Points, ...] | None = None
    layout: Layout | None = None
    drawn: bool = eqx.field(static=True, default=False)  # Whether the user left the choice of centres to us.

    @property
    def pairs(self) -> list[tuple[Kernel, Points]]:
        return list(zip(self.kernels, self.points, strict=True))

    @property
    def extra(self) -> int:
        """The number of centres. Each adds a row to α, after those of the points."""
        return count_rows(self.centers[0]) if self.centers else 0

    @property
    def size(self) -> int:
        """The number of points, with the padding."""
        return count_points(self.points[0], self.layout)

    @property
    def real(self) -> Any:
        """Which rows of α are not padding."""
        rows = np.arange(self.size + self.extra)
        return (rows < self.count) | (rows >= self.size)

    def padded(self, memory: float | None) -> "Space":
        """The same span, on a number of points that other fits share. Padding never costs K its storage."""
        if self.layout or not isinstance(self.points[0], Points):
            return self
        size = min(map(size_for, self.points))
        budget = default_memory(None) if memory is None else memory
        stores = lambda n: plan_memory(n, self.extra, len(self.kernels), budget, None)[0]
        with suppress(TooLargeError):
            if size > self.size and stores(size) == stores(self.size):
                return dataclasses.replace(self, points=repeat_rows(self.points, size))
        return self

    def matvec(self, alpha: Array, operator: Any = None) -> Array:
        """Kα, in a form that can be differentiated without storing K. Centres need the fit's `operator`."""

        def product(j: int, v: Array) -> Array:
            if self.centers:
                return self._following(j, operator.parts[j]).matvec(v)
            if self.layout:
                return times(make_slab(*self.pairs[j], None, False, self.layout), v)
            return matvec(*self.pairs[j], None, v)

        return self._by_kernel(product, alpha)

    def evaluate(self, alpha: Array) -> Array:
        """Kα, for an α that weights only the centres, if there are any."""
        if not (centers := self.centers):
            return self.matvec(alpha)

        def product(j: int, v: Array) -> Array:
            slab = make_slab(*self.pairs[j], centers[j], False, self.layout)
            return jnp.concatenate([times(slab, v), matvec(self.kernels[j], centers[j], None, v)])

        return self._by_kernel(product, alpha[-self.extra :])

    def _by_kernel(self, product: Callable[[int, Array], Array], alpha: Array) -> Array:
        return by_kernel(product, range(len(self.kernels)), alpha) if self.listed else product(0, alpha)

    def function(self, alpha: Array, optimum: Array, matrices: tuple[Matrix, ...]) -> Function | Stack:
        """With centres, the function's values come from `optimum`, and only its derivatives from `alpha`."""

        def part(j: int, v: Array, fixed: Array) -> Function:
            if not self.centers:
                return Function(*self.pairs[j], fold(v, self.size))
            c = weights(matrices[j].operator, fixed)
            if is_traced(v):
                moving = self._following(j, matrices[j].operator).coefficients(v)
                c += moving - jax.lax.stop_gradient(moving)
            span = _only_kept(self.centers[j], matrices[j].operator) if self.drawn else self.centers[j]
            return Function(self.kernels[j], span, c)

        if not self.listed:
            return part(0, alpha, optimum)
        columns = zip(fetch(alpha)[1].T, fetch(optimum)[1].T, strict=True)
        return Stack(tuple(part(j, *pair) for j, pair in enumerate(columns)))

    def _following(self, j: int, operator: Operator) -> Restricted:
        assert self.centers and isinstance(operator, Restricted)
        return operator.over(*self.pairs[j], self.centers[j], self.layout)

    def matrices(self, key: Any, memory: float | None, quadratic: Any = False) -> tuple[Matrix, ...]:
        rng, real = make_rng(key), self.real
        store, rank = plan_memory(self.size, self.extra, len(self.kernels), memory, self.layout)
        matrices = []
        for j, (kernel, points) in enumerate(self.pairs):
            span = self.centers[j] if self.centers else points
            if self.centers:
                noise = to_device(rng.exponential(size=self.extra) + 1e-30)
                operator = require_finite_rows(
                    restrict(kernel, points, span, noise, self.layout, store=store)
                )
            else:
                operator = make_operator(kernel, points, store, self.layout)
            matrices.append(
                Matrix(
                    operator,
                    real,
                    rng,
                    rank,
                    partial(rank_bound, kernel, span.values),
                    not is_traced(quadratic) and bool(quadratic),
                )
            )
            matrices[-1].check(kernel._proven())
        return tuple(matrices)


@jit_briefly
def _only_kept(centres: Points, operator: Restricted) -> Points:
    """The centres, with a repeat in place of each that was left out. Their span is then the one certified."""
    kept = operator.kept
    return take_rows(centres, jnp.where(kept, jnp.arange(len(kept)), jnp.argmax(kept)))


def make_rng(key: Any) -> np.random.Generator:
    """A traced key cannot reach the host, and gives the default."""
    return _make_rng(None if is_traced(key) else key)


@eagerly
def _make_rng(key: Any) -> np.random.Generator:
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    seed = np.ravel(np.asarray(0 if key is None else key))
    if seed.dtype.kind not in "iu":
        raise TypeError(f"key is {key!r}. Pass jax.random.key(0) or an integer.")
    return np.random.default_rng(seed.astype(np.uint64))
