"""A second chance for fits that rounding has spoilt.

At a small λ most of α lies in K's null space, where it adds nothing to f but its rounding. If that space is
known, because the kernel has few features or because rows repeat, a fit on centres leaves it out.
"""

import dataclasses
from contextlib import suppress

import jax
import numpy as np

from .core.arrays import working_dtype
from .core.errors import TooLargeError
from .core.padding import fold
from .featurespace import Pose, in_features
from .kernels.points import Points
from .kernels.rank import count_distinct
from .objectives.diagnosis import Kind
from .objectives.penalties import Penalty, ridge_weight, tabulate
from .reporting import Fit, as_returned
from .solvers.ridge import Settings
from .solvers.solution import Status
from .solving import Options, solve
from .space.function import Function, Stack
from .task import Task

# As centres, more rows than this would cost far more than the first fit.
_MOST_ROWS = 4096


def mend(
    fits: list[Fit], task: Task, padded: Task, Qs: list[Penalty], how: Options, pose: Pose | None
) -> list[Fit]:
    """The fits, with each that rounding has spoilt replaced by a better one, if that can be had."""
    spoilt = [i for i, fit in enumerate(fits) if _is_spoilt(fit, how.settings)]
    chosen = [i for i, fit in enumerate(fits) if i in spoilt or _is_unpenalised(fit, Qs[i])]
    others = in_features(task, padded, chosen, how, pose) if chosen else []
    if spoilt and not others:
        with suppress(TooLargeError):
            chosen, others = spoilt, _without_repeats(task, padded, [Qs[i] for i in spoilt], how)
    better = {i: other for i, other in zip(chosen, others, strict=False) if _is_better(other, fits[i])}
    return [better.get(i, fit) for i, fit in enumerate(fits)]


def _is_spoilt(fit: Fit, settings: Settings) -> bool:
    """Whether rounding kept the fit from its goal, hid some of its centres, or blurs its norm."""
    status, best = Status(int(fit.outcome.status)), fit.outcome.best
    if fit.converged:  # With a loss that is not convex, a new fit could settle in another valley.
        blurred = bool(fit.unresolved) or float(best.norm2_error) > 1e-3 * float(best.norm2)
        return blurred and fit.kind == Kind.CONVEX
    own_limit = settings.max_steps is None and settings.optimiser is None
    return status in (Status.PRECISION, Status.STUCK) or (status == Status.MAX_STEPS and own_limit)


def _is_unpenalised(fit: Fit, Q: Penalty) -> bool:
    """Whether Q is level at the fit. The gap then leaves f loose, and λ must fall far to settle it."""
    if fit.kind != Kind.CONVEX or not fit.converged or ridge_weight(Q) or working_dtype() == np.float64:
        return False
    norm = float(fit.fitted.norm)
    return bool(norm > 0 and np.ptp(np.nan_to_num(tabulate(Q, [norm / 2, 2 * norm]))) == 0)


def _is_better(new: Fit, old: Fit) -> bool:
    ours, theirs = jax.device_get((new.outcome.best, old.outcome.best))
    if old.kind != Kind.CONVEX:
        return bool(ours.objective <= theirs.objective)
    # If the old one converged, that may have been for the span of the centres that rounding left it.
    lower = ours.objective < theirs.objective - old.outcome.required
    return bool(new.converged or lower or (not old.converged and ours.gap < theirs.gap))


def _without_repeats(task: Task, padded: Task, Qs: list[Penalty], how: Options) -> list[Fit]:
    """Fits with the points as their own centres, which drops the repeats; or none, if it would drop more."""
    space, n = padded.space, task.space.size
    if space.centers or space.layout or n > _MOST_ROWS or not isinstance(space.points[0], Points):
        return []
    if all(count_distinct(points.values) == n for points in task.space.points):
        return []
    space = dataclasses.replace(space, centers=space.points)
    if any(matrix.unresolved() for matrix in space.matrices(how.key, how.memory)):
        return []
    own = task._replace(space=space, loss=padded.loss.with_idle_rows(space.size, space.size))

    def on_points(fit: Fit) -> Fit:
        parts = fit.function.parts if space.listed else [fit.function]
        pairs = zip(task.space.pairs, parts, strict=True)
        parts = tuple(Function(*pair, fold(part.alpha, n)) for pair, part in pairs)
        return as_returned(fit._replace(function=Stack(parts) if space.listed else parts[0]), own)

    return list(map(on_points, solve(own, own, Qs, how)))
