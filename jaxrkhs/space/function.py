"""An element of the kernel's Hilbert space."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.arrays import PyTree, as_parameter, is_traced, row_spec, safe_sqrt, show_shapes
from ..core.module import Module, show
from ..kernels.base import Kernel
from ..kernels.inputs import Points, as_batch, prepare, prepare_like
from ..linalg.definite import require_valid_kernel
from ..linalg.gram import as_coefficients, matvec


class Function(Module):
    """f = Σ_j alpha[j] k(centers[j], ·). An `alpha` of shape (m, c) gives f values in R^c."""

    kernel: Kernel
    alpha: Array
    _points: Points = eqx.field(repr=False)

    __array_ufunc__ = None  # So that NumPy scalars defer to __rmul__.

    def __init__(self, kernel: Any, centers: Any, alpha: Any) -> None:
        prepared = isinstance(centers, Points)
        self.kernel, self._points = (kernel, centers) if prepared else prepare(kernel, centers, "centers")
        self.alpha = as_coefficients(alpha, "alpha", self._points)

    @property
    def centers(self) -> PyTree:
        """The centres as the kernel takes them: encoded, and in the working precision."""
        return self._points.values

    def __call__(self, X: Any) -> Array:
        """f on many points."""
        points = prepare_like(self.kernel, X, self._points, "X", "the set of centres (the training X)")
        return matvec(self.kernel, points, self._points, self.alpha)

    def at(self, x: Any) -> Array:
        """f on one point."""
        return self(as_batch(self.kernel, x))[0]

    def norm(self) -> Array:
        """‖f‖ = √(αᵀKα), with the squares summed over the outputs."""
        squared = inner(self, self)
        if not is_traced(squared) and squared < 0 and not self.kernel._proven():
            require_valid_kernel(self.kernel, self._points)
        return safe_sqrt(squared)

    def __add__(self, other: Function) -> Function:
        if not isinstance(other, Function):
            return NotImplemented
        _require_same_space(self, other)
        if _same_values(self._points, other._points):
            # Subtracting coefficients first keeps the digits of a small difference.
            return Function(self.kernel, self._points, self.alpha + other.alpha)
        mine, theirs = self._points, other._points
        if (mine.remainder is None) != (theirs.remainder is None):
            zeros = lambda p: jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), p.values)
            mine, theirs = (
                p._replace(remainder=zeros(p)) if p.remainder is None else p for p in (mine, theirs)
            )
        joined = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), (mine, self.alpha), (theirs, other.alpha))
        return Function(self.kernel, *joined)

    def __sub__(self, other: Function) -> Function:
        return self + -other if isinstance(other, Function) else NotImplemented

    def __neg__(self) -> Function:
        return Function(self.kernel, self._points, -self.alpha)

    def __mul__(self, factor: Any) -> Function:
        if callable(factor):
            return NotImplemented
        scale = as_parameter(factor, "The factor c in c * f", sign="finite")
        return Function(self.kernel, self._points, scale * self.alpha)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"Function(kernel={self.kernel!r}, centers={show(self.centers)}, alpha={show(self.alpha)})"


def inner(f: Function, g: Function) -> Array:
    """⟨f, g⟩ in the Hilbert space of the kernel that f and g share."""
    for name, given in (("f", f), ("g", g)):
        if not isinstance(given, Function):
            raise TypeError(f"{name} is a {type(given).__name__}. Pass an rk.Function, such as sol.function.")
    _require_same_space(f, g)
    columns = None if f._points is g._points else g._points
    return jnp.sum(f.alpha * matvec(f.kernel, f._points, columns, g.alpha))


def _require_same_space(f: Function, g: Function) -> None:
    if f is g:
        return
    # Traced parameters cannot be compared, but the form of the kernels can.
    same_form = _same_form(f.kernel, g.kernel)
    if not (same_form if is_traced(f.kernel, g.kernel) else _same_values(f.kernel, g.kernel)):
        raise ValueError(
            f"The two functions lie in different spaces: their kernels are {f.kernel!r} and {g.kernel!r}. "
            "Build both on one kernel."
        )
    mine, theirs = (f"{show_shapes(row_spec(h.centers))} to {h.alpha.shape[1:]}" for h in (f, g))
    if mine != theirs:
        raise ValueError(f"One function maps shape {mine}, and the other {theirs}. They must agree.")


def _same_form(a: PyTree, b: PyTree) -> bool:
    return len({jax.tree.structure(a), jax.tree.structure(b)}) == 1


def _same_values(a: PyTree, b: PyTree) -> bool:
    if not _same_form(a, b):
        return False
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(x is y or (not is_traced(x, y) and np.array_equal(x, y)) for x, y in pairs)
