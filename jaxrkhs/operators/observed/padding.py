"""Each block of functionals on a number of rows that others share. The padding repeats its rows."""

from typing import Any

import numpy as np

from ...core import is_eager, is_traced
from ...core.padding import padded_size, take
from .functionals import Functionals, Weights

_FEWEST = 64
_LARGE = 2**22  # Weights, of which a copy is no longer negligible.


def padded(L: Functionals) -> Functionals:
    counts = [rows for rows, _ in L.weights.shapes]
    # A few rows are seldom data, and may observe very many numbers.
    sizes = [padded_size(max(n, _FEWEST)) if n > _FEWEST // 8 else n for n in counts]
    large = sum(own.size for *_, own in L.weights.parts()) > _LARGE
    if sizes == counts or large or is_traced(L) or not is_eager():
        return L
    repeats = [np.arange(size) % n for n, size in zip(counts, sizes, strict=True)]
    blocks, places, starts = L.weights.blocks, dict[int, list[np.ndarray]](), dict[int, int]()
    for block, rows in zip(blocks, repeats, strict=True):
        for k, own in block.items():
            start, each = starts.get(k, 0), own.shape[2]
            places.setdefault(k, []).append((start + each * rows[:, None] + np.arange(each)).ravel())
            starts[k] = start + len(own) * each
    sites = tuple(
        own and own._replace(points={k: take(X, np.concatenate(places[k])) for k, X in own.points.items()})
        for own in L.sites
    )
    return Functionals(Weights(tuple(map(take, blocks, repeats))), sites)


def originals(counts: Any, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    """For each functional of padded blocks: which one it repeats, and whether it is that one itself."""
    index, real, first = [], [], 0
    for n, (size, q) in zip(counts, weights.shapes, strict=True):
        index.append(first + np.arange(size * q) % (n * q))
        real.append(np.arange(size * q) < n * q)
        first += n * q
    return np.concatenate(index), np.concatenate(real)
