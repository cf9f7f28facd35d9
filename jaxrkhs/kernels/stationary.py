"""The bases of kernels that have a lengthscale."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ..core import PyTree
from ..core.named import Columns
from .base import POSITIVE, Kernel, Skip, flatten
from .distances import FEW_FEATURES, Normed, about_centre, cancels, expanded, sum_differences
from .lengthscales import Lengthscales, arranged, as_lengthscale, as_vector, require_plain_order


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

    def _features(self, X: PyTree, reference: PyTree) -> tuple[Array, Normed]:
        raw = jax.vmap(self._embed)(X)
        centred = about_centre(raw, jax.vmap(self._embed)(reference)) * self._scale()[None]
        return raw, Normed(centred, jnp.sum(centred**2, 1))

    def _matrix(self, A: tuple[Array, Normed], B: tuple[Array, Normed], careful: bool) -> Array:
        if careful or A[0].shape[1] <= FEW_FEATURES:
            return self.profile(sum_differences(jnp.square, A[0], B[0], self._scale()))
        return self.profile(expanded(A[1], B[1]))

    def _cancels(self, A: tuple[Array, Normed], B: tuple[Array, Normed], skip: Skip) -> Array | None:
        return None if A[0].shape[1] <= FEW_FEATURES else cancels(A[1], B[1], self._steepness(), skip)
