"""Mercer's theorem: k(x, z) = Σ_j λ_j ψ_j(x) ψ_j(z), with the ψ_j orthonormal in L²(μ)."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Batch, Module, Numbers, dot, epsilon, norm, safe_divide, safe_sqrt, show
from ..core.checks import as_count, as_parameter
from ..core.errors import PrecisionWarning, warn
from ..core.tracing import frozen, is_traced, namespace, poisoned, require_concrete, surely
from ..kernels import Kernel, prepare_like
from ..linalg.eigen import Eigenpairs
from ..operators.gram import diagonal
from .function import Function
from .membership import Finding, Membership, judge_series
from .spectral import WeightedGram, without_derivative
from .values import FunctionLike, values_at


class Mercer(Module):
    """The eigenvalues and eigenfunctions of (L g)(x) = ∫ k(x, z) g(z) dμ(z). `rk.mercer` makes one.

    Below, g is a `Function`, a `Solution`, a function of one point, or its values at the measure's points.
    """

    eigenvalues: Array  # Descending.
    errors: Array  # An estimate of each eigenvalue's relative error, from rounding and quadrature.
    _trace: Array
    _operator: WeightedGram
    _pairs: Eigenpairs  # All that were computed, which may be more than were asked for.
    _resolved: Array | None  # How many modes the nodes of a continuous measure can be trusted with.
    _exact_rank: int | None = eqx.field(static=True)
    _complete: bool = eqx.field(static=True)  # Whether `_pairs` reaches down to the cut-off.

    @property
    def kernel(self) -> Kernel:
        return self._operator.kernel

    @property
    def rank(self) -> Any:
        """The number of nonzero `eigenvalues`. Unless a rank was asked for, this is the numerical rank."""
        values = frozen(self.eigenvalues)
        return jnp.count_nonzero(values) if is_traced(values) else int(np.count_nonzero(values))

    @property
    def semi_axes(self) -> Array:
        """√λ_j. In L²(μ), the unit ball of the space is the ellipsoid with the axes √λ_j ψ_j."""
        return safe_sqrt(self.eigenvalues)

    @property
    def tail(self) -> Array:
        """The sum of the eigenvalues that are left out, which is the integral of `series_error`."""
        return jnp.maximum(self._trace - jnp.sum(self.eigenvalues), 0)

    def truncate(self, rank: int) -> "Mercer":
        """The same decomposition with only its first `rank` modes."""
        if (rank := as_count(rank, "rank")) > len(self.eigenvalues):
            raise ValueError(f"rank is {rank}, but there are {len(self.eigenvalues)} modes. Ask for fewer.")
        return dataclasses.replace(self, eigenvalues=self.eigenvalues[:rank], errors=self.errors[:rank])

    def eigenfunctions(self, X: Batch) -> Array:
        """ψ_j(X[i]) in row i and column j, at any points."""
        return self._expand(safe_divide(self._vectors(), self.eigenvalues[None]))(X)

    def features(self, X: Batch) -> Array:
        """Φ(x)_j = √λ_j ψ_j(x), in rows."""
        return self._expand(safe_divide(self._vectors(), self.semi_axes[None]))(X)

    def series(self, X: Batch, Z: Batch = None) -> Array:
        """The matrix Σ_j λ_j ψ_j(x) ψ_j(z) = Φ(x)·Φ(z)."""
        features = self.features(X)
        return dot(features, (features if Z is None else self.features(Z)).T)

    def series_error(self, X: Batch) -> Array:
        """e(x) = k(x, x) − ‖Φ(x)‖². At (x, z), `series` is within √(e(x) e(z)) of the kernel."""
        points = prepare_like(self.kernel, X, self._operator.points, "X", "the measure's set of points")
        return jnp.maximum(diagonal(self.kernel, points) - jnp.sum(self.features(X) ** 2, 1), 0)

    def apply(self, g: FunctionLike) -> Function:
        """L g, by the measure's own weights and not by the series."""
        return self._expand(self._weighted(g, "g")[0])

    def coefficients(self, g: FunctionLike) -> Array:
        """⟨g, ψ_j⟩ in L²(μ)."""
        return dot(self._weighted(g, "g")[0], self._vectors())

    def project(self, g: FunctionLike) -> Function:
        """Σ_j ⟨g, ψ_j⟩ ψ_j: the nearest function to g in L²(μ) within the span of these modes."""
        return self._expand(dot(self._vectors(), safe_divide(self.coefficients(g), self.eigenvalues)))

    def norm(self, g: FunctionLike) -> Array:
        """‖g‖ in the kernel's space on the measure's support. It is infinite if g does not belong.

        Where that cannot be settled to about 1%, a `PrecisionWarning` says so; under jit it is NaN.
        """
        coordinates, blemish = self._coordinates(g, "g")
        return norm(coordinates) + blemish

    def inner(self, g: FunctionLike, h: FunctionLike) -> Array:
        """⟨g, h⟩ = Σ_j ⟨g, ψ_j⟩ ⟨h, ψ_j⟩ / λ_j, for members g and h of the space."""
        (a, first), (b, second) = self._coordinates(g, "g"), self._coordinates(h, "h")
        for name, blemish in (("g", first), ("h", second)):
            if surely(blemish):
                raise ValueError(
                    f"{name} has infinite norm, so it has no inner products. Use project({name})."
                )
        return dot(a, b) + jnp.where(first + second == 0, 0, np.nan)

    def membership(self, g: FunctionLike) -> Membership:
        """Whether g belongs to the space. For a continuous measure this is evidence, and not proof."""
        coordinates, found = self._examine(g, "g")
        require_concrete("membership", found, remedy="Call it outside jit and vmap, or use norm.")
        verdict = "converging" if found.converging else "diverging" if found.diverging else "unresolved"
        return Membership(verdict, jnp.cumsum(coordinates**2)[: int(found.trusted)])

    def effective_dimension(self, lam: Numbers) -> Array:
        """Σ_j λ_j / (λ_j + lam). Under `Empirical`, the degrees of freedom of a squared-loss fit."""
        lam = as_parameter(lam, "lam")
        dimension = jnp.sum(self.eigenvalues / (self.eigenvalues + lam))
        tail = jnp.maximum(self.tail, epsilon(self._trace) * self._trace)  # Less than this rounds to 0.
        values, errors, tail, level, found = frozen((self.eigenvalues, self.errors, tail, lam, dimension))
        exact = self._exact_rank is not None and self.rank >= self._exact_rank
        unsure = jnp.where(exact, False, tail > 0.01 * level * found)
        unsure |= jnp.any((errors > 0.2) & (values > level))
        if surely(unsure):
            warn(
                f"At lam = {level:.3g} the effective dimension depends on eigenvalues that are left out or "
                "inaccurate, so it may be over 1% too small. Raise lam, rank or nodes.",
                PrecisionWarning,
            )
        return poisoned(dimension, unsure)

    def __repr__(self) -> str:
        return f"Mercer(kernel={self.kernel!r}, eigenvalues={show(self.eigenvalues)})"

    def _vectors(self) -> Array:
        return without_derivative(self._pairs.vectors, self._operator)[:, : len(self.eigenvalues)]

    def _weighted(self, g: FunctionLike, name: str) -> tuple[Array, float]:
        """The weights enter through their roots and never divide, since a normal's can be tiny."""
        values, grain = values_at(g, self.kernel, self._operator.points, name)
        return self._operator.root * values, grain

    def _expand(self, v: Array) -> Function:
        kernel, points, root = self._operator
        return Function(kernel, points, (root[:, None] if v.ndim > 1 else root) * v)

    def _examine(self, g: FunctionLike, name: str) -> tuple[Array, Finding]:
        """⟨g, ψ_j⟩ / √λ_j over all the modes that were computed, and what to make of them."""
        (v, grain), pairs = self._weighted(g, name), without_derivative(self._pairs, self._operator)
        if not self._complete and not is_traced(pairs):
            raise ValueError(
                f"A norm needs every mode, and only the first {len(pairs.values)} were computed. Leave out "
                f"rank; or use project({name}).norm(), which is a lower bound."
            )
        found = judge_series(pairs, v, grain, self._exact_rank, self._resolved)
        if not self._complete:
            found = found._replace(settled=found.settled & (pairs.values[-1] == 0))
        return safe_divide(dot(v, pairs.vectors), jnp.sqrt(pairs.values)), found

    def _coordinates(self, g: FunctionLike, name: str) -> tuple[Array, Any]:
        """Those of g in an orthonormal basis of the space; and 0, or the inf or NaN to add to its norm."""
        coordinates, found = self._examine(g, name)
        if surely(~found.settled):
            warn(
                f"The norm of {name} is beyond this precision: it is at least about "
                f"{norm(frozen(coordinates)):.4g}, and may be infinite. To see further, "
                f"{'raise nodes, or ' * (self._resolved is not None)}shorten the lengthscale.",
                PrecisionWarning,
            )
        return coordinates, poisoned(namespace(found).where(found.infinite, np.inf, 0), ~found.settled)
