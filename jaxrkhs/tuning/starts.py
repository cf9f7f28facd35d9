"""Where to begin. Far from the data's scale K is I or constant, and the gradient is zero."""

import equinox as eqx
import jax
import numpy as np

from ..core import PyTree, fetch
from ..core.errors import ConvergenceWarning, warn
from ..kernels import Kernel, Laplacian, Periodic
from ..kernels.algebra import Combination, Sum
from ..kernels.base import flatten
from ..kernels.lengthscales import nearest_to
from ..kernels.stationary import Stationary
from ..kernels.transforms import Mapped
from ..objectives.penalties import Ridge
from ..objectives.probe.survey import Survey
from ..problem import Problem, Status
from .criterion import Read
from .parameters import Parameter, Parameters
from .walls import approach


def choose_start(learnt: Parameters, read: Read, survey: Survey, part: float) -> np.ndarray:
    """The best of the user's start and a few whose lengthscales and λ come from the data."""
    problem, candidates = learnt.problem, [learnt.encode(learnt.problem)]
    design = problem.design.generating
    for factor in (0.15, 0.5):
        kernels = tuple(_fit_to(k, X.values, design.real, factor) for k, X in design.pairs)
        candidates.append(learnt.encode(eqx.tree_at(lambda m: m.design.kernels, problem, kernels)))
    if isinstance(problem.penalty, Ridge):
        candidates[1:] = [learnt.encode(_with_usual_lam(learnt.decode(c), survey, part)) for c in candidates]
    best = lambda thetas: min(thetas, key=lambda theta: read(theta).value)
    theta, given = best(candidates), candidates[0]
    for item in (k for k in learnt.parameters if k.name == "penalty"):
        for power in (2, 4, 6, 9, 12):
            if not np.isfinite(read(theta).value):
                theta = best([_times(learnt, each, item, 10.0**power) for each in candidates])
    if not np.isfinite(read(theta).value):
        raise ValueError(
            "At the start, the fit does not converge or has no derivative; rk.fit and jax.grad on the same "
            "arguments say why. Most often the penalty is too small: raise it."
        )
    if read(given).fault == Status.PRECISION and not np.isfinite(read(given).value):
        # More digits might have made it the best start, so come as near to it as these allow.
        sound = [each for each in (*candidates, theta) if np.isfinite(read(each).value)]
        nearest = min(sound, key=lambda each: np.count_nonzero(np.abs(each - given) > 1e-3))
        theta = best([theta, approach(read, nearest, given)])

    own = [k for k in learnt.parameters if k.name != "penalty" and not k.name.startswith("loss.")]
    is_level = lambda item: np.abs(read(theta).gradient[item.entries]).max() <= 1e-6 * read(theta).scale
    for item in own:
        if (item.positive or not item.shape) and is_level(item):
            theta = best([_times(learnt, theta, item, 10.0**k) for k in sorted(range(-6, 7), key=abs)])
    if own and all(map(is_level, own)):
        warn(
            f"The criterion does not change with {', '.join(k.name for k in own)} at any start that was "
            "tried, so they may not be learnt. Start them nearer the data's scale.",
            ConvergenceWarning,
        )
    return theta


def _with_usual_lam(problem: Problem, survey: Survey, part: float) -> Problem:
    """For the squared loss and a unit kernel, nλ = 0.2."""
    size = problem.design.mean_diagonals().mean()
    lam = 0.05 * np.mean(fetch(survey)[1].curvature) * size * part / problem.design.count
    return problem.variables(Ridge(lam)) if 1e-30 < lam < 1e30 else problem


def _times(learnt: Parameters, theta: np.ndarray, item: Parameter, factor: float) -> np.ndarray:
    theta, own = theta.copy(), theta[item.entries]
    theta[item.entries] = own + np.log(factor) if item.positive else own * factor
    return learnt.clip(theta)


def _fit_to(kernel: Kernel, X: PyTree, real: np.ndarray, factor: float) -> Kernel:
    """The kernel with its lengthscales at `factor` times the spread of the points that each one sees."""
    if isinstance(kernel, Mapped):
        inner = _fit_to(kernel.kernel, jax.vmap(lambda x: kernel._map(x))(X), real, factor)
        return eqx.tree_at(lambda k: k.kernel, kernel, inner)
    if isinstance(kernel, Combination):
        # Terms of a sum that started alike would stay alike.
        ratio = 3.0 if isinstance(kernel, Sum) else 1.0
        parts = enumerate(kernel._each(X))
        return kernel._rebuild([_fit_to(*pair, real, factor / ratio**i) for i, pair in parts])
    if not isinstance(kernel, Stationary) or isinstance(kernel, Periodic):
        return kernel
    spread = np.asarray(jax.vmap(flatten)(X), float)[real].std(0)
    spread = np.where(spread > 0, spread, spread.max() or 1)
    spread *= factor * len(spread) ** (1 if isinstance(kernel, Laplacian) else 0.5)
    return eqx.tree_at(lambda k: k.lengthscale, kernel, nearest_to(kernel.lengthscale, spread))
