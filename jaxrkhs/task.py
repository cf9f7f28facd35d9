"""The arguments of `fit`, checked and assembled."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .core.arrays import as_count, as_numeric, count_rows, to_device, working_dtype
from .core.errors import TooLargeError
from .kernels.base import Kernel
from .kernels.inputs import prepare
from .kernels.points import Points
from .kernels.rank import rank_bound
from .linalg.gram import as_coefficients
from .linalg.memory import available_bytes, show_bytes
from .linalg.operators import make_operator
from .objectives.recording import record_loss
from .objectives.rowloss import Rows
from .solvers.matrices import Matrix
from .solvers.ridge import Point, Settings
from .solvers.solution import Solution
from .space.function import Function, Stack


class Task(NamedTuple):
    """The space, the points and the loss."""

    spaces: tuple[tuple[Kernel, Points], ...]  # One that all outputs share, or one each.
    loss: Rows
    shape: tuple[int, ...]  # Of α.
    listed: bool  # Whether the kernels came as a list.

    def function(self, alpha: Array) -> Function | Stack:
        if not self.listed:
            return Function(*self.spaces[0], alpha)
        return Stack(
            tuple(Function(*space, column) for space, column in zip(self.spaces, alpha.T, strict=True))
        )

    def coefficients(self, given: Any, name: str) -> Array:
        alpha = as_coefficients(given, name, self.spaces[0][1])
        if alpha.size != np.prod(self.shape):
            raise ValueError(f"{name} has shape {alpha.shape}. Pass coefficients of shape {self.shape}.")
        return alpha if alpha.shape == self.shape else alpha.reshape(self.shape)

    def warm_start(self, init: Any, intercept: bool) -> tuple[Point | None, Any]:
        """α and b; and λ, if `init` has one."""
        if init is None:
            return None, None
        alpha = self.coefficients(
            init.alpha if isinstance(init, Solution | Function | Stack) else init, "init"
        )
        solved = isinstance(init, Solution)
        constant = np.reshape(np.asarray(init.intercept), self.shape[1:]) if intercept and solved else 0
        return (alpha, to_device(constant + np.zeros(self.shape[1:]))), init.lam if solved else None

    def matrices(self, key: Any, memory: float | None) -> tuple[Matrix, ...]:
        rng, (store, rank) = _rng(key), _plan_memory(self.shape[0], memory, len(self.spaces))
        matrices = []
        for kernel, points in self.spaces:
            operator = make_operator(kernel, points, store)
            matrices.append(Matrix(operator, rng, rank, partial(rank_bound, kernel, points.values)))
            if not kernel._proven():
                matrices[-1].require_valid()
        return tuple(matrices)


def make_task(kernel: Any, X: Any, y: Any, loss: Any, weights: Any, outputs: Any) -> Task:
    outputs, listed = (
        None if outputs is None else as_count(outputs, "outputs"),
        isinstance(kernel, list | tuple),
    )
    if listed:
        if not kernel or outputs not in (None, len(kernel)):
            raise ValueError(f"kernel lists {len(kernel)} kernels, but outputs is {outputs}. Give one each.")
        outputs = len(kernel)
    spaces = tuple(prepare(each, X) for each in (kernel if listed else [kernel]))
    n = count_rows(spaces[0][1].values)
    return Task(spaces, record_loss(loss, y, weights, n, outputs), (n, outputs) if outputs else (n,), listed)


def make_settings(intercept: Any, solver: Any, tol: Any, max_steps: Any, memory: Any) -> Settings:
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(f"intercept is {intercept!r}. Pass True to fit a constant, or False.")
    if solver is not None and not (hasattr(solver, "init") and hasattr(solver, "update")):
        raise TypeError(f"solver is {solver!r}. Pass None, or an optax optimiser such as optax.adam(0.05).")
    for name, value in (("tol", tol), ("memory", memory)):
        if value is not None and (np.ndim(value) or not 0 <= as_numeric(value, name) < np.inf):
            raise ValueError(f"{name} is {value!r}. Pass None, or a finite number that is at least 0.")
    max_steps = None if max_steps is None else as_count(max_steps, "max_steps", least=0)
    return Settings(bool(intercept), solver, None if tol is None else float(tol), max_steps)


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


def _rng(key: Any) -> np.random.Generator:
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    seed = np.ravel(np.asarray(0 if key is None else key))
    if seed.dtype.kind not in "iu":
        raise TypeError(f"key is {key!r}. Pass jax.random.key(0) or an integer.")
    return np.random.default_rng(seed.astype(np.uint64))
