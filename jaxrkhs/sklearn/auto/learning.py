"""From features and targets to a kernel, the columns that matter, λ, and the fit with its error bars.

The kernel is learnt by the evidence of least squares on a stand-in for y, which is quick whatever the loss.
λ and the fit are then for the user's own loss.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...api.conformal import UnclearLoss, conformal
from ...api.fit import fit
from ...api.tune import tune
from ...core.errors import ConvergenceWarning, PrecisionWarning, issuing, muting
from ...core.progress import progress_bar
from ...inference.conformal.conformal import Conformal
from ...kernels import Kernel, Linear, Matern
from ...kernels.transforms import Grouped
from ...objectives.losses import Squared
from ...problem import Solution
from .. import supervised
from .encoding import Encoding
from .penalty import PenaltySearch, least_lam
from .relevance import Importance, importances, needless
from .task import SAMPLE, Rows, Task, sample_rows

EXACT = 5000  # Past this many rows, the fit uses centres.
_CENTRES, _ENTRIES = (1000, 2000), 10**8  # The range of their number; and within it, rows times centres.
_PLENTY = 20_000  # Past this many rows, a fit to half of them is nearly as good, so two folds do.
_FOLDS, _FEWER_FOLDS = 10, 5  # For least squares, whose folds share one factorisation; and for the rest.
_STEPS = 20  # Of the search for the kernel. More raise the evidence, but do not lower the error.
_NOISE, _TREND = 0.1, 0.25  # At the start: nλ, and the weight of the linear kernel.
_SPREAD = 1.3  # Of the log-normal prior on each parameter.
_SPARSITY = 2.0  # The log-likelihood that a group must gain to keep its starting lengthscale.
_UNUSED = 1e12  # The lengthscale of a column that is left out.


class Learnt(NamedTuple):
    solution: Solution
    bars: Conformal | None  # Unless the loss does not show how f predicts y.
    relevance: dict[int, float]  # By column.


def learn(
    encoding: Encoding, X: np.ndarray, task: Task, weights: np.ndarray, key: Any, progress: bool | None
) -> Learnt:
    rng = np.random.default_rng(key or 0)
    sample, whole = (Rows.of(X, weights, own) for own in (sample_rows(task, rng), np.arange(len(X))))
    options = {"intercept": True, "key": key, "progress": False}
    with progress_bar(progress, "stages") as bar:
        bar.total = 4

        def stage(name: str, work: Callable[[], Any]) -> Any:
            bar.set_postfix_str(name, refresh=False)
            result = work()
            bar.update()
            return result

        # Only the last fit gives answers, and it has its own gap and its own warnings.
        with muting(ConvergenceWarning, PrecisionWarning):
            search = PenaltySearch(sample, task, options)  # First, so that a faulty loss fails at once.
            kernel, lam = stage("the kernel", lambda: _kernel(encoding, sample, task, options))
            found = stage("the columns", lambda: _importances(kernel, lam, encoding, sample, task, options))
            # Many rows can make use of a column that a sample cannot.
            dropped = needless(found) if len(X) <= EXACT else []
            kernel = _without(kernel, encoding, dropped)
            # What carries over from the sample is nλ.
            lam = stage("the penalty", lambda: search(kernel, lam)) * sample.size / whole.size
        with issuing(supervised.ConvergenceWarning):
            solution, bars = stage("the fit", lambda: _fit(kernel, lam, whole, task, options))
    return Learnt(solution, bars, {j: own.effect for j, own in found.items() if j not in dropped})


def _kernel(encoding: Encoding, rows: Rows, task: Task, options: dict[str, Any]) -> tuple[Grouped, float]:
    start = np.full(encoding.width, 2 * np.sqrt(max(len(encoding.encoders), 1)))
    start[: len(encoding.groups)] *= [2.0 if group.rough else 1.0 for group in encoding.groups]
    kernel = Grouped(Matern(3**0.5) + _TREND * Linear(), start, encoding.membership)
    if not np.ptp(proxy := task.proxy[rows.chosen], 0).any() or not encoding.groups:
        return kernel, _NOISE / rows.size  # There is nothing to learn.

    def prior(p: dict[str, Array]) -> Array:
        """Log-normal; and exponential in 1 / lengthscale, which draws a useless group towards no effect."""
        reach, trend = start / p["lengthscale"], p["kernel.kernels.1.scale"] / _TREND
        squares = jnp.sum(jnp.log(reach) ** 2) + jnp.log(trend) ** 2
        return squares / (2 * _SPREAD**2) + _SPARSITY * reach.sum()

    tuned = tune(
        kernel,
        rows.X,
        proxy,
        loss=Squared(),
        outputs=proxy.shape[1],
        weights=rows.weights,
        penalty=_NOISE / rows.size,
        criterion="evidence",
        prior=prior,
        freeze="kernel.kernels.0",
        bounds={"penalty": (least_lam(), None)},
        max_steps=_STEPS,
        **options,
    )
    assert isinstance(tuned.kernel, Grouped)
    return tuned.kernel, float(tuned.lam)


def _importances(
    kernel: Kernel, lam: float, encoding: Encoding, rows: Rows, task: Task, options: dict[str, Any]
) -> dict[int, Importance]:
    if not np.ptp(proxy := task.proxy[rows.chosen], 0).any():
        return {}
    options = options | {"loss": Squared(), "outputs": proxy.shape[1], "weights": rows.weights}
    folds = conformal(kernel, rows.X, proxy, penalty=lam, level=0.5, folds=min(_FOLDS, rows.size), **options)
    X, proxy, weights = (own[: rows.size] for own in (rows.X, proxy, rows.weights))
    features = {j: encoding.features_of(j) for j in encoding.encoders}
    return importances(folds, X, proxy, weights, features, np.random.default_rng(options["key"] or 0))


def _without(kernel: Grouped, encoding: Encoding, columns: list[int]) -> Grouped:
    lengthscale = np.array(kernel.lengthscale)
    lengthscale[[g for g, group in enumerate(encoding.groups) if group.column in columns]] = _UNUSED
    return Grouped(kernel.kernel, lengthscale, encoding.membership)


def _fit(
    kernel: Kernel, lam: float, rows: Rows, task: Task, options: dict[str, Any]
) -> tuple[Solution, Conformal | None]:
    options = options | {"loss": task.loss, "outputs": task.outputs, "weights": rows.weights, "penalty": lam}
    options["centers"] = int(np.clip(_ENTRIES // rows.size, *_CENTRES)) if rows.size > EXACT else None
    cheap = type(task.loss) is Squared and rows.size <= SAMPLE
    folds = min(_FOLDS, rows.size) if cheap else min(_FEWER_FOLDS, rows.size) if rows.size <= _PLENTY else 2
    y = task.y[rows.chosen]
    try:
        bars = conformal(kernel, rows.X, y, level=0.5, folds=folds, **options)
    except UnclearLoss:
        return fit(kernel, rows.X, y, **options), None
    return bars.solution, bars
