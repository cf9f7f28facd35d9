"""A fit as the user will get it, with a gap that allows for the rounding that the solver cannot see."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from ..core import Scalar, fetch, frozen, if_concrete, is_wide, surely, to_device, working_dtype
from ..core.padding import with_zeros
from ..objectives.probe.diagnosis import Kind
from ..objectives.probe.survey import Survey
from ..objectives.rounding import cost_of_rounding
from ..objectives.term import DataTerm, mean_loss
from ..objectives.terms import each_term
from ..problem import CAUTION, Extras, Frame, Problem, Status, loss_with_noise
from ..solvers.loop import Outcome
from ..solvers.stopping import SLIGHT, cautious_gap


class Fit(NamedTuple):
    """The result for one penalty. The four numbers carry any derivatives, which `outcome` does not."""

    outcome: Outcome
    function: Any  # A `Function` or a `Stack`.
    intercept: Any  # A float64 NumPy array, if it needs the digits.
    norm: Array
    objective: Array
    lam: Array
    kind: Kind
    survey: Survey
    unresolved: int = 0  # How many of the centres rounding hid.
    coarse: bool = False  # Whether the rounding of y takes up most of tol.
    extras: Extras | None = None

    @property
    def gap(self) -> Array:
        return cautious_gap(self.survey, self.outcome.best, self.outcome.required)

    @property
    def converged(self) -> Array:
        _, status = fetch(self.outcome.status)
        return (status == Status.CONVERGED) | (status == Status.STATIONARY)

    def revised(self, best: dict[str, Any], **outcome: Scalar) -> "Fit":
        """With these fields changed, in its best iterate and in its outcome."""
        changed: Any = outcome | {"best": self.outcome.best._replace(**best)}
        return self._replace(outcome=self.outcome._replace(**changed))


def as_returned(fit: Fit, problem: Problem, error: np.ndarray | None = None) -> Fit:
    """The fit with the problem's origin in its intercept, and a gap that allows for rounding that, and y.

    `error` is any other error in the predictions that the gap leaves out.
    """
    fit = _for_given_y(fit, problem) or fit
    if fit.extras and fit.extras.trend and problem.frame:
        fit = _widened(fit, _cost_of_trend(fit, problem, problem.frame))
    if problem.origin is None and error is None:
        return fit
    xp, (Ka, level) = fetch((fit.outcome.best.Ka, frozen(fit.intercept)))
    origin = np.zeros(level.shape) if problem.origin is None else problem.origin
    z = predictions(fit, problem)
    known, sizes = xp.zeros(Ka.shape) if error is None else error, xp.abs(xp.stack([origin + level, level]))
    # Where the outputs share one vector, the largest intercept stands for all.
    whole, rest = sizes[:, None] if Ka.ndim > level.ndim else xp.max(sizes, 1)

    def summed(dtype: DTypeLike) -> Fit:
        own = 4 * xp.minimum(np.finfo(dtype).eps * whole, xp.abs(Ka) + rest)
        return _widened(fit, _cost_of_error(problem.loss, z, known + own))

    intercept, result = fetch(fit.intercept)[1] + origin, summed(working_dtype())
    short = (result.converged != fit.converged) | (result.outcome.best.gap > result.outcome.required)
    if surely(short) and is_wide(wide := if_concrete(np.asarray)(intercept)):
        return summed(np.float64)._replace(intercept=wide)
    return result._replace(intercept=to_device(intercept))


def predictions(fit: Fit, problem: Problem) -> Array:
    """What the loss sees. A fit that was made again may have further rows, which are left out."""
    _, (Ka, level) = fetch((fit.outcome.best.Ka, frozen(problem.basis)(fit.outcome.best.beta)))
    return to_device(Ka[: len(level)] + level)


def _cost_of_trend(fit: Fit, problem: Problem, frame: Frame) -> Array:
    """The terms of the user's basis can be far larger than their sum, which the solver's are not."""
    _, (sizes, coefficients) = fetch((frame.sizes, frame.coefficients(fit.outcome.best.beta)))
    shape = fit.outcome.best.Ka.shape
    terms = sizes @ abs(coefficients).reshape(sizes.shape[1], *shape[1:])
    error = with_zeros(to_device(np.finfo(working_dtype()).eps * terms), shape[0])
    return loss_with_noise(frozen(problem.loss), predictions(fit, problem), error)[1]


@if_concrete
def _for_given_y(fit: Fit, problem: Problem) -> Fit | None:
    """The fit with a gap that holds for y as it was before rounding, unless it does already."""
    if all(error is None for own in problem.lost for error in own):
        return None
    z = np.asarray(predictions(fit, problem))
    distance = 0 if fit.survey.trivial else np.min(np.asarray(fit.survey.distance))
    pairs = zip(each_term(problem.loss, z), problem.lost, strict=True)
    if not (cost := sum(cost_of_rounding(term, lost, own, distance) for (term, own), lost in pairs if lost)):
        return None
    result = _widened(fit, z.dtype.type(cost))
    return result._replace(coarse=bool(cost > result.outcome.required / 2))


def _widened(fit: Fit, added: Scalar) -> Fit:
    """The fit with that much more for rounding in its gap."""
    best = fit.outcome.best
    numbers = best.gap, best.noise, best.margin, fit.outcome.required, fit.survey.trivial, added
    xp, (gap, noise, margin, required, trivial, added) = fetch(numbers)
    required = required + xp.where(trivial & (added < SLIGHT), 2 * added, 0)
    short = added > required - xp.nan_to_num(gap)
    status = xp.where(fit.converged & short, Status.PRECISION, fit.outcome.status)
    wider = {"gap": gap + added, "noise": noise + added, "margin": margin + (CAUTION - 1) * added}
    return fit.revised(wider, status=status, required=required)


def _cost_of_error(loss: DataTerm, z: Array, error: Array) -> Array:
    """A slight error may cross the end of the loss's domain. Past a large one, the gap is infinite."""
    xp, (cost, z) = fetch((loss_with_noise(loss, z, to_device(error))[1], z))
    if not surely(~(xp.max(error) <= 1e-3 * xp.max(xp.abs(z)))):
        return cost
    finite = all(np.isfinite(float(mean_loss(loss, to_device(z + side * error)))) for side in (1, -1))
    return cost if finite else cost + np.inf
