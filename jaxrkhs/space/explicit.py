"""A function that is held by its weights on the kernel's explicit features."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ..core import Numbers, PyTree, Tensor, count_rows, dot, fetch, is_traced, jit, namespace, safe_sqrt
from ..core.checks import as_parameter
from ..core.padding import crop, rearrange, repeat_rows, size_for
from ..kernels import Kernel, Points
from ..kernels.explicit import features
from ..kernels.overflow import warn_if_overflowed
from ..kernels.points import concatenate
from .function import Function, gradients, in_same_space


class Explicit(Function):
    """f = w·Φ(·), where the terms of Σ_j alpha[j] k(centers[j], ·) would cancel to nothing.

    `alpha` describes the same function in float64, on the host. Nothing here is computed from it.
    """

    _weights: Array = eqx.field(repr=False)

    def __init__(self, kernel: Kernel, points: Points, alpha: Any, weights: Array) -> None:
        self.kernel, self._points, self.alpha, self._weights = kernel, points, alpha, weights

    @property
    def _dtype(self) -> np.dtype:
        return np.dtype(self._weights.dtype)

    def _with(self, kernel: Kernel, points: Points, alpha: Tensor) -> Explicit:
        return Explicit(kernel, points, alpha, self._weights)

    def _values(self, X: Points) -> Array:
        values = crop(combine(self.kernel, self._padded(X), self._weights), count_rows(X))
        warn_if_overflowed(self.kernel, values)
        return values

    def _slopes(self, X: Points) -> PyTree:
        return gradients(Partial(combine, self.kernel), self._padded(X), self._weights)

    def _padded(self, X: Points) -> Points:
        return X if is_traced(self, X) else repeat_rows(X, size_for(X))

    def _inner(self, other: Function) -> Array:
        return rearrange(lambda xp, a, b: xp.sum(a * b), self._weights, self._weights_of(other))

    def _weights_of(self, other: Function) -> Array:
        alpha = in_same_space(self, other)
        if isinstance(other, Explicit):
            return other._weights
        if type(other) is not Function:
            raise TypeError(
                "One function is held by its features and the other is made of derivatives, so they cannot "
                "be combined. Scale X to about unit size, and fit the first again."
            )
        return dot(features(self.kernel, other._points.values).T, alpha)

    def norm(self) -> Array:
        return safe_sqrt(self._inner(self))

    def __add__(self, other: Function) -> Function:
        if not isinstance(other, Function):
            return NotImplemented
        weights = rearrange(lambda xp, a, b: a + b, self._weights, self._weights_of(other))
        alpha = namespace(self, other).concatenate([self.alpha, other.alpha])
        return Explicit(self.kernel, concatenate(self._points, other._points), alpha, weights)

    def __radd__(self, other: object) -> Function:
        return self + other if isinstance(other, Function) else super().__radd__(other)

    def __mul__(self, factor: Numbers) -> Function:
        if callable(factor):
            return NotImplemented
        scale = as_parameter(factor, "The factor c in c * f", sign="finite")
        alpha = fetch(scale)[1] * self.alpha
        return Explicit(self.kernel, self._points, alpha, scale * self._weights)


@jit
def combine(kernel: Kernel, X: Points, weights: Array) -> Array:
    one = lambda x: dot(features(kernel, jax.tree.map(lambda leaf: leaf[None], x)), weights)[0]
    return jax.lax.map(one, X.values, batch_size=4096)
