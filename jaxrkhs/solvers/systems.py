"""K in a basis in which the loss's curvature D is diagonal, with a preconditioner for I + √D K √D."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core.arithmetic import dot
from ..core.arrays import epsilon
from ..linalg.lowrank import Factor, Preconditioner
from ..linalg.operators import by_kernel
from ..linalg.small import inverse_root
from .problem import Data

Map = Callable[[Array], Array]


class System(NamedTuple):
    matvec: Map
    sparse_matvec: Map
    diagonal: Array
    trace: Array
    matrix: Callable[[], Array]  # Of a stored K.
    precondition: Any  # A map; or None, where the problem is small enough to do without.
    constants: Array  # Row j is the effect of intercept j on the predictions: zero, if there is none.
    inward: Map = lambda v: v  # From the shape of α to this basis.
    outward: Map = lambda v: v
    root: Array | None = None  # The costly part of the preconditioner, for `rotated_system` to use again.

    def precondition_rows(self, rows: Array) -> Array:
        return jax.lax.map(self.precondition, rows) if len(rows) > 1 else self.precondition(rows[0])[None]


def scalar_system(data: Data, factor: Factor | None, preconditioner: Preconditioner | None) -> System:
    K, ones = data.operator, jnp.full((1, len(data.share)), data.intercept, data.share.dtype)
    precondition = factor and preconditioner and partial(preconditioner.apply, factor)
    return System(K.matvec, K.sparse_matvec, K.diagonal, K.trace, lambda: K.K, precondition, ones)


def rotated_system(
    data: Data, factors: tuple[Factor, ...] | None, V: Array, D: Array, known: Array | None = None
) -> System:
    """For several outputs. Row i's curvature has the eigenvectors V[i] and the eigenvalues D[i]."""
    (n, c), K = D.shape, data.operator
    inward = lambda U, V=V: jnp.sum(V * U[:, :, None], 1)
    outward = lambda u: jnp.sum(V * u.reshape(n, 1, c), 2)
    each = lambda columns: jnp.broadcast_to(jnp.stack(columns, 1), (n, c))
    diagonal = inward(each([part.diagonal for part in K.parts]), V**2)
    matvec = lambda u: inward(K.matvec(outward(u))).ravel()
    constants = data.intercept * V.transpose(1, 0, 2).reshape(c, n * c)
    trace, flat = jnp.sum(diagonal) / c, lambda U: inward(U).ravel()

    def matrix() -> Array:
        # Row (i, e) of `own` holds the part of eigenvector e of row i that one kernel sees.
        owns = jnp.split(V.transpose(0, 2, 1).reshape(n * c, c), len(K.parts), 1)
        terms = [
            part.K[:, None, :, None] * dot(own, own.T).reshape(n, c, n, c)
            for part, own in zip(K.parts, owns, strict=True)
        ]
        return sum(terms[1:], terms[0]).reshape(n * c, n * c)

    system = System(matvec, matvec, diagonal.ravel(), trace, matrix, None, constants, flat, outward)
    if factors is None:
        return system

    # Woodbury's identity, with one core for all the outputs.
    missed = inward(each([jnp.maximum(factor.residual, 0) for factor in factors]), V**2)
    S, rest = jnp.sqrt(D), 1 + D * missed + 4 * epsilon(D) * jnp.sum(D * diagonal)
    W = jnp.einsum("ije,ie,ike->jki", V, D / rest, V, precision="highest")
    F, rank = jnp.stack([factor.F for factor in factors]), len(factors[0].F)
    block = lambda j: dot(F[j % len(F)], (W[j][:, None] * F).reshape(c * rank, n).T)
    root = inverse_root(jax.lax.map(block, jnp.arange(c)).reshape(c * rank, -1)) if known is None else known

    def precondition(v: Array) -> Array:
        v = v.reshape(n, c) / rest
        low = by_kernel(lambda factor, U: dot(factor.F, U), factors, outward(S * v)).T.ravel()
        low = dot(dot(root, low), root).reshape(c, rank).T
        return (
            v - S * inward(by_kernel(lambda factor, U: dot(U.T, factor.F).T, factors, low)) / rest
        ).ravel()

    return system._replace(precondition=precondition, root=root)
