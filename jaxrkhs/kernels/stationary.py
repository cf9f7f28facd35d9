"""The bases of kernels that have a lengthscale, and their fast paths."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ..core import PyTree, dot, epsilon
from ..core.named import Columns
from .base import POSITIVE, Kernel, Skip, flatten
from .lengthscales import Lengthscales, arranged, as_lengthscale, as_vector, require_plain_order

# Features added in one fused pass over the matrix: if that is all of them, and if there are more passes.
_ONE_PASS, _CHUNK = 12, 8
# Up to this many features, direct differences are as fast as a matrix product.
_FEW_FEATURES = 4


class Stationary(Kernel):
    """A function of (x − z) / lengthscale."""

    lengthscale: Any = eqx.field(metadata=POSITIVE)

    def __init__(self, lengthscale: Lengthscales = 1.0) -> None:
        self.lengthscale = as_lengthscale(lengthscale)

    def _stationary(self) -> bool:
        return True

    def _width(self, features: PyTree) -> int:
        return 1

    def _bind(self, point: PyTree, columns: Columns) -> Kernel:
        own = arranged(self.lengthscale, point, columns)
        return self if own is self.lengthscale else eqx.tree_at(lambda k: k.lengthscale, self, own)

    def _check(self, X: PyTree, name: str) -> None:
        require_plain_order(self.lengthscale, X, name)

    def _scale(self) -> Array:
        return 1 / as_vector(self.lengthscale)


class _Features(NamedTuple):
    raw: Array
    centred: Array  # In lengthscales.
    norm2: Array


class Radial(Stationary):
    """A profile of r² = ‖(x − z) / lengthscale‖². A subclass defines `profile`."""

    @abc.abstractmethod
    def profile(self, r2: Array) -> Array:
        """k as a function of r², elementwise."""

    def evaluate(self, x: PyTree, z: PyTree) -> Array:
        return self.profile(jnp.sum(((self._embed(x) - self._embed(z)) * self._scale()) ** 2))

    def _embed(self, x: PyTree) -> Array:
        return flatten(x)

    def _steepness(self) -> float:
        """A bound on |dk/dr²|."""
        return float("inf")

    def _features(self, X: PyTree, reference: PyTree) -> _Features:
        raw = jax.vmap(self._embed)(X)
        centre = jax.lax.stop_gradient(jax.vmap(self._embed)(reference).mean(0, keepdims=True))
        centred = (raw - centre) * self._scale()[None]
        return _Features(raw, centred, jnp.sum(centred**2, 1))

    def _matrix(self, A: _Features, B: _Features, careful: bool) -> Array:
        if careful or A.raw.shape[1] <= _FEW_FEATURES:
            return self.profile(sum_differences(jnp.square, A.raw, B.raw, self._scale()))
        return self.profile(_clamp(_expand(A, B)))

    def _cancels(self, A: _Features, B: _Features, skip: Skip) -> Array | None:
        if A.raw.shape[1] <= _FEW_FEATURES:
            return None
        # The expansion errs by about eps · (‖x‖² + ‖z‖²). That is harmless if the points are near the
        # centre, and also if they are far from each other, since the error is then small beside r².
        roundings = 32.0 if epsilon(A.raw) > 1e-10 else 1024.0
        near = roundings / self._steepness()
        # A point well within `near` is far from any point that takes the pair beyond it.
        a, b = A.norm2.max(), B.norm2.max()
        safe = (a + b <= near) | (jnp.minimum(a, b) <= 0.35 * near)
        # In one pass, the careful formula costs less than the search for a close pair.
        if skip is None or A.raw.shape[1] <= _ONE_PASS:
            return ~safe

        def has_close_pair() -> Array:
            size = A.norm2[:, None] + B.norm2[None, :]
            harmless = (size <= near) | (size <= roundings * _expand(A, B))
            return ~jnp.all(harmless | skip())

        return jax.lax.cond(safe, lambda: jnp.bool(False), has_close_pair)


def _expand(A: _Features, B: _Features) -> Array:
    return (A.norm2[:, None] + B.norm2[None, :]) + dot(-2 * A.centred, B.centred.T)


@jax.custom_jvp
def _clamp(r2: Array) -> Array:
    """max(r², 0). It only removes rounding, so derivatives pass through."""
    return jnp.where(r2 < 0, 0, r2)


_clamp.defjvps(lambda tangent, _, __: tangent)


def sum_differences(term: Callable[[Array], Array], X: Array, Z: Array, scale: Array) -> Array:
    """Σ_j term((X[a, j] − Z[b, j]) · scale[j]) for all a and b. `term(0)` must be 0.

    Subtracting before scaling keeps close points exact however far they lie from the origin.
    """
    d = X.shape[1]
    scale = jnp.broadcast_to(scale, (d,))

    def add(chunk: tuple[Array, ...]) -> Array:
        terms = [term((x[:, None] - z[None, :]) * s) for x, z, s in zip(*chunk, strict=True)]
        return sum(terms[1:], terms[0])

    if d <= _ONE_PASS:
        # The loop needs contiguous columns. XLA would fuse a plain transpose into it, even past a barrier.
        largest = jnp.finfo(Z.dtype).max  # Zero times infinity would be NaN.
        return add((X.T, dot(jnp.eye(d, dtype=Z.dtype), jnp.clip(Z, -largest, largest).T), scale))
    passes = -(-d // _CHUNK)
    size = -(-d // passes)

    def split(array: Array) -> Array:
        padding = [(0, passes * size - d)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(passes, size, *array.shape[1:])

    step = lambda total, chunk: (total + jax.checkpoint(add)(chunk), None)
    return jax.lax.scan(step, jnp.zeros((len(X), len(Z)), X.dtype), tuple(map(split, (X.T, Z.T, scale))))[0]
