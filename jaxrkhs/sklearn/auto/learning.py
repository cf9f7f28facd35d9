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
from ...kernels import Categorical, Kernel, Linear, Matern
from ...kernels.parameters import parameters
from ...kernels.transforms import Grouped
from ...objectives.losses import Squared
from ...problem import Solution
from .. import supervised
from .encoding import Encoding
from .penalty import PenaltySearch, least_lam
from .refits import Refits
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
    centers: Any
    bars: Conformal | None  # Unless the loss does not show how f predicts y.
    relevance: dict[int, float]  # By column.
    refits: Refits
    units: int  # The rows, or the groups that are held out whole.


def learn(encoding: Encoding, whole: Rows, task: Task, key: Any, progress: bool | None) -> Learnt:
    codes, units = whole.X[:, encoding.width :].T, int(whole.turns.max()) + 1
    levels = whole.turns if units < whole.size else max(codes, key=np.max, default=None)
    sample = whole.among(sample_rows(task, levels, np.random.default_rng(key or 0)))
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
            prior, lam = stage("the kernel", lambda: _learn_kernel(encoding, sample, task, options))
            kernel = prior.kernel(encoding)
            found = stage("the columns", lambda: _importances(kernel, lam, encoding, sample, task, options))
            # Many rows can make use of a column that a sample cannot.
            dropped = needless(found) if whole.size <= EXACT else []
            kernel = prior.without(encoding, dropped).kernel(encoding)
            # What carries over from the sample is nλ.
            noise = stage("the penalty", lambda: search(kernel, lam)) * sample.size
        options |= {"loss": task.loss, "outputs": task.outputs}
        known, centers = _summary(whole, sample, codes)
        with issuing(supervised.ConvergenceWarning):
            solution, bars = stage(
                "the fit", lambda: _fit(kernel, search.unit * noise, whole, centers, task, options)
            )
    with muting(ConvergenceWarning, PrecisionWarning):
        options |= {"weights": known.weights, "penalty": search.unit * noise / known.size}
        own = solution if centers is None else fit(kernel, known.X, task.y[known.chosen], **options)
    relevance = {j: own.effect for j, own in found.items() if j not in dropped}
    stand_ins = ~np.isin(known.chosen, sample.chosen) & (centers is not None)
    return Learnt(solution, centers, bars, relevance, Refits(own, known, noise, stand_ins), units)


class _Prior(NamedTuple):
    """The kernel's parameters."""

    lengthscale: np.ndarray
    trend: float
    effects: Any  # The variance of each random effect.

    def kernel(self, encoding: Encoding) -> Kernel:
        smooth = Grouped(Matern(3**0.5) + self.trend * Linear(), self.lengthscale, encoding.membership)
        each = enumerate(self.effects.tolist(), encoding.width)
        effects = [variance * Categorical().on(place) for place, variance in each]
        return sum(effects, smooth.on(slice(encoding.width))) if effects else smooth

    @classmethod
    def of(cls, parameters: dict[str, Any]) -> "_Prior":
        """From those of `kernel` that are not frozen, which come in its order."""
        trend, lengthscale, *effects = (own for name, own in parameters.items() if name != "penalty")
        return cls(lengthscale, trend, jnp.array(effects))

    def without(self, encoding: Encoding, columns: list[int]) -> "_Prior":
        lengthscale = np.array(self.lengthscale)
        lengthscale[[g for g, group in enumerate(encoding.groups) if group.column in columns]] = _UNUSED
        return _Prior(lengthscale, self.trend, np.where(np.isin(encoding.coded, columns), 0, self.effects))


