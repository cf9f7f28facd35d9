"""The direction for a loss whose Hessian ties rows together, or is not semidefinite.

Conjugate gradients minimise the quadratic model over functions, and stop at any negative curvature. Their
preconditioner is the direction for a semidefinite stand-in, row by row. That is inexact, so each search is
made conjugate to the last explicitly.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...core import PyTree, Scalar, fetch, jit_briefly, safe_divide, while_loop
from ...objectives.pieces import Smoothed, bend_all
from ...problem import RidgeProblem
from .linear import Direction, Quadratic

_MOST_STEPS = 50
_INNER_FORCING = 1e-2  # Of each preconditioning solve.


class _State(NamedTuple):
    total: Direction  # Its `dual` holds the change in −C ℓ′, as does that of `search`.
    search: Direction
    model: Quadratic  # At the total.
    gained: Array
    going: Array
    steps: Scalar
    preconditioner: PyTree


def refine(
    problem: RidgeProblem,
    at: Smoothed,
    model: Quadratic,
    solve: Callable[..., PyTree],
    preconditioner: PyTree,
) -> tuple[Direction, PyTree]:
    """solve(model, preconditioner) gives the direction for the stiffness that `at` holds."""
    without_K = problem._replace(spans=())

    def step(state: _State) -> _State:
        new, preconditioner = solve(state.model, state.preconditioner)
        state = _advance(without_K, at, model, state._replace(preconditioner=None), new)
        return state._replace(preconditioner=preconditioner)

    going = lambda state: fetch(state.going)[1] & (fetch(state.steps)[1] < _MOST_STEPS)
    last = while_loop(going, step, _begin(without_K, model)._replace(preconditioner=preconditioner))
    return last.total._replace(dual=last.model.a), last.preconditioner


@jit_briefly
def _begin(problem: RidgeProblem, model: Quadratic) -> _State:
    zeros = jnp.zeros_like(model.a)
    loose = model.accuracy._replace(relative=jnp.array(_INNER_FORCING, model.a.dtype))
    none = Direction(zeros, zeros, problem.basis.transpose(zeros), zeros)
    return _State(none, none, model._replace(accuracy=loose), zeros.sum(), jnp.bool(True), jnp.int32(0), None)


@jit_briefly
def _advance(problem: RidgeProblem, at: Smoothed, first: Quadratic, state: _State, new: Direction) -> _State:
    total, old, model = state[:3]
    change = lambda move: problem.change(move.K_delta, move.beta)
    inner = lambda p, q: jnp.sum(p.delta * q.K_delta - change(p) * q.dual)
    plus = lambda p, t, q: jax.tree.map(lambda a, b: a + t * b, p, q)
    new = new._replace(dual=problem.dual(bend_all(problem.loss, problem.survey.pieces, at, change(new))))
    search = plus(new, -safe_divide(inner(new, old), inner(old, old)), old)
    descent = jnp.sum(model.a * change(search) - model.alpha * search.K_delta)
    curvature = inner(search, search)
    # Where the model is not convex, or is flat to rounding, the first direction is taken as it is.
    usable = (descent > 0) & (curvature > 0)
    length = jnp.where(usable, safe_divide(descent, curvature), state.steps == 0)
    total, gain = plus(total, length, search), length * descent
    model = model._replace(alpha=first.alpha + total.delta, a=first.a + total.dual)
    enough = (gain <= first.accuracy.relative * state.gained) | (
        problem.lam * gain <= first.accuracy.absolute
    )
    return _State(total, search, model, state.gained + gain, usable & ~enough, state.steps + 1, None)
