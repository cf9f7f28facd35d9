"""Σ A_ij B_π(i)π(j) for many permutations π, by the Fourier transform.

The rows are dealt at random into rings of one length m. Turning all the rings by s places is a permutation,
and it moves each diagonal of each block along itself. So one cross-correlation gives the statistic for all m
turns. Further deals of B's rows give m more each. docs/method.md shows why the p-value stays exact.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import jit, to_device, working_dtype
from ...core.padding import padded_size
from ...core.progress import progress_bar
from .matrices import Matrix

RING = 1280  # The most rows in one. Two deals of so many give the default number of permutations.
_ENTRIES = 2**18  # In the blocks of the deals that are made at once, if those are small.


class Permuted(NamedTuple):
    """The first entry is for the rows as they were observed."""

    statistics: np.ndarray  # (arrangements, A's, B's).
    rounding: np.ndarray  # (A's, B's).
    ties: np.ndarray  # A random projection of each arrangement, which can order equal statistics.
    whole: bool  # Whether no row was left out.


def permute(
    left: Sequence[Matrix],
    right: Sequence[Matrix],
    marks: np.ndarray,
    permutations: int,
    rng: np.random.Generator,
    progress: bool | None,
) -> Permuted:
    """`marks` has a number for each row on the left. Under one row in 600 may be left out of the rings."""
    rings = -(-len(marks) // RING)
    m, count = len(marks) // rings, permutations + 1
    home = rng.permutation(len(marks))[: rings * m].reshape(rings, m)
    deals = rng.permuted(np.tile(home.ravel(), (-(-count // m), 1)), axis=1).reshape(-1, rings, m)
    # Rounding could favour the turn by 0, so the observed rows are at any turn.
    deals[0] = np.roll(home, observed := rng.integers(m), 1)
    totals, norms = _all_turns(left, right, home, deals, progress)

    mixture = np.fft.rfft(rng.normal(size=len(marks))[deals])
    ties = np.fft.irfft(np.sum(np.fft.rfft(marks[home]).conj() * mixture, 1), m)
    kept = np.append(observed, rng.permutation(np.delete(np.arange(ties.size), observed))[:permutations])
    units = _units(left, right)
    rounding = 4 * np.finfo(working_dtype()).eps * units * np.add.outer(*norms)
    return Permuted(
        totals.reshape(-1, *units.shape)[kept] * units, rounding, ties.ravel()[kept], home.size == len(marks)
    )


def inner(left: Matrix, right: Matrix, n: int) -> float:
    """Σ A_ij B_ij, over all the n rows."""
    rings = -(-n // RING)
    rows = np.append(np.arange(n), np.full(-n % rings, -1)).reshape(rings, -1)
    totals, _ = _all_turns([left], [right], rows, rows[None], False)
    return (totals[0, 0] * _units([left], [right])).item()


def _units(left: Sequence[Matrix], right: Sequence[Matrix]) -> np.ndarray:
    return np.outer([float(own.unit) for own in left], [float(own.unit) for own in right])


def _all_turns(
    left: Sequence[Matrix],
    right: Sequence[Matrix],
    home: np.ndarray,
    deals: np.ndarray,
    progress: bool | None,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The statistics, of shape (deals, turns, A's, B's); and the Frobenius norms of each side."""
    (count, rings, m), size = deals.shape, padded_size(deals.shape[2])
    batch = min(max(_ENTRIES // size**2, 1), 1 << (count - 1).bit_length())
    padded = lambda rows: to_device(np.pad(rows, [(0, 0), (0, size - m)], constant_values=-1), np.int32)

    def spectra(side: Sequence[Matrix], dealt: np.ndarray, pair: tuple[int, int]) -> tuple[list, np.ndarray]:
        rows, columns = (padded(dealt[:, ring]) for ring in pair)
        found, squares = zip(
            *(_spectra(own, rows, columns, to_device(m, np.int32)) for own in side), strict=True
        )
        return list(found), np.array(squares, float)

    totals = np.zeros((count + -count % batch, len(left), len(right), size + 1), complex)
    squares = [np.zeros(len(left)), np.zeros(len(right))]
    with progress_bar(progress, "blocks", "permutations") as bar:
        bar.total = rings * (rings + 1) // 2 * len(totals) // batch
        for pair in itertools.combinations_with_replacement(range(rings), 2):
            (A, own), copies = spectra(left, home[None], pair), len(set(pair))  # Its mirror image counts too.
            squares[0] += copies * own
            for first in range(0, count, batch):
                B, own = spectra(right, deals[np.arange(first, first + batch) % count], pair)
                squares[1] += copies * own * (first == 0)
                products = np.array([[_product(a, b) for b in B] for a in A])
                totals[first : first + batch] += copies * np.moveaxis(products, 2, 0)
                bar.update()
    # The diagonals were padded with zeros, so each turn comes in two parts.
    lags = np.fft.irfft(totals[:count])
    return np.moveaxis(lags[..., :m] + lags[..., -m:], -1, 1), list(map(np.sqrt, squares))


@jit
def _spectra(matrix: Matrix, rows: Array, columns: Array, m: Array) -> tuple[Array, Array]:
    """For each deal, the transforms of its block's m wrapped diagonals; and the first block's sum of squares.

    A row numbered −1 counts as 0.
    """
    size = rows.shape[1]
    i, d = jnp.arange(size)[None], jnp.arange(size)[:, None]
    j = jnp.where(i + d < m, i + d, i + d - m) * ((i < m) & (d < m))

    def diagonals(pair: tuple[Array, Array]) -> Array:
        block = matrix.block(*(jnp.where(own < 0, own.max(), own) for own in pair))
        return jnp.where((pair[0][i] >= 0) & (pair[1][j] >= 0) & (d < m), block[i, j], 0)

    found = jax.lax.map(diagonals, (rows, columns))
    return jnp.fft.rfft(found, 2 * size), jnp.sum(found[0] ** 2)


@jit
def _product(left: Array, right: Array) -> Array:
    """For one pair at a time, since XLA is five times slower on a list of them."""
    return jnp.sum(left.conj() * right, 1)
