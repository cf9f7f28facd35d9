"""What a kernel's formula says about the rank of its matrix, which rounding cannot tell."""

import math

import jax
import numpy as np

from ..core.aliases import PyTree
from ..core.arrays import working_dtype
from .algebra import Constant, OfOne, Power, Product, Sum
from .base import Kernel
from .standard import Linear, Polynomial
from .transforms import Mapped


def rank_bound(kernel: Kernel, X: PyTree) -> int:
    """An upper bound on the rank of K in exact arithmetic."""
    bound = distinct = count_distinct(X)
    if isinstance(kernel, Constant):
        bound = 1
    elif isinstance(kernel, Linear | Polynomial):
        table = _table(X)
        unit = table / np.maximum(np.linalg.norm(table, axis=0), np.finfo(float).tiny)
        bound = int(np.linalg.matrix_rank(unit, rtol=8 * np.finfo(working_dtype()).eps))
        if isinstance(kernel, Polynomial):
            bound = _monomials(bound + bool(kernel.offset), kernel.degree)
    elif isinstance(kernel, Mapped):
        bound = rank_bound(kernel.kernel, jax.vmap(lambda x: kernel._map(x))(X))
    elif isinstance(kernel, Sum | Product | OfOne):
        parts = [rank_bound(part, own) for part, own in kernel._each(X)]
        bound = math.prod(parts) if isinstance(kernel, Product) else sum(parts)
        bound = _monomials(bound, kernel.exponent) if isinstance(kernel, Power) else bound
    return min(bound, distinct)


def count_distinct(X: PyTree) -> int:
    return len(np.unique(_table(X), axis=0))


def _table(X: PyTree) -> np.ndarray:
    return np.concatenate([np.asarray(leaf, float).reshape(len(leaf), -1) for leaf in jax.tree.leaves(X)], 1)


def _monomials(variables: int, degree: int) -> int:
    return math.comb(variables + degree - 1, degree)
