"""The direction for a loss that ties several numbers together.

In the eigenvectors of each row's Hessian the curvature is diagonal, so a step's system is that of a loss of
one number on that many more rows.
"""

from functools import partial
from typing import NamedTuple

from ...core import PyTree, jit
from ...linalg.lowrank import Factor
from ...problem import RidgeProblem
from .cholesky import cholesky_direction
from .dual import dual_direction
from .linear import Direction, Quadratic, Stage, in_stages
from .system import Rotation, system_in


class Rotated(NamedTuple):
    factors: tuple[Factor, ...] | None  # For conjugate gradients; None to solve the system directly.

    def solve(self, problem: RidgeProblem, model: Quadratic, V: Rotation) -> Direction:
        """The model's D is along the eigenvectors V."""
        return in_stages(problem, partial(_stage, self, problem, model, V))[0]


@jit
def _stage(linear: Rotated, problem: RidgeProblem, model: Quadratic, V: Rotation, stage: Stage) -> PyTree:
    system = system_in(problem, linear.factors, V, model.D, stage.preconditioner)
    accuracy = model.accuracy._replace(price=model.accuracy.price.ravel())
    flat = Quadratic(system.inward(model.alpha), system.inward(model.a), model.D.ravel(), accuracy)
    if linear.factors is None:
        found, progress = cholesky_direction(system, flat), None
    else:
        found, progress = dual_direction(system, problem.lam, flat, stage)
    delta, K_delta, dual = map(system.outward, (found.delta, found.K_delta, found.dual))
    return Direction(delta, K_delta, found.beta.reshape(-1, *model.D.shape[1:]), dual), system.root, progress
