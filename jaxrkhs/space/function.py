"""An element of the kernel's Hilbert space."""

from __future__ import annotations

import abc
from contextlib import nullcontext
from typing import Any, Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ..core import (
    Batch,
    Numbers,
    PyTree,
    count_rows,
    epsilon,
    if_concrete,
    in_float64,
    is_eager,
    is_traced,
    is_wide,
    jit,
    on_host,
    retyped,
    safe_sqrt,
)
from ..core.batches import require_aligned
from ..core.checks import as_parameter, require_precision
from ..core.devices import on_one_device
from ..core.errors import PrecisionWarning, warn
from ..core.module import Module, show
from ..core.padding import crop, rearrange, repeat_rows, take, with_zeros
from ..kernels import Kernel, Points, Precomputed, prepare, prepare_like
from ..kernels.inputs.padded import point_shapes
from ..kernels.inputs.prepare import as_batch
from ..kernels.overflow import warn_if_overflowed
from ..kernels.points import concatenate
from ..operators.definite import require_valid_kernel
from ..operators.gram import as_coefficients, checked_matvec, diagonal, matvec, padded_shape
from .wide import at_any_points, in_models_precision, keeps_float64

_SAMPLE = 64  # Centres at which to see whether the terms of a function cancel.


class Element(Module):
    """The arithmetic that follows from sums and multiples."""

    __array_ufunc__ = None  # So that NumPy scalars defer to __rmul__.

    @abc.abstractmethod
    def __add__(self, other: Any) -> Any: ...

    @abc.abstractmethod
    def __mul__(self, factor: Numbers) -> Any: ...

    @abc.abstractmethod
    def _inner(self, other: Any) -> Array: ...

    @abc.abstractmethod
    def norm(self) -> Array: ...

    def distance(self, other: Self) -> Array:
        """‖f − other‖."""
        return (self - other).norm()

    def __sub__(self, other: Self) -> Self:
        return self + -other if isinstance(other, Element) else NotImplemented

    def __neg__(self) -> Self:
        return self * -1

    def __rmul__(self, factor: Numbers) -> Self:
        return self.__mul__(factor)

    def __truediv__(self, divisor: Numbers) -> Self:
        return self * (1 / as_parameter(divisor, "The divisor c in f / c", sign="finite"))


