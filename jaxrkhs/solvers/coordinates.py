"""Coordinates θ in which the objective is well conditioned and has no units.

For a typical curvature σ of C ℓ, the Hessian in α is about K + σK². So α moves by (K̂ + σK̂²)^(−1/2) θ, where
K̂ = FᵀF + μI stands in for K. The μ covers what the factor misses, so θ reaches every function in the span
of the data whatever the factor's rank. With an intercept, K is centred, which uncouples b from α.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core.arrays import dot, epsilon
from ..core.compiling import jit
from ..linalg.lowrank import Factor
from .gap import Iterate
from .problem import Data


class Coordinates(NamedTuple):
    alpha: Array  # Where θ = 0 lies.
    mean: Array  # The mean prediction there.
    root_share: Array
    basis: Array  # (n, rank), orthonormal.
    gain: Array  # Along the basis.
    tail_gain: Array  # Across it.
    intercept_gain: Array
    unit: Array  # Of the objective.

    def point(self, data: Data, theta: Array) -> tuple[Array, Array, Array]:
        """α, Kα and b. The last entry of θ moves the mean prediction."""
        along = dot(theta[:-1], self.basis)
        move = self.tail_gain * theta[:-1] + dot(self.basis, (self.gain - self.tail_gain) * along)
        alpha = self.alpha + self.root_share * _centre(data, self.root_share, move)
        Ka = data.operator.matvec(alpha)
        mean = self.mean + self.intercept_gain * theta[-1]
        return alpha, Ka, jnp.where(data.intercept, mean - dot(data.share, Ka), 0)


def _centre(data: Data, root_share: Array, v: Array) -> Array:
    return jnp.where(
        data.intercept, v - jnp.tensordot(dot(v, root_share), root_share, 0, precision="highest"), v
    )


@jit
def make_coordinates(data: Data, factor: Factor, start: Iterate) -> Coordinates:
    survey, root, n = data.survey, jnp.sqrt(data.share), len(data.share)
    Q, R = jnp.linalg.qr(_centre(data, root, factor.F * root[None, :]).T)
    eigenvalues, V = jnp.linalg.eigh(dot(R, R.T))
    eigenvalues = jnp.maximum(eigenvalues, 0)

    # A few power steps on K − FᵀF measure what the factor misses.
    def power(_: int, v: Array) -> Array:
        u = root * v / jnp.maximum(jnp.linalg.norm(v), 1e-30)
        return root * (data.operator.matvec(u) - dot(dot(factor.F, u), factor.F))

    missed = jnp.linalg.norm(jax.lax.fori_loop(0, 5, power, jnp.cos(jnp.arange(n, dtype=root.dtype) ** 1.5)))
    curvature = 0.5 * survey.slope / survey.span
    sigma, eps = curvature / (2 * data.lam), epsilon(root)
    # Modes far below 1/σ add little to the objective, and magnifying them would only magnify rounding.
    mu = jnp.maximum(missed, jnp.maximum(16 * eps * eigenvalues[-1], 30 * eps**0.5 / sigma))

    # The unit makes the Hessian about I, and the entries of θ at the optimum about 1 / √8.
    unit = 8 * survey.span * survey.slope / n
    gain = lambda k: jnp.sqrt(unit / (2 * data.lam) / k / (1 + sigma * k))
    alpha = jnp.where(data.share > 0, start.alpha, 0)
    alpha -= jnp.where(data.intercept, data.share * jnp.sum(alpha), 0)
    mean = start.intercept + dot(data.share, start.Ka)
    return Coordinates(
        alpha, mean, root, dot(Q, V), gain(eigenvalues + mu), gain(mu), jnp.sqrt(unit / curvature), unit
    )
