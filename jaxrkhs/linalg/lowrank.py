"""Randomly pivoted Cholesky: K ≈ FᵀF from a few of its rows, with no jitter."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import dot, epsilon, jit, to_device
from .blocks import sum_over_support, times_transpose
from .small import inverse_root, outer_square

_BLOCK = 128


class Semidefinite(Protocol):
    """A matrix whose rows can be had one by one."""

    @property
    def diagonal(self) -> Array: ...

    def rows(self, index: Array) -> Array: ...


class Factor(NamedTuple):
    """K = FᵀF + R, where R is positive semidefinite. Rows of F beyond K's numerical rank are zero."""

    F: Array  # (rank, n)
    residual: Array  # The diagonal of R.
    pivots: Array | None  # The row of K behind each row of F, or −1.

    def stays_divided(self) -> None:
        """A mark: on a mesh no device gets it whole, so the host must read it with `fetch`."""


def race_times(rng: np.random.Generator, n: int) -> Array:
    """The randomness that `factorise` needs: n positive standard exponential variates."""
    return to_device(rng.exponential(size=n) + 1e-30)


@jit
def factorise(matrix: Semidefinite, noise: Array, *, rank: int, down_to: float | None = None) -> Factor:
    """A factor of at most the given rank. `noise` comes from `race_times`.

    It goes on until the residual is `down_to` a fraction of the diagonal. By default it aims at rounding,
    and gives up after a few rounds that each find few pivots.
    """
    diagonal = matrix.diagonal
    n = len(diagonal)
    size = min(_BLOCK, rank)
    negligible = (down_to or 32 * epsilon(diagonal)) * diagonal
    limit = rank + 1 if down_to else 2 * rank // size + 16

    def extend(state: tuple[Factor, Array, Array]) -> tuple[Factor, Array, Array]:
        (F, residual, found), count, rounds = state
        assert found is not None
        # The winners of this race are a sample in proportion to the residual, without replacement.
        priority = jnp.where(residual > negligible, residual, 0) / jnp.roll(noise, 17 * rounds)
        pivots = jax.lax.top_k(priority, size)[1]
        rows = _subtract_known(matrix.rows(pivots), F, pivots, count)
        # A pivot that the others nearly explain would magnify rounding; a later round can take it.
        threshold = jnp.maximum(negligible[pivots], 1e-2 * residual[pivots])
        transform, order, accepted = _eliminate(rows[:, pivots], threshold, rank - count)
        new, slots = dot(transform, rows), count + jnp.arange(size, dtype=jnp.int32)
        found = found.at[slots].set(jnp.where(order >= 0, pivots[order], -1), mode="drop")
        factor = Factor(F.at[slots].set(new, mode="drop"), residual - jnp.sum(new**2, 0), found)
        return factor, count + accepted, jnp.where(accepted, rounds + 1, limit)

    blank = Factor(jnp.zeros((rank, n), diagonal.dtype), diagonal, jnp.full(rank, -1, jnp.int32))
    going = lambda state: (state[1] < rank) & (state[2] < limit) & jnp.any(state[0].residual > negligible)
    return jax.lax.while_loop(going, extend, (blank, jnp.int32(0), jnp.int32(0)))[0]


def _subtract_known(rows: Array, F: Array, pivots: Array, count: Array) -> Array:
    """What F leaves of K's rows. Only its first `count` rows are filled."""
    stages = 4 if F.size > 2**22 else 1
    ends = [len(F) * (stage + 1) // stages for stage in range(stages)]
    products = [lambda end=end: dot(F[:end, pivots].T, F[:end]) for end in ends]
    return rows - jax.lax.switch(jnp.sum(count > jnp.array(ends[:-1], jnp.int32)), products)


def _eliminate(H: Array, threshold: Array, most: Array) -> tuple[Array, Array, Array]:
    """Greedy pivoted Cholesky: T with T H Tᵀ = I in its first rows; the pivots; and their number."""
    size = len(H)

    def remaining(work: Array) -> Array:
        diagonal = jnp.diagonal(work[:, :size])
        return jnp.where(diagonal > threshold, diagonal, 0)

    def pivot(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        work, T, order, count = state
        j = jnp.argmax(remaining(work)).astype(jnp.int32)
        row = work[j] / jnp.sqrt(work[j, j])
        work -= row[:size, None] * row[None, :]
        return work, T.at[count].set(row[size:]), order.at[count].set(j), count + 1

    work = jnp.concatenate([H, jnp.eye(size, dtype=H.dtype)], 1)
    going = lambda state: (state[3] < jnp.minimum(most, size)) & jnp.any(remaining(state[0]) > 0)
    first = work, jnp.zeros_like(H), jnp.full(size, -1, jnp.int32), jnp.int32(0)
    return jax.lax.while_loop(going, pivot, first)[1:]


class Preconditioner(NamedTuple):
    """An approximate inverse of I + S K S, for a diagonal S, by Woodbury's identity."""

    S: Array
    diagonal: Array
    core: Array  # The inverse of a Cholesky factor, since products are faster than triangular solves.

    def apply(self, factor: Factor, v: Array, mapped: bool = False) -> Array:
        """`mapped` says that it runs under vmap, where sums in groups would take ten times as long."""
        v, transposed = v / self.diagonal, (lambda A, v: dot(v, A)) if mapped else times_transpose
        low = transposed(self.core, dot(self.core, dot(factor.F, self.S * v)))
        return v - self.S * transposed(factor.F, low) / self.diagonal


def precondition(factor: Factor, K_diagonal: Array, S: Array) -> Preconditioner:
    # Most of R's eigenvalues lie well below its diagonal.
    diagonal = 1 + S**2 * jnp.maximum(factor.residual, 0) / 4 + least_lift(S**2, K_diagonal)
    return Preconditioner(S, diagonal, inverse_root(weighted_square(factor.F, S / jnp.sqrt(diagonal))))


def least_lift(D: Array, K_diagonal: Array) -> Array:
    """On the preconditioner's diagonal. It bounds the condition number, so that some digits survive."""
    return 4 * epsilon(D) * dot(D, K_diagonal)


def weighted_square(F: Array, weights: Array) -> Array:
    """F diag(weights²) Fᵀ."""
    square = lambda F, weights: outer_square(F * weights[None, :])
    part = lambda index, values: square(F[:, index], values)
    return sum_over_support(weights, 1024, part, lambda: square(F, weights))
