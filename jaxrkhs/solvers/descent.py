"""Any optax optimiser as a method. The result is always its own: an iterate, or their running average."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ..core.control import choose, fetch, while_loop
from .coordinates import Spectrum
from .iterate import Iterate, measure, tighten
from .loop import Method
from .newton import MAX_STEPS
from .optimiser import Walker, make_walker
from .problem import Problem
from .solution import Status
from .stopping import Verdict


class _Witnessed(NamedTuple):
    best: Iterate
    status: Any
    walker: Walker
    witness: Any


class Descent(NamedTuple):
    """For a convex loss.

    Far from the optimum the optimiser's slopes give a poor lower bound. So the default method runs beside
    it as a witness, only as far as is needed to bring the gap within a small factor of the true excess.
    """

    problem: Problem
    spectra: tuple[Spectrum, ...]
    optimiser: Any
    witness: Method
    certify: Callable[[Problem, Array, Array], Iterate]
    stride: int = 20

    def init(self, start: Iterate) -> _Witnessed:
        walker = make_walker(self.problem, self.spectra, self.optimiser, start, local=False)
        return _Witnessed(start, np.int32(Status.MAX_STEPS), walker, self.witness.init(start))

    def step(self, state: _Witnessed, verdict: Callable[[Iterate], Verdict], count: Any) -> _Witnessed:
        walker, proposal = state.walker.advance(self.problem, count)
        old, new = state.best, self.certify(self.problem, proposal.alpha, proposal.intercept)
        _, (before, after) = fetch([(each.objective, each.noise) for each in (old, new)])
        best = choose(sum(after) <= sum(before), tighten(new, old), old)
        goal = verdict(best).target

        def going(carry: tuple[Iterate, Any, Any]) -> Any:
            best, witness, steps = carry
            _, (gap, own, other, status) = fetch(
                (best.gap, best.objective, witness.best.objective, witness.status)
            )
            return (
                (gap > goal)
                & ~(gap <= 2 * (own - other))
                & (status == Status.MAX_STEPS)
                & (steps < MAX_STEPS)
            )

        def testify(carry: tuple[Iterate, Any, Any]) -> tuple[Iterate, Any, Any]:
            best, witness, steps = carry
            witness = self.witness.step(witness, lambda it: verdict(it)._replace(target=goal / 4), 1)
            return tighten(best, witness.best), witness, steps + 1

        best, witness, _ = while_loop(going, testify, (tighten(best, state.witness.best), state.witness, 0))
        _, (gap, limit, ended) = fetch((best.gap, witness.best.gap, witness.status))
        status = _status(walker, (ended == Status.PRECISION) & (goal < limit) & (gap <= 2 * limit))
        if hasattr(witness, "smoothing"):
            walker = walker._replace(path=walker.path._replace(sharp=witness.smoothing.sharp))
        return _Witnessed(best, status, walker, witness)


class _Alone(NamedTuple):
    best: Iterate
    status: Any
    walker: Walker
    quiet: Any  # Strides in a row without progress.


class LocalDescent(NamedTuple):
    """For any loss with a slope. The iterates' `gap` holds their distance from stationarity."""

    problem: Problem
    spectra: tuple[Spectrum, ...]
    optimiser: Any
    patience: int
    stride: int = 20

    def init(self, start: Iterate) -> _Alone:
        walker = make_walker(self.problem, self.spectra, self.optimiser, start, local=True)
        return _Alone(start, np.int32(Status.MAX_STEPS), walker, np.int32(0))

    def step(self, state: _Alone, verdict: Callable[[Iterate], Verdict], count: Any) -> _Alone:
        walker, (alpha, intercept, residual, undefined, slope) = state.walker.advance(self.problem, count)
        old, new = (
            state.best,
            measure(self.problem, alpha, intercept)._replace(gap=residual, undefined=undefined, slope=slope),
        )
        numbers = old.objective, old.gap, new.objective, new.gap, new.noise, new.rounding
        xp, (before, old_gap, after, gap, noise, rounding) = fetch(numbers)
        with np.errstate(invalid="ignore"):
            gained = before - after - 2 * (noise + rounding)
            required = verdict(new).required
            wins = xp.where(
                (gap <= required) | (old_gap <= required), after + gap < before + old_gap, after <= before
            )
        quiet = xp.where((gained > 0) | (wins & (gap < 0.8 * old_gap)), 0, state.quiet + 1)
        return _Alone(choose(wins, new, old), _status(walker, quiet >= self.patience), walker, quiet)


def _status(walker: Walker, at_limit: Any) -> Any:
    xp, (theta, unmoved, at_limit) = fetch((walker.path.theta, walker.path.unmoved, at_limit))
    status = xp.where(at_limit, Status.PRECISION, xp.where(unmoved >= 500, Status.STUCK, Status.MAX_STEPS))
    return xp.where(xp.isfinite(theta).all(), status, Status.DIVERGED).astype(np.int32)
