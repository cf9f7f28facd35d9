"""When a fit has converged, and how much further it is worth taking."""

from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import working_dtype
from ..core.control import fetch, namespace
from ..objectives.survey import Survey
from .iterate import Iterate

# If a constant fits y, tol has no scale. That constant's rounding may then cost this much, in absolute terms.
SLIGHT = 1e-3


class Goals(NamedTuple):
    """A fit has converged at `tol`, and then goes on towards a goal for as long as it makes progress."""

    tol: float
    smooth: float  # The goal while no row is at a kink.
    kinked: float
    # Outliers can inflate a robust loss so far that f = 0 is within tol. If true, the gain counts too.
    wary: bool
    max_steps: int
    cap: Any = np.inf  # On the gap that is aimed at, in the units of the objective.


class Verdict(NamedTuple):
    required: Any  # The gap that counts as converged.
    target: Any  # The gap to aim at.
    converged: Any
    finished: Any


def allowance(survey: Survey, rounding: Any) -> Any:
    """The gap that counts as rounding in the working precision, whatever `tol` is."""
    xp = namespace(survey, rounding)
    size = xp.where(
        xp.isfinite(survey.floor), survey.start - survey.floor, xp.sum(survey.span * survey.slope)
    )
    # In a trivial problem, all that separates the start from the floor is the rounding of the constant.
    trivial = 2 * (xp.minimum(size, SLIGHT + 4 * rounding) + rounding)
    return xp.where(survey.trivial, trivial, 32 * np.finfo(working_dtype()).eps * size)


def cautious_gap(survey: Survey, best: Iterate, required: Any) -> Any:
    """The gap that users see: with more for rounding, the objective's own too, as far as tol has room."""
    numbers = best.gap, best.margin, best.rounding, required
    xp, (survey, (gap, margin, rounding, required)) = fetch((survey, numbers))
    strict = required - allowance(survey, rounding)
    room = xp.where(gap <= strict, strict, xp.where(gap <= required, required, np.inf))
    room = xp.maximum(0.98 * room, gap)  # A little short, since tol's scale is itself rounded.
    return xp.minimum(gap + xp.nan_to_num(margin + rounding), room).astype(working_dtype())


def judge(goals: Goals, survey: Survey, best: Iterate) -> Verdict:
    numbers = best.objective, best.gap, best.noise, best.rounding, best.kinked
    xp, (survey, cap, (objective, gap, noise, rounding, kinked)) = fetch((survey, goals.cap, numbers))
    bounded, gain = xp.isfinite(survey.floor), xp.maximum(survey.start - objective, 0)
    scale = xp.where(bounded, xp.maximum(objective - survey.floor, 0), gain)
    required = goals.tol * scale + allowance(survey, rounding)
    goal = xp.where(kinked, goals.kinked, goals.smooth)
    target = xp.minimum(goal * (xp.minimum(scale, 10 * gain) if goals.wary else scale), cap)
    converged = (gap <= required) & xp.isfinite(required)
    enough = survey.trivial | (gap <= xp.maximum(target, 2 * (noise + rounding)))
    return Verdict(required, target.astype(working_dtype()), converged, converged & enough)
