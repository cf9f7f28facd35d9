"""Elements of the space that data define: the interpolant of values, and the mean of a sample."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Batch, dot, epsilon, jit, norm, safe_divide, take_rows
from ..core.batches import require_aligned
from ..core.checks import as_numeric
from ..core.errors import PrecisionWarning, warn
from ..core.memory import apparent_rows
from ..core.times import keeping_times
from ..core.tracing import frozen, if_concrete, poisoned, surely
from ..kernels import KernelLike, prepare
from ..linalg.eigen import Eigenpairs, plan_eigenpairs
from ..operators.gram import as_coefficients, diagonal, matvec
from .decompose import exact_rank
from .function import Function
from .measures import Continuous, Empirical, Measure
from .membership import judge_series
from .spectral import WeightedGram, eigenpairs
from .values import grain

# The most nodes at which a mean embedding is checked, so that the check is not quadratic in a large grid.
_PROBES = 4096


def interpolate(kernel: KernelLike, X: Batch, y: Batch) -> Function:
    """The function of least norm with f(X[i]) = y[i], for y of shape (n,) or (n, c).

    It raises if the space has no such function, and warns if rounding hides it. Under jit, a function that
    misses y is NaN. It diagonalises K, so for many points or noisy values use `rk.fit`.
    """
    advice = "Use rk.fit with a small penalty, which does not store K."
    plan_eigenpairs(apparent_rows(X), None, advice)
    kernel, points = prepare(kernel, X)
    require_aligned(X=X, y=y)
    targets = as_coefficients(y, "y", points)
    A, Y = WeightedGram(kernel, points, jnp.ones(len(targets))), targets.reshape(len(targets), -1)
    pairs = eigenpairs(A, None, advice)
    alpha = _solve(A, pairs, Y)
    misfit = _misfit(*frozen((A, alpha, Y)))
    rounding = grain(as_numeric(y, "y"))
    missed = ~(misfit <= rounding**0.4)
    _check_interpolant(*frozen((A, Y)), pairs, misfit, missed, rounding)
    return Function(kernel, points, poisoned(alpha.reshape(targets.shape), missed))


@if_concrete
def _check_interpolant(
    A: WeightedGram, Y: Array, pairs: Eigenpairs, misfit: Array, missed: Array, rounding: float
) -> None:
    rank = exact_rank(A)
    findings = [judge_series(pairs, column, rounding, rank, None) for column in Y.T]
    if any(found.diverging for found in findings):
        raise ValueError(
            f"No function in the kernel's space takes the values y: K has rank {rank} on {len(Y)} points, "
            "and y lies outside its range. Merge repeated points, or use a richer kernel, or rk.fit."
        )
    if missed or not all(found.converging for found in findings):
        warn(
            f"The interpolant is beyond {Y.dtype}, if there is one: this function misses y by "
            f"{misfit:.2g} of its size, and its norm may be too small. Shorten the lengthscale, or use "
            "rk.fit.",
            PrecisionWarning,
        )


@jit
def _solve(A: WeightedGram, pairs: Eigenpairs, Y: Array) -> Array:
    """K⁺Y. Its derivatives come from Kα = Y, and not through the eigenvectors."""
    inverse = lambda B: dot(pairs.vectors, safe_divide(dot(pairs.vectors.T, B), pairs.values[:, None]))
    return jax.lax.custom_linear_solve(A.times, Y, lambda _, B: inverse(B), symmetric=True)


@jit
def _misfit(A: WeightedGram, alpha: Array, Y: Array) -> Array:
    return jnp.max(safe_divide(jnp.max(jnp.abs(A.times(alpha) - Y), 0), jnp.max(jnp.abs(Y), 0)))


def mean_embedding(kernel: KernelLike, X: Batch) -> Function:
    """The mean of k(x, ·) over a sample X, or its integral under a measure. ⟨f, it⟩ is the mean of f.

    If a measure's nodes are too few for about 1%, a `PrecisionWarning` says so; under jit it is NaN.
    """
    f = Function(*_as_measure(X)._prepare(kernel, "X"))
    if not isinstance(X, Continuous):
        return f
    coarse = _check_nodes(_shuffled(f, _PROBES), f, _other_rule(f, X), "mean embedding")
    return Function(f.kernel, f._points, poisoned(f.alpha, coarse))


@keeping_times
def mmd(kernel: KernelLike, X: Batch, Z: Batch) -> Array:
    """The maximum mean discrepancy: the distance between the mean embeddings of two samples or measures.

    It does not store K. This is the plain estimate, so samples of one distribution give about 1/√n, not 0.
    If a measure's nodes are too few for about 1%, a `PrecisionWarning` says so; under jit it is NaN.
    """
    first = Function(*_as_measure(X)._prepare(kernel, "X"))
    second = Function(first.kernel, *_as_measure(Z)._prepare_like(first.kernel, first._points, "Z", "X"))
    # Mixed, the two samples cancel as the sums go, which keeps the digits of a small difference.
    f = _shuffled(first - second)
    if not isinstance(X, Continuous) and not isinstance(Z, Continuous):
        return f.norm()
    other = _shuffled(_other_rule(first, X) - _other_rule(second, Z))
    return poisoned(f.norm(), _check_nodes(f, f, other, "MMD"))


def _as_measure(X: Batch) -> Measure:
    return X if isinstance(X, Measure) else Empirical(X)


def _shuffled(f: Function, most: int | None = None) -> Function:
    order = np.random.default_rng(0).permutation(len(f.alpha))[:most]
    return Function(f.kernel, *take_rows((f._points, f.alpha), order))


def _other_rule(f: Function, X: Batch) -> Function:
    """f, the embedding of X, by other nodes if X has any."""
    return Function(f.kernel, *X._second_opinion(f.kernel, f._points)) if isinstance(X, Continuous) else f


def _check_nodes(probe: Function, f: Function, other: Function, name: str) -> Array:
    """Whether f and its version by other nodes differ along `probe`; and if so, a warning."""
    if surely(coarse := _differ(*frozen((probe, f, other)))):
        warn(
            f"The {name} may be off by over 1%, because the nodes are too few for this kernel. Give the "
            "measure more nodes, or lengthen the lengthscale.",
            PrecisionWarning,
        )
    return coarse


@jit
def _differ(probe: Function, f: Function, other: Function) -> Array:
    # ‖f‖ by one rule or the other would not do: nodes that are too far apart inflate both alike.
    own, cross = (dot(probe.alpha, matvec(f.kernel, probe._points, g._points, g.alpha)) for g in (f, other))
    left, right = (g.alpha * jnp.sqrt(diagonal(f.kernel, g._points)) for g in (probe, f))
    rounding = 4 * epsilon(own) * norm(left) * jnp.sum(jnp.abs(right))
    return jnp.abs(own - cross) > 0.01 * jnp.abs(own) + rounding
