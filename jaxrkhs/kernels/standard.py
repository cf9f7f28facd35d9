"""The built-in kernels on vectors. Throughout, r = ‖(x − z) / lengthscale‖."""

import abc
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Batch, Numbers, PyTree, dot, epsilon, safe_sqrt
from ..core.checks import as_count, as_parameter, first_bad_row
from ..core.times import DURATION
from .base import MOST_POWER, NONNEGATIVE, POSITIVE, Kernel, flatten
from .distances import sum_differences
from .inputs.prepare import prepare
from .lengthscales import Lengthscales
from .monomials import monomials
from .overflow import warn_if_overflowed
from .stationary import Radial, Stationary


class RBF(Radial):
    """k(x, z) = exp(−r² / 2). scikit-learn's gamma is 1 / (2 lengthscale²)."""

    def __init__(self, lengthscale: Lengthscales = 1.0) -> None:
        Stationary.__init__(self, lengthscale)

    def profile(self, r2: Array) -> Array:
        return jnp.exp(-0.5 * r2)

    def _steepness(self) -> float:
        return 0.5

    def _smoothness(self) -> float:
        return float("inf")


class Matern(Radial):
    """k(x, z) = p(s) exp(−s), with s = √(2 nu) r.

    p(s) is 1, 1 + s and 1 + s + s²/3 for nu = 0.5, 1.5 and 2.5.
    """

    nu: float = eqx.field(static=True)

    def __init__(self, lengthscale: Lengthscales = 1.0, nu: float = 1.5) -> None:
        if nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"nu is {nu!r}. It must be 0.5, 1.5 or 2.5; the limit of large nu is RBF.")
        Stationary.__init__(self, lengthscale)
        self.nu = float(nu)

    def profile(self, r2: Array) -> Array:
        return _matern(int(self.nu), 2 * self.nu * r2)

    def _steepness(self) -> float:
        return self.nu / (2 * self.nu - 2) if self.nu > 1 else float("inf")

    def _smoothness(self) -> float:
        return self.nu


def _matern(order: int, s2: Array) -> Array:
    return _smooth_matern(order, s2) if order else jnp.exp(-safe_sqrt(s2))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _smooth_matern(order: int, s2: Array) -> Array:
    s = jnp.sqrt(s2)
    return (1 + s if order == 1 else 1 + s + s2 / 3) * jnp.exp(-s)


