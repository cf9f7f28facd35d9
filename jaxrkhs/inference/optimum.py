"""The optimum that a fit has found, in the form in which its derivatives need it."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import choose, fetch, jit, surely, to_device, when
from ..linalg.blocks import keep_rows
from ..linalg.lowrank import Factor
from ..objectives.penalties import Penalty, ridge_weight
from ..objectives.term import VectorTerm
from ..operators.nystrom import on_centres
from ..problem import Iterate, RidgeProblem, Start
from ..solvers.choice import low_rank
from ..solvers.loop import Outcome
from ..solvers.ridge import RidgeSolver
from ..solvers.solve import Solver
from ..solvers.status import is_converged
from ..solvers.stopping import Settings

_MOST_TIED = 4096  # Features of all the outputs together.


class Fitted(NamedTuple):
    """The results that have derivatives."""

    alpha: Array
    beta: Array
    lam: Array
    norm: Array
    objective: Array

    @classmethod
    def of(cls, outcome: Outcome) -> "Fitted":
        best, (xp, norm2) = outcome.best, fetch(outcome.best.norm2)
        return cls(*best.point, to_device(outcome.lam), to_device(xp.sqrt(norm2)), best.objective)


class Optimum(eqx.Module):
    problem: RidgeProblem  # Bare, and at the λ of the fit.
    factors: tuple[Factor, ...] | None  # To precondition a Newton step's system, unless it is small.
    best: Iterate
    separable: bool = eqx.field(static=True)  # Whether the loss is a sum over several outputs.
    sharp: bool = eqx.field(static=True)  # Whether it is on centres or in features, and may have kinks.

    @property
    def is_zero(self) -> Array:
        """Whether f is. Its norm can round to 0 long before its values do."""
        return ~jnp.any(self.best.Ka != 0)

    @property
    def multiplier(self) -> Array:
        """Each row's slope: the gap's, or the one that α implies where there is no gap."""
        return jnp.where(jnp.isnan(self.best.slope), self.problem.slopes(self.best.alpha), self.best.slope)


def locate(ridge: RidgeSolver, outcome: Outcome, Q: Penalty) -> tuple[Outcome, Optimum]:
    """Also the outcome for the user. A prediction's derivative reads α, so that must be the optimum's too."""
    shown = outcome
    if ridge.convex and ridge.settings.optimiser is not None:
        # Only Newton's method finds exactly which rows sit at kinks.
        plain = Settings(exacting=ridge.settings.exacting, direct=ridge.settings.direct)
        solver = Solver(RidgeSolver(ridge.diagnosis, ridge.problem.basis, ridge.factors, plain))
        outcome, ridge = solver.solve(Q, Start(outcome.best.point, outcome.lam)), solver.ridge
        ends = ((own.best, own.status, own.lam) for own in (outcome, shown))
        best, status, lam = choose(is_converged(shown.status), *ends)
        shown = shown._replace(best=best, status=status, lam=lam)
    problem, best = ridge.at(outcome.lam), outcome.best
    if not problem.span.exact:
        coupled = isinstance(problem.loss, VectorTerm) and not ridge.parts
        if ridge.convex and ridge_weight(Q) is None and not coupled:  # A blend of fits has no multipliers.
            refit = lambda best: ridge.solve(outcome.lam, best.point, ridge.goals).best
            best = when(fetch(outcome.lam)[1] < np.inf, refit, best)
        best = _on_points(problem.bare, best)
    factors: tuple[Factor, ...] | None
    if sharp := not problem.span.exact and not surely(~problem.survey.sharp):
        # Kinks tie all the features together, however slight, and are too stiff for the rounding in T.
        tied = problem.loss.shape[1:] and not ridge.parts
        rank = _MOST_TIED // problem.loss.shape[1] if tied else problem.span.centres
        factors = tuple(each.low_rank(min(rank, problem.span.centres)) for each in ridge.factors)
    else:
        factors = low_rank(problem, ridge.convex, ridge.factors, ridge.settings)
    return shown, Optimum(problem.bare, factors, best, bool(ridge.parts), sharp)


@jit
def _on_points(problem: RidgeProblem, best: Iterate) -> Iterate:
    """With α = −C ℓ′ on the points, as the optimality condition has it, and f's weights on the centres."""
    dual = jnp.where(jnp.isnan(best.slope), best.alpha, problem.dual(best.slope))
    return best._replace(
        alpha=keep_rows(~problem.span.is_centre, dual) + on_centres(problem.spans, best.alpha)
    )
