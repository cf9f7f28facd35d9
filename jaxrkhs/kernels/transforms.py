"""Kernels that act on each point before another kernel sees it."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Batch, Numbers, PyTree, Tensor, safe_divide, safe_sqrt, to_device
from ..core.checks import as_parameter
from ..core.named import Columns
from ..core.userfunction import UserFunction
from .algebra import OfOne
from .base import POSITIVE, Kernel, Skip, encoded_rows, flatten
from .inputs.tables import as_grid, named_columns
from .stationary import Stationary


class Mapped(Kernel):
    """k(x, z) = kernel(map(x), map(z))."""

    kernel: Kernel

    @abc.abstractmethod
    def _map(self, x: PyTree) -> PyTree: ...

    def evaluate(self, x: PyTree, z: PyTree) -> Array:
        return self.kernel.evaluate(self._map(x), self._map(z))

    def _parts(self) -> tuple[Kernel, ...]:
        return (self.kernel,)

    def _bind(self, point: PyTree, columns: Columns) -> Kernel:
        inner = self.kernel._bound(jax.eval_shape(lambda x: self._map(x), point), self._names(point, columns))
        return eqx.tree_at(lambda k: k.kernel, self, inner)

    def _names(self, point: PyTree, columns: Columns) -> Columns:
        """Those of the columns that the map gives."""
        return None

    def _features(self, X: PyTree, reference: PyTree) -> PyTree:
        return self.kernel._features(jax.vmap(self._map)(X), jax.vmap(self._map)(reference))

    def _matrix(self, A: PyTree, B: PyTree, careful: bool) -> Array:
        return self.kernel._matrix(A, B, careful)

    def _cancels(self, A: PyTree, B: PyTree, skip: Skip) -> Array | None:
        return self.kernel._cancels(A, B, skip)

    def _width(self, features: PyTree) -> int:
        return self.kernel._width(features)


class On(Mapped):
    """k(x, z) = kernel(x[columns], z[columns])."""

    columns: Any = eqx.field(static=True)

    def __init__(self, kernel: Kernel, columns: Any) -> None:
        self.kernel = kernel
        if isinstance(columns, slice):
            self.columns = _Slice((columns.start, columns.stop, columns.step))
            return
        chosen = np.atleast_1d(np.asarray(columns))
        if chosen.ndim != 1 or chosen.size == 0 or chosen.dtype.kind not in "biuUO":
            raise ValueError(f"columns is {columns!r}. Pass positions, a slice, a mask or names.")
        self.columns = (_Mask if chosen.dtype == bool else tuple)(chosen.tolist())

    def encode(self, X: Batch) -> Any:
        return self._encode(X, "X")

    def _encode(self, X: Batch, name: str) -> Any:
        if not self._encodes():
            return X
        if hasattr(X, "columns"):
            X = named_columns(self._reads(), X, name)
        if isinstance(X, dict) and len(self.columns) == 1:
            name = f"{name}[{self.columns[0]!r}]"
        return encoded_rows(self.kernel, self._select(as_grid(X), axis=1), name)

    def _encodes(self) -> bool:
        return self.kernel._encodes()

    def _reads(self) -> set[Any] | None:
        return None if isinstance(self.columns, _Distinct) else set(self.columns)

    def _names(self, point: PyTree, columns: Columns) -> Columns:
        if any(isinstance(key, str) for key in self.columns) or (
            isinstance(point, dict) and not self._encodes()
        ):
            return tuple(self.columns)
        names = getattr(point, "_fields", columns)
        if not names or len(names) == 1:  # One name may stand for a field of many numbers.
            return names
        return tuple(names[j] for j in self._positions(len(names), str((len(names),))))

    def _positions_read(self, count: int) -> set[int]:
        return set(self._positions(count, str((count,))).tolist())

    def _stationary(self) -> bool:
        return self.kernel._stationary()

    def _map(self, x: PyTree) -> PyTree:
        return x if self._encodes() else self._select(x, axis=0)

    def _check(self, X: PyTree, name: str) -> None:
        self.kernel._check(X if self._encodes() else self._select(X, axis=1), name)

    def _select(self, x: PyTree, axis: int) -> PyTree:
        """The chosen part of one point (axis 0) or of a batch (axis 1)."""
        if isinstance(x, dict):
            if not set(self.columns) <= set(x):
                raise ValueError(f"columns is {self.columns}, but the points have the keys {list(x)}.")
            fields = tuple(x[key] for key in self.columns)
        elif isinstance(x, tuple):
            fields = tuple(x[i] for i in self._positions(len(x), str((len(x),))))
        elif hasattr(x, "columns"):
            positions = self._positions(x.shape[1], str(x.shape[1:])).tolist()
            return x.iloc[:, positions] if hasattr(x, "iloc") else x[:, positions]
        elif not hasattr(x, "ndim"):
            raise TypeError(
                f"on() chooses among fields, but the points are a {type(x).__name__}. Pass a dict."
            )
        else:
            x = x if x.ndim > axis else x[..., None]
            return x.take(self._positions(x.shape[axis], str(x.shape[axis:])), axis)
        return fields[0] if len(fields) == 1 else fields

    def _positions(self, count: int, shape: str) -> np.ndarray:
        index: Any = slice(*self.columns) if isinstance(self.columns, _Slice) else list(self.columns)
        try:
            positions = np.arange(count)[index]
        except IndexError:
            positions = np.arange(0)
        if not positions.size:
            raise ValueError(
                f"columns is {index}, but each point has shape {shape}. Choose positions from 0 to "
                f"{count - 1}. To choose by name, pass a dict; or a table, if every part of the kernel "
                "chooses its columns by name."
            )
        return positions


class _Distinct(tuple):
    """Unequal to other tuples, so that jit's cache does not take the mask (False, True) for (0, 1)."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


