"""The kernel protocol."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Batch, Index, Module, Numbers, PyTree
from ..core.checks import as_rows
from ..core.named import Columns
from ..core.times import TIMES

# Metadata for the fields that `unconstrain` maps to logarithms.
POSITIVE = {"sign": "positive"}
NONNEGATIVE = {"sign": "nonnegative"}

MOST_POWER = 2**31 - 1  # A power is compiled as a chain of squares, one for each binary digit.

Skip = Callable[[], Array | bool] | None


def flatten(x: PyTree) -> Array:
    """One point as a vector of floats; the fields of a dict come in sorted order."""
    return jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(x)])


class Operations:
    """What a kernel's methods call. These are built on `Kernel`, so the package's `__init__` sets them."""

    call: Callable[..., Array]
    add: Callable[..., Kernel]
    multiply: Callable[..., Kernel]
    power: Callable[..., Kernel]
    on: Callable[..., Kernel]
    after: Callable[..., Kernel]
    normalize: Callable[..., Kernel]
    freeze: Callable[..., Kernel]


class Kernel(Module):
    """A symmetric, positive semidefinite function of two points.

    A subclass declares its parameters as fields and defines `evaluate`. It may define `encode`.
    The underscored methods are the internal fast path, and their defaults suit any kernel.
    """

    __array_ufunc__ = None  # So that NumPy scalars defer to __rmul__.

    @abc.abstractmethod
    def evaluate(self, x: PyTree, z: PyTree) -> Array:
        """k(x, z) for one pair of encoded points."""

    def encode(self, X: Batch) -> Any:
        """Turn a batch of inputs into arrays whose first axis counts points. Runs on the host."""
        return X

    def __call__(self, x: Batch, z: Batch) -> Array:
        """k(x, z) for one pair of points."""
        return Operations.call(self, x, z)

    def __add__(self, other: KernelLike | Numbers) -> Kernel:
        return Operations.add(self, other)

    def __radd__(self, other: KernelLike | Numbers) -> Kernel:
        return Operations.add(other, self)

    def __mul__(self, other: KernelLike | Numbers) -> Kernel:
        return Operations.multiply(self, other)

    def __rmul__(self, other: KernelLike | Numbers) -> Kernel:
        return Operations.multiply(other, self)

    def __pow__(self, exponent: int) -> Kernel:
        return Operations.power(self, exponent)

    def on(self, columns: Index | str) -> Kernel:
        """This kernel on some columns only: positions, a slice, a mask, or names in a dict or a table."""
        return Operations.on(self, columns)

    def after(self, fn: Callable[[PyTree], PyTree]) -> Kernel:
        """k(fn(x), fn(z)). If `fn` is a network, its weights become parameters."""
        return Operations.after(self, fn)

    def normalized(self) -> Kernel:
        """k(x, z) / √(k(x, x) k(z, z)), and 0 where either of those is 0."""
        return Operations.normalize(self)

    def _parts(self) -> tuple[Kernel, ...]:
        """The kernels that this one is built from."""
        return ()

    def _stationary(self) -> bool:
        """Whether k depends on x − z alone."""
        return False

    def _smoothness(self) -> float:
        """Functions of the space surely have the derivatives of every order below this."""
        return min((part._smoothness() for part in self._parts()), default=0.5)

    def _proven(self) -> bool:
        """Whether k is positive semidefinite by construction, so that a fit need not test it."""
        return self._built_in() and all(part._proven() for part in self._parts())

    def _symmetric(self) -> bool:
        """Whether k(x, z) = k(z, x) by its form, so that one triangle of its matrix will do."""
        return self._built_in() and all(part._symmetric() for part in self._parts())

    def _encodes(self) -> bool:
        """Whether `encode` changes the inputs."""
        return type(self).encode is not Kernel.encode

    def _encode(self, X: Batch, name: str) -> Any:
        """`encode`, for inputs that the user knows by this name."""
        return self.encode(X)

    def _reads(self) -> set[Any] | None:
        """The keys that this kernel reads if the points are dicts. None stands for all of them."""
        return None

    def _positions_read(self, count: int) -> set[int]:
        """The same if the points are rows of so many columns."""
        return set(range(count))

    def _bound(self, point: PyTree, columns: Columns = None) -> Kernel:
        """`_bind`, except that a subclass of the user's is frozen whole, like any function of theirs."""
        bound = self._bind(point, columns)
        names = None if self._encodes() else columns
        return bound if self._built_in() else Operations.freeze(bound, point, names)

    def _built_in(self) -> bool:
        return type(self).__module__.startswith(f"{__package__}.")

    def _bind(self, point: PyTree, columns: Columns) -> Kernel:
        """This kernel with users' functions frozen, for points of these shapes and column names."""
        return self

    def _check(self, X: PyTree, name: str) -> None:
        """Raise if the host arrays X lie outside the kernel's domain."""

    def _features(self, X: PyTree, reference: PyTree) -> PyTree:
        """The work done once per point. Both sides of a matrix share `reference`."""
        return X

    def _matrix(self, A: PyTree, B: PyTree, careful: bool) -> Array:
        """k on all pairs of two sets of features. Unless `careful`, formulas that can cancel are allowed."""
        return jax.vmap(lambda x: jax.vmap(lambda z: self.evaluate(x, z))(B))(A)

    def _cancels(self, A: PyTree, B: PyTree, skip: Skip) -> Array | None:
        """Whether a pair outside the mask `skip()` needs `careful`. None if no pair ever does.

        Without a `skip`, the answer errs towards yes, and takes no pass over the pairs.
        """
        return None

    def _width(self, features: PyTree) -> int:
        """About how many numbers `_matrix` holds in memory for each entry."""
        return sum(int(np.prod(leaf.shape[1:])) for leaf in jax.tree.leaves(features))


def encoded_rows(kernel: Kernel, X: Batch, name: str) -> PyTree:
    """X as checked host arrays. A 1-D array becomes one column."""
    rows = as_rows(kernel._encode(X, name), name, TIMES)
    return rows[:, None] if getattr(rows, "ndim", None) == 1 else rows


KernelLike = Kernel | Callable[..., Any]  # A function of one pair of points will do.
Kernels = KernelLike | list[Any] | tuple[Any, ...]  # One that all outputs share, or one each.
