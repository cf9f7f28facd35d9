"""A function whose outputs lie in different spaces."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from ..core import Batch, Numbers, PyTree, safe_sqrt
from ..kernels import Kernel
from .function import Element, Function, inner
from .wide import combined


class Stack(Element):
    """A function with values in R^c whose outputs each have their own kernel. It acts like a `Function`."""

    parts: tuple[Function, ...]

    @property
    def kernel(self) -> list[Kernel]:
        return [part.kernel for part in self.parts]

    @property
    def alpha(self) -> Array:
        return _columns(*(part.alpha for part in self.parts))

    @property
    def centers(self) -> PyTree:
        return self.parts[0].centers

    def __call__(self, X: Batch) -> Array:
        return _columns(*(part(X) for part in self.parts))

    def at(self, x: Batch) -> Array:
        return combined(lambda xp, *each: xp.stack(each), *(part.at(x) for part in self.parts))

    def gradient(self, X: Batch) -> PyTree:
        slopes = [part.gradient(X) for part in self.parts]
        if any(isinstance(own, dict) for own in slopes):  # Each kernel may read other columns, by name.
            slopes = [g if isinstance(g, dict) else dict(zip(X.columns, g.T, strict=True)) for g in slopes]
            zeros = jax.tree.map(jnp.zeros_like, {name: v for own in slopes for name, v in own.items()})
            slopes = [zeros | own for own in slopes]
        return jax.tree.map(_columns, *slopes)

    def norm(self) -> Array:
        return safe_sqrt(inner(self, self))

    def _inner(self, other: Stack) -> Array:
        return jnp.sum(jnp.stack([inner(*pair) for pair in self._pair(other)]))

    def _pair(self, other: object) -> list[tuple[Function, Function]]:
        if not isinstance(other, Stack) or len(other.parts) != len(self.parts):
            raise ValueError("The two functions lie in different spaces. Build both on one list of kernels.")
        return list(zip(self.parts, other.parts, strict=True))

    def __add__(self, other: Stack) -> Stack:
        return Stack(tuple(f + g for f, g in self._pair(other)))

    def __mul__(self, factor: Numbers) -> Stack:
        return Stack(tuple(part * factor for part in self.parts))


def parts_of(function: Function | Stack) -> tuple[Function, ...]:
    """One for each kernel."""
    return function.parts if isinstance(function, Stack) else (function,)


def _columns(*arrays: Array) -> Array:
    return combined(lambda xp, *each: xp.stack(each, 1), *arrays)
