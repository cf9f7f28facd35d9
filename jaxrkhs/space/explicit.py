"""A function that is held by its weights on the kernel's explicit features."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ..core import Numbers, PyTree, Tensor, count_rows, dot, is_traced, is_wide, jit, retyped, safe_sqrt
from ..core.checks import as_parameter
from ..core.padding import crop, rearrange, repeat_rows, size_for, take
from ..kernels import Kernel, Points
from ..kernels.explicit import count_features, features
from ..kernels.overflow import warn_if_overflowed
from ..kernels.points import concatenate
from .function import Function, gradients, in_same_space, same_values
from .wide import at_any_points, combined, in_models_precision


class Explicit(Function):
    """f = w·Φ(·), which is quicker than Σ_j alpha[j] k(centers[j], ·), and whose terms do not cancel.

    `alpha` describes the same function. It is in float64 and on the host if it needs the digits.
    """

    _weights: Array = eqx.field(repr=False)

    def __init__(self, kernel: Kernel, points: Points, alpha: Any, weights: Array) -> None:
        self.kernel, self._points, self.alpha, self._weights = kernel, points, alpha, weights

    @classmethod
    def of(cls, kernel: Kernel, points: Points, alpha: Array, weights: Array) -> Explicit:
        """From weights that go on beyond the features."""
        return cls(kernel, points, alpha, take(weights, slice(count_features(kernel, points.values))))

    @classmethod
    def from_expansion(cls, f: Function) -> Explicit:
        return cls(f.kernel, f._points, f.alpha, _weights(retyped(f.kernel), f._points, f.alpha))

    @property
    def _dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self._is_wide else jax.tree.leaves(self._weights)[0].dtype)

    def _with(self, kernel: Kernel, points: Points, alpha: Tensor) -> Explicit:
        return Explicit(kernel, points, alpha, self._weights)

    @at_any_points
    def _values(self, X: Points) -> Array:
        values = crop(combine(self.kernel, self._padded(X), self._weights), count_rows(X))
        warn_if_overflowed(self.kernel, values)
        return values

    @in_models_precision
    def _slopes(self, X: Points) -> PyTree:
        return gradients(Partial(combine, self.kernel), self._padded(X), self._weights)

    def _padded(self, X: Points) -> Points:
        return X if is_traced(self, X) else repeat_rows(X, size_for(X))

    @in_models_precision
    def _inner(self, other: Function) -> Array:
        if type(other) not in (Function, Explicit):
            return other._inner(self._expansion())
        return rearrange(lambda xp, a, b: xp.sum(a * b), self._weights, self._weights_of(other))

    def _weights_of(self, other: Function) -> Array:
        alpha = in_same_space(self, other)
        if isinstance(other, Explicit):
            return other._weights
        return _weights(self.kernel, other._points, alpha)

    def _expansion(self) -> Function:
        """The same function by its α, to meet one that is made of derivatives."""
        return Function(
            self.kernel, self._points.as_wide() if is_wide(self.alpha) else self._points, self.alpha
        )

    @in_models_precision
    def norm(self) -> Array:
        return safe_sqrt(self._inner(self))

    @in_models_precision
    def __add__(self, other: Function) -> Function:
        if not isinstance(other, Function):
            return NotImplemented
        if type(other) not in (Function, Explicit):
            return other + self._expansion()
        weights = rearrange(lambda xp, a, b: a + b, self._weights, self._weights_of(other))
        if same_values(self._points, other._points):
            return Explicit(
                self.kernel, self._points, combined(lambda xp, a, b: a + b, self.alpha, other.alpha), weights
            )
        alpha = combined(lambda xp, *each: xp.concatenate(each), self.alpha, other.alpha)
        return Explicit(self.kernel, concatenate(self._points, other._points), alpha, weights)

    def __radd__(self, other: object) -> Function:
        return self + other if isinstance(other, Function) else super().__radd__(other)

    @in_models_precision
    def __mul__(self, factor: Numbers) -> Function:
        if callable(factor):
            return NotImplemented
        scale = as_parameter(factor, "The factor c in c * f", sign="finite")
        alpha = combined(lambda xp, a, b: a * b, scale, self.alpha)
        return Explicit(self.kernel, self._points, alpha, scale * self._weights)


def feature_table(kernel: Kernel, X: Points) -> Array:
    """Φ, by compiled code that other numbers of rows share."""
    padded = X if is_traced(kernel, X) else repeat_rows(X, size_for(X))
    return crop(features(kernel, padded.fullest), count_rows(X))


def _weights(kernel: Kernel, X: Points, alpha: Array) -> Array:
    return rearrange(
        lambda xp, Phi, a: (dot if xp is not np else np.dot)(Phi.T, a), feature_table(kernel, X), alpha
    )


@jit
def combine(kernel: Kernel, X: Points, weights: Array) -> Array:
    one = lambda x: dot(features(kernel, jax.tree.map(lambda leaf: leaf[None], x)), weights)[0]
    return jax.lax.map(one, X.fullest, batch_size=4096)
