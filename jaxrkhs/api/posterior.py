"""`posterior`."""

import math
from typing import Any

import numpy as np

from ..core import Batch, Numbers, in_callers_precision, on_host, to_device
from ..core.checks import as_parameter
from ..core.devices import on_one_device
from ..core.division import dividing
from ..core.dtypes import in_float64_unless_traced
from ..core.progress import progress_bar
from ..inference.laplace.curvature import curvature_at, require_dense
from ..inference.laplace.dispersion import Ties, default_dispersion
from ..inference.laplace.groups import make_groups
from ..inference.laplace.posterior import Posterior, definite
from ..kernels import Kernels
from ..objectives.arguments import as_weights
from ..objectives.coupled import CoupledTerm
from ..objectives.losses import LossLike
from ..objectives.penalties import PenaltyLike, ridge_weight
from ..objectives.probe.diagnosis import Diagnosis, Kind
from ..objectives.probe.examine import examine_loss, examined_terms
from ..objectives.probe.kinks import has_kinks, is_at_an_edge
from ..objectives.terms import each_term
from ..operators.observed.design import ObservedDesign
from ..tuning.holdout import count_samples
from .fit import fits_of, pose_concrete, read_call, reported

_OTHERWISE = "rk.conformal gives intervals for any"


@on_one_device
@in_float64_unless_traced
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
            estimated, and the posterior is exact. With (y − f)², it is twice the variance of the noise
            in a row of weight 1. Outputs that the loss does not tie together each have their own.
        options: those of `fit`, except `constraints`.

    Returns:
        A `Posterior`, with `.solution`, `.dispersion`, `.std(X)`, `.cov(X)` and `.sample(X, count, key)`.
    """
    arguments, settings = read_call(kernel, X, y, loss, [penalty], options)
    if arguments.constraints:
        raise TypeError(f"constraints leave no Gaussian posterior. Leave them out; {_OTHERWISE} fit.")
    given = None if dispersion is None else np.asarray(as_parameter(dispersion, "dispersion", vector=True))
    problem = pose_concrete("posterior", arguments)
    if not (lam := ridge_weight(problem.penalty)):
        raise ValueError(
            f"penalty is {problem.penalty!r}, but only a number λ > 0 stands for a Gaussian prior. Pass the "
            f"sol.lam of its fit; or {_OTHERWISE} penalty."
        )
    size = problem.design.size * math.prod(problem.loss.shape[1:])
    for term in problem.loss.terms:
        if isinstance(term, CoupledTerm):
            require_dense(min(size, math.prod(term.shape)), "A Coupled loss", "Use a sample of the rows")
    # The curvature of several terms must be one run of rows.
    padded = problem if isinstance(problem.design, ObservedDesign) else problem.padded(settings.memory)
    with dividing(padded.design.division):
        diagnosis = examine_loss(padded.loss, problem.intercept)
    constant = np.zeros(padded.loss.shape) + (0 if diagnosis.terms else np.asarray(diagnosis.survey.constant))
    _require_smooth(diagnosis, constant, False)
    (fit,) = fits_of(problem, padded, settings, options.get("init"))
    _require_smooth(diagnosis, z := np.asarray(fit.z), True)

    D = curvature_at(padded.loss, z, lam, size, fit.kind == Kind.CONVEX)
    n, (solution,) = count_samples(problem), reported([fit], problem, settings)
    weight = n if arguments.weights is None else as_weights(arguments.weights, n, "weights").sum()
    ties = Ties.of(problem.design, D, solution.intercept.size)
    with progress_bar(settings.progress, None, "posterior"), definite():
        groups = on_host(tuple(make_groups(problem, diagnosis, z, D, fit.spans)))
        if given is None:
            costs = np.asarray(fit.outcome.best.alpha, float) * np.asarray(fit.outcome.best.Ka, float)
            costs *= lam * float(fit.norm) ** 2 / (costs.sum() or 1)  # On centres, they include a lift.
            given = default_dispersion(diagnosis, z, costs, D, groups, ties, weight)
        given = ties.checked(given)
        with in_callers_precision():
            result = Posterior(solution, to_device(given), to_device(given / (2 * lam * weight)), groups)
            result._prepared  # noqa: B018
    return result


def _require_smooth(diagnosis: Diagnosis, z: np.ndarray, fitted: bool) -> None:
    pairs = zip(examined_terms(diagnosis), each_term(diagnosis.loss, z), strict=True)
    if (
        diagnosis.kind >= Kind.NONSMOOTH
        or any(
            each.has_tied_kinks or (each.own.may_be_kinked and has_kinks(term, own, each.own.survey.distance))
            for each, (term, own) in pairs
        )
        or (fitted and is_at_an_edge(diagnosis.loss, z, diagnosis.survey.distance))
    ):
        raise ValueError(
            f"loss has a kink or an edge, but a posterior rests on its curvature. {_OTHERWISE} loss; or "
            "choose a smooth negative log-likelihood, such as rk.losses.Logistic()."
        )
