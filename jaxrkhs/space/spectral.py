"""Eigenpairs of R K R for a diagonal R, and their derivatives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core import PyTree, dot, frozen, is_eager, jit_briefly, safe_divide
from ..core.checks import first_nonfinite_row
from ..kernels import Kernel, Points
from ..linalg.eigen import Eigenpairs, plan_eigenpairs, tidy_eigenpairs, top_eigenpairs
from ..operators.definite import require_valid_kernel
from ..operators.gram import diagonal, matvec
from ..operators.matrix import matrix


class WeightedGram(NamedTuple):
    """A = diag(root) K diag(root)."""

    kernel: Kernel
    points: Points
    root: Array

    def times(self, V: Array) -> Array:
        return self.root[:, None] * matvec(self.kernel, self.points, None, self.root[:, None] * V)


def eigenpairs(A: WeightedGram, count: int | None, advice: str) -> Eigenpairs:
    """At least the top `count` pairs, or all n. They carry no derivatives.

    What would raise or warn gives NaN on traced inputs. `advice` is for a problem that is too large.
    """
    A, n = frozen(A), len(A.root)
    block, dense = plan_eigenpairs(n, count, advice)
    own = diagonal(A.kernel, A.points)
    if (row := first_nonfinite_row(own)) is not None:
        raise ValueError(
            f"kernel gives nan or inf at point {row}. Scale the points to about unit size; in a kernel of "
            "your own, look for a division by 0."
        )
    if not A.kernel._proven() and is_eager(A):
        require_valid_kernel(A.kernel, A.points)
    if dense or count is None:
        pairs = _all_pairs(A)
    else:
        unit = A._replace(root=safe_divide(A.root, jnp.sqrt(trace := dot(own, A.root**2))))
        pairs = top_eigenpairs(unit.times, trace, n, count, block)
    if first_nonfinite_row(pairs.values) is not None:
        raise ValueError(
            f"On these points the kernel is not positive semidefinite, or it overflows {A.root.dtype}. "
            "Scale the points to about unit size; rk.check_kernel tells more."
        )
    return pairs


@jit_briefly
def _all_pairs(A: WeightedGram) -> Eigenpairs:
    M = A.root[:, None] * matrix(A.kernel, A.points, None) * A.root[None]
    values, vectors = jnp.linalg.eigh(M)
    symmetric = jnp.max(jnp.abs(M - M.T)) <= 1e-3 * jnp.max(jnp.abs(M))
    return tidy_eigenpairs(values[::-1], vectors[:, ::-1], symmetric)


@jax.custom_jvp
def with_derivative(values: Array, vectors: Array, A: WeightedGram) -> Array:
    """The eigenvalues, with dλ = uᵀ dA u. That needs no gap between them, and does not store K."""
    return values


@with_derivative.defjvp
def _with_derivative_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    values, vectors, A = primals
    U = without_derivative(vectors, A)
    slope = jax.jvp(lambda A: jnp.sum(U * A.times(U), 0), (A,), (tangents[2],))[1]
    return with_derivative(values, vectors, A), slope


@jax.custom_jvp
def without_derivative(vectors: PyTree, A: WeightedGram) -> PyTree:
    """The eigenvectors. Differentiating them in A raises, where holding them fixed would be wrong."""
    return vectors


@without_derivative.defjvp
def _refuse(primals: PyTree, tangents: PyTree) -> Any:
    raise TypeError(
        "Eigenfunctions have no derivative in the kernel or the measure where eigenvalues meet, so only the "
        "eigenvalues can be differentiated, and only once. For the derivative of a norm, use "
        "rk.interpolate(kernel, X, y).norm(); to hold the decomposition fixed, use jax.lax.stop_gradient."
    )
