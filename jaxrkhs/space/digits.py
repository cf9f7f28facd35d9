"""A function that keeps float64 though JAX traces it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array

from ..core import Numbers, PyTree, callers_dtype, in_float64, is_traced, on_host, retyped, with_leaves
from ..core.digits import Digits, from_digits, to_digits
from ..core.widening import traced_widely
from ..kernels import Points
from .function import Function
from .wide import is_input, keeps_float64, kept_wide


class InDigits(Function):
    """It computes in float64, and rounds only its results.

    Its coefficients cancel, and so do the derivatives that flow through them with those that flow through its
    kernel and its centres. So any of these that were traced are `Digits` too.
    """

    _own: Function

    def __init__(self, own: Function) -> None:
        self._own = own

    @classmethod
    def of(cls, like: Function, digits: list[Digits]) -> InDigits:
        """From the function as rounded, and the result of `digits_of`."""
        return cls(with_leaves(like, delicate_leaves(like), digits))

    # Declared so, these are views of the digits, and not fields.
    kernel: ClassVar[Any] = property(lambda self: _view(self._own.kernel))  # type: ignore[misc]
    _points: ClassVar[Any] = property(lambda self: _view(self._own._points))  # type: ignore[misc]
    alpha: ClassVar[Any] = property(lambda self: _fullest_view(self._own.alpha))  # type: ignore[misc]

    @property
    def _dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def settled(self) -> Function:
        """As any other function that keeps float64. It must be concrete."""
        with in_float64():
            return kept_wide(_with_narrow_inputs(from_digits(self._own)))

    @staticmethod
    def _in_float64(method: Callable[..., Any], *args: Any) -> Any:
        """method(*args), of which any may be in digits. A function that results is so too."""
        for arg in args:
            if not isinstance(arg, InDigits):
                keeps_float64(arg)  # It raises for one that has been rounded.

        def run() -> Any:
            own = [arg._own if isinstance(arg, InDigits) else arg for arg in args]
            if not isinstance(result := method(*retyped(from_digits(own))), Function):
                return retyped(result, callers_dtype())
            return InDigits.of(_with_narrow_inputs(result), digits_of(result, delicate_leaves(result)))

        return traced_widely(run)

    def _values(self, X: Points) -> Array:
        return self._in_float64(lambda f, X: f._values(X), self, X)

    def _slopes(self, X: Points) -> PyTree:
        return self._in_float64(lambda f, X: f._slopes(X), self, X)

    def _inner(self, other: Function) -> Array:
        return self._in_float64(lambda f, g: f._inner(g), self, other)

    def norm(self) -> Array:
        return self._in_float64(lambda f: f.norm(), self)

    def __add__(self, other: Function) -> Function:
        return self._in_float64(operator.add, self, other) if isinstance(other, Function) else NotImplemented

    def __radd__(self, other: object) -> Function:
        if isinstance(other, Function):
            return self._in_float64(operator.add, other, self)
        return super().__radd__(other)

    def __mul__(self, factor: Numbers) -> Function:
        return NotImplemented if callable(factor) else self._in_float64(operator.mul, self, factor)


def _view(part: PyTree) -> Any:
    if not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(part)):
        raise TypeError(
            "The function of this differentiated fit keeps float64, so its kernel and alpha are not leaves. "
            "To change one, build rk.Function(f.kernel, f.centers, f.alpha)."
        )
    return from_digits(part)


def _fullest_view(part: PyTree) -> Any:
    """In float64, unless it is traced."""
    if is_traced(part):
        return _view(part)
    with in_float64():
        return on_host(_view(part))


def delicate_leaves(f: Function) -> list[int]:
    """The positions of the coefficients, and of any other floats that are traced."""
    moves = lambda leaf: is_traced(leaf) and leaf.dtype in (np.float32, np.float64)
    marks = jax.tree.map(lambda node: not is_input(node) or jax.tree.map(moves, node), f, is_leaf=is_input)
    return [i for i, mark in enumerate(jax.tree.leaves(marks)) if mark]


def digits_of(f: Function, positions: list[int]) -> list[Digits]:
    leaves = jax.tree.leaves(f)
    return [to_digits(leaves[i]) for i in positions]


def _with_narrow_inputs(f: Function) -> Function:
    """With its kernel and its points in the caller's precision, from which they came."""
    # Leaf by leaf, since `retyped` leaves `Points` as they are.
    narrow = lambda node: jax.tree.map(lambda leaf: retyped(leaf, np.dtype(np.float32)), node)
    return jax.tree.map(lambda node: narrow(node) if is_input(node) else node, f, is_leaf=is_input)
