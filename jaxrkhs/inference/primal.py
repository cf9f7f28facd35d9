"""The response of a fit on centres or in features, as a change x in f's coordinates.

At a small λ most of δ lies in K's null space, and its rounding would swamp Kδ. So, as in a Newton step, x
solves (I + ΦᵀDΦ) x = force, and δ follows from x. The basis comes first, as features with no penalty.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from ..core import PyTree, dot, epsilon, safe_divide
from ..core.division import append_rows
from ..linalg.blocks import keep_rows, times_transpose
from ..linalg.cg import Map
from ..linalg.lowrank import Factor, weighted_square
from ..linalg.minres import minres
from ..linalg.small import LIFT, inverse_root, outer_square, pseudo_inverse
from ..operators.nystrom import CentreSpan
from ..operators.slabs import times
from ..operators.span import by_kernel
from ..problem import Basis, RidgeProblem
from ..problem.system import Rotation, square_of_outputs

_DIGITS = 0.6  # The share of them that each solve aims at.
_ROUNDS = 4  # Of the method of multipliers. Each leaves a small part of the kinks' give.

Triple = tuple[Array, Array, Array]


class _Inverse(NamedTuple):
    """Of a Hessian. The basis goes first, since the loss may leave a part of it undecided."""

    level: Array
    follow: Array
    root: Array

    @classmethod
    def of(cls, H: Array, p: int) -> "_Inverse":
        """H is the loss's part. Its first p rows have no penalty."""
        level, own = pseudo_inverse(H[:p, :p]), H[p:, p:]
        follow, lift = dot(level, H[:p, p:]), jnp.diag(LIFT * epsilon(H) * jnp.diagonal(own))
        return cls(level, follow, inverse_root(own + lift - dot(H[p:, :p], follow)))

    def apply(self, v: Array) -> Array:
        b, rest = jnp.split(v, [len(self.level)])
        x = dot(dot(self.root, rest - dot(b, self.follow)), self.root)
        return jnp.concatenate([dot(self.level, b) - dot(self.follow, x), x])


def primal_solver(
    problem: RidgeProblem,
    factors: tuple[Factor, ...],
    V: Rotation,
    D: Array,
    kink: Array,
    smooth: Array,
    sharp: bool,
) -> Callable[[Triple], Triple]:
    """The inverse of `response`'s system. D and the last right side lie along V.

    A `sharp` loss may have kinks. Those tie all the features together, however slight.
    """
    spans: Any = problem.spans
    m, p, rank = problem.span.centres, problem.basis.columns.shape[1], len(factors[0].F)
    basis = Basis(problem.basis.columns[:-m])
    if sharp and (rank < m or D.ndim > 1) and all(own.ndim == 1 for own in V.parts):
        precondition = _output_by_output(problem, jnp.abs(D))
    else:
        precondition = _preconditioner(problem, factors, V, jnp.abs(D))
    weights = lambda x: by_kernel(lambda span, own: dot(own.T, span.T).T, spans, x[p:])
    penalised = lambda x: x.at[:p].set(0)

    def values(x: Array) -> Array:
        found = by_kernel(lambda factor, own: times_transpose(factor.F, own), factors, x[p : p + rank])[:-m]
        if rank < m:
            rest = weights(x.at[: p + rank].set(0))
            found += by_kernel(lambda span, own: times(span.slab, own), spans, rest)
        return V.apply(append_rows(found + basis(x[:p]), 0 * x[p:]))

    def pull(v: Array) -> Array:
        v = V.back(v)
        parts = [basis.transpose(v[:-m]), by_kernel(lambda factor, own: dot(factor.F, own), factors, v)]
        if rank < m:
            parts.append(by_kernel(CentreSpan.pull, spans, v[:-m])[rank:])
        return jnp.concatenate(parts)

    def solve(right: Triple) -> Triple:
        shift, h, g = right
        force = jnp.concatenate([h, by_kernel(lambda span, own: dot(span.T, own), spans, shift[-m:])])
        flat = lambda fn: lambda x: fn(x.reshape(force.shape)).ravel()
        hessian = flat(lambda x: penalised(x) + pull(D * values(x)))

        def refine(_: Array, state: Triple) -> Triple:
            x, delta, dz = state
            delta -= jnp.where(kink, D * dz, 0)
            left = pull(delta) - penalised(x) - force
            step = minres(hessian, flat(precondition), left.ravel(), epsilon(D) ** _DIGITS).reshape(x.shape)
            return x + step, delta - D * (move := values(step)), dz + move

        points = ~problem.span.is_centre
        dz = -V.apply(keep_rows(points, shift))
        first = jnp.zeros_like(force), -keep_rows(points, g) - jnp.where(kink, 0, D * dz), dz
        x, delta, dz = jax.lax.fori_loop(0, jnp.where(smooth & ~kink.any(), 1, _ROUNDS), refine, first)
        return append_rows(V.back(delta)[:-m], weights(x)), x[:p], V.back(dz)

    return solve


def _preconditioner(problem: RidgeProblem, factors: tuple[Factor, ...], V: Rotation, D: Array) -> Map:
    """The Hessian's inverse on the basis and the leading features; and on the rest, its diagonal's."""
    B, rank, c = problem.basis.columns.T, len(factors[0].F), D[0].size
    F, p = jnp.stack([jnp.concatenate([B, factor.F]) for factor in factors]), len(B)
    if D.ndim > 1:
        H = square_of_outputs(F, V.of_outputs(D.shape), D)
    else:
        H = weighted_square(jax.vmap(V.apply)(F[0]), jnp.sqrt(D))
    H = H.reshape(c, p + rank, c, p + rank).transpose(1, 0, 3, 2).reshape((p + rank) * c, -1)
    inverse = _Inverse.of(H, p * c)

    def tail(part: PyTree, D: Array) -> Array:
        """The centres tell how the residual is divided among the other features."""
        span, factor = part
        sizes = jnp.sum(span.F[rank:] ** 2, 1)
        return jnp.tensordot(
            safe_divide(sizes, jnp.sum(sizes)), dot(factor.residual, D), 0, precision="highest"
        )

    plain = V.apply(D, lambda own: own.transpose(0, 2, 1) ** 2)
    rest = 1 + by_kernel(tail, list(zip(problem.spans, factors, strict=True)), plain).ravel()
    return lambda v: jnp.concatenate([inverse.apply(v.ravel()[: len(H)]), v.ravel()[len(H) :] / rest])


def _output_by_output(problem: RidgeProblem, D: Array) -> Map:
    """The whole Hessian's inverse, where nothing ties the outputs together. It stores no features."""
    B, columns = problem.basis.columns, jnp.split(D.reshape(len(D), -1), len(problem.spans), 1)

    def squares(T: Array, K: Array, B: Array, D: Array) -> tuple[None, Array]:
        F = jnp.concatenate([B, dot(K, T.T)], 1)
        return None, jax.lax.map(lambda own: outer_square(F.T * jnp.sqrt(own)[None]), D.T)

    pairs: Any = zip(problem.spans, columns, strict=True)
    H = jnp.concatenate([span.sweep(Partial(squares, span.T), B, own)[1] for span, own in pairs])
    inverses = jax.lax.map(lambda own: _Inverse.of(own, B.shape[1]), H)
    return lambda v: jax.vmap(_Inverse.apply, (0, 1), 1)(inverses, v.reshape(len(v), -1))
