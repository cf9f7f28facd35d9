"""One descent over f and the kernel's parameters together, on the training objective.

Scaling k is the same as dividing λ, and the training objective always wants less regularisation. So λ and the
mean of K's diagonal are held fixed.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ..core.arithmetic import dot
from ..core.arrays import epsilon, to_device, with_leaves
from ..core.compiling import jit
from ..kernels.algebra import Scaled
from ..linalg.gram import diagonal, matrix
from ..linalg.operators import by_kernel
from ..objectives.rowloss import mean_loss
from ..objectives.survey import Survey
from ..solvers.derivative import Model
from .criterion import Bias, Criterion, Fitter, Reading, Schedule, Setup, restricted
from .dense import require_dense


class Joint(Criterion):
    """θ ends in targets t, with α = (K + μI)⁻¹t. So f stays nearly in place when the kernel moves."""

    def __init__(self, setup: Setup, whole: Model) -> None:
        super().__init__(setup)
        require_dense(setup, "joint")
        self._fitter, self._whole = Fitter(setup), whole
        self._survey = self._fitter.diagnosis.survey
        self.extra = (len(self._fitter.share) + 1) * self._survey.span.size
        self._sizes = to_device(_mean_diagonals(self.knobs.model))

    def __call__(self, theta: np.ndarray, bias: Bias) -> Reading:
        fitter, survey, moving = self._fitter, self._survey, self.knobs.moving
        free = to_device(theta[self.knobs.size :].reshape(-1, survey.span.size))
        held = fitter.part, self._sizes, survey, self.setup.intercept
        value, (by_knobs, by_free) = _objective(self.knobs.decode(theta), free, held, moving=moving)
        gradient = np.concatenate([self.knobs.pull_back(theta, by_knobs), np.ravel(np.asarray(by_free))])
        if not (np.isfinite(float(value)) and np.isfinite(gradient).all()):
            return Reading(np.inf, np.inf, 0.0, gradient, self.undefined)
        # With no scale the loop runs to its last step: a subgradient gains most as its rate decays.
        return Reading(float(value), float(value), 0.0, gradient)

    def default(self, theta: np.ndarray, steps: int) -> Schedule:
        return Schedule(optax.adam(optax.cosine_decay_schedule(0.05, steps or 1)), steps + 1)

    def rescale(self, model: Model) -> Model:
        """The model on all the data, with each kernel's mean diagonal back where it began."""
        ratios = _mean_diagonals(self._whole) / _mean_diagonals(model)
        kernels = tuple(
            k if abs(c - 1) < 1e-6 else Scaled(k, c) for k, c in zip(model.space.kernels, ratios, strict=True)
        )
        return eqx.tree_at(lambda m: m.space.kernels, model, kernels)


def _mean_diagonals(model: Model) -> np.ndarray:
    real = model.space.real
    return np.array([np.asarray(diagonal(*pair), float).mean(where=real) for pair in model.space.pairs])


@jit
def _objective(
    model: Model, free: Array, held: tuple[Array, Array, Survey, Any], *, moving: tuple[int, ...]
) -> Any:
    part, sizes, survey, intercept = held
    n, span = len(model.loss.share), survey.span.reshape(1, -1)

    def total(values: list[Array], free: Array) -> Array:
        space, loss, Q = restricted(with_leaves(model, moving, values), model.loss.share, part)
        lam = Q(jnp.ones_like(part))
        mu = jnp.maximum(4 * lam * jnp.mean(survey.span / survey.slope), 100 * epsilon(lam) * sizes.max())
        mu, Ks = mu * space.count, [jnp.outer(space.real, space.real) * matrix(*p, None) for p in space.pairs]
        Ks = [K * (size * space.count / jnp.trace(K)) for K, size in zip(Ks, sizes, strict=True)]
        alpha = by_kernel(lambda K, t: jnp.linalg.solve(K + mu * jnp.eye(n), t), Ks, span * free[1:])
        Ka = by_kernel(dot, Ks, alpha)
        z = Ka + survey.constant.reshape(1, -1) + intercept * span * free[:1]
        return mean_loss(loss, z.reshape(n, *survey.span.shape)) + lam * jnp.sum(alpha * Ka)

    return jax.value_and_grad(total, (0, 1))([jax.tree.leaves(model)[i] for i in moving], free)
