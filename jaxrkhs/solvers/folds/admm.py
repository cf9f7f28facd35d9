"""All the folds at once, by ADMM.

A step is a prox, which knows the fold, and a solve with K + 1/d, which does not. So the folds share one
preconditioner, and one pass over K serves them all. The solve is a single step of preconditioned descent from
the last one's result. Each row's d is C times a secant of its slope, which is large near a kink.

With the force a = −C ℓ′(p) at the prox p, a step solves  (K + 1/d) α + Bβ = t  and  Bᵀα = 0,  where
t = z + (α + relaxation · (a − α)) / d.  The next z is t − α/d.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import by_row, dot, epsilon, jit, jit_briefly, norm, retyped, safe_divide, sums, to_device
from ...linalg.lowrank import Factor, Preconditioner, precondition
from ...linalg.small import pseudo_inverse
from ...objectives.probe.survey import Survey
from ...objectives.prox import Cut, prox, stiffness
from ...operators.span import Evaluation, Stored
from ...problem import Iterate, RidgeProblem, certify
from ...problem.iterate import without_gap
from ..stopping import PROGRESS, Goals, judge

RANK = 1024  # Of the preconditioner.
MOST_FOLDS = 16  # At once. A product with more columns saves no further time.
_WIDTHS = 2.0 ** np.arange(-5, 4)  # Of the secants, in units of the survey's distance.
_SOFTNESS = 0.5  # Of the steepest secant.
# A factor on the diagonal that the low rank leaves out. One step per solve needs a high estimate.
_RESIDUAL = 8
_RELAXATION = 1.6
_FIRST_SOLVE = 3  # Steps that the first solve of a round takes.
_STEPS, _ROUNDS = 40, 10  # Steps in a round, which ends with the gap and a new d.
_BETWEEN_CHECKS = 4
_DOUBT = 1.25  # The estimate of the gap can be this much too low, and is trusted less in each round.
_PATIENCE = 2  # Rounds without progress.


class Shares(NamedTuple):
    """What differs between the folds. The first axis counts them."""

    share: Array
    survey: Survey

    def of(self, problem: RidgeProblem) -> RidgeProblem:
        """For one fold."""
        return problem._replace(
            loss=problem.loss.with_share(self.share), share=self.share, survey=self.survey
        )


class _Model(NamedTuple):
    F: Array
    inverse: Preconditioner
    residual: Array

    def solve(self, v: Array) -> Array:
        """About (K + 1/d)⁻¹v."""
        S, diagonal, core = self.inverse
        v = S**2 * v.astype(S.dtype) / diagonal
        return retyped(v - S**2 / diagonal * dot(dot(dot(core, dot(self.F, v)), core), self.F))


class Guess(NamedTuple):
    """For each fold. Bᵀα is 0."""

    alpha: Any
    beta: Any
    Ka: Any
    z: Any  # The predictions from which the next prox sets out.


class _State(NamedTuple):
    point: Guess
    t: Array
    cut: Cut
    steps: Array
    force: Array  # The prox's, made orthogonal to the basis.
    done: Array


def solve_together(problem: RidgeProblem, folds: Shares, factor: Factor, now: Guess, goals: Goals) -> Any:
    """Each fold's best iterate. `problem` has the loss of all the rows."""
    surveys, best, worst, stalls = jax.device_get(folds.survey), None, np.inf, 0
    steps, gaps = _STORED if isinstance(problem.span, Stored) else _STREAMED
    for count in range(_ROUNDS):
        model = _prepare(factor, problem.span.diagonal, _stiffness(problem._replace(spans=()), now.z))
        now, force = steps(problem, folds, model, now, to_device(_DOUBT ** (count + 1)), goals=goals)
        found = gaps(problem, folds, now.alpha, now.beta, force)
        now, found = now._replace(Ka=found.Ka), jax.device_get(found)
        best = found if best is None else jax.tree.map(_chooser(found.gap < best.gap), found, best)
        verdict, before = judge(goals, surveys, best), worst
        worst = np.max(np.where(verdict.finished, 0, best.gap))
        stalls = 0 if worst < PROGRESS * before else stalls + 1
        if verdict.finished.all() or stalls >= _PATIENCE - verdict.converged.all():
            break
    return best


def _chooser(flags: Any) -> Callable[[Any, Any], Any]:
    return lambda new, old: np.where(by_row(flags, new), new, old)


@jit_briefly
def _stiffness(problem: RidgeProblem, z: Array) -> Array:
    """d, from the predictions of all the folds."""
    widths = problem.survey.distance * to_device(_WIDTHS[:, None])
    typical = problem.survey.slope / widths  # The secants across a kink.

    def steepest(z: Array) -> Array:
        below, above = (jax.vmap(problem.loss)(z[None] + side * widths).slope for side in (-1, 1))
        secants = jnp.where(jnp.isfinite(above - below), (above - below) / (2 * widths), typical)
        # A wide secant is to warn of a kink, and not of a curvature that grows far away.
        secants = jnp.minimum(secants, jnp.maximum(2 * typical, secants[:1]))
        return jnp.maximum(jnp.max(secants, 0), typical[-1] / 2)

    return problem.C * _SOFTNESS / jnp.sqrt(jnp.mean(jax.vmap(steepest)(z) ** -2, 0))