class Function(Element):
    """f = Σ_j alpha[j] k(centers[j], ·). An `alpha` of shape (m, c) gives f values in R^c."""

    kernel: Kernel
    alpha: Array
    _points: Points = eqx.field(repr=False)

    def __init__(self, kernel: Any, centers: Batch, alpha: Batch) -> None:
        if not (prepared := isinstance(centers, Points)):
            require_aligned(centers=centers, alpha=alpha)
        self.kernel, self._points = (kernel, centers) if prepared else prepare(kernel, centers, "centers")
        if not prepared and _cancels(self.kernel, self._points, alpha):
            self._points = self._points.as_wide()
        with in_float64() if keeps_float64(self) else nullcontext():
            own = as_coefficients(alpha, "alpha", self._points)
            self.alpha = on_host(own) if self._is_wide else own

    @property
    def centers(self) -> PyTree:
        """The centres as the kernel takes them: encoded, and in float64 if they need the digits."""
        return shown_points(self._points)

    @on_one_device
    def __call__(self, X: Batch) -> Array:
        """f on many points."""
        return self._values(self._query(X))

    @property
    def _is_wide(self) -> bool:
        return self._points.is_wide

    @property
    def _dtype(self) -> np.dtype:
        """That of the caller who made it."""
        return np.dtype(np.float32 if self._is_wide else jax.tree.leaves(self.alpha)[0].dtype)

    def _with(self, kernel: Kernel, points: Points, alpha: Batch) -> Function:
        """The same function, described anew."""
        return Function(kernel, points, alpha)

    @at_any_points
    def _values(self, X: Points) -> Array:
        return checked_matvec(self.kernel, X, self._points, self.alpha)

    @in_models_precision
    def _inner(self, other: Function) -> Array:
        if type(other)._inner is not Function._inner:
            return other._inner(self)
        columns = None if self._points is other._points else other._points
        values = matvec(self.kernel, self._points, columns, in_same_space(self, other))
        return rearrange(lambda xp, a, b: xp.sum(a * b), self.alpha, values)

    def _terms(self) -> float:
        """What ‖f‖² would be if its terms were orthogonal."""
        return np.sum(
            np.asarray(diagonal(self.kernel, self._points), float) @ np.asarray(self.alpha, float) ** 2
        )

    @in_models_precision
    def _slopes(self, X: Points) -> PyTree:
        """The gradients, perhaps with padding."""
        n, m = padded_shape(self.kernel, X, self._points, self.alpha)
        values = Partial(_expansion, self.kernel, repeat_rows(self._points, m))
        return gradients(values, repeat_rows(X, n), with_zeros(self.alpha, m))

    def _query(self, X: Batch) -> Points:
        require_precision(self._dtype, "This")
        return prepare_like(self.kernel, X, self._points, "X", "the set of centres (the training X)")

    def __getstate__(self) -> tuple[np.dtype, dict[str, Any]]:
        # JAX unpickles float64 arrays as float32 without a word, unless float64 is enabled.
        return self._dtype, vars(self)

    def __setstate__(self, state: tuple[np.dtype, dict[str, Any]]) -> None:
        require_precision(state[0], "This pickle")
        vars(self).update(state[1])

    def at(self, x: Batch) -> Array:
        """f on one point."""
        return self(as_batch(self.kernel, x))[0]

    def gradient(self, X: Batch) -> PyTree:
        """∇f at each point, in the shape of X. With c outputs, an axis of length c follows the first."""
        points = self._query(X)
        if _discrete(self.kernel) or any(leaf.dtype.kind != "f" for leaf in jax.tree.leaves(points.values)):
            raise TypeError(f"f has no gradient, because the inputs of {self.kernel!r} are discrete.")
        slopes = jax.tree.map(lambda leaf: crop(leaf, count_rows(points)), self._slopes(points))
        warn_if_overflowed(self.kernel, slopes)
        if not isinstance(slopes, jax.Array):
            return slopes
        if (columns := self._points.source.columns) is not None and hasattr(X, "columns"):
            return take(slopes, (..., np.array([columns.index(name) for name in X.columns])))
        return take(slopes, (..., 0)) if np.ndim(X) == 1 else slopes

    def norm(self) -> Array:
        """‖f‖ = √(αᵀKα), with the squares summed over the outputs."""
        squared = inner(self, self)
        squared = squared if (better := _resolved(self, squared)) is None else better
        return cast(Array, np.sqrt(np.maximum(squared, 0))) if is_wide(squared) else safe_sqrt(squared)

    @in_models_precision
    def __add__(self, other: Function) -> Function:
        if not isinstance(other, Function):
            return NotImplemented
        alpha = in_same_space(self, other)
        if same_values(self._points, other._points):
            # Subtracting coefficients first keeps the digits of a small difference.
            return Function(self.kernel, self._points, rearrange(lambda xp, a, b: a + b, self.alpha, alpha))
        both = rearrange(lambda xp, *each: xp.concatenate(each), self.alpha, alpha)
        return Function(self.kernel, concatenate(self._points, other._points), both)

    def __radd__(self, other: object) -> Function:
        return self if isinstance(other, int) and other == 0 else NotImplemented  # For Python's sum().

    @in_models_precision
    def __mul__(self, factor: Numbers) -> Function:
        if callable(factor):
            return NotImplemented
        scale = as_parameter(factor, "The factor c in c * f", sign="finite")
        return Function(self.kernel, self._points, rearrange(lambda xp, a, b: a * b, scale, self.alpha))

    def __repr__(self) -> str:
        return f"Function(kernel={self.kernel!r}, centers={show(self.centers)}, alpha={show(self.alpha)})"


def _cancels(kernel: Kernel, points: Points, alpha: Batch) -> bool:
    """Whether these are float64 coefficients whose terms cancel beyond the working precision."""
    if not (is_wide(alpha) and is_eager(kernel, points)):
        return False
    rounded = as_coefficients(alpha, "alpha", points)
    few = take(points, np.linspace(0, len(alpha) - 1, _SAMPLE).astype(int))
    terms = np.sum(np.asarray(diagonal(kernel, points), float) @ alpha**2) * np.max(
        np.asarray(diagonal(kernel, few))
    )
    return bool(epsilon(rounded) * terms**0.5 > 1e-3 * np.abs(matvec(kernel, few, points, rounded)).max())


