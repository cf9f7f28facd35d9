"""`mercer`: diagonalise a kernel's integral operator, and estimate the error of doing so."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, dot, frozen, is_eager, is_traced, jit_briefly, poisoned, safe_divide, surely
from ..core.checks import as_count
from ..core.devices import on_one_device
from ..core.errors import PrecisionWarning, warn
from ..core.memory import apparent_rows
from ..core.padding import take
from ..core.progress import progress_bar
from ..kernels import KernelLike, Points
from ..kernels.explicit import rank_bound
from ..linalg.eigen import Eigenpairs, plan_eigenpairs
from ..operators.gram import diagonal, matvec
from .measures import Continuous, Measure
from .mercer import Mercer
from .spectral import WeightedGram, eigenpairs, with_derivative

# The estimated error of quadrature, relative to an eigenvalue, that earns a warning.
_COARSE = 0.05
_TOO_LARGE = "Pass a smaller rank, which does not store K, or use fewer points."


@on_one_device
def mercer(
    kernel: KernelLike, measure: Measure, rank: int | None = None, *, progress: bool | None = None
) -> Mercer:
    """Diagonalise (L g)(x) = ∫ k(x, z) g(z) dμ(z).

    Args:
        kernel: a kernel, or a function of one pair of points.
        measure: one of `rk.measures`.
        rank: the number of modes. On many points, K is then never stored. Modes beyond the numerical rank
            are 0. By default there are as many as the numerical rank; under jit and vmap, where shapes
            cannot depend on values, as many as there are points.
        progress: whether to show a clock on long work. By default, only in a terminal or a notebook.

    The eigenvalues have first derivatives in the kernel and the measure.
    """
    if not isinstance(measure, Measure):
        raise TypeError(
            f"measure is of type {type(measure).__name__}. Pass one of rk.measures, such as Counting(X) for "
            "the eigenvalues of K, or Uniform(0, 1)."
        )
    rank = None if rank is None else as_count(rank, "rank")
    plan_eigenpairs(apparent_rows(measure.points), rank, _TOO_LARGE)
    kernel, points, weights = measure._prepare(kernel, "measure.points")
    A, n = WeightedGram(kernel, points, jnp.sqrt(weights)), len(weights)
    if rank is not None and rank > n:
        raise ValueError(f"rank is {rank}, but the measure has {n} points. Ask for at most that many.")
    with progress_bar(progress, None, "mercer"):
        pairs = eigenpairs(A, rank, _TOO_LARGE)
    complete, count = len(pairs.values) == n, rank or n
    if not is_traced(pairs):
        nonzero = int(np.count_nonzero(pairs.values))
        complete, count = complete or nonzero < len(pairs.values), rank or nonzero
        pairs = _first(pairs, max(count, nonzero, 1))
    shown, bound = _first(pairs, count), exact_rank(A)
    errors = safe_divide(shown.cutoff, shown.values)
    values = with_derivative(shown.values, shown.vectors, A)
    resolved = None
    if isinstance(measure, Continuous):
        other = frozen(measure._second_opinion(kernel, points))
        if bound == n or bound != exact_rank(WeightedGram(kernel, *other)):
            bound = None  # That is the rank on the nodes, and not of the operator.
        quadrature, resolved = _quadrature_errors(frozen(A), pairs, *other)
        errors += quadrature[:count]
        values = _check_nodes(values, errors, shown, rank or 1, measure.nodes)
    trace = dot(weights, diagonal(kernel, points))
    return Mercer(values, errors, trace, A, pairs, resolved, bound, complete)


def exact_rank(A: WeightedGram) -> int | None:
    """What the kernel's formula says of the rank. None if the values are traced."""
    kernel, points, _ = frozen(A)
    if not is_eager(kernel, points):
        return None
    # Points that differ only in the digits which the cast dropped are distinct too.
    return None if points.source.delicate else rank_bound(kernel, points.values)


def _first(pairs: Eigenpairs, count: int) -> Eigenpairs:
    values, vectors = take(pairs[:2], (..., slice(count)))
    return Eigenpairs(values, vectors, pairs.cutoff)


@jit_briefly
def _quadrature_errors(A: WeightedGram, pairs: Eigenpairs, points: Points, weights: Array) -> PyTree:
    """How far each eigenfunction is from unit norm under other nodes; and how many leading ones to trust."""
    alpha = A.root[:, None] * safe_divide(pairs.vectors, pairs.values[None])
    squares = dot(weights, matvec(A.kernel, points, A.points, alpha) ** 2)
    errors, eighth = jnp.where(pairs.values > 0, jnp.abs(squares - 1), 0), len(A.root) // 8
    # On a line, an eighth of the modes hold. On a grid, those along one axis run out of nodes sooner.
    flat = (errors > 2 * _COARSE) & (pairs.values > 100 * pairs.cutoff)
    return errors, jnp.min(jnp.where(flat, jnp.arange(len(flat)), eighth), initial=eighth)


def _check_nodes(values: Array, errors: Array, pairs: Eigenpairs, count: int, nodes: int) -> Array:
    """Warn if the nodes are too few for the first `count` modes. Under jit, those eigenvalues are NaN."""
    coarse = (errors > _COARSE) & (pairs.values > 100 * pairs.cutoff) & (np.arange(len(errors)) < count)
    if surely(coarse.any()):
        j = int(np.argmax(coarse))
        warn(
            f"With nodes={nodes}, eigenvalues[{j}] may be off by {errors[j]:.0%} or more, as may later ones; "
            "see errors. Give the measure more nodes, or ask for a smaller rank or a longer lengthscale.",
            PrecisionWarning,
        )
    return poisoned(values, coarse)