@jit_briefly
def _prepare(factor: Factor, diagonal: Array, d: Array) -> _Model:
    S = jnp.sqrt(d).astype(diagonal.dtype)
    inverse = precondition(factor._replace(residual=_RESIDUAL * factor.residual), diagonal, S)
    return _Model(factor.F, inverse, jnp.maximum(factor.residual, 0))


def _round(
    problem: RidgeProblem, folds: Shares, model: _Model, start: Guess, doubt: Array, *, goals: Goals
) -> tuple[Guess, Array]:
    """Steps until an estimate of the gap is small enough. Also the forces, for the true gap."""
    B, d = problem.basis.columns.T, retyped(model.inverse.S) ** 2
    pulled, give = jax.vmap(model.solve)(B), safe_divide(1, d)
    pulled = dot(pseudo_inverse(dot(pulled, B.T)), pulled)  # It regresses a residual on the basis.
    rho = lambda own: jnp.where(own.share > 0, safe_divide(d, own.C), 1)

    def step(own: RidgeProblem, now: _State) -> _State:
        alpha, beta, Ka, z = now.point
        cut = prox(own.loss, z, own.slopes(alpha), rho(own), own.survey.slope, ~own.survey.sharp)
        t = z + give * (alpha + _RELAXATION * (own.dual(cut.slope) - alpha))
        t = jnp.where((now.steps > 0) & (now.steps < _FIRST_SOLVE), now.t, t)

        residual = t - own.predictions(Ka, beta) - give * alpha
        shift = dot(pulled, residual)
        move = model.solve(residual := residual - dot(shift, B))
        move -= dot(dot(B, alpha + move), pulled)  # Against the drift from rounding.
        K_move = own.span.matvec(move)
        length = safe_divide(*sums(residual * move, move * (K_move + give * move)))
        alpha += length * move
        point = Guess(alpha, beta + shift, Ka + length * K_move, t - give * alpha)
        return now._replace(point=point, t=t, cut=cut, steps=now.steps + 1)

    def advance(own: RidgeProblem, now: _State) -> _State:
        now = jax.lax.fori_loop(0, _BETWEEN_CHECKS, lambda _, now: step(own, now), now)
        (alpha, beta, Ka, _), cut = now.point, now.cut
        # The rows whose slope is free to move make it orthogonal to the basis.
        bend = stiffness(cut, rho(own))
        slope = cut.slope - bend * own.basis(own.basis.solve(own.share * bend, own.share * cut.slope))
        z, misfit = own.predictions(Ka, beta), alpha - own.dual(slope)
        at = without_gap(own, (alpha, beta), Evaluation(Ka, Ka, 0 * own.lam), values := own.loss(z).value)
        above = values - cut.value - slope * (z - cut.point)
        apart = jnp.sum(dot(model.F, misfit.astype(model.F.dtype)) ** 2) + dot(model.residual, misfit**2)
        noise = 2 * own.lam * norm(alpha * own.span.rounding(alpha)) + epsilon(z) * jnp.abs(at.objective)
        gap = doubt * (dot(own.share, above) + own.lam * apart) + noise
        done = judge(goals, own.survey, at._replace(gap=gap, noise=noise, kinked=own.survey.sharp)).finished
        return now._replace(force=own.dual(slope), done=done)

    def run(fold: Shares, start: Guess) -> tuple[Guess, Array]:
        own, zeros = fold.of(problem), jnp.zeros_like(start.z)
        cut = Cut(*(zeros for _ in Cut._fields))._replace(undefined=zeros > 0)
        # A fold that is done goes on with the others, since its steps are taken anyway.
        going = lambda now: (jax.lax.psum(jnp.int32(~now.done), "folds") > 0) & (now.steps < _STEPS)
        first = _State(start, zeros, cut, jnp.int32(0), zeros, jnp.bool(False))
        last = jax.lax.while_loop(going, partial(advance, own), first)
        return last.point, last.force

    return jax.vmap(run, axis_name="folds")(folds, start)


def _certify(problem: RidgeProblem, folds: Shares, alpha: Array, beta: Array, force: Array) -> Iterate:
    own = lambda fold, alpha, beta, force: certify(fold.of(problem), alpha, beta, force, sparse=False)
    return jax.vmap(own)(folds, alpha, beta, force)


# Only code that builds K gains from the slower compiler.
_STORED, _STREAMED = ((compiled(_round), compiled(_certify)) for compiled in (jit_briefly, jit))
