"""Kernels on strings. Any character is a symbol, and case matters."""

import functools
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import Batch
from ...core.checks import as_count
from ..base import Kernel
from .bags import Bag, digest
from .padded import Padded, as_items, pad


class KmerSpectrum(Bag):
    """k(x, z) = Σ_u count(u in x) · count(u in z), over all strings u of length k. Overlaps count."""

    k: int = eqx.field(static=True)

    def __init__(self, k: int) -> None:
        self.k = as_count(k, "k")

    def _digests(self, X: Batch) -> Iterable[Iterable[bytes]]:
        of = functools.lru_cache(2**16)(lambda kmer: digest(kmer.encode("utf-8", "surrogatepass")))
        return ([of(x[i : i + self.k]) for i in range(len(x) - self.k + 1)] for x in _as_strings(X))


class WeightedDegree(Kernel):
    """k(x, z) = Σ_d β_d · #{i: x[i:i+d] = z[i:i+d]}, for d from 1 to D = degree.

    β_d = 2 (D − d + 1) / (D (D + 1)). Strings of unequal lengths are aligned at their starts.
    """

    degree: int = eqx.field(static=True)

    def __init__(self, degree: int) -> None:
        self.degree = as_count(degree, "degree")

    def encode(self, X: Batch) -> Padded:
        return pad([np.frombuffer(x.encode("utf-32-le", "surrogatepass"), "<u4") + 1 for x in _as_strings(X)])

    def evaluate(self, x: Padded, z: Padded) -> Array:
        return self._matrix(Padded(x.values[None]), Padded(z.values[None]), True)[0, 0]

    def _matrix(self, A: Padded, B: Padded, careful: bool) -> Array:
        D, length = float(self.degree), min(A.values.shape[1], B.values.shape[1])

        def step(state: tuple[Array, Array], symbols: tuple[Array, Array]) -> tuple[Any, None]:
            # A run of r matches ends one substring of each length up to r, and their β add up to this.
            (run, total), (a, b) = state, symbols
            run = jnp.where((a[:, None] == b[None, :]) & (a[:, None] > 0), jnp.minimum(run + 1, D), 0)
            return (run, total + run * (2 * D + 1 - run)), None

        zeros = jnp.zeros((len(A.values), len(B.values)), A.values.dtype)
        columns = A.values.T[:length], B.values.T[:length]
        return jax.lax.scan(step, (zeros, zeros), columns, unroll=4)[0][1] / (D * (D + 1))

    def _width(self, features: Padded) -> int:
        return 16  # Each position passes over the whole block, so one that stays in cache is faster.


def _as_strings(X: Batch) -> list[str]:
    strings = as_items(X, "string")
    for row, x in enumerate(strings):
        if not isinstance(x, str):
            raise TypeError(
                f"Row {row} of the points is {x!r:.40}, but this kernel takes a str for each. Decode bytes, "
                'join lists of symbols, and drop missing values or fill them with "".'
            )
    return strings
