"""Leave-one-out and the evidence. Both rest on the curvature of the objective at the fit."""

from typing import NoReturn

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, safe_divide, to_device
from ..core.errors import TooLargeError
from ..core.memory import available_bytes, show_bytes
from ..inference.derivative import attach, examine
from ..inference.optimum import Fitted, Optimum
from ..objectives.penalties import Ridge
from ..objectives.probe.diagnosis import Kind
from ..objectives.probe.reading import is_quadratic
from ..objectives.term import DataTerm, ScalarTerm, mean_loss
from ..operators.layout import exchange
from ..problem import Problem, Status
from .criterion import Bias, Criterion, Fitter, Reading, Schedule, Setup
from .curvature import curved
from .optimisers import quasi_newton
from .prior import Prior

_NOISELESS = 1e-6  # A noise with this share of y's variance counts as none.


def require_dense(setup: Setup, name: str) -> None:
    problem = setup.learnt.problem
    if not isinstance(problem.penalty, Ridge):
        raise ValueError(
            f'criterion="{name}" needs penalty to be a number λ. Use criterion="cv" for any other.'
        )
    centred = bool(problem.design.centers)
    own = problem.design.generating if centred else problem.design
    size = own.rows - own.size if own.is_primal else own.size
    need = 8 * size**2 * problem.loss.share.dtype.itemsize * len(problem.design.kernels)
    free = available_bytes() if setup.settings.memory is None else setup.settings.memory
    if need > (free := min(exchange(free)) if problem.design.is_shared else free):
        raise TooLargeError(
            f'criterion="{name}" on {own.count} {"centres" if centred else "rows"} needs about '
            f"{show_bytes(need)}, and memory allows {show_bytes(free)}. "
            f'{"Use fewer" if centred else "Pass subset=2000 or centers=1000"}, or use criterion="cv".'
        )


def refuse(name: str, need: str) -> NoReturn:
    raise ValueError(f'criterion="{name}" needs {need}. Use criterion="cv", which takes any loss.')


class _Smooth(Criterion):
    name: str
    undefined = Status.PRECISION  # Rounding has swamped the identity in B.

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        require_dense(setup, self.name)
        if not isinstance(self.learnt.problem.loss, ScalarTerm):
            refuse(self.name, "a single output, and one term that is a loss of one number for each row")
        self.fitter = Fitter(setup)
        if self.fitter.diagnosis.kind != Kind.CONVEX:
            refuse(self.name, "a convex loss")

    def default(self, theta: np.ndarray, steps: int) -> Schedule:
        return Schedule(quasi_newton(self.learnt, theta), 4)

    def inspect(self, optimum: Optimum, fitter: Fitter) -> None:
        rows = examine(fitter.diagnosis.loss, Ridge(optimum.problem.lam), optimum)[0]
        if np.any(np.asarray(rows.jump)):
            refuse(self.name, "a loss without kinks, since it rests on the loss's curvature")


class LeaveOneOut(_Smooth):
    """One Newton step towards each fit without one row. For the squared loss that is exact."""

    name = "loo"

    def __call__(self, theta: np.ndarray, bias: Bias) -> Reading:
        return self.fitted(theta, bias, _left_out, [(self.fitter, self.setup.score)])


class Evidence(_Smooth):
    """Minus the log marginal likelihood, with a flat prior on the intercept and the basis.

    A quadratic loss stands for normal noise, whose variance is profiled out, so that only the ratios of the
    weights matter. Any other is read as a negative log-likelihood, under the prior K / (2λΣw), and gets
    Laplace's approximation.
    """

    name = "evidence"

    def __init__(self, setup: Setup, prior: Prior) -> None:
        super().__init__(setup)
        self._prior = prior
        self._fn = _gaussian if is_quadratic(self.fitter.diagnosis.loss) else _laplace
        self._count: float = self.rows if self._fn is _gaussian else setup.weight
        if self._count < self.rows / 2:
            refuse(
                self.name, "weights that count repeats of each row, but their mean is below ½: rescale them"
            )

    def __call__(self, theta: np.ndarray, bias: Bias) -> Reading:
        reading = self.fitted(theta, bias, self._fn, [(self.fitter, to_device(self._count))])
        return self._prior.added_to(reading._replace(scale=self._count / 2), theta)

    def is_perfect(self, reading: Reading) -> bool:
        """The evidence has no least value. It rises for ever once the fit shows that there is no noise."""
        floor, constant = float(self._survey.floor), float(self._survey.start)
        return reading.objective - floor <= _NOISELESS * (constant - floor) < np.inf


def _left_out(problem: Problem, optimum: Optimum, fitted: Fitted, score: DataTerm | None) -> PyTree:
    fitted = attach(problem, optimum, fitted)
    z, _, D, kept, *_ = curved(problem, optimum, fitted, optimum.problem.span.epsilon**0.5)
    score = (score or problem.loss).with_share(problem.loss.share)
    held = mean_loss(score, z - fitted.alpha * safe_divide(1 - kept, D * kept))
    return held, held - mean_loss(score, z)


def _log_volume(problem: Problem, level: Array, factor: Array) -> Array:
    """log det (factor · level), over the columns of the basis that are in use."""
    return jnp.linalg.slogdet(level)[1] + jnp.sum(problem.basis.used) * jnp.log(factor)


def _laplace(problem: Problem, optimum: Optimum, fitted: Fitted, weight: Array) -> tuple[Array, Array]:
    fitted = attach(problem, optimum, fitted)
    *_, logdet, level = curved(problem, optimum, fitted, 0.0)
    volume = logdet + _log_volume(problem, level, fitted.lam * weight / np.pi)
    return weight * fitted.objective + volume / 2, logdet


def _gaussian(problem: Problem, optimum: Optimum, fitted: Fitted, _: Array) -> tuple[Array, Array]:
    fitted = attach(problem, optimum, fitted)
    _, curvature, _, _, logdet, level = curved(problem, optimum, fitted, 0.0)
    excess = fitted.objective - optimum.problem.survey.floor
    return profiled(problem, fitted.lam, excess, curvature, logdet, level), logdet


def profiled(
    problem: Problem, lam: Array, excess: Array, curvature: Array, logdet: Array, level: Array
) -> Array:
    """The evidence of a quadratic loss whose objective at the fit lies `excess` above its floor."""
    # Of each row's noise, up to the factor that is profiled out.
    precision = problem.loss.share * curvature / 2
    rows, unit = jnp.sum(precision > 0, dtype=precision.dtype), jnp.sum(precision)
    freedom = rows - jnp.sum(problem.basis.used)
    uneven = jnp.sum(jnp.log(jnp.where(precision > 0, rows * precision / unit, 1)))
    volume = logdet - uneven + _log_volume(problem, level, lam * rows / unit)
    return (freedom * (jnp.log(2 * np.pi * rows * excess / unit / freedom) + 1) + volume) / 2
