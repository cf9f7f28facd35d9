"""The ridge problem of some rows, while all others keep their slopes.

Put the line of slope u_i = −α_i / C_i in place of each other row's loss. If Bᵀα = 0, what is left is a ridge
problem in the change of α, which is 0 outside the set. Its predictions start from the present ones, and its
losses are ℓ_i(f) − u_i f.
"""

import math
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import PyTree, callers_dtype, dot, in_precision, jit_briefly, take_rows, to_device
from ...linalg.lowrank import factorise, race_times
from ...objectives.term import Derivatives, RowTerm, ScalarTerm
from ...operators.span import Evaluation, Streamed
from ...problem import CAUTION, Basis, Iterate, Point, RidgeProblem, certify
from ...problem.iterate import evaluate
from ...problem.minorant import minorant
from ..loop import compile_step
from ..newton.dual import Dual
from ..newton.method import Newton
from ..status import RUNNING
from ..stopping import Verdict

_RANK, _RANK_STEP = 7, 128  # The preconditioner's, in units of the root of the set's size.
_MOST_STEPS = 25


class Tilted(ScalarTerm):
    tilt: Array

    def __call__(self, f: Array) -> Derivatives:
        value, slope, curvature = ScalarTerm.__call__(self, f)
        return Derivatives(value - self.tilt * f, slope - self.tilt, curvature)


class Solved(NamedTuple):
    """All are for the whole problem."""

    point: Point
    misfit: Array  # α − a, for the slopes that give the set its gap.
    far: Array  # A bound on (α − a)ᵀK(α − a).


def solve_rows(
    problem: RidgeProblem,
    rows: np.ndarray,
    point: Point,
    z: Array,
    goal: float,
    closeness: float,
    rng: np.random.Generator,
) -> Solved:
    """From that point, whose predictions are z, until the set's own gap is down to `goal`."""
    without_K, span = problem._replace(spans=()), cast(Streamed, problem.span).among(rows)
    loss, columns, offset, zero = _restrict(without_K, rows, z, point)
    survey = problem.survey._replace(floor=to_device(-np.inf))
    sub = RidgeProblem(loss, (span,), Basis(columns), loss.share, problem.lam, survey, offset)
    rank = _RANK_STEP * math.ceil(_RANK * math.sqrt(len(rows)) / _RANK_STEP - 0.5)
    with in_precision(span.dtype):
        factor = factorise(span, race_times(rng, len(rows)), rank=max(rank, _RANK_STEP))
    newton = Newton(Dual((factor,)), closeness=to_device(closeness))
    compile_step(newton, sub)

    witness = certify(sub, *zero)  # The iterate with the highest lower bound.
    state, verdict = newton.init(sub, witness), Verdict(*[to_device(goal)] * 4)
    for _ in range(_MOST_STEPS):
        if float(state.best.gap) <= goal or int(state.status) != RUNNING:
            break
        state = newton.step(sub, state, lambda best: verdict, 1)
        witness = max(witness, state.current, key=lambda it: float(it.objective) - float(it.gap))

    product = evaluate(sub.bare, witness.alpha, sparse=True)
    own = minorant(sub, witness.point, product, witness.alpha).misfit
    misfit = to_device((np.asarray(state.best.alpha) - np.asarray(witness.alpha)) + np.asarray(own))
    z = sub.predictions(state.best.Ka, state.best.beta)
    return _extend(without_K, rows, point, state.best, z, misfit, evaluate(sub.bare, misfit, sparse=True))


@jit_briefly
def _restrict(problem: RidgeProblem, rows: Array, z: Array, point: Point) -> PyTree:
    loss, (alpha, beta) = cast(RowTerm, problem.loss), point
    # Where α is what a straight piece calls for, the tilt must cancel that piece's slope exactly.
    slope = loss.beside(z).slope
    tilt = jnp.where(_agree(problem.dual(slope), alpha, 0), slope, problem.slopes(alpha))
    own = Tilted(
        loss.derivatives, loss.parameters, *take_rows((loss.y, loss.share, loss.context, tilt), rows)
    )
    return own, problem.basis.columns[rows], z[rows], (jnp.zeros_like(own.share), jnp.zeros_like(beta))


@jit_briefly
def _extend(
    problem: RidgeProblem,
    rows: Array,
    start: Point,
    change: Iterate,
    z: Array,
    misfit: Array,
    apart: Evaluation,
) -> Solved:
    """A sum that is a piece's own α but for rounding becomes that α, so that later products skip the row."""
    (alpha, beta), spread = start, jnp.zeros_like(start[0]).at[rows].set
    old, exact = alpha[rows], problem.dual(problem.loss.beside(spread(z)).slope)[rows]
    new = jnp.where(_agree(old + change.alpha, exact, old), exact, old + change.alpha)
    far = jnp.abs(dot(misfit, apart.Kv)) + CAUTION * apart.norm2_error
    return Solved((alpha.at[rows].set(new), beta + change.beta), spread(misfit), far)


def _agree(first: Array, second: Array, term: Array | float) -> Array:
    """Whether they differ only by their rounding, and that of a term in them."""
    return jnp.abs(first - second) <= 4 * np.finfo(callers_dtype()).eps * (jnp.abs(first) + jnp.abs(term))
