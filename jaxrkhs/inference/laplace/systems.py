"""Solves with A = J + S K Sᵀ, where D = Sᵀ J S. Arrays come and go on the host, in float64."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array

from ...core import PyTree, dot, epsilon, jit, retyped, to_device, working_dtype
from ...core.padding import padded_size, take
from ...linalg.cg import ConjugateGradients, Estimate, Progress
from ...linalg.lowrank import Factor, least_lift
from ...operators.span import Span
from ...problem.system import Rotation, System, system_in
from .curvature import Blocks
from .prior import Prior

_RANK, _TOTAL_RANK, _RANK_STEP = 2048, 4096, 128  # Of the preconditioner: for one output, and for all.
_MEMORY = 2**29  # Bytes for K, if it fits, and for its factor.
_MOST_STEPS = 1000


class Solved(NamedTuple):
    """With a column for each right side b."""

    x: np.ndarray
    residual: np.ndarray  # b − A x.
    excess: np.ndarray  # A bound on residualᵀ A⁻¹ residual.


class Direct:
    """By A = L J Lᵀ. That exists if the posterior's precision is positive definite, and else it raises."""

    def __init__(self, prior: Prior, S: Blocks, signs: np.ndarray) -> None:
        K = prior.matrix()
        self.diagonal, self._order = K.diagonal().copy(), np.argsort(-signs, stable=True)
        A = S.times(S.times(K).T)
        del K
        A[np.diag_indices_from(A)] += signs
        self._signs, split = signs[self._order, None], np.sum(signs > 0)
        if split == len(A):
            self._lower = scipy.linalg.cholesky(A.T, lower=True, overwrite_a=True)
            return
        A = A[np.ix_(self._order, self._order)]
        top = np.linalg.cholesky(A[:split, :split])
        side = scipy.linalg.solve_triangular(top, A[:split, split:], lower=True)
        bottom = np.linalg.cholesky(side.T @ side - A[split:, split:])
        self._lower = np.block([[top, np.zeros(side.shape)], [side.T, bottom]])

    def solve(self, b: np.ndarray, variance: np.ndarray, tol: float) -> Solved:
        half, x = scipy.linalg.solve_triangular, np.empty(b.shape)
        forward = self._signs * half(self._lower, b[self._order], lower=True, check_finite=False)
        x[self._order] = half(self._lower, forward, lower=True, trans="T", check_finite=False)
        return Solved(x, np.zeros(b.shape), np.zeros(b.shape[1]))


class _Parts(NamedTuple):
    spans: tuple[Span, ...]
    factors: tuple[Factor, ...]  # With no residual, so that the preconditioner lies below A.
    V: Rotation
    D: Array

    def system(self, root: PyTree = None) -> System:
        no_basis = jnp.zeros((len(self.D), 1), self.D.dtype)
        return system_in(self.spans, no_basis, self.factors, self.V, self.D, root, mapped=True)


class Iterative:
    """By conjugate gradients, for a semidefinite D. A preconditioner below A bounds their error."""

    def __init__(self, prior: Prior, values: np.ndarray, vectors: Blocks) -> None:
        design, c = retyped(prior.design), prior.outputs if prior.weights is None else 1
        rank = max(min(_RANK, _TOTAL_RANK // c), 1)
        copies = 4 * len(prior.kernels) * working_dtype().itemsize
        built = design.build(None, max(_MEMORY, copies * design.size * rank))
        rows = [each.low_rank(rank).F for each in built]
        used = max(int(np.asarray(F).any(1).sum()) or 1 for F in rows)
        zeros = to_device(np.zeros(design.size))
        factors = tuple(Factor(F, zeros, None) for F in take(rows, slice(used + -used % _RANK_STEP)))
        each = np.stack([own.span.diagonal for own in built], 1, dtype=float)
        self.diagonal = np.broadcast_to(each, (len(each), c)).ravel()

        V, D = Rotation(tuple(map(to_device, vectors.stacks))), values.reshape(-1, c) if c > 1 else values
        self._parts = _Parts(tuple(own.span for own in built), factors, V, to_device(D))
        self._root = _root(self._parts)

    def solve(self, b: np.ndarray, variance: np.ndarray, tol: float) -> Solved:
        """Until `excess` is within `tol` of what x leaves of each `variance`."""
        count = b.shape[1]
        columns = np.arange(padded_size(count)) % count
        found = _iterate(self._parts, self._root, *map(to_device, (b.T[columns], variance[columns], tol)))
        return Solved(*(np.asarray(own, float)[:count].T for own in found))


@jit
def _root(parts: _Parts) -> PyTree:
    return parts.system().root


@jit
def _iterate(parts: _Parts, root: PyTree, b: Array, variance: Array, tol: Array) -> tuple[Array, ...]:
    system, S = parts.system(root), jnp.sqrt(D := parts.D.ravel())
    apply, lift = lambda v: (v + S * system.matvec(S * v), (v, 0)), 1 + least_lift(D, system.diagonal)

    def with_excess(now: Estimate) -> Estimate:
        (x, _), r = now
        return Estimate((x, lift * jnp.abs(dot(r, system.precondition(r))) + 4 * epsilon(r) * dot(r, r)), r)

    def solve(b: Array, variance: Array) -> tuple[Array, ...]:
        def is_enough(now: Estimate, _: Array) -> Array:
            (x, excess), residual = now
            left = jnp.abs(variance - dot(x, b + residual))
            return excess <= jnp.maximum(tol * left, epsilon(b) * variance)

        method = ConjugateGradients(apply, system.precondition, is_enough, with_excess, max_steps=_MOST_STEPS)
        (x, excess), residual = method.run(Progress.begin((jnp.zeros_like(b), variance), b)).best
        return x, residual, excess

    return jax.vmap(solve)(b, variance)