@_smooth_matern.defjvp
def _smooth_matern_jvp(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The derivative in s² is the kernel one order down. Autodiff through √ would lose it at s = 0.
    (s2,), (tangent,) = primals, tangents
    # Higher derivatives divide by powers of s, which would overflow where it is 0 but for rounding.
    apart = jnp.where(s2 < (4 * epsilon(s2)) ** 2, 0, s2) if order == 1 else s2
    return _smooth_matern(order, s2), -_matern(order - 1, apart) / (4 * order - 2) * tangent


class RationalQuadratic(Radial):
    """k(x, z) = (1 + r² / (2 alpha))^−alpha."""

    alpha: Array = eqx.field(metadata=POSITIVE)

    def __init__(self, lengthscale: Lengthscales = 1.0, alpha: Numbers = 1.0) -> None:
        Stationary.__init__(self, lengthscale)
        self.alpha = as_parameter(alpha, "alpha")

    def profile(self, r2: Array) -> Array:
        return jnp.exp(-self.alpha * jnp.log1p(r2 / (2 * self.alpha)))

    def _steepness(self) -> float:
        return 0.5

    def _smoothness(self) -> float:
        return float("inf")


class Periodic(RBF):
    """k(x, z) = exp(−2 Σ_j sin²(π (x_j − z_j) / period) / lengthscale_j²).

    This is RBF after wrapping each feature round a circle.
    """

    period: Array = eqx.field(metadata=POSITIVE)

    def __init__(self, lengthscale: Lengthscales = 1.0, period: Lengthscales = 1.0) -> None:
        Stationary.__init__(self, lengthscale)
        self.period = as_parameter(period, "period", times=DURATION)

    def _embed(self, x: PyTree) -> Array:
        # The remainder is exact, so the angle keeps its digits many periods from the origin.
        angle = jax.lax.rem(flatten(x), self.period) * (2 * jnp.pi / self.period)
        return jnp.concatenate([jnp.cos(angle), jnp.sin(angle)])

    def _scale(self) -> Array:
        scale = super()._scale()
        return scale if scale.size == 1 else jnp.tile(scale, 2)


class Laplacian(Stationary):
    """k(x, z) = exp(−‖(x − z) / lengthscale‖₁)."""

    def __init__(self, lengthscale: Lengthscales = 1.0) -> None:
        Stationary.__init__(self, lengthscale)

    def evaluate(self, x: PyTree, z: PyTree) -> Array:
        return jnp.exp(-jnp.sum(jnp.abs((flatten(x) - flatten(z)) * self._scale())))

    def _features(self, X: PyTree, reference: PyTree) -> Array:
        return jax.vmap(flatten)(X)

    def _matrix(self, A: Array, B: Array, careful: bool) -> Array:
        return jnp.exp(-sum_differences(jnp.abs, A, B, self._scale()))

    def _width(self, features: PyTree) -> int:
        return 2  # Its gradient keeps the signs of the differences too.


class DotProduct(Kernel):
    """A profile of x·z."""

    @abc.abstractmethod
    def profile(self, product: Array) -> Array:
        """k as a function of x·z, elementwise."""

    def evaluate(self, x: PyTree, z: PyTree) -> Array:
        return self.profile(dot(flatten(x), flatten(z)))

    def _features(self, X: PyTree, reference: PyTree) -> Array:
        return jax.vmap(flatten)(X)

    def _matrix(self, A: Array, B: Array, careful: bool) -> Array:
        return self.profile(dot(A, B.T))

    def _smoothness(self) -> float:
        return float("inf")

    def _width(self, features: PyTree) -> int:
        return 1


class Linear(DotProduct):
    """k(x, z) = x·z."""

    def profile(self, product: Array) -> Array:
        return product

    def features(self, X: Batch) -> Array:
        """Φ(x) = x as a vector, for each point."""
        return _monomials(self, X, 1, 0.0)


class Polynomial(DotProduct):
    """k(x, z) = (x·z + offset)^degree."""

    degree: int = eqx.field(static=True)
    offset: Array = eqx.field(metadata=NONNEGATIVE)

    def __init__(self, degree: int, offset: Numbers = 1.0) -> None:
        self.degree = as_count(degree, "degree", most=MOST_POWER)
        self.offset = as_parameter(offset, "offset", sign="nonnegative")

    def profile(self, product: Array) -> Array:
        return (product + self.offset) ** self.degree

    def features(self, X: Batch) -> Array:
        """Weighted monomials with Φ(x)·Φ(z) = k(x, z), such as x₁², x₂², √2 x₁x₂, √2 x₁, √2 x₂, 1."""
        return _monomials(self, X, self.degree, self.offset)


def _monomials(kernel: Kernel, X: Batch, degree: int, offset: Array | float) -> Array:
    warn_if_overflowed(kernel, features := monomials(prepare(kernel, X)[1].values, degree, offset))
    return features


class Brownian(Kernel):
    """k(x, z) = Π_j min(x_j, z_j), for x, z ≥ 0."""

    def evaluate(self, x: PyTree, z: PyTree) -> Array:
        return jnp.prod(jnp.minimum(flatten(x), flatten(z)))

    def _check(self, X: PyTree, name: str) -> None:
        for leaf in jax.tree.leaves(X):
            if (row := first_bad_row(leaf < 0)) is not None:
                raise ValueError(
                    f"{name} has {np.min(leaf[row])} in row {row}, but Brownian is a kernel only for "
                    "x ≥ 0. Shift the data so that no feature is negative."
                )
