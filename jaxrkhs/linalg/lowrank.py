"""Randomly pivoted Cholesky: K ≈ FᵀF from a few of its rows, with no jitter."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core.arrays import dot, epsilon
from ..core.compiling import jit
from .operators import Operator
from .small import inverse_root
from .support import sum_over_support

_BLOCK = 128


class Factor(NamedTuple):
    """K = FᵀF + R, where R is positive semidefinite. Rows of F beyond K's numerical rank are zero."""

    F: Array  # (rank, n)
    residual: Array  # The diagonal of R.


@jit
def factorise(operator: Operator, noise: Array, *, rank: int) -> Factor:
    """A factor of at most the given rank. `noise` holds n standard exponential variates."""
    diagonal = operator.diagonal
    n = len(diagonal)
    size = min(_BLOCK, rank)
    negligible = 32 * epsilon(diagonal) * diagonal

    def extend(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        F, residual, count, rounds = state
        # The winners of this race are a sample in proportion to the residual, without replacement.
        priority = jnp.where(residual > negligible, residual, 0) / jnp.roll(noise, 17 * rounds)
        pivots = jax.lax.top_k(priority, size)[1]
        rows = operator.rows(pivots) - dot(F[:, pivots].T, F)
        # A pivot that the others nearly explain would magnify rounding; a later round can take it.
        threshold = jnp.maximum(negligible[pivots], 1e-2 * residual[pivots])
        transform, accepted = _eliminate(rows[:, pivots], threshold, rank - count)
        new = dot(transform, rows)
        F = F.at[count + jnp.arange(size, dtype=jnp.int32)].set(new, mode="drop")
        return F, residual - jnp.sum(new**2, 0), count + accepted, jnp.where(accepted, rounds + 1, limit)

    limit = 2 * rank // size + 16
    F, residual, *_ = jax.lax.while_loop(
        lambda state: (state[2] < rank) & (state[3] < limit) & jnp.any(state[1] > negligible),
        extend,
        (jnp.zeros((rank, n), diagonal.dtype), diagonal, jnp.int32(0), jnp.int32(0)),
    )
    return Factor(F, residual)


def _eliminate(H: Array, threshold: Array, most: Array) -> tuple[Array, Array]:
    """Greedy pivoted Cholesky on a small block: T with T H Tᵀ = I in its first rows, and their number."""
    size = len(H)

    def remaining(work: Array) -> Array:
        diagonal = jnp.diagonal(work[:, :size])
        return jnp.where(diagonal > threshold, diagonal, 0)

    def pivot(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        work, T, count = state
        j = jnp.argmax(remaining(work))
        row = work[j] / jnp.sqrt(work[j, j])
        return work - row[:size, None] * row[None, :], T.at[count].set(row[size:]), count + 1

    _, T, count = jax.lax.while_loop(
        lambda state: (state[2] < jnp.minimum(most, size)) & jnp.any(remaining(state[0]) > 0),
        pivot,
        (jnp.concatenate([H, jnp.eye(size, dtype=H.dtype)], 1), jnp.zeros_like(H), jnp.int32(0)),
    )
    return T, count


class Preconditioner(NamedTuple):
    """An approximate inverse of I + S K S, for a diagonal S, by Woodbury's identity."""

    S: Array
    diagonal: Array
    core: Array  # The inverse of a Cholesky factor, since products are faster than triangular solves.

    def apply(self, factor: Factor, v: Array) -> Array:
        v = v / self.diagonal
        low = dot(dot(self.core, dot(factor.F, self.S * v)), self.core)
        return v - self.S * dot(low, factor.F) / self.diagonal


def precondition(factor: Factor, K_diagonal: Array, S: Array) -> Preconditioner:
    # The last term bounds the condition number, so that the identity's subtraction keeps some digits.
    diagonal = 1 + S**2 * jnp.maximum(factor.residual, 0) + 4 * epsilon(S) * dot(S**2, K_diagonal)
    weights = S / jnp.sqrt(diagonal)

    def square(F: Array, weights: Array) -> Array:
        scaled = F * weights[None, :]
        return dot(scaled, scaled.T)

    part = lambda index, values: square(factor.F[:, index], values)
    core = sum_over_support(weights, 1024, part, lambda: square(factor.F, weights))
    return Preconditioner(S, diagonal, inverse_root(core))
