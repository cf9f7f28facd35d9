"""The explicit features of the kernels that are polynomials in x·z."""

import itertools
import math
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, fetch, jit, surely
from ..core.checks import first_nonfinite_row
from ..core.errors import TooLargeError
from .base import flatten

# Listing the monomials takes the host a few seconds for each million.
_MOST, _MOST_FACTORS = 10**7, 10**8
MOST_DEGREE = 1024  # Beyond it, the multinomial coefficients overflow float64.


def monomials(X: PyTree, degree: int, offset: Array | float) -> Array:
    """Φ with Φ(x)·Φ(z) = (x·z + offset)^degree. Higher degrees come first, and pure powers within each."""
    d = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(X))
    # The offset is one more coordinate, √offset, which every point shares.
    variables = d + (not surely(fetch(offset)[1] == 0))
    if degree > MOST_DEGREE:
        raise TooLargeError(
            f"degree is {degree}, and features are listed only up to {MOST_DEGREE}. Use the kernel itself."
        )
    if (count := math.comb(variables + degree - 1, degree)) > min(_MOST, _MOST_FACTORS / degree):
        raise TooLargeError(
            f"Degree {degree} in {d} dimensions has {count} features. Use the kernel itself, or the leading "
            "features of rk.mercer."
        )
    terms = list(itertools.combinations_with_replacement(range(variables), degree))
    terms.sort(key=lambda term: (term.count(d), len(set(term))))
    ways = [math.factorial(degree) // math.prod(map(math.factorial, Counter(t).values())) for t in terms]
    features = _products(X, offset, np.array(terms, np.int32).T, np.sqrt(np.array(ways, float)))
    if (row := first_nonfinite_row(features)) is not None:
        raise ValueError(f"The features of row {row} of X overflow {features.dtype}. Scale X to unit size.")
    return features


@jit
def _products(X: PyTree, offset: Array, factors: Array, weights: Array) -> Array:
    def of(x: PyTree) -> Array:
        extended = jnp.append(flatten(x), jnp.sqrt(offset))
        times = lambda product, index: (product * extended[index], None)
        return jax.lax.scan(times, weights, factors, unroll=8)[0]

    return jax.vmap(of)(X)
