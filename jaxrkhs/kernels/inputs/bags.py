"""Kernels that count the tokens which two points share.

A token is known by a digest of its content and not by a place in a vocabulary. So the kernel has no fitted
state, an unseen token needs no special case, and a point's encoding does not depend on its batch.
"""

import abc
import hashlib
import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import Batch
from ..base import Kernel
from .padded import Padded, pad

# Words of 24 bits in a digest. Among 10⁷ distinct tokens, the chance that any two collide is 10⁻⁸.
WORDS = 3
# The most entries in the table of counts for one group of rows.
_TABLE = 2**22


def digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=3 * WORDS).digest()


def as_words(digests: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digests), np.uint8).reshape(len(digests), WORDS, 3) @ [2**16, 2**8, 1]


class _Tokens(NamedTuple):
    keys: Array  # (..., length, WORDS), ascending.
    counts: Array  # (..., length)


class Bag(Kernel):
    """k(x, z) = Σ_t count(t in x) · count(t in z)."""

    @abc.abstractmethod
    def _digests(self, X: Batch) -> Iterable[Iterable[bytes]]:
        """For each point, the digest of each of its tokens."""

    def encode(self, X: Batch) -> Padded:
        return pad([_tally(tokens) for tokens in self._digests(X)])

    def evaluate(self, x: Padded, z: Padded) -> Array:
        a, b = _unpack(x), _unpack(z)
        return jnp.sum(jnp.append(a.counts, 0)[_find(a.keys, b.keys)] * b.counts)

    def _features(self, X: Padded, reference: Padded) -> _Tokens:
        return _unpack(X)

    def _matrix(self, A: _Tokens, B: _Tokens, careful: bool) -> Array:
        n, length = A.counts.shape
        groups = -(-n // min(max(math.isqrt(_TABLE // length), 1), 128))
        size = -(-n // groups)

        def split(array: Array) -> Array:
            padding = [(0, groups * size - n)] + [(0, 0)] * (array.ndim - 1)
            return jnp.pad(array, padding).reshape(groups, size, *array.shape[1:])

        K = jax.lax.map(lambda rows: _shared(rows, B), jax.tree.map(split, A))
        return K.reshape(groups * size, -1)[:n]

    def _width(self, features: _Tokens) -> int:
        return 2


def _tally(tokens: Iterable[bytes]) -> np.ndarray:
    """A row for each distinct token, in descending order: the words of its digest, then its count."""
    counts = Counter(tokens)
    keys = sorted(counts, reverse=True)
    return np.column_stack([as_words(keys), [counts[key] for key in keys]])


def _unpack(X: Padded) -> _Tokens:
    # Negated, the keys ascend all the way into the padding.
    return _Tokens(-X.values[..., :WORDS].astype(jnp.int32), jax.lax.stop_gradient(X.values[..., WORDS]))


def _find(ordered: Array, keys: Array) -> Array:
    """The first place of each key among the ordered ones, by bisection; len(ordered) if it is absent."""
    size = len(ordered)

    def advance(position: Array, stride: Array) -> tuple[Array, None]:
        probe = ordered[jnp.minimum(position + stride, size) - 1]
        before = jnp.zeros(position.shape, bool)
        for word in reversed(range(WORDS)):
            tied = probe[..., word] == keys[..., word]
            before = jnp.where(tied, before, probe[..., word] < keys[..., word])
        return jnp.where(before, jnp.minimum(position + stride, size), position), None

    strides = 2 ** np.arange(size.bit_length(), dtype=np.int32)[::-1]
    position, _ = jax.lax.scan(advance, jnp.zeros(keys.shape[:-1], jnp.int32), jnp.asarray(strides))
    return jnp.where(jnp.all(ordered[jnp.minimum(position, size - 1)] == keys, -1), position, size)


def _shared(A: _Tokens, B: _Tokens) -> Array:
    """K for a few rows A. Their counts go into a dense table, so a pair costs one step for each token."""
    rows = jnp.arange(len(A.counts))[:, None]
    ordered = jnp.stack(jax.lax.sort(list(A.keys.reshape(-1, WORDS).T), num_keys=WORDS), 1)
    table = jnp.zeros((len(ordered) + 1, len(rows)), A.counts.dtype)
    table = table.at[_find(ordered, A.keys), rows].add(A.counts)

    def add(total: Array, token: tuple[Array, Array]) -> tuple[Array, None]:
        place, count = token
        return total + count[:, None] * table[place], None

    start = jnp.zeros((len(B.counts), len(rows)), table.dtype)
    return jax.lax.scan(add, start, (_find(ordered, B.keys).T, B.counts.T), unroll=4)[0].T
