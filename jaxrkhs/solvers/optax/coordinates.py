"""Coordinates θ in which the objective is well conditioned and has no units.

For a typical curvature σ of C ℓ, the Hessian in α is about K + σK². So α moves by (K̂ + σK̂²)^(−1/2) θ, where
K̂ = FᵀF + μI stands in for K. The μ covers what the factor misses, so θ reaches every function in the span
of the data whatever the factor's rank. The basis is projected out of K, which uncouples β from α.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...core import TINY, by_row, dot, jit, jit_briefly, jit_pass, retyped, safe_divide
from ...linalg.blocks import keep_rows
from ...linalg.lowrank import Factor
from ...objectives.pieces import typical_curvature
from ...operators.factors import SMALL, Factors
from ...operators.span import Span
from ...problem import Basis, Iterate, RidgeProblem

_POWER_STEPS = 5  # Enough to tell the size of what the factor misses.
# The least μ: in roundings of K, and in √eps over σ. Modes far below 1/σ add little to the objective, and
# magnifying them would only magnify rounding.
_ROUNDINGS, _FAINT = 16, 30
_FAINTEST = 1e-4  # Over σ too. Below it, α would wander so far that float32 could not hold the model.
_UNIT = 8  # It makes the entries of θ at the optimum about 1 / √8, which suits the usual learning rates.


class Spectrum(NamedTuple):
    """Of one kernel's K̂, weighted and projected. It does not depend on the loss or on λ."""

    vectors: Array  # (rank, n), orthonormal.
    eigenvalues: Array
    missed: Array

    def stays_divided(self) -> None:
        """A mark for a mesh."""


class Coordinates(NamedTuple):
    """θ has a row for each output: n entries that move α, and p that move the regression of z on B."""

    alpha: Array  # (c, n). Where θ = 0 lies.
    regression: Array  # (p, c). Its coefficients there.
    vectors: tuple[Array, ...]  # One set that all outputs share, or one each.
    gain: Array  # Along them.
    tail_gain: Array  # Across them.
    basis_gain: Array
    unit: Array  # Of the objective.

    def point(self, problem: RidgeProblem, theta: Array) -> tuple[Array, Array, Array]:
        """α, Kα and β."""
        (basis, share), count = (problem.basis, _weights(problem)), len(self.vectors)
        free, rest = jnp.split(theta, [len(share)], 1)
        extra = self.gain - self.tail_gain
        parts = zip(self.vectors, jnp.split(free, count), jnp.split(extra, count), strict=True)
        along = [dot(gain.astype(U.dtype) * dot(rows.astype(U.dtype), U.T), U) for U, rows, gain in parts]
        move = _project(basis, share, self.tail_gain * free + jnp.concatenate(along))
        shaped = lambda v: v.reshape(len(v), *problem.survey.constant.shape)
        Ka = problem.matvec(alpha := shaped((self.alpha + jnp.sqrt(share)[None] * move).T))
        regression = shaped(self.regression + self.basis_gain * rest.T)
        return alpha, Ka, regression - basis.solve(share, by_row(share, Ka) * Ka)


@jit_pass
def _scaled_shares(problem: RidgeProblem) -> Array:
    pieces, shape = problem.survey.pieces, problem.share.shape
    return problem.share * typical_curvature(pieces, shape) / problem.survey.curvature


def _weights(problem: RidgeProblem) -> Array:
    """The rows' shares. Among several terms, each counts by its own curvature too."""
    return _scaled_shares(problem.bare) if len(problem.survey.pieces) > 1 else problem.share


def _project(basis: Basis, share: Array, rows: Array) -> Array:
    """The rows without their parts along the columns of √share · B."""
    root = jnp.sqrt(share)[:, None]
    return rows - (root * basis(basis.solve(share, root * rows.T))).T


def spectrum(factors: Factors, problem: RidgeProblem) -> Spectrum:
    rows = retyped((problem.basis, _weights(problem)), factors.span.dtype)
    return factors.cached("spectrum", lambda: _spectrum(factors.span, factors.low_rank(SMALL), *rows))


@jit
def _spectrum(span: Span, factor: Factor, basis: Basis, share: Array) -> Spectrum:
    root = jnp.sqrt(share)
    Q, R = jnp.linalg.qr(_project(basis, share, factor.F * root[None, :]).T)
    eigenvalues, V = jnp.linalg.eigh(dot(R, R.T))

    def power(_: int, v: Array) -> Array:
        u = root * v / jnp.maximum(jnp.linalg.norm(v), TINY)
        return root * (span.matvec(u) - dot(dot(factor.F, u), factor.F))

    start = jnp.cos(jnp.arange(len(root), dtype=root.dtype) ** 1.5)
    missed = jax.lax.fori_loop(0, _POWER_STEPS, power, start)
    return Spectrum(dot(Q, V).T, jnp.maximum(eigenvalues, 0), jnp.linalg.norm(missed))


@jit_briefly
def make_coordinates(problem: RidgeProblem, spectra: tuple[Spectrum, ...], start: Iterate) -> Coordinates:
    survey, basis, share, eps = problem.survey, problem.basis, _weights(problem), problem.span.epsilon
    eigenvalues, missed = jnp.stack([s.eigenvalues for s in spectra]), jnp.stack([s.missed for s in spectra])
    curvature = 0.5 * survey.curvature.reshape(-1)
    sigma = curvature / (2 * problem.lam)
    least = jnp.maximum(_ROUNDINGS * eps * eigenvalues[:, -1], max(_FAINT * eps**0.5, _FAINTEST) / sigma)
    mu = jnp.maximum(missed, least)[:, None]
    rows = jnp.sum((share > 0) | problem.span.is_centre, dtype=share.dtype)
    unit = _UNIT * jnp.mean(survey.distance * survey.slope) / rows
    gain = lambda k: jnp.sqrt(unit / (2 * problem.lam) / k / (1 + sigma[:, None] * k))
    basis_gain = jnp.sqrt(jnp.outer(safe_divide(1, jnp.diagonal(basis.gram(share))), unit / curvature))

    # The start, with Bᵀα = 0 on the points that have a loss.
    given, Ka, beta = (v.reshape(len(v), -1) for v in (start.alpha, start.Ka, start.beta))
    alpha = keep_rows(share > 0, given)
    alpha -= share[:, None] * basis(basis.solve(share, alpha))
    alpha = jnp.where(problem.span.is_centre[:, None], given, alpha)
    regression, vectors = beta + basis.solve(share, share[:, None] * Ka), tuple(s.vectors for s in spectra)
    return Coordinates(alpha.T, regression, vectors, gain(eigenvalues + mu), gain(mu), basis_gain, unit)
