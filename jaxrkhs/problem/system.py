"""The linear system I + S K S, in coordinates in which the loss's curvature D = S² is diagonal.

Newton's steps, the derivatives of a fit and the posterior all solve it. Unlike K, it is never singular.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core import dot, epsilon, safe_divide
from ..linalg.cg import Map
from ..linalg.lowrank import Factor, least_lift, precondition
from ..linalg.small import eigh_each, inverse_root, pseudo_inverse
from ..objectives.terms import join, split
from ..operators.span import Span, by_kernel

_MOST_LIFT = 1e4  # In roundings. A matrix that needs more than this has no digits left.


class System(NamedTuple):
    matvec: Map
    sparse_matvec: Map
    diagonal: Array
    trace: Array
    matrix: Callable[[], Array]  # Of a stored K.
    precondition: Any  # A map; or None, where the problem is small enough to do without.
    basis: Array  # Bᵀ, with a row for each entry of β.
    inward: Map = lambda v: v  # From the shape of α to these coordinates.
    outward: Map = lambda v: v
    root: Any = None  # The costly part of the preconditioner, for `system_in` to use again.

    def precondition_rows(self, rows: Array) -> Array:
        return jax.lax.map(self.precondition, rows) if len(rows) > 1 else self.precondition(rows[0])[None]

    def split(self, D: Array, force: Array) -> tuple[Array, Array, Array]:
        """For δ + D(…) = force: which rows are stiff; δ₀; and what is left for u, before K acts on δ₀.

        δ₀ is the force, except that a stiff row needs so little of it that starting there would cancel.
        """
        stiff = jnp.abs(D) * self.trace > 1
        left = safe_divide(jnp.sign(D) * force, jnp.sqrt(jnp.abs(D)))
        return stiff, jnp.where(stiff, 0, force), jnp.where(stiff, left, 0)

    def saddle_solver(self, S: Array, lift: float) -> Callable[[Array, Array], tuple[Array, Array]]:
        """The map from (g, h) to the u and b with  (I + S K S) u + Nᵀb = g  and  N u = h,  where N = BᵀS.

        Rounding can make K slightly indefinite. So its diagonal rises by `lift` times that rounding, and then
        by more for as long as the factorisation fails.
        """
        K, normal = self.matrix(), self.basis * S[None]
        rounding = epsilon(S) * len(S) ** 0.5 * S**2 * self.diagonal

        def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
            B = jnp.where(jnp.eye(len(S), dtype=bool), 1 + state[0] * rounding[None], 0) + jnp.outer(S, S) * K
            # LAPACK works by columns, and the transposes spare two copies.
            return jnp.maximum(4 * state[0], 1), jax.lax.linalg.cholesky(B.T, symmetrize_input=False).T

        failed = lambda state: jnp.isnan(state[1][-1, -1]) & (state[0] < _MOST_LIFT)
        _, upper = jax.lax.while_loop(
            failed, attempt, (jnp.asarray(lift, S.dtype), jnp.full_like(K, jnp.nan))
        )

        def solve(g: Array, h: Array) -> tuple[Array, Array]:
            solved = jax.scipy.linalg.cho_solve((upper.T, True), jnp.concatenate([g[None], normal]).T).T
            moved = dot(normal, solved.T)
            b = dot(pseudo_inverse(moved[:, 1:]), moved[:, 0] - h)
            return solved[0] - dot(b, solved[1:]), b

        return solve


class Rotation(NamedTuple):
    """The eigenvectors of each row's curvature, term by term. A diagonal has ones in their place."""

    parts: tuple[Array, ...]  # Of shape (n, q, q) or (n,).

    def apply(self, v: Array, fn: Callable[[Array], Array] = lambda V: V) -> Array:
        """Vᵀv, with fn(V) in place of V."""
        if not self.parts:
            return v
        pairs = zip(self.parts, split(v, [V.shape[:2] for V in self.parts]), strict=True)
        rotated = [own if V.ndim == 1 else jnp.sum(fn(V) * own[:, :, None], 1) for V, own in pairs]
        count = sum(own.size for own in rotated)
        return join([*rotated, v.ravel()[count:]], v.shape)

    def back(self, v: Array) -> Array:
        return self.apply(v, lambda V: V.transpose(0, 2, 1))

    def mixed(self, diagonal: Array) -> Array:
        """The diagonal of Vᵀ diag(diagonal) V."""
        return self.apply(diagonal, jnp.square)

    def of_outputs(self, shape: tuple[int, ...]) -> Array:
        """A matrix for each row, where the predictions of one term have this shape."""
        (V,), (n, c) = self.parts, shape
        return V if V.ndim == 3 else jnp.broadcast_to(jnp.eye(c, dtype=V.dtype), (n, c, c))