def _learn_kernel(
    encoding: Encoding, rows: Rows, task: Task, options: dict[str, Any]
) -> tuple[_Prior, float]:
    lengthscale = np.full(encoding.width, 2 * np.sqrt(max(len(encoding.encoders), 1)))
    lengthscale[: len(encoding.groups)] *= [2.0 if group.rough else 1.0 for group in encoding.groups]
    start = _Prior(lengthscale, _TREND, np.full(len(encoding.coded), _NOISE))
    if not np.ptp(proxy := task.proxy[rows.chosen], 0).any() or not encoding.encoders:
        return start, _NOISE / rows.size  # There is nothing to learn.

    def belief(parameters: dict[str, Array]) -> Array:
        """Log-normal; and exponential in 1 / lengthscale, which draws a useless group towards no effect."""
        own = _Prior.of(parameters)
        reach = lengthscale / own.lengthscale
        squares = jnp.sum(jnp.log(reach) ** 2) + jnp.log(own.trend / _TREND) ** 2
        return squares / (2 * _SPREAD**2) + _SPARSITY * reach.sum()

    kernel = start.kernel(encoding)
    tuned = tune(
        kernel,
        rows.X,
        proxy,
        loss=Squared(),
        outputs=proxy.shape[1],
        weights=rows.weights,
        penalty=_NOISE / rows.size,
        criterion="evidence",
        prior=belief,
        freeze=next(iter(parameters(kernel))),  # The Matérn's own lengthscale.
        bounds={"penalty": (least_lam(), None)},
        max_steps=_STEPS,
        **options,
    )
    assert tuned.tuning
    return _Prior.of(tuned.tuning.parameters), float(tuned.lam)


def _importances(
    kernel: Kernel, lam: float, encoding: Encoding, rows: Rows, task: Task, options: dict[str, Any]
) -> dict[int, Importance]:
    if not np.ptp(proxy := task.proxy[rows.chosen], 0).any():
        return {}
    options = options | {"loss": Squared(), "outputs": proxy.shape[1], "weights": rows.weights}
    # At random, even where rows come in groups: a group's own effect is no noise.
    rng = np.random.default_rng(options["key"] or 0)
    folds = rng.permutation(rows.size) % _FOLDS
    fits = conformal(kernel, rows.X, proxy, penalty=lam, level=0.5, folds=folds, **options)
    features = {j: encoding.features_of(j) for j in encoding.encoders}
    return importances(fits, rows.X, proxy, rows.weights, features, rng)


def _summary(whole: Rows, sample: Rows, codes: np.ndarray) -> tuple[Rows, Any]:
    """The rows that stand for what the fit knows, and its centres."""
    if whole.size <= EXACT:
        return whole, None
    if not len(codes):
        return sample, int(np.clip(_ENTRIES // whole.size, *_CENTRES))
    # Only a level with a centre can have an effect of its own. The commonest come first.
    each = [np.unique(own, return_index=True, return_counts=True) for own in codes]
    lacking = [~np.isin(levels, own[sample.chosen]) for own, (levels, *_) in zip(codes, each, strict=True)]
    first, counts = np.hstack([np.array(own)[1:, new] for own, new in zip(each, lacking, strict=True)])
    room = np.clip(2 * _ENTRIES // whole.size, sample.size, EXACT) - sample.size
    extra = first[np.argsort(-counts, kind="stable")[:room]].astype(int)
    known = whole.among(np.union1d(sample.chosen, extra))
    return known, known.X


def _fit(
    kernel: Kernel, n_lam: float, rows: Rows, centers: Any, task: Task, options: dict[str, Any]
) -> tuple[Solution, Conformal | None]:
    options = options | {"weights": rows.weights, "penalty": n_lam / rows.size, "centers": centers}
    cheap = type(task.loss) is Squared and rows.size <= SAMPLE
    folds = rows.folds(_FOLDS if cheap else _FEWER_FOLDS if rows.size <= _PLENTY else 2)
    try:
        bars = conformal(kernel, rows.X, task.y, level=0.5, folds=folds, **options)
    except UnclearLoss:
        return fit(kernel, rows.X, task.y, **options), None
    return bars.solution, bars
