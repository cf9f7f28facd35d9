"""Constants, and sums, products, scalings and powers of kernels. Each keeps the fast path of its parts."""

import abc
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Batch, Numbers, PyTree, count_rows
from ..core.checks import as_count, as_parameter
from ..core.named import Columns
from .base import MOST_POWER, NONNEGATIVE, Kernel, Skip, encoded_rows
from .inputs.tables import with_others_blank
from .user import as_kernel


class Constant(Kernel):
    """k(x, z) = value."""

    value: Array = eqx.field(metadata=NONNEGATIVE)

    def __init__(self, value: Numbers = 1.0) -> None:
        self.value = as_parameter(value, "value", sign="nonnegative")

    def evaluate(self, x: PyTree, z: PyTree) -> Array:
        return self.value

    def _reads(self) -> set[Any]:
        return set()

    def _positions_read(self, count: int) -> set[int]:
        return set()

    def _smoothness(self) -> float:
        return float("inf")

    def _stationary(self) -> bool:
        return True

    def _matrix(self, A: PyTree, B: PyTree, careful: bool) -> Array:
        return jnp.broadcast_to(self.value, (count_rows(A), count_rows(B)))

    def _width(self, features: PyTree) -> int:
        return 1


class Combination(Kernel):
    """An elementwise function of other kernels' values."""

    @abc.abstractmethod
    def _combine(self, values: list[Array]) -> Array: ...

    @abc.abstractmethod
    def _rebuild(self, parts: list[Kernel]) -> Kernel: ...

    def encode(self, X: Batch) -> Any:
        return self._encode(X, "X")

    def _encode(self, X: Batch, name: str) -> Any:
        if not self._encodes():
            return X
        # A dict, because nested tuples would be taken for rows.
        readers = {i: part for i, part in enumerate(self._parts()) if part._reads() != set()}
        rows = {i: encoded_rows(part, _fields_for(part, X, name), name) for i, part in readers.items()}
        blank = np.zeros((count_rows(rows), 1), bool)  # For a constant, which cannot take strings.
        return {i: rows.get(i, blank) for i in range(len(self._parts()))}

    def evaluate(self, x: PyTree, z: PyTree) -> Array:
        pairs = zip(self._each(x), self._each(z), strict=True)
        return self._combine([part.evaluate(a, b) for (part, a), (_, b) in pairs])

    def _each(self, X: PyTree) -> list[tuple[Kernel, PyTree]]:
        """Every part with its input: its own encoding if there are any, and otherwise X."""
        return [(part, X[i] if self._encodes() else X) for i, part in enumerate(self._parts())]

    def _encodes(self) -> bool:
        return any(part._encodes() for part in self._parts())

    def _reads(self) -> set[Any] | None:
        keys = [part._reads() for part in self._parts()]
        return None if None in keys else {key for own in keys for key in own or ()}

    def _positions_read(self, count: int) -> set[int]:
        return {j for part in self._parts() for j in part._positions_read(count)}

    def _stationary(self) -> bool:
        return all(part._stationary() for part in self._parts())

    def _bind(self, point: PyTree, columns: Columns) -> Kernel:
        return self._rebuild([part._bound(own, columns) for part, own in self._each(point)])

    def _check(self, X: PyTree, name: str) -> None:
        for part, own in self._each(X):
            part._check(own, name)

    def _features(self, X: PyTree, reference: PyTree) -> PyTree:
        pairs = zip(self._each(X), self._each(reference), strict=True)
        return [part._features(own, shared) for (part, own), (_, shared) in pairs]

    def _matrix(self, A: PyTree, B: PyTree, careful: bool) -> Array:
        return self._combine([part._matrix(A[i], B[i], careful) for i, part in enumerate(self._parts())])

    def _cancels(self, A: PyTree, B: PyTree, skip: Skip) -> Array | None:
        answers = (part._cancels(A[i], B[i], skip) for i, part in enumerate(self._parts()))
        flags = [flag for flag in answers if flag is not None]
        return jnp.any(jnp.stack(flags)) if flags else None

    def _width(self, features: PyTree) -> int:
        return max(part._width(features[i]) for i, part in enumerate(self._parts()))


def _fields_for(part: Kernel, X: Batch, name: str) -> Any:
    """X without the fields that only other parts read, which need not be numbers."""
    if not isinstance(X, Mapping):
        return X if part._encodes() else with_others_blank(X, part._positions_read, name)
    keys = part._reads()
    return {key: field for key, field in X.items() if key in keys} if keys and keys <= set(X) else X


class _OfMany(Combination):
    kernels: tuple[Kernel, ...]

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        nested = [k._parts() if type(k) is type(self) else (k,) for k in kernels]
        self.kernels = tuple(k for group in nested for k in group)

    def _parts(self) -> tuple[Kernel, ...]:
        return self.kernels

    def _rebuild(self, parts: list[Kernel]) -> Kernel:
        return type(self)(parts)


class Sum(_OfMany):
    """k(x, z) = Σ kernels[i](x, z)."""

    def _combine(self, values: list[Array]) -> Array:
        return functools.reduce(operator.add, values)

    def __repr__(self) -> str:
        return f"({' + '.join(map(repr, self.kernels))})"


class Product(_OfMany):
    """k(x, z) = Π kernels[i](x, z)."""

    def _combine(self, values: list[Array]) -> Array:
        return functools.reduce(operator.mul, values)

    def __repr__(self) -> str:
        return f"({' * '.join(map(repr, self.kernels))})"


class OfOne(Combination):
    """A combination with a single part."""

    kernel: Kernel

    def _parts(self) -> tuple[Kernel, ...]:
        return (self.kernel,)

    def _rebuild(self, parts: list[Kernel]) -> Kernel:
        return eqx.tree_at(lambda k: k.kernel, self, parts[0])


class Scaled(OfOne):
    """k(x, z) = scale · kernel(x, z)."""

    scale: Array = eqx.field(metadata=NONNEGATIVE)

    def __init__(self, kernel: Kernel, scale: Numbers) -> None:
        self.kernel = kernel
        self.scale = as_parameter(scale, "The scale c in c * kernel", sign="nonnegative")

    def _combine(self, values: list[Array]) -> Array:
        return self.scale * values[0]


class Power(OfOne):
    """k(x, z) = kernel(x, z)^exponent."""

    exponent: int = eqx.field(static=True)

    def __init__(self, kernel: Kernel, exponent: int) -> None:
        self.kernel = kernel
        self.exponent = as_count(exponent, "The exponent p in kernel ** p", most=MOST_POWER)

    def _combine(self, values: list[Array]) -> Array:
        return values[0] ** self.exponent


def add(left: Any, right: Any) -> Kernel:
    """The sum of two kernels, where a number stands for a constant kernel."""
    if isinstance(left, int) and left == 0:  # The start of Python's sum().
        return right
    return Sum(tuple(as_kernel(k) if callable(k) else Constant(k) for k in (left, right)))


def multiply(left: Any, right: Any) -> Kernel:
    """The product of two kernels, or of a kernel and a number."""
    if callable(left) and callable(right):
        return Product((as_kernel(left), as_kernel(right)))
    return Scaled(left, right) if callable(left) else Scaled(right, left)