class _Mask(_Distinct):
    """Whether to take each column."""


class _Slice(_Distinct):
    """A slice's three numbers. Slices themselves are not hashable before Python 3.12."""


class After(Mapped):
    """k(x, z) = kernel(fn(x), fn(z))."""

    fn: UserFunction

    def __init__(self, kernel: Kernel, fn: Callable[[PyTree], PyTree]) -> None:
        if kernel._encodes():
            raise TypeError(f"after() needs a kernel on arrays, but {kernel!r} encodes its own inputs.")
        self.kernel = kernel
        self.fn = UserFunction.wrap(fn, "The function given to after()")

    def _map(self, x: PyTree) -> PyTree:
        return self.fn(x)

    def _bind(self, point: PyTree, columns: Columns) -> Kernel:
        return Mapped._bind(eqx.tree_at(lambda k: k.fn, self, self.fn.frozen(columns, point)), point, None)

    def _proven(self) -> bool:
        # The map's values are not checked against the inner kernel's domain, if it has one.
        return super()._proven() and not _has_domain(self.kernel)


class Grouped(Mapped):
    """k(x, z) = kernel(x / lengthscale[groups], z / lengthscale[groups]): a group of features shares one."""

    lengthscale: Array = eqx.field(metadata=POSITIVE)
    groups: Array = eqx.field(repr=False, metadata={"fixed": True})

    def __init__(self, kernel: Kernel, lengthscale: Numbers, groups: Tensor) -> None:
        assert not kernel._encodes(), "Its map comes after any encoding. Add such a kernel outside."
        self.kernel = kernel
        self.lengthscale = as_parameter(lengthscale, "lengthscale", vector=True)
        self.groups = to_device(groups, np.int32)

    def _map(self, x: PyTree) -> PyTree:
        return flatten(x) / self.lengthscale[self.groups]


def _has_domain(kernel: Kernel) -> bool:
    parts = kernel._parts()
    return (
        any(map(_has_domain, parts))
        if parts
        else type(kernel)._check not in (Kernel._check, Stationary._check)
    )


class Normalized(OfOne):
    """k(x, z) = kernel(x, z) / √(kernel(x, x) kernel(z, z))."""

    def _combine(self, values: list[Array]) -> Array:
        return values[0]

    def _factor(self, x: PyTree) -> Array:
        own = OfOne.evaluate(self, x, x)
        # A negative k(x, x) gives NaN, so that normalising cannot hide an invalid kernel.
        return jnp.where(own < 0, jnp.nan, safe_divide(1, safe_sqrt(own)))

    def evaluate(self, x: PyTree, z: PyTree) -> Array:
        return super().evaluate(x, z) * (self._factor(x) * self._factor(z))

    def _features(self, X: PyTree, reference: PyTree) -> PyTree:
        return [*super()._features(X, reference), jax.vmap(self._factor)(X)]

    def _matrix(self, A: PyTree, B: PyTree, careful: bool) -> Array:
        return super()._matrix(A, B, careful) * (A[1][:, None] * B[1][None, :])
