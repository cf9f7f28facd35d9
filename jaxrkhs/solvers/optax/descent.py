"""The methods that an optax optimiser drives. The result is its own: an iterate, or their running average."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ...core import PyTree, Scalar, choose, fetch, while_loop
from ...problem import Iterate, RidgeProblem, Status, certify, measure, tighten
from ..loop import Method
from ..status import RUNNING
from ..stopping import MAX_STEPS, PROGRESS, Judge, Optimiser
from .coordinates import Spectrum
from .trajectory import Trajectory, make_trajectory

_STRIDE = 20  # Steps between two returns to the host, and between two moves of the multipliers.
_UNMOVED = 500  # An optimiser that has stood still for this many steps is stuck, and not just warming up.


class _Certified(NamedTuple):
    best: Iterate
    status: Any
    trajectory: Trajectory
    reference: PyTree  # The state of the reference method.


@dataclasses.dataclass(frozen=True)
class CertifiedDescent:
    """For a convex loss.

    Far from the optimum the optimiser's own slopes give a poor lower bound. So a reference method runs beside
    it. That lends its lower bound, and is stepped only until the bound is good enough.
    """

    spectra: tuple[Spectrum, ...]
    optimiser: Optimiser
    reference: Method

    stride = _STRIDE
    looseness = 2  # A gap within this factor of the excess that the reference has proved is good enough.
    lead = 4  # The reference aims at a gap this many times smaller than the optimiser's.

    def init(self, problem: RidgeProblem, start: Iterate) -> _Certified:
        trajectory = make_trajectory(problem, self.spectra, self.optimiser, start, local=False)
        return _Certified(start, RUNNING, trajectory, self.reference.init(problem, start))

    def step(self, problem: RidgeProblem, state: _Certified, verdict: Judge, count: Scalar) -> _Certified:
        trajectory, proposal = state.trajectory.advance(problem, count)
        old, new = state.best, certify(problem, proposal.alpha, proposal.beta)
        _, (before, after) = fetch([(each.objective, each.noise) for each in (old, new)])
        best = choose(sum(after) <= sum(before), tighten(new, old), old)
        goal = verdict(best).target
        best, reference = self._tightened(problem, best, state.reference, verdict)

        # If rounding has stopped the reference short of the goal, it stops the optimiser too.
        _, (gap, limit, ended) = fetch((best.gap, reference.best.gap, reference.status))
        at_limit = (ended == Status.PRECISION) & (goal < limit) & (gap <= self.looseness * limit)
        path = trajectory.path._replace(sharp=getattr(reference, "sharp", trajectory.path.sharp))
        return _Certified(best, _status(trajectory, at_limit), trajectory._replace(path=path), reference)

    def _tightened(self, problem: RidgeProblem, best: Iterate, reference: PyTree, verdict: Judge) -> PyTree:
        """`best` with a gap that is good enough, and the state of the reference that gives it."""
        goal = verdict(best).target
        ahead = lambda iterate: verdict(iterate)._replace(target=goal / self.lead)

        def is_loose(carry: PyTree) -> Array:
            best, reference, steps = carry
            _, (gap, own, other) = fetch((best.gap, best.objective, reference.best.objective))
            with np.errstate(invalid="ignore"):  # Both may lie outside the loss's domain.
                loose = (gap > goal) & ~(gap <= self.looseness * (own - other))
            return loose & (fetch(reference.status)[1] == RUNNING) & (steps < MAX_STEPS)

        def step(carry: PyTree) -> PyTree:
            best, reference, steps = carry
            reference = self.reference.step(problem, reference, ahead, 1)
            return tighten(best, reference.best), reference, steps + 1

        return while_loop(is_loose, step, (tighten(best, reference.best), reference, 0))[:2]


class _Local(NamedTuple):
    best: Iterate
    status: Any
    trajectory: Trajectory
    stalls: Any  # Strides in a row without progress.


@dataclasses.dataclass(frozen=True)
class LocalDescent:
    """For any loss with a slope. The iterates' `gap` holds their distance from stationarity."""

    spectra: tuple[Spectrum, ...]
    optimiser: Optimiser | None  # By default L-BFGS.

    stride = _STRIDE
    patience = 4, 25  # Strides without progress: for L-BFGS, and for an optimiser that may be slower.

    def init(self, problem: RidgeProblem, start: Iterate) -> _Local:
        trajectory = make_trajectory(problem, self.spectra, self.optimiser, start, local=True)
        return _Local(start, RUNNING, trajectory, np.int32(0))

    def step(self, problem: RidgeProblem, state: _Local, verdict: Judge, count: Scalar) -> _Local:
        trajectory, (alpha, beta, residual, undefined, slope) = state.trajectory.advance(problem, count)
        old, new = state.best, measure(problem, alpha, beta)
        new = new._replace(gap=residual, undefined=undefined, slope=slope)
        numbers = old.objective, old.gap, new.objective, new.gap, new.noise, new.rounding
        xp, (before, old_gap, after, gap, noise, rounding) = fetch(numbers)
        with np.errstate(invalid="ignore"):
            gained, required = before - after > 2 * (noise + rounding), verdict(new).required
            near = (gap <= required) | (old_gap <= required)
            wins = xp.where(near, after + gap < before + old_gap, after <= before)
        stalls = xp.where(gained | (wins & (gap < PROGRESS * old_gap)), 0, state.stalls + 1)
        status = _status(trajectory, stalls >= self.patience[self.optimiser is not None])
        return _Local(choose(wins, new, old), status, trajectory, stalls)


def _status(trajectory: Trajectory, at_limit: Array) -> Array:
    xp, (theta, unmoved, at_limit) = fetch((trajectory.path.theta, trajectory.path.unmoved, at_limit))
    status = xp.where(at_limit, Status.PRECISION, xp.where(unmoved >= _UNMOVED, Status.STUCK, RUNNING))
    return xp.where(xp.isfinite(theta).all(), status, Status.DIVERGED).astype(np.int32)
