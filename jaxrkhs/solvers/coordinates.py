"""Coordinates θ in which the objective is well conditioned and has no units.

For a typical curvature σ of C ℓ, the Hessian in α is about K + σK². So α moves by (K̂ + σK̂²)^(−1/2) θ, where
K̂ = FᵀF + μI stands in for K. The μ covers what the factor misses, so θ reaches every function in the span
of the data whatever the factor's rank. With an intercept, K is centred, which uncouples b from α.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core.arithmetic import dot
from ..core.arrays import epsilon
from ..core.compiling import jit, jit_briefly
from ..linalg.lowrank import Factor
from ..linalg.operators import Operator
from .iterate import Iterate
from .problem import Data


class Spectrum(NamedTuple):
    """Of one kernel's K̂, weighted and centred. It does not depend on the loss or on λ."""

    basis: Array  # (rank, n), orthonormal.
    eigenvalues: Array
    missed: Array


class Coordinates(NamedTuple):
    """Each array has a first axis for the outputs, of length 1 for a scalar loss."""

    alpha: Array  # Where θ = 0 lies.
    mean: Array  # The mean prediction there.
    bases: tuple[Array, ...]  # One that all outputs share, or one each.
    gain: Array  # Along the basis.
    tail_gain: Array  # Across it.
    intercept_gain: Array
    unit: Array  # Of the objective.

    def point(self, data: Data, theta: Array) -> tuple[Array, Array, Array]:
        """α, Kα and b. The last entry in each row of θ moves the mean prediction."""
        root, free, count = jnp.sqrt(data.share), theta[:, :-1], len(self.bases)
        extra = self.gain - self.tail_gain
        parts = zip(self.bases, jnp.split(free, count), jnp.split(extra, count), strict=True)
        along = [dot(gain * dot(rows, basis.T), basis) for basis, rows, gain in parts]
        move = self.tail_gain * free + jnp.concatenate(along)
        alpha = self.alpha + root[None] * _centre(data.intercept, root, move)
        shape = data.survey.constant.shape
        alpha = alpha.T.reshape(-1, *shape)
        Ka, mean = (
            data.operator.matvec(alpha),
            (self.mean + self.intercept_gain * theta[:, -1]).reshape(shape),
        )
        return alpha, Ka, jnp.where(data.intercept, mean - dot(data.share, Ka), 0)


def _centre(intercept: Array, root_share: Array, rows: Array) -> Array:
    return rows - (intercept * dot(rows, root_share))[:, None] * root_share[None]


@jit
def make_spectrum(operator: Operator, factor: Factor, share: Array, intercept: Array) -> Spectrum:
    root = jnp.sqrt(share)
    Q, R = jnp.linalg.qr(_centre(intercept, root, factor.F * root[None, :]).T)
    eigenvalues, V = jnp.linalg.eigh(dot(R, R.T))

    # A few power steps on K − FᵀF measure what the factor misses.
    def power(_: int, v: Array) -> Array:
        u = root * v / jnp.maximum(jnp.linalg.norm(v), 1e-30)
        return root * (operator.matvec(u) - dot(dot(factor.F, u), factor.F))

    missed = jax.lax.fori_loop(0, 5, power, jnp.cos(jnp.arange(len(root), dtype=root.dtype) ** 1.5))
    return Spectrum(dot(Q, V).T, jnp.maximum(eigenvalues, 0), jnp.linalg.norm(missed))


@jit_briefly
def make_coordinates(data: Data, spectra: tuple[Spectrum, ...], start: Iterate) -> Coordinates:
    survey, n, eps = data.survey, len(data.share), epsilon(data.share)
    eigenvalues, missed = jnp.stack([s.eigenvalues for s in spectra]), jnp.stack([s.missed for s in spectra])
    curvature = (0.5 * survey.slope / survey.span).reshape(-1)
    sigma = curvature / (2 * data.lam)
    # Modes far below 1/σ add little to the objective, and magnifying them would only magnify rounding.
    mu = jnp.maximum(missed, jnp.maximum(16 * eps * eigenvalues[:, -1], 30 * eps**0.5 / sigma))[:, None]

    # The unit makes the Hessian about I, and the entries of θ at the optimum about 1 / √8.
    given, extra = start.alpha.reshape(n, -1).T, data.operator.parts[0].extra
    unit = 8 * jnp.mean(survey.span * survey.slope) / (jnp.sum(data.share > 0, dtype=mu.dtype) + extra)
    gain = lambda k: jnp.sqrt(unit / (2 * data.lam) / k / (1 + sigma[:, None] * k))
    alpha = jnp.where(data.share[None] > 0, given, 0)
    alpha -= data.intercept * jnp.sum(alpha, 1, keepdims=True) * data.share[None]
    alpha = jnp.where(jnp.arange(n)[None] < n - extra, alpha, given)
    mean = (start.intercept + dot(data.share, start.Ka)).reshape(-1)
    bases = tuple(s.basis for s in spectra)
    return Coordinates(alpha, mean, bases, gain(eigenvalues + mu), gain(mu), jnp.sqrt(unit / curvature), unit)
