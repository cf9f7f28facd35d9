"""Tests that a kernel is symmetric and positive semidefinite."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import (
    Batch,
    Tensor,
    callers_dtype,
    count_rows,
    fetch,
    jit,
    namespace,
    require_concrete,
    take_rows,
)
from ..core.checks import first_nonfinite_row
from ..kernels import Kernel, KernelLike, Points, prepare
from ..kernels.parameters import parameters
from ..linalg.lowrank import Factor
from .matrix import matrix
from .span import Span

# The eigenvalue test costs the cube of this.
_SAMPLE = 2048
_ASYMMETRY = 1000  # In roundings.
_REMEDY = (
    "Such a function defines no norm and no optimum. Use a built-in kernel, a sum or product of them, "
    "or an inner product of features."
)


class NotDefinite(ValueError):
    """The matrix is no kernel's, to within its rounding."""


def check_kernel(kernel: KernelLike, X: Batch) -> None:
    """Raise `ValueError` unless on X the kernel is symmetric, positive semidefinite and has finite gradients.

    Of more than 2,048 points, a fixed random sample of that size is tested.
    """
    kernel, points = prepare(kernel, X)
    require_concrete("check_kernel", kernel, points)
    rows = require_valid_kernel(kernel, points)
    by_parameter, by_point = _gradients(kernel, take_rows(points, rows))
    gradients: dict[str, Any] = parameters(by_parameter)
    gradients["X"] = np.array([np.sum(np.asarray(g)) for g in by_point])
    if broken := [name for name, value in gradients.items() if not np.isfinite(value).all()]:
        raise ValueError(
            f"kernel has a nan or inf gradient in {' and '.join(broken)}. The usual cause is a root or a "
            "norm of 0 at x = z; guard it, as in jnp.where(s > 0, jnp.sqrt(jnp.where(s > 0, s, 1)), 0)."
        )


@jit
def _gradients(kernel: Kernel, points: Points) -> tuple[Kernel, list[Array]]:
    total = lambda kernel, points: jnp.sum(matrix(kernel, points, None))
    by_parameter, by_point = jax.grad(total, (0, 1), allow_int=True)(kernel, points)
    return by_parameter, [g for g in jax.tree.leaves(by_point.values) if g.dtype != jax.dtypes.float0]


def require_valid_kernel(kernel: Kernel, points: Points, name: str = "X") -> np.ndarray:
    """Test the kernel on a sample of the points, and return their row numbers."""
    rows = _sample(count_rows(points.values), np.random.default_rng(0))
    _require_valid_matrix(np.asarray(matrix(kernel, take_rows(points, rows), None)), rows, name)
    return rows


def require_valid_span(
    span: Span, count: int, factor: Callable[[], Factor] | None, rng: np.random.Generator
) -> None:
    """Test a principal submatrix of the first `count` rows, with those that the factor has made suspect."""
    diagonal, rows = np.asarray(span.diagonal), _sample(count, rng)
    if factor is not None and len(rows) < count:
        overshoot = fetch(factor().residual)[1] / np.maximum(abs(diagonal), np.finfo(diagonal.dtype).tiny)
        suspects = np.argsort(overshoot[:count])[: _SAMPLE // 2]
        rows = np.union1d(suspects, rng.permutation(np.setdiff1d(rows, suspects))[: _SAMPLE // 2])
    K = np.asarray(_submatrix(span, np.resize(rows, min(len(diagonal), _SAMPLE))))
    _require_valid_matrix(K[: len(rows), : len(rows)], rows, "centers" if factor is None else "X")


def is_valid_span(span: Span, rng: np.random.Generator) -> Array:
    """The same test on a smaller sample, for a traced span."""
    rows = _sample(len(span.diagonal), rng)
    K = _submatrix(span, rows[:: -(-len(rows) // 512)])
    scale = jnp.sqrt(jnp.abs(jnp.diagonal(K)))
    scale = jnp.where(scale > 0, scale, 1)
    unit, eps = K / scale[:, None] / scale[None], float(np.finfo(np.float32).eps)
    symmetric = jnp.all(jnp.abs(unit - unit.T) <= _ASYMMETRY * eps)
    return symmetric & jnp.all(jnp.isfinite(jnp.linalg.cholesky(_lifted(unit, eps))))


def _lifted(unit: Tensor, eps: float) -> Any:
    """A matrix with unit diagonal, plus as much of I as rounding can take from its eigenvalues."""
    xp = namespace(unit)
    return unit + eps * (500 * len(unit) ** 0.5 + 2 * xp.linalg.norm(unit)) * xp.eye(len(unit))


@jit
def _submatrix(span: Span, rows: Array) -> Array:
    batches = jnp.resize(rows, (-(-len(rows) // 32), 32))
    return jax.lax.map(lambda batch: span.rows(batch)[:, rows], batches).reshape(-1, len(rows))[: len(rows)]


def _sample(n: int, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.permutation(n)[:_SAMPLE])


def _require_valid_matrix(K: np.ndarray, rows: np.ndarray, name: str = "X") -> None:
    if (bad := first_nonfinite_row(K)) is not None:
        raise ValueError(
            f"kernel gives nan or inf in row {rows[bad]} of {name}. Scale X to about unit size, "
            "and look for a division by 0 or a root of a negative number."
        )
    # A matrix that was computed in float32 keeps that rounding when it is promoted.
    # A fit can then go back to float32, if that is the caller's.
    single = callers_dtype() == K.dtype and np.all(np.abs(K) < 1e38) and np.all(K.astype("f") == K)
    eps = float(np.finfo(np.float32 if single else K.dtype).eps)
    K = K.astype(float)
    scale = np.sqrt(np.abs(np.diag(K)))
    scale[scale == 0] = scale.max() or np.sqrt(np.abs(K).max()) or 1.0
    unit = K / np.outer(scale, scale)  # So that rows of small values count as much as the others.
    i, j = np.unravel_index(np.argmax(np.abs(unit - unit.T)), K.shape)
    if abs(unit[i, j] - unit[j, i]) > _ASYMMETRY * eps:
        raise NotDefinite(
            f"kernel is not symmetric: on rows {rows[i]} and {rows[j]} of {name} it gives {K[i, j]:.6g} one "
            f"way round and {K[j, i]:.6g} the other. {_REMEDY}"
        )
    try:
        np.linalg.cholesky(_lifted(unit, eps))
    except np.linalg.LinAlgError:
        lowest, *_, highest = np.linalg.eigvalsh(K)[[0, -1]]
        raise NotDefinite(
            f"kernel is not positive semidefinite: the eigenvalues of its matrix on {len(K)} rows of {name} "
            f"run from {lowest:.4g} to {highest:.4g}. {_REMEDY}"
        ) from None
