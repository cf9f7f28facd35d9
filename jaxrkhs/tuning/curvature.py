"""What leave-one-out and the evidence need of B = I + S K S, where S² = D = C ℓ″ at the fit."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from ..core import PyTree, dot, epsilon, in_precision_of, retyped, safe_sqrt
from ..inference.optimum import Fitted, Optimum
from ..linalg.small import inverse_and_logdet, inverse_root
from ..objectives.term import nudge
from ..operators.nystrom import CentreSpan
from ..problem import Problem
from .criterion import predictions


class Curved(NamedTuple):
    z: Array
    curvature: Array  # ℓ″.
    D: Array
    kept: Array  # The diagonal of B⁻¹, with the basis allowed for.
    logdet: Array
    level: Array  # NᵀB⁻¹N, where N is S times the basis. An unused column has 1 on the diagonal.


def curved(problem: Problem, optimum: Optimum, fitted: Fitted, least: float) -> Curved:
    """D is at least `least` over the size of K's diagonal."""
    design, loss, dtype = problem.design, problem.loss, optimum.problem.span.dtype
    if design.is_primal:
        span = design.following(0, optimum.problem.span)
        z, sizes = predictions(problem, optimum, fitted), jnp.diagonal(span.inner)
        size = jnp.mean(sizes) if design.centers else jnp.sum(1 / sizes)
    else:
        K = in_precision_of(dtype, type(design).matrix, design)
        z = dot(K, fitted.alpha.astype(dtype)) + problem.basis(fitted.beta)
        size = jnp.mean(jnp.diagonal(K), where=design.real)
    curvature = loss(z + nudge(jax.lax.stop_gradient(z))).curvature
    D = jnp.maximum(loss.share * curvature / (2 * fitted.lam), least / size)
    S = safe_sqrt(D) * (jnp.arange(len(D)) < design.count)
    N = S[:, None] * problem.basis.columns
    A, *found = in_precision_of(dtype, *((_in_features, span) if design.is_primal else (_in_full, K)), S, N)
    diagonal, logdet, v, level = retyped(found)
    level += jnp.diag(~problem.basis.used)
    # Beyond this, rounding in A would swamp the identity.
    sound = jnp.where(epsilon(A) * jnp.max(jnp.sum(jnp.abs(A), 1)) < 0.1, 1, jnp.nan)
    kept = diagonal - jnp.sum(v * jnp.linalg.solve(level, v.T).T, 1)
    return Curved(z, curvature, D, sound * kept, sound * logdet, level)


def _in_full(K: Array, S: Array, N: Array) -> tuple[Array, ...]:
    """What is added to the identity; the diagonal of B⁻¹; log det B; B⁻¹N; and NᵀB⁻¹N."""
    diagonal, logdet, v = factorise(A := S[:, None] * K * S[None], N)
    return A, diagonal, logdet, v, dot(N.T, v)


def _in_features(span: CentreSpan, S: Array, N: Array) -> tuple[Array, ...]:
    """The same for K = ΦΦᵀ, by Woodbury's identity, in two passes over the rows."""

    def gather(T: Array, K: Array, S: Array, N: Array) -> tuple[None, PyTree]:
        F = S[:, None] * dot(K, T.T)
        return None, (dot(F.T, F), dot(F.T, N))

    def explain(R: Array, u: Array, K: Array) -> tuple[PyTree, None]:
        F = dot(K, R.T)
        return (jnp.sum(F**2, 1), dot(F, u)), None

    # T has no derivative of its own. This term is 0, and carries that of K_ZZ.
    change = dot(span.T, dot(span.inner - jax.lax.stop_gradient(span.inner), span.T.T))
    A, pull = span.sweep(Partial(gather, span.T), S, N)[1]
    root = inverse_root(A + change)
    leverage, explained = span.sweep(Partial(explain, dot(root, span.T), u := dot(root, pull)))[0]
    logdet = -2 * jnp.sum(jnp.log(jnp.diagonal(root))) - jnp.trace(change)
    v, w = N - S[:, None] * explained, dot(root.T, u)
    # As a sum of squares, the level does not cancel.
    return A, 1 - S**2 * leverage, logdet, v, dot(v.T, v) + dot(w.T, w + dot(change, w))


@jax.custom_jvp
def factorise(A: Array, N: Array) -> tuple[Array, Array, Array]:
    """For B = I + A: the diagonal of B⁻¹, log det B, and B⁻¹N."""
    return _factorise_jvp((A, N), (A, N))[0]


@factorise.defjvp
def _factorise_jvp(primals: PyTree, tangents: PyTree) -> Any:
    # Several times faster than differentiating through the Cholesky factor.
    (A, N), (A_dot, N_dot) = primals, tangents
    inverse, logdet = inverse_and_logdet(A)
    v = dot(inverse, N)
    values = jnp.diagonal(inverse), logdet, v
    by_diagonal = -jnp.sum(dot(inverse, A_dot) * inverse, 1)
    return values, (by_diagonal, jnp.sum(inverse * A_dot), dot(inverse, N_dot - dot(A_dot, v)))
