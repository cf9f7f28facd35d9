"""When a fit has converged, and how much further it is worth taking."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import optax
from jax import Array

from ..core import Key, Scalar, callers_dtype, fetch, namespace, working_dtype
from ..objectives.probe.survey import Survey
from ..operators.factors import SMALL
from ..problem import Iterate

Optimiser: TypeAlias = optax.GradientTransformation

TOL = 1e-3  # By default.
MAX_STEPS, MAX_OPTAX_STEPS = 200, 10_000  # By default, for each ridge fit.
# If a constant fits y, tol has no scale. That constant's rounding may then cost this much, in absolute terms.
SLIGHT = 1e-3
PROGRESS = 0.8  # A gap that falls to this share of itself is still moving.
_SMALL_GOAL = (
    1e-10  # A small problem's steps cost little beside the call, so it goes on to the caller's last digit.
)
_SMOOTH_GOAL = 1e-6  # Newton's method gains these digits in a step or two, unless rows sit at kinks.
_ROUGH_TOL = 1e-2  # Enough for a trial fit, of whose gradient only the signs are read.
_NOTHING = 1e-8  # Of the gap that counts as converged.
SMALL_MOVE = 1e-3  # Of the predictions. A change this small may cross the end of the loss's domain.
_SETTLED = 1.02  # A gap within this many times its noise leaves no row in doubt.
_GAIN = 10.0  # The usual `within_gain`.
ROUNDINGS = 32  # A gap of this many roundings of the objective's range always counts as converged.
_OUTLYING = 5  # For a loss with corners, the scale of tol is at most this many times the survey's energy.


class Goals(NamedTuple):
    """A fit has converged at `tol`, and then goes on towards a goal for as long as it makes progress."""

    tol: float
    smooth: float  # The goal while no row is at a kink.
    kinked: float
    # Outliers can inflate a robust loss so far that f = 0 is within tol. So, unless this is 0, the scale of
    # the goal is at most this many times the gain over f = 0.
    within_gain: float
    max_steps: int
    cap: Scalar = np.inf  # On the gap that is aimed at, in the units of the objective.
    provisional: Scalar = (
        False  # Whether K can be had in float64, so that its rounding is not worth a struggle.
    )
    settling: bool = False  # Whether rows at kinks go on settling when the objective shows no more gain.


class Settings(NamedTuple):
    """How to solve. The first seven are arguments of `fit`."""

    optimiser: Optimiser | None = None
    tol: float | None = None
    max_steps: int | None = None
    key: Key = None
    memory: float | None = None
    progress: bool | None = False
    warn: bool = True
    rough: bool = False  # For a trial fit, whose result is only a guide.
    exacting: bool = False  # For derivatives, which must know exactly which rows sit at kinks.
    any_form: bool = False  # Whether the function that has those derivatives may be `InDigits`.
    direct: bool = True  # Whether a small problem's steps may be solved by a Cholesky factor.

    @property
    def is_plain(self) -> bool:
        """Whether the default method runs by itself, on concrete values."""
        return self.direct and self.optimiser is None

    def goals(self, rows: int, convex: bool) -> Goals:
        usual = MAX_STEPS if convex and self.optimiser is None else MAX_OPTAX_STEPS
        steps = usual if self.max_steps is None else self.max_steps
        finest = max(_SMALL_GOAL, float(np.finfo(callers_dtype()).eps))
        if self.tol is not None:
            goals = Goals(self.tol, self.tol, self.tol, 0.0, steps)
        elif self.rough:
            goals = Goals(_ROUGH_TOL, _SMOOTH_GOAL, _ROUGH_TOL, _GAIN, steps)
        elif self.optimiser is not None:
            goals = Goals(TOL, TOL, TOL, _GAIN, steps)
        else:
            goals = Goals(TOL, *((finest, finest) if rows <= SMALL else (_SMOOTH_GOAL, TOL)), _GAIN, steps)
        if self.optimiser is not None or not self.exacting:
            return goals
        smooth = _SMALL_GOAL if self.tol is None and rows <= SMALL else goals.smooth
        # Rows lie about 1 / n apart, and one that is taken to sit at a kink costs the square of that over n.
        kinked = min(goals.kinked, _SMALL_GOAL, rows**-3.0)
        return goals._replace(smooth=smooth, kinked=kinked, settling=True)


class Verdict(NamedTuple):
    required: Array  # The gap that counts as converged.
    target: Array  # The gap to aim at.
    converged: Array
    finished: Array


Judge = Callable[[Iterate], Verdict]


def judge(goals: Goals, survey: Survey, best: Iterate) -> Verdict:
    numbers = best.objective, best.gap, best.noise, best.margin, best.rounding, best.kinked
    xp, (survey, cap, (objective, gap, noise, margin, rounding, kinked)) = fetch((survey, goals.cap, numbers))
    eps, gain = float(np.finfo(working_dtype()).eps), xp.abs(survey.start - objective)
    scale = xp.where(xp.isfinite(survey.floor), xp.maximum(objective - survey.floor, 0), gain)
    promised = goals.tol * scale + allowance(survey, rounding, eps)
    most = largest_scale(survey)
    required = xp.minimum(promised, (goals.tol + ROUNDINGS * eps) * most)
    reach = xp.minimum(scale, goals.within_gain * gain) if goals.within_gain else scale
    target = xp.minimum(xp.where(kinked, goals.kinked, goals.smooth) * xp.minimum(reach, most), cap)
    converged = (gap + margin <= required) & (gap + margin + rounding <= promised) & xp.isfinite(required)
    unseen = 2 * (noise + xp.minimum(rounding, 2 * eps * most))
    unseen = xp.where(goals.settling & kinked, _SETTLED * noise, unseen)
    enough = survey.trivial | (gap <= xp.maximum(target, unseen))
    enough |= gap <= _NOTHING * required  # The scale of the target can fall for ever.
    blurred = goals.provisional & (gap <= 2 * noise) & (noise + margin > required)
    return Verdict(required, target.astype(working_dtype()), converged, (converged & enough) | blurred)


def largest_scale(survey: Survey) -> Array:
    """For a tolerance. Outliers can inflate a robust loss so far that any f would be within tol of it."""
    xp, survey = fetch(survey)
    return xp.where(survey.sharp & ~survey.trivial, _OUTLYING * survey.energy, np.inf)


def allowance(survey: Survey, rounding: Array, eps: float) -> Array:
    """The gap that counts as rounding, whatever `tol` is."""
    xp = namespace(survey, rounding)
    size = xp.where(xp.isfinite(survey.floor), survey.start - survey.floor, survey.energy)
    # In a trivial problem, all that separates the start from the floor is the rounding of the constant.
    trivial = 2 * (xp.minimum(size, SLIGHT + 4 * rounding) + rounding)
    return xp.where(survey.trivial, trivial, ROUNDINGS * eps * size)
