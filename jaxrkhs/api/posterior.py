"""`posterior`."""

import math
from typing import Any

import numpy as np

from ..core import Batch, Numbers, to_device
from ..core.checks import as_parameter
from ..core.devices import on_one_device
from ..core.division import dividing
from ..core.progress import progress_bar
from ..inference.laplace.conditioning import Group
from ..inference.laplace.curvature import Blocks, curvature_at
from ..inference.laplace.dispersion import above_floor, warn_if_unfit
from ..inference.laplace.groups import make_groups
from ..inference.laplace.posterior import Posterior, definite
from ..kernels import Kernels
from ..objectives.arguments import as_weights
from ..objectives.losses import LossLike
from ..objectives.penalties import PenaltyLike, ridge_weight
from ..objectives.probe.diagnosis import Diagnosis, Kind
from ..objectives.probe.examine import examine_loss, examined_terms
from ..objectives.probe.kinks import has_kinks
from ..objectives.probe.quadratic import is_quadratic
from ..objectives.term import mean_loss
from ..objectives.terms import each_term
from ..problem import Problem
from ..tuning.holdout import count_samples
from .fit import best_fits, pose_concrete, read_call, reported
from .rounding import predictions

_OTHERWISE = "rk.conformal gives intervals for any"


@on_one_device
def posterior(
    kernel: Kernels,
    X: Batch,
    y: Batch,
    *,
    loss: LossLike,
    penalty: PenaltyLike,
    dispersion: Numbers | None = None,
    **options: Any,
) -> Posterior:
    """The fit, and Laplace's approximation round it to the density ∝ exp(−Σw · J(f) / dispersion).

    That is a Gaussian process prior with covariance k · dispersion / (2λΣw), and a flat one on the intercept
    and the basis. The loss must be smooth, and `penalty` a number λ. Without `weights`, Σw is n.

    Args:
        dispersion: by default 1, which suits a negative log-likelihood. For a quadratic loss the default is
            estimated, and the posterior is exact. With (y − f)², it is twice the variance of the noise.
        options: those of `fit`, except `constraints`.

    Returns:
        A `Posterior`, with `.solution`, `.dispersion`, `.std(X)`, `.cov(X)` and `.sample(X, count, key)`.
    """
    arguments, settings = read_call(kernel, X, y, loss, [penalty], options)
    if arguments.constraints:
        raise TypeError(f"constraints leave no Gaussian posterior. Leave them out; {_OTHERWISE} fit.")
    given = None if dispersion is None else float(as_parameter(dispersion, "dispersion"))
    problem = pose_concrete("posterior", arguments)
    if not (lam := ridge_weight(problem.penalty)):
        raise ValueError(
            f"penalty is {problem.penalty!r}, but only a number λ > 0 stands for a Gaussian prior. Pass the "
            f"sol.lam of its fit; or {_OTHERWISE} penalty."
        )
    padded, built = problem.padded(settings.memory), None
    with dividing(padded.design.division):
        diagnosis = examine_loss(padded.loss, problem.intercept)
        if problem.design.centers:
            built = padded.design.build(settings.key, settings.memory)
    constant = np.zeros(padded.loss.shape) + (0 if diagnosis.terms else np.asarray(diagnosis.survey.constant))
    _require_smooth(diagnosis, constant, False)
    (fit,) = best_fits(problem, padded, settings, options.get("init"), arguments, built)
    _require_smooth(diagnosis, z := np.asarray(predictions(fit, padded)), True)

    size = problem.design.size * math.prod(z.shape[1:])
    D = curvature_at(padded.loss, z, lam, size, fit.kind == Kind.CONVEX)
    n, (solution,) = count_samples(problem), reported([fit], problem, settings)
    weights = np.ones(n) if arguments.weights is None else as_weights(arguments.weights, n, "weights")
    with progress_bar(settings.progress, None, "posterior"), definite():
        groups = tuple(make_groups(problem, diagnosis, z, D, [each.span for each in built or ()]))
        if given is None:
            quadratic = is_quadratic(padded.loss, diagnosis.survey) and np.isfinite(float(fit.survey.floor))
            warn_if_unfit(padded.loss, z, quadratic)
            given = 1.0
            if quadratic:
                excess = above_floor(padded.loss, z) + lam * float(fit.norm) ** 2
                given = 2 * weights.sum() * excess / _freedom(problem, D, groups, weights)
        result = Posterior(solution, to_device(given), to_device(given / (2 * lam * weights.sum())), groups)
        result._prepared  # noqa: B018
    return result


def _require_smooth(diagnosis: Diagnosis, z: np.ndarray, fitted: bool) -> None:
    pairs = zip(examined_terms(diagnosis), each_term(diagnosis.loss, z), strict=True)
    if (
        diagnosis.kind >= Kind.NONSMOOTH
        or any(
            each.has_tied_kinks or has_kinks(term, own, each.own.survey.distance)
            for each, (term, own) in pairs
        )
        or (fitted and _is_at_an_edge(diagnosis, z))
    ):
        raise ValueError(
            f"loss has a kink or an edge, but a posterior rests on its curvature. {_OTHERWISE} loss; or "
            "choose a smooth negative log-likelihood, such as rk.losses.Logistic()."
        )


def _is_at_an_edge(diagnosis: Diagnosis, z: np.ndarray) -> bool:
    step = 64 * np.finfo(z.dtype).eps * np.abs(z) + 1e-4 * np.min(np.asarray(diagnosis.survey.distance))
    return not all(
        np.isfinite(float(mean_loss(diagnosis.loss, to_device(z + side * step)))) for side in (1, -1)
    )


def _freedom(problem: Problem, D: Blocks, groups: tuple[Group, ...], weights: np.ndarray) -> float:
    """The observations less the unpenalised functions. A weight counts repeats of its row."""
    counts = np.concatenate([np.diagonal(stack, 0, 1, 2).ravel() > 0 for stack in D.stacks]).astype(float)
    repeats = np.repeat(weights, math.prod(problem.loss.terms[0].shape[1:]))
    counts[: len(repeats)] *= repeats
    freedom = counts.sum() - sum(len(group.copies) * group.transform.shape[2] for group in groups)
    if weights.sum() < np.count_nonzero(weights) / 2:
        raise ValueError(
            "weights count repeats of each row here, but their mean is below ½. Rescale them to a mean of 1, "
            "or pass dispersion."
        )
    if freedom <= 0:
        raise ValueError(
            "X has too few rows to estimate the noise, beyond the intercept and the basis. Pass dispersion."
        )
    return float(freedom)
