"""What leave-one-out and the evidence need of B = I + S K S, where S² = D = C ℓ″ at the fit."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from ..core import PyTree, dot, epsilon, safe_sqrt
from ..inference.optimum import Fitted, Optimum
from ..linalg.blocks import times_transpose
from ..linalg.small import inverse_and_logdet, inverse_root
from ..objectives.term import nudge
from ..operators.matrix import matrix
from ..operators.nystrom import CentreSpan
from ..problem import Problem
from .criterion import predictions


class Curved(NamedTuple):
    z: Array
    curvature: Array  # ℓ″.
    D: Array
    kept: Array  # The diagonal of B⁻¹, with the intercept allowed for.
    logdet: Array
    level: Array  # SᵀB⁻¹S, with S as a vector.


def curved(problem: Problem, optimum: Optimum, fitted: Fitted, least: float) -> Curved:
    """D is at least `least` over the size of K's diagonal."""
    design, loss = problem.design, problem.loss
    if design.centers:
        span = design.following(0, optimum.problem.span)
        K, z = span.inner, predictions(problem, optimum, fitted)
    else:
        K = matrix(*design.pairs[0], None)
        z = dot(K, fitted.alpha) + problem.basis(fitted.beta)
    curvature = loss(z + nudge(jax.lax.stop_gradient(z))).curvature
    size = jnp.mean(jnp.diagonal(K), where=design.generating.real)
    D = jnp.maximum(loss.share * curvature / (2 * fitted.lam), least / size)
    S = safe_sqrt(D) * (jnp.arange(len(D)) < design.count)
    A, diagonal, logdet, v, level = _in_features(span, S) if design.centers else _in_full(K, S)
    # Beyond this, rounding in A would swamp the identity.
    sound = jnp.where(epsilon(A) * jnp.max(jnp.sum(jnp.abs(A), 1)) < 0.1, 1, jnp.nan)
    kept = diagonal - problem.basis.intercept * v**2 / level
    return Curved(z, curvature, D, sound * kept, sound * logdet, level)


def _in_full(K: Array, S: Array) -> tuple[Array, ...]:
    """What is added to the identity; the diagonal of B⁻¹; log det B; B⁻¹S; and SᵀB⁻¹S."""
    diagonal, logdet, v = _factorise(A := S[:, None] * K * S[None], S)
    return A, diagonal, logdet, v, dot(S, v)


def _in_features(span: CentreSpan, S: Array) -> tuple[Array, ...]:
    """The same for K = ΦΦᵀ, by Woodbury's identity, in two passes over the rows."""

    def gather(T: Array, K: Array, S: Array) -> tuple[None, PyTree]:
        F = S[:, None] * dot(K, T.T)
        return None, (dot(F.T, F), times_transpose(F, S))

    def explain(R: Array, u: Array, K: Array) -> tuple[PyTree, None]:
        F = dot(K, R.T)
        return (jnp.sum(F**2, 1), dot(F, u)), None

    # T has no derivative of its own. This term is 0, and carries that of K_ZZ.
    change = dot(span.T, dot(span.inner - jax.lax.stop_gradient(span.inner), span.T.T))
    A, pull = span.sweep(Partial(gather, span.T), S)[1]
    root = inverse_root(A + change)
    leverage, explained = span.sweep(Partial(explain, dot(root, span.T), u := dot(root, pull)))[0]
    logdet = -2 * jnp.sum(jnp.log(jnp.diagonal(root))) - jnp.trace(change)
    v, w = S * (1 - explained), dot(u, root)
    # As a sum of squares, the level does not cancel.
    return A, 1 - S**2 * leverage, logdet, v, dot(v, v) + dot(w, w + dot(change, w))


@jax.custom_jvp
def _factorise(A: Array, S: Array) -> tuple[Array, Array, Array]:
    """For B = I + A: the diagonal of B⁻¹, log det B, and B⁻¹S."""
    return _factorise_jvp((A, S), (A, S))[0]


@_factorise.defjvp
def _factorise_jvp(primals: PyTree, tangents: PyTree) -> Any:
    # Several times faster than differentiating through the Cholesky factor.
    (A, S), (A_dot, S_dot) = primals, tangents
    inverse, logdet = inverse_and_logdet(A)
    v = dot(inverse, S)
    values = jnp.diagonal(inverse), logdet, v
    by_diagonal = -jnp.sum(dot(inverse, A_dot) * inverse, 1)
    return values, (by_diagonal, jnp.sum(inverse * A_dot), dot(inverse, S_dot - dot(A_dot, v)))
