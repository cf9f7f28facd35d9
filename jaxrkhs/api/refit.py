"""A second chance for fits that rounding has spoilt.

At a small λ most of α lies in K's null space, where it adds nothing to f but its rounding. If that space is
known, because the kernel has few features or because rows repeat, a fit on centres leaves it out.
"""

import dataclasses
from contextlib import suppress

import jax
import numpy as np

from ..core import is_traced, working_dtype
from ..core.errors import TooLargeError
from ..core.padding import fold
from ..kernels.explicit import count_distinct
from ..objectives.penalties import Penalty, ridge_weight, tabulate
from ..objectives.probe.diagnosis import Kind
from ..operators.design import Design
from ..problem import Problem, Status
from ..solvers.stopping import Settings
from ..space.function import Function
from ..space.stack import Stack, parts_of
from .arguments import Arguments
from .features import in_features
from .rounding import Fit, as_returned
from .solving import solve

# As centres, more rows than this would cost far more than the first fit.
_MOST_ROWS = 4096


def refit(
    fits: list[Fit], problem: Problem, padded: Problem, settings: Settings, arguments: Arguments | None
) -> list[Fit]:
    """The fits, with each that rounding has spoilt replaced by a better one, if that can be had."""
    if is_traced(fits):
        return fits
    spoilt = [i for i, fit in enumerate(fits) if _is_spoilt(fit, settings)]
    chosen = [i for i, fit in enumerate(fits) if i in spoilt or _is_unpenalised(fit, problem.penalties[i])]
    others = in_features(problem, padded, chosen, settings, arguments) if chosen else []
    if spoilt and not others:
        with suppress(TooLargeError):
            own = padded._replace(penalties=tuple(problem.penalties[i] for i in spoilt))
            chosen, others = spoilt, _without_repeats(problem.design, own, settings)
    better = {i: other for i, other in zip(chosen, others, strict=False) if _is_better(other, fits[i])}
    return [better.get(i, fit) for i, fit in enumerate(fits)]


def _is_spoilt(fit: Fit, settings: Settings) -> bool:
    """Whether rounding kept the fit from its goal, hid some of its centres, or leaves its norm in doubt."""
    status, best = Status(int(fit.outcome.status)), fit.outcome.best
    if fit.converged:  # With a loss that is not convex, a new fit could settle in another valley.
        doubtful = bool(fit.unresolved) or float(best.norm2_error) > 1e-3 * float(best.norm2)
        return doubtful and fit.kind == Kind.CONVEX
    own_limit = settings.max_steps is None and settings.optimiser is None
    return status in (Status.PRECISION, Status.STUCK) or (status == Status.MAX_STEPS and own_limit)


def _is_unpenalised(fit: Fit, Q: Penalty) -> bool:
    """Whether Q is level at the fit. The gap then leaves f loose, and λ must fall far to settle it."""
    if fit.kind != Kind.CONVEX or not fit.converged or ridge_weight(Q) or working_dtype() == np.float64:
        return False
    norm = float(fit.norm)
    return bool(norm > 0 and np.ptp(np.nan_to_num(tabulate(Q, [norm / 2, 2 * norm]))) == 0)


def _is_better(new: Fit, old: Fit) -> bool:
    ours, theirs = jax.device_get((new.outcome.best, old.outcome.best))
    if old.kind != Kind.CONVEX:
        return bool(ours.objective <= theirs.objective + new.converged * (theirs.noise + theirs.rounding))
    # If the old one converged, that may have been for the span of the centres that rounding left it.
    lower = ours.objective < theirs.objective - old.outcome.required
    return bool(new.converged or lower or (not old.converged and ours.gap < theirs.gap))


def _without_repeats(given: Design, padded: Problem, settings: Settings) -> list[Fit]:
    """Fits with the points as their own centres, which drops the repeats; or none, if it would drop more."""
    if given.centers or not given.is_local or given.size > _MOST_ROWS:
        return []
    if all(count_distinct(points.values) == given.size for points in given.points):
        return []
    own = padded.on(dataclasses.replace(padded.design, centers=padded.design.points))
    if any(each.unresolved() for each in own.design.build(settings.key, settings.memory)):
        return []

    def on_points(fit: Fit) -> Fit:
        pairs = zip(given.pairs, parts_of(fit.function), strict=True)
        parts = tuple(Function(*pair, fold(part.alpha, given.size)) for pair, part in pairs)
        return as_returned(fit._replace(function=Stack(parts) if given.listed else parts[0]), own)

    return list(map(on_points, solve(own, own, settings)))
