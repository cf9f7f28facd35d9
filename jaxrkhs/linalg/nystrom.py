"""The kernel of the span of some centres Z, as an operator.

That span is itself a kernel's space, with the features Φ(x) = T k(Z, x) where TᵀT inverts K_ZZ. So a fit
within it is an exact fit with the matrix ΦΦᵀ, and every method and bound applies. The operator's rows are the
n points followed by the centres. Those m extra rows let α express any function of the span directly.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..core.arrays import dot, epsilon, norm, safe_divide
from ..core.compiling import jit
from ..kernels.base import Kernel
from ..kernels.points import Points
from .blocks import Visit, make_grid, times_transpose
from .layout import Layout
from .lowrank import Factor, factorise
from .operators import Operator, Product, Stored, root_mean_squares
from .slabs import Rows, Slab, make_slab
from .symmetry import whole


class Restricted(Operator):
    """Its `diagonal` and `row_size` are estimates: the true ones would cost n m² operations."""

    slab: Slab  # k(X, Z).
    inner: Array  # k(Z, Z).
    T: Array  # The features come in order of importance. Those beyond the numerical rank are 0.

    @property
    def extra(self) -> int:
        return len(self.inner)

    def sweep(self, visit: Visit, *vectors: Array) -> Any:
        """visit(K, *vectors), where K is the kernel between all the rows and the centres."""
        rows, total = self.slab.sweep(visit, *(v[: -self.extra] for v in vectors))
        more, rest = visit(self.inner, *(v[-self.extra :] for v in vectors))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), rows, more), jax.tree.map(jnp.add, total, rest)

    def pull(self, v: Array) -> Array:
        """Φᵀv."""
        return dot(self.T, self.sweep(lambda K, v: (None, times_transpose(K, v)), v)[1])

    def coefficients(self, v: Array) -> Array:
        """The function Φ Φᵀ v as weights on the centres."""
        c = times_transpose(self.T, self.pull(v))
        # T has no derivative of its own. This term is 0, and carries the derivative of K_ZZ⁻¹.
        change = dot(self.inner - jax.lax.stop_gradient(self.inner), c)
        return c - times_transpose(self.T, dot(self.T, change))

    def evaluate(self, c: Array) -> Array:
        return self.sweep(lambda K: (dot(K, c), None))[0]

    def matvec(self, v: Array) -> Array:
        return self.evaluate(self.coefficients(v))

    def multiply(self, v: Array, sparse: bool = False) -> Product:
        # The weights on the centres can be far larger than v, and their terms then cancel.
        c = self.coefficients(v)
        sizes = 2 * epsilon(v) * jnp.sqrt(jnp.sum(c**2, 0))
        blur = jnp.maximum(self.rounding(v), jnp.tensordot(self.row_size, sizes, 0, precision="highest"))
        errors = jnp.concatenate([v * blur, c * blur[-self.extra :]])
        return Product(self.evaluate(c), blur, norm(errors.ravel()))

    def rows(self, index: Array) -> Array:
        n = len(self.diagonal) - self.extra
        near = jnp.where((index < n)[:, None], self.slab.take(jnp.minimum(index, n - 1)), self.inner[index - n])
        return self.evaluate(times_transpose(self.T, dot(self.T, near.T))).T

    def among_centres(self) -> Stored:
        return Stored(self.diagonal[-self.extra :], self.row_size[-self.extra :], self.inner)

    def over(self, kernel: Kernel, X: Rows, Z: Points, layout: Layout | None) -> "Restricted":
        """The same operator, recomputed at each use so that it has derivatives in the arguments."""
        slab, inner = make_slab(kernel, X, Z, False, layout), whole(make_grid(kernel, Z, None))
        return Restricted(self.diagonal, self.row_size, slab, inner, self.T)


@jit
def restrict(
    kernel: Kernel, X: Rows, Z: Points, noise: Array, layout: Layout | None, *, store: bool
) -> Restricted:
    """`noise` holds a standard exponential variate for each centre."""
    inner = whole(make_grid(kernel, Z, None))
    own = jnp.diagonal(inner)

    def measure(K: Array) -> tuple[tuple[Array, Array], None]:
        size, nearest = root_mean_squares(K), jnp.max(K * K * safe_divide(1, own)[None], 1)
        return (jnp.maximum(nearest, size), size), None

    slab, T = make_slab(kernel, X, Z, store, layout), _whiten(Stored(own, own, inner), noise)
    sizes, _ = Restricted(own, own, slab, inner, T).sweep(measure)
    return Restricted(*sizes, slab, inner, T)


@jit
def coefficients(operator: Restricted, v: Array) -> Array:
    return operator.coefficients(v)


def _whiten(inner: Stored, noise: Array) -> Array:
    """T with T K Tᵀ = I on K's numerical range. A centre that the others explain gets a column of zeros."""
    m = len(noise)
    F, _, pivots = factorise(inner, noise, rank=m, thorough=True)
    identity, kept = jnp.eye(m, dtype=F.dtype), pivots >= 0
    upper = jnp.where(kept[None], F[:, pivots], identity)
    inverse = jax.scipy.linalg.solve_triangular(upper, identity, trans="T", lower=False)
    place = jnp.full(m, m, jnp.int32).at[jnp.where(kept, pivots, m)].set(jnp.arange(m, dtype=jnp.int32), mode="drop")
    return jnp.where(kept[:, None], inverse, 0).at[:, place].get(mode="fill", fill_value=0)


@jit
def leading_features(operator: Restricted, *, rank: int) -> Factor:
    def split(K: Array) -> tuple[tuple[Array, Array], None]:
        features = dot(K, operator.T.T)
        return (features[:, :rank], jnp.sum(features[:, rank:] ** 2, 1)), None

    F, residual = operator.sweep(split)[0]
    return Factor(F.T, residual, None)
