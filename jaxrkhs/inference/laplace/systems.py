"""Solves with A = J + S K Sᵀ, where D = Sᵀ J S. Arrays come and go on the host, in float64."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array

from ...core import dot, epsilon, jit, retyped, to_device, working_dtype
from ...core.padding import padded_size, take
from ...linalg.cg import ConjugateGradients, Estimate, Progress
from ...operators.span import Span, by_kernel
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


class _System(NamedTuple):
    spans: tuple[Span, ...]
    factors: tuple[Array, ...]  # For each span, F with FᵀF below K.
    S: Blocks
    S_transpose: Blocks
    core: Array  # Woodbury's, as the inverse of a Cholesky factor.


class Iterative:
    """By conjugate gradients, for a semidefinite D. A preconditioner below A bounds their error."""

    def __init__(self, prior: Prior, D: Blocks, S: Blocks, S_transpose: Blocks) -> None:
        design, dtype = retyped(prior.design), working_dtype()
        self._outputs = c = prior.outputs if prior.weights is None else 1
        rank = max(min(_RANK, _TOTAL_RANK // c), 1)
        copies = 4 * len(prior.kernels) * dtype.itemsize
        built = design.build(None, max(_MEMORY, copies * design.size * rank))
        factors = [each.low_rank(rank).F for each in built]
        used = max(int(np.asarray(F).any(1).sum()) or 1 for F in factors)
        factors = take(factors, slice(used + -used % _RANK_STEP))
        each = np.stack([own.span.diagonal for own in built], 1, dtype=float)
        self.diagonal = np.broadcast_to(each, (len(each), c)).ravel()

        features = lambda rows: (
            [np.asarray(take(F, (..., rows)), float).T for F in factors] * (c // len(built))
        )
        inner = D.between(features, c, np.zeros((len(self.diagonal), 0)))
        # This bounds the condition number, so that Woodbury's subtraction keeps some digits.
        inner[np.diag_indices_from(inner)] += 1 + 4 * np.finfo(dtype).eps * np.trace(inner)
        parts = factors, S, S_transpose, inverse_cholesky(inner)
        self._system = _System(tuple(own.span for own in built), *jax.tree.map(to_device, parts))

    def solve(self, b: np.ndarray, variance: np.ndarray, tol: float) -> Solved:
        """Until `excess` is within `tol` of what x leaves of each `variance`."""
        count = b.shape[1]
        columns = np.arange(padded_size(count)) % count
        given = map(to_device, (b.T[columns], variance[columns], tol))
        found = _iterate(self._system, *given, outputs=self._outputs)
        return Solved(*(np.asarray(own, float)[:count].T for own in found))


@jit
def _iterate(system: _System, b: Array, variance: Array, tol: Array, *, outputs: int) -> tuple[Array, ...]:
    spans, factors, S, S_transpose, core = system
    into = lambda v: S_transpose.times(v[:, None]).reshape(-1, outputs)
    back = lambda V: S.times(V.reshape(-1, 1))[:, 0]
    apply = lambda v: (v + back(by_kernel(lambda span, own: span.matvec(own), spans, into(v))), v)
    reduce = lambda v: dot(core, by_kernel(dot, factors, into(v)).T.ravel())
    expand = lambda u: back(
        by_kernel(lambda F, own: dot(F.T, own), factors, dot(u, core).reshape(outputs, -1).T)
    )

    def excess(r: Array) -> Array:
        return jnp.abs(dot(r, r) - jnp.sum(reduce(r) ** 2)) + 4 * epsilon(r) * dot(r, r)

    def solve(b: Array, variance: Array) -> tuple[Array, ...]:
        def is_enough(now: Estimate, _: Array) -> Array:
            left = jnp.abs(variance - dot(now.x, b + now.residual))
            return excess(now.residual) <= jnp.maximum(tol * left, epsilon(b) * variance)

        method = ConjugateGradients(apply, lambda v: v - expand(reduce(v)), is_enough, max_steps=_MOST_STEPS)
        x, residual = method.run(Progress.begin(jnp.zeros_like(b), b)).best
        return x, residual, excess(residual)

    return jax.vmap(solve)(b, variance)


def inverse_cholesky(A: np.ndarray) -> np.ndarray:
    """T with TᵀT = A⁻¹. It raises `LinAlgError` unless A is positive definite."""
    return scipy.linalg.solve_triangular(np.linalg.cholesky(A), np.eye(len(A)), lower=True)