@if_concrete
def _resolved(f: Function, squared: Array) -> Array:
    """‖f‖², computed again in float64 if the rounding of its terms could move it by a thousandth."""
    if squared < 0 and not f.kernel._proven():
        require_valid_kernel(f.kernel, f._points)
    terms, eps = f._terms(), epsilon(squared)
    if squared.dtype == np.float32 and squared < 1e3 * eps * terms:
        with in_float64():
            squared, eps = retyped(inner(*retyped((f, f))), squared.dtype), float(np.finfo(float).eps)
    if squared < 10 * eps * terms:
        warn(
            f"‖f‖² is lost in the rounding of its terms, which add up to {terms:.3g}. Subtract two functions "
            "on the same centres, where you can.",
            PrecisionWarning,
        )
    return squared


def shown_points(points: Points) -> PyTree:
    values, remainder, source = points
    if (source.delicate or points.is_wide) and remainder is not None and not is_traced(values):
        return jax.tree.map(lambda a, b: np.asarray(a, float) + np.asarray(b), values, remainder)
    return values


def _discrete(kernel: Kernel) -> bool:
    return kernel._encodes() or isinstance(kernel, Precomputed) or any(map(_discrete, kernel._parts()))


def _expansion(kernel: Kernel, centers: Points, X: Points, alpha: Array) -> Array:
    return matvec(kernel, X, centers, alpha)


@jit
def gradients(values: Partial, X: Points, alpha: Array) -> PyTree:
    """Of values(X, coefficients), for each column of `alpha`."""
    # Each value depends on its own point alone, so the gradient of their sum holds them all.
    total = lambda points, alpha: jnp.sum(values(X._replace(values=points), alpha))
    slopes = lambda alpha: jax.grad(total)(X.values, alpha)
    if alpha.ndim == 1:
        return slopes(alpha)
    return jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), jax.lax.map(slopes, alpha.T))


def inner(f: Element, g: Any) -> Array:
    """⟨f, g⟩ in the Hilbert space of the kernel that f and g share."""
    if isinstance(f, Element) and not isinstance(f, Function):
        return f._inner(g)
    for name, given in (("f", f), ("g", g)):
        if not isinstance(given, Function):
            raise TypeError(f"{name} is a {type(given).__name__}. Pass an rk.Function, such as sol.function.")
    warn_if_overflowed(f.kernel, product := f._inner(g))
    return product


def in_same_space(f: Function, g: Function) -> Array:
    """The coefficients of g, once it is known to share f's space. If traced kernels differ, they are NaN."""
    traced = is_traced(f.kernel, g.kernel)
    if not (same_form if traced else same_values)(f.kernel, g.kernel):
        raise ValueError(
            f"The two functions lie in different spaces: their kernels are {f.kernel!r} and {g.kernel!r}. "
            "Build both on one kernel."
        )
    mine, theirs = (f"shape {point_shapes(h._points.values)} to {h.alpha.shape[1:]}" for h in (f, g))
    if mine != theirs:
        raise ValueError(f"One function maps {mine}, and the other {theirs}. They must agree.")
    if len({h._points.source.columns for h in (f, g)} - {None}) > 1:
        raise ValueError("The centres of the two functions have different columns. Put them in one order.")
    if not traced:
        return g.alpha
    equal = jax.tree.leaves(jax.tree.map(jnp.array_equal, f.kernel, g.kernel))
    return jnp.where(jnp.all(jnp.stack(equal)), g.alpha, jnp.nan)


def same_form(a: PyTree, b: PyTree) -> bool:
    return len({jax.tree.structure(a), jax.tree.structure(b)}) == 1


def same_values(a: PyTree, b: PyTree) -> bool:
    if not same_form(a, b):
        return False
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(x is y or if_concrete(np.array_equal)(x, y) for x, y in pairs)
