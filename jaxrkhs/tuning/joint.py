"""One descent over f and the kernel's parameters together, on the training objective.

Scaling k is the same as dividing λ, and the training objective always wants less regularisation. So λ and the
mean of K's diagonal are held fixed.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ..core import PyTree, dot, epsilon, in_callers_precision, jit, to_device, with_leaves
from ..kernels.algebra import Scaled
from ..objectives.term import mean_loss
from ..operators.matrix import matrix
from ..operators.observed.design import ObservedDesign
from ..operators.span import by_kernel
from ..problem import Problem
from ..problem.split import Split
from .criterion import Bias, Criterion, Fitter, Reading, Schedule, Setup, on_part
from .dense import require_dense


class Joint(Criterion):
    """θ ends in targets t, with α = (K + μI)⁻¹t. So f stays nearly in place when the kernel moves.

    With centres, K is their own matrix.
    """

    def __init__(self, setup: Setup, whole: Problem, split: Split) -> None:
        super().__init__(setup)
        require_dense(setup, "joint")
        if isinstance(whole.design, ObservedDesign) or whole.basis.columns.shape[1] > 1:
            raise ValueError(
                'criterion="joint" takes no observe, terms, constraints or basis. Use criterion="cv".'
            )
        self._fitter, self._whole, self.split = Fitter(setup), whole, split  # The folds choose a start.
        self._survey = self._fitter.diagnosis.survey
        self.extra = (self.learnt.problem.design.generating.size + 1) * self._survey.distance.size
        self._sizes = to_device(self.learnt.problem.design.mean_diagonals())

    def __call__(self, theta: np.ndarray, bias: Bias) -> Reading:
        fitter, survey, moving = self._fitter, self._survey, self.learnt.moving
        free = to_device(theta[self.learnt.size :].reshape(-1, survey.distance.size))
        held = fitter.part, self._sizes, survey
        value, (by_learnt, by_free) = _objective(self.learnt.decode(theta), free, held, moving=moving)
        gradient = np.concatenate([self.learnt.pull_back(theta, by_learnt), np.ravel(np.asarray(by_free))])
        if not (np.isfinite(float(value)) and np.isfinite(gradient).all()):
            return Reading(np.inf, np.inf, 0.0, gradient, self.undefined)
        # With no scale the loop runs to its last step: a subgradient gains most as its rate decays.
        return Reading(float(value), float(value), 0.0, gradient)

    def default(self, theta: np.ndarray, steps: int) -> Schedule:
        return Schedule(optax.adam(optax.cosine_decay_schedule(0.05, steps or 1)), steps + 1)

    def rescale(self, problem: Problem) -> Problem:
        """The model on all the data, with each kernel's mean diagonal back where it began."""
        ratios = self._whole.design.mean_diagonals() / problem.design.mean_diagonals()
        pairs = zip(problem.design.kernels, ratios, strict=True)
        with in_callers_precision():
            kernels = tuple(k if abs(c - 1) < 1e-6 else Scaled(k, c) for k, c in pairs)
        return eqx.tree_at(lambda m: m.design.kernels, problem, kernels)


@jit
def _objective(problem: Problem, free: Array, held: PyTree, *, moving: tuple[int, ...]) -> PyTree:
    part, sizes, survey = held
    n, distance = len(problem.loss.share), survey.distance.reshape(1, -1)

    def total(values: list[Array], free: Array) -> Array:
        moved = with_leaves(problem, moving, values)
        design, loss, basis, (Q,), *_ = on_part(moved, problem.loss.share, part)
        lam = Q(jnp.ones_like(part))
        mu = jnp.maximum(4 * lam * jnp.mean(survey.distance / survey.slope), 100 * epsilon(lam) * sizes.max())
        own = design.generating
        shift, real = mu * own.count * jnp.eye(own.size), jnp.outer(own.real, own.real)
        Ks = [real * matrix(*pair, None) for pair in own.pairs]
        scales = [size * own.count / jnp.trace(K) for K, size in zip(Ks, sizes, strict=True)]
        Ks = list(map(jnp.multiply, scales, Ks))
        alpha = by_kernel(lambda K, t: jnp.linalg.solve(K + shift, t), Ks, distance * free[1:])
        cost = lam * jnp.sum(alpha * (Ka := by_kernel(dot, Ks, alpha)))
        if design.centers:
            Ka = design.evaluate(jnp.pad(by_kernel(jnp.multiply, scales, alpha), [(design.size, 0), (0, 0)]))
        z = Ka + survey.constant.reshape(1, -1) + basis.intercept * distance * free[:1]
        return mean_loss(loss, z.reshape(n, *survey.distance.shape)) + cost

    return jax.value_and_grad(total, (0, 1))([jax.tree.leaves(problem)[i] for i in moving], free)