def eigenvectors(curvatures: Sequence[Array], shape: tuple[int, ...]) -> tuple[Array, Rotation]:
    """Each term has a matrix for each row, or only a diagonal. The eigenvalues come in the given shape."""
    pairs = [eigh_each(H) if H.ndim == 3 else (H, jnp.ones(H.size, H.dtype)) for H in curvatures]
    return join([values for values, _ in pairs], shape), Rotation(tuple(V for _, V in pairs))


def system_in(
    spans: tuple[Span, ...],
    B: Array,
    factors: tuple[Factor, ...] | None,
    V: Rotation | None,
    D: Array,
    known: Any = None,
    mapped: bool = False,
) -> System:
    """The system along V, where the curvature has the eigenvalues D ≥ 0. Without a V, it is diagonal.

    B holds the basis. The preconditioner comes from the `factors`, unless its root is `known`.
    `mapped` says that it will be applied under vmap, where the products that suit one vector are slow.
    """
    if V is not None and D.ndim > 1:
        return _of_outputs(spans, B, factors, V.of_outputs(D.shape), D, known)
    span: Any = spans[0]
    V = Rotation(()) if V is None else V
    each, diagonal = jax.vmap(V.apply), V.mixed(span.diagonal)
    product = (lambda v: span.matvec(v[:, None])[:, 0]) if mapped else span.matvec
    matvec = lambda u: V.apply(product(V.back(u)))
    matrix = lambda: each(each(span.K).T) if V.parts else span.K
    sparse = lambda u: V.apply(span.sparse_matvec(V.back(u)))
    system = System(matvec, sparse, diagonal, span.trace, matrix, None, each(B.T), V.apply, V.back)
    if factors is None:
        return system
    factor = Factor(each(factors[0].F), V.mixed(factors[0].residual), None)
    known = precondition(factor, diagonal, jnp.sqrt(D)) if known is None else known
    return system._replace(precondition=partial(known.apply, factor, mapped=mapped), root=known)


def _of_outputs(
    spans: tuple[Any, ...],
    B: Array,
    factors: tuple[Factor, ...] | None,
    V: Array,
    D: Array,
    known: Array | None,
) -> System:
    """For several outputs. Row i's curvature has the eigenvectors V[i] and the eigenvalues D[i]."""
    n, c = D.shape
    inward = lambda U, V=V: jnp.sum(V * U[:, :, None], 1)
    outward = lambda u: jnp.sum(V * u.reshape(n, 1, c), 2)
    each = lambda columns: jnp.broadcast_to(jnp.stack(columns, 1), (n, c))
    diagonal = inward(each([part.diagonal for part in spans]), V**2)
    matvec = lambda u: inward(by_kernel(lambda span, own: span.matvec(own), spans, outward(u))).ravel()
    basis = (B.T[:, None, :, None] * V.transpose(1, 0, 2)[None]).reshape(-1, n * c)
    trace, flat = jnp.sum(diagonal) / c, lambda U: inward(U).ravel()

    def matrix() -> Array:
        # Row (i, e) of `own` holds the part of eigenvector e of row i that one kernel sees.
        owns = jnp.split(V.transpose(0, 2, 1).reshape(n * c, c), len(spans), 1)
        term = lambda span, own: span.K[:, None, :, None] * dot(own, own.T).reshape(n, c, n, c)
        terms = list(map(term, spans, owns))
        return sum(terms[1:], terms[0]).reshape(n * c, n * c)

    system = System(matvec, matvec, diagonal.ravel(), trace, matrix, None, basis, flat, outward)
    if factors is None:
        return system

    # Woodbury's identity, with one core for all the outputs.
    missed = inward(each([jnp.maximum(factor.residual, 0) for factor in factors]), V**2)
    S, rest = jnp.sqrt(D), 1 + D * missed + least_lift(D.ravel(), diagonal.ravel())
    F, rank = jnp.stack([factor.F for factor in factors]), len(factors[0].F)
    root = inverse_root(square_of_outputs(F, V, D / rest)) if known is None else known

    def precondition(v: Array) -> Array:
        v = v.reshape(n, c) / rest
        low = by_kernel(lambda factor, U: dot(factor.F, U), factors, outward(S * v)).T.ravel()
        low = dot(dot(root, low), root).reshape(c, rank).T
        back = by_kernel(lambda factor, U: dot(U.T, factor.F).T, factors, low)
        return (v - S * inward(back) / rest).ravel()

    return system._replace(precondition=precondition, root=root)


def square_of_outputs(F: Array, V: Array, D: Array) -> Array:
    """F H Fᵀ, with a block for each pair of outputs. F has each kernel's features, and row i's H is VDVᵀ."""
    (n, c), rank = D.shape, F.shape[1]
    H = jnp.einsum("ije,ie,ike->jki", V, D, V, precision="highest")
    block = lambda j: dot(F[j % len(F)], (H[j][:, None] * F).reshape(c * rank, n).T)
    return jax.lax.map(block, jnp.arange(c)).reshape(c * rank, -1)
