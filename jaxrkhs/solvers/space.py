"""The span of the training points, in which a fit looks for f; and where its matrices will live."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.arrays import count_rows, is_traced, working_dtype
from ..core.control import eagerly, fetch
from ..core.errors import TooLargeError
from ..core.module import Module
from ..kernels.base import Kernel
from ..kernels.points import Points
from ..kernels.rank import rank_bound
from ..linalg.gram import matvec
from ..linalg.memory import available_bytes, show_bytes
from ..linalg.operators import by_kernel, make_operator
from ..space.function import Function, Stack
from .matrices import Matrix


class Space(Module):
    kernels: tuple[Kernel, ...]  # One that all outputs share, or one each.
    points: tuple[Points, ...]  # As each kernel takes them.
    listed: bool = eqx.field(static=True)  # Whether the kernels came as a list.

    @property
    def pairs(self) -> list[tuple[Kernel, Points]]:
        return list(zip(self.kernels, self.points, strict=True))

    def matvec(self, alpha: Array) -> Array:
        """Kα, in a form that can be differentiated without storing K."""
        times = lambda pair, v: matvec(*pair, None, v)
        return by_kernel(times, self.pairs, alpha) if self.listed else times(self.pairs[0], alpha)

    def function(self, alpha: Array) -> Function | Stack:
        if not self.listed:
            return Function(*self.pairs[0], alpha)
        columns = fetch(alpha)[1].T
        return Stack(tuple(Function(*pair, column) for pair, column in zip(self.pairs, columns, strict=True)))

    def matrices(self, key: Any, memory: float | None) -> tuple[Matrix, ...]:
        rng = make_rng(None if is_traced(key) else key)
        store, rank = _plan_memory(count_rows(self.points[0].values), memory, len(self.kernels))
        matrices = []
        for kernel, points in self.pairs:
            operator = make_operator(kernel, points, store)
            matrices.append(Matrix(operator, rng, rank, partial(rank_bound, kernel, points.values)))
            matrices[-1].check(kernel._proven())
        return tuple(matrices)


def _plan_memory(n: int, memory: float | None, kernels: int) -> tuple[bool, int]:
    """Whether to store K, and the largest rank of a factor, counting its working copies."""
    budget = (0.8 * available_bytes() if memory is None else memory) / kernels
    row = n * working_dtype().itemsize
    store = row * (n + 4 * min(n, 1024)) <= budget
    rank = int(min((budget - store * n * row) / (4 * row), n))
    if rank < min(n, 8):
        least = show_bytes(4 * min(n, 8) * row * kernels)
        raise TooLargeError(
            f"A fit on {n} rows needs at least {least}, and memory allows "
            f"{show_bytes(budget * kernels)}. The unit of memory is bytes; raise it, or use fewer rows."
        )
    return store, rank if rank == n or rank < 128 else rank - rank % 128


@eagerly
def make_rng(key: Any) -> np.random.Generator:
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    seed = np.ravel(np.asarray(0 if key is None else key))
    if seed.dtype.kind not in "iu":
        raise TypeError(f"key is {key!r}. Pass jax.random.key(0) or an integer.")
    return np.random.default_rng(seed.astype(np.uint64))
