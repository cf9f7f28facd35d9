"""The method for a kinked loss on a K that is not stored.

Most rows end on a straight piece of their loss, where the slope alone fixes α_i. So each step solves for the
rows that are nearest to a change of slope, on their own block of K. One product with the rows that moved then
gives all the predictions, and the gap of the whole problem. If too few settle, Newton's method takes over.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import PyTree, Scalar, fetch, jit_pass, norm, to_device
from ...operators.factors import Factors
from ...operators.span import Evaluation, Streamed
from ...problem import Iterate, Point, RidgeProblem, better, certify_known
from ...problem.iterate import evaluate
from ..newton.dual import Dual
from ..newton.method import Newton
from ..status import RUNNING
from ..stopping import PROGRESS, Judge
from .guess import RANK, guesses
from .standing import Standing, standing
from .subproblem import solve_rows


class _Round(NamedTuple):
    """Where the next step sets out from."""

    point: Point
    product: Evaluation
    standing: Standing
    size: int  # Of the set.
    scale: float  # About the optimum's height over the floor.
    gap: float  # As a share of that.


class _State(NamedTuple):
    best: Iterate
    status: Any
    round: _Round | None = None
    least: float = math.inf  # Of the steps' own gaps.
    stalls: int = 0
    newton: PyTree = None  # The state of Newton's method, once that has taken over.


@dataclasses.dataclass(frozen=True)
class WorkingSets:
    """Unlike the other methods, it needs concrete values."""

    factors: Factors

    stride = 1
    size_step = 1024  # Each size of set compiles anew.
    least_size = 20  # In units of √n. A smaller set saves little beside the product that follows it.
    spare = 1.2  # A set has this many rows for each that is known to need a place.
    warm = 0.05  # A start with a smaller gap than this is better than a guess.
    guessed = 0.2  # What a guess is taken to have for a gap.
    # A step whose set is wrong is wasted, so it cuts the gap g only to about g² / 3, by no more than this.
    forcing, least_forcing = 0.3, 0.03
    share = 0.5  # Of the target, what the set's own gap may take.
    patience = 2  # Steps without progress.

    @property
    def largest(self) -> int:
        """The largest set that pays, and whose block fits in half of the memory for a factor."""
        n, step = len(self.factors.real), self.size_step
        return min(self._rounded(n / 2), math.isqrt(2 * self.factors.room * n) // step * step)

    @property
    def applies(self) -> bool:
        return isinstance(self.factors.span, Streamed) and self.largest >= 2 * self.size_step

    def init(self, problem: RidgeProblem, start: Iterate) -> _State:
        return _State(start, RUNNING)

    def step(self, problem: RidgeProblem, state: _State, verdict: Judge, count: Scalar) -> _State:
        if state.newton is not None or state.stalls >= self.patience:
            return self._newton_step(problem, state, verdict)
        if (now := state.round or self._first_round(problem, state.best)) is None:
            return self._newton_step(problem, state, verdict)

        goal = min(self.forcing * now.gap, self.least_forcing) * min(now.gap, 1) * now.scale
        goal = max(goal, self.share * float(verdict(state.best).target))
        rows, z = now.standing.choose(now.size), problem.predictions(now.product.Kv, now.point[1])
        point, misfit, far = solve_rows(problem, rows, now.point, z, goal, 1 / now.gap, self.factors.rng)
        change = to_device(np.asarray(point[0]) - np.asarray(now.point[0]))
        product = _sum(point[0], now.product, evaluate(problem.bare, change, sparse=True))
        current = certify_known(problem, point, product, misfit, far)

        gap, places = float(current.gap), _standing(problem, point, product)
        scale = min(2 * now.scale, _scale(problem, current.objective))
        size = max(now.size, self._rounded(self.spare * places.free.sum()))
        stalls = 0 if gap < PROGRESS * state.least else state.stalls + 1
        stalls = self.patience if size > self.largest else stalls
        following = _Round(point, product, places, size, scale, min(gap / scale, 1) if gap > 0 else 1)
        return _State(better(state.best, current), RUNNING, following, min(gap, state.least), stalls)

    def _rounded(self, size: float) -> int:
        return self.size_step * math.ceil(size / self.size_step)

    def _first_round(self, problem: RidgeProblem, start: Iterate) -> _Round | None:
        """None if too few rows seem to settle."""
        least = min(self._rounded(self.least_size * math.sqrt(len(start.alpha))), self.largest)
        needed = lambda places: max(self._rounded(self.spare * places.unsettled), least)
        scale, point = _scale(problem, start.objective), start.point
        if 0 < (gap := float(start.gap) / scale) < self.warm:
            places = standing(problem, problem.predictions(start.Ka, start.beta), problem.slopes(start.alpha))
        else:
            before, gap = math.inf, self.guessed
            for (z, slope, beta), objective in guesses(problem, self.factors.low_rank(RANK), start):
                places, scale = standing(problem, z, slope), _scale(problem, objective)
                point = _dual(problem.bare._replace(spans=()), slope), beta
                if needed(places) == least or places.unsettled > PROGRESS * before:
                    break
                before = places.unsettled
        if (size := needed(places)) > self.largest:
            return None
        return _Round(point, evaluate(problem.bare, point[0], sparse=True), places, size, scale, gap)

    @functools.cached_property
    def _whole(self) -> tuple[Newton, Factors]:
        factors = self.factors.stored()
        return Newton(Dual((factors.low_rank(),))), factors

    def _newton_step(self, problem: RidgeProblem, state: _State, verdict: Judge) -> _State:
        newton, factors = self._whole
        problem = problem._replace(spans=(factors.span,))
        new = newton.step(problem, state.newton or newton.init(problem, state.best), verdict, 1)
        return _State(new.best, new.status, newton=new)


def _scale(problem: RidgeProblem, objective: Scalar) -> float:
    survey = fetch(problem.survey)[1]
    above = float(objective) - float(survey.floor)
    return above if 0 < above < math.inf else float(survey.distance * survey.slope)


def _standing(problem: RidgeProblem, point: Point, product: Evaluation) -> Standing:
    return standing(problem, problem.predictions(product.Kv, point[1]), problem.slopes(point[0]))


_dual = jit_pass(RidgeProblem.dual)


@jit_pass
def _sum(alpha: Array, first: Evaluation, second: Evaluation) -> Evaluation:
    """Kα from the products with its two parts. It has the rounding of both."""
    error = jnp.hypot(first.error, second.error)
    return Evaluation(first.Kv + second.Kv, error, norm(alpha * error))
