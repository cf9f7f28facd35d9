"""The direction of a fit on centres, by conjugate gradients in the features.

With K = ΦΦᵀ, the step moves the function's m coordinates by x, where (I + ΦᵀDΦ) x = Φᵀ(a − α). A product with
that matrix is one pass over the rows, and a sample of the rows is enough to precondition it. So nothing of
size n × m is stored or factorised. The p columns of the basis come first, as features with no penalty.
"""

from functools import partial
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from ...core import Module, PyTree, dot, epsilon, jit, safe_divide, to_device
from ...core.division import append_rows
from ...linalg.blocks import over_support, skips_zeros, times_transpose
from ...linalg.cg import ConjugateGradients, Estimate
from ...linalg.lowrank import Preconditioner
from ...linalg.small import LIFT, inverse_root, outer_square
from ...operators.factors import SMALL, Factors
from ...operators.nystrom import CentreSpan
from ...operators.slabs import times
from ...problem import Basis, RidgeProblem
from .linear import Direction, Quadratic, Stage, in_spans_precision, in_stages

_LEADING = 768  # Features whose Hessian is sampled in full. The others get only its diagonal.
_TAIL_ROWS = 256  # Enough of the sample to estimate that diagonal.
# The sample has a sixteenth of the rows, kept to between so many for each leading feature.
_THINNING, _FEWEST_EACH, _MOST_EACH = 16, 5, 32
_SAMPLING_ERROR = 0.3  # A sample is no more accurate than this, so a smaller change in D does not renew it.
_BASIS_SCALE = 30  # At this scale, penalising β like the other coordinates does the preconditioner no harm.
_SPARSE, _SKIPPING = 0.6, 2**27  # The share of the rows, and the entries of K, from which skipping pays.


class PrimalCG(Module):
    noise: Array  # A uniform variate for each row.
    size: int = eqx.field(static=True)  # Of the sample.
    rank: int = eqx.field(static=True)  # The number of leading features.

    @classmethod
    def plan(cls, factors: Factors) -> "PrimalCG":
        n, m = len(factors.real) - factors.span.centres, factors.span.centres
        rank = min(m, _LEADING)
        wanted = max(min(n // _THINNING, _MOST_EACH * rank), _FEWEST_EACH * rank, SMALL)
        size = min(n, wanted, max(min(factors.room, n + m) * n // m, 2 * rank))
        return factors.cached("sample", lambda: cls(to_device(1 - factors.rng.random(n + m)), size, rank))

    def blank(self, problem: RidgeProblem, tied: bool) -> Preconditioner:
        (n, p), zeros = problem.basis.columns.shape, partial(jnp.zeros, dtype=self.noise.dtype)
        return Preconditioner(zeros(n) - 1, zeros(p + problem.span.centres), zeros((p + self.rank,) * 2))

    def solve(self, problem: RidgeProblem, model: Quadratic, old: Preconditioner) -> tuple[Direction, PyTree]:
        return in_stages(problem, partial(_stage, self, problem, model, old))


@jit
@in_spans_precision
def _stage(plan: PrimalCG, problem: RidgeProblem, model: Quadratic, old: PyTree, stage: Stage) -> PyTree:
    span, D, S = cast(CentreSpan, problem.span), model.D, jnp.sqrt(model.D)
    near = (old.S[0] >= 0) & (jnp.sum(jnp.abs(D - old.S**2)) < _SAMPLING_ERROR * jnp.sum(D))
    new = stage.renew(old, S, lambda: _sample_hessian(plan, span, problem.basis, S), near & ~model.sharp)
    direction, progress = _direction(problem, model, new, stage)
    return direction, new, progress


def _sample_hessian(plan: PrimalCG, span: CentreSpan, basis: Basis, S: Array) -> Preconditioner:
    n = len(S) - span.centres
    # A point that few centres are near has a high leverage.
    D, sizes, B = S[:n] ** 2, safe_divide(span.diagonal, span.row_size)[:n] ** 2, basis.columns[:n].T
    # Priority sampling: the stiffest rows all count as they are, and each of the others stands for many.
    priority, index = jax.lax.top_k(D * sizes / plan.noise[:n], min(plan.size + 1, n))
    cut, index = priority[-1] * (plan.size < n), index[: plan.size]
    root = jnp.sqrt(jnp.maximum(D[index], safe_divide(cut, sizes[index])))
    rows, units = root[:, None] * span.slab.take(index), safe_divide(_BASIS_SCALE, jnp.sqrt(dot(B**2, D)))
    features = jnp.concatenate([jnp.outer(units, root) * B[:, index], dot(span.T[: plan.rank], rows.T)])
    hessian = outer_square(features)
    tail = dot(span.T[plan.rank :], rows[:: max(len(rows) // _TAIL_ROWS, 1)].T)
    diagonal = jnp.concatenate([jnp.diagonal(hessian), jnp.mean(tail**2, 1) * len(rows)])
    core = inverse_root(hessian + jnp.diag(LIFT * epsilon(D) * diagonal[: len(hessian)]))
    return Preconditioner(S, 1 + diagonal, core.at[:, : len(units)].multiply(units[None]))


def _direction(problem: RidgeProblem, model: Quadratic, preconditioner: PyTree, stage: Stage) -> PyTree:
    """The change in the points' predictions rides along with x."""
    (alpha, a, D, accuracy, *_), (_, diagonal, core) = model, preconditioner
    span = cast(CentreSpan, problem.span)
    n, p = len(D) - span.centres, problem.basis.columns.shape[1]
    basis, lam = Basis(problem.basis.columns[:n]), problem.lam

    def visit(c: Array, K: Array, D: Array, level: Array) -> tuple[Array, Array]:
        dz = dot(K, c) + level
        return dz, times_transpose(K, D * dz)

    def over_all(c: Array, beta: Array) -> tuple[Array, Array, Array]:
        dz, pulled = span.slab.sweep(Partial(visit, c), D[:n], basis(beta))
        return dz, basis.transpose(D[:n] * dz), pulled

    def over_curved(c: Array, beta: Array) -> tuple[Array, Array, Array]:
        def part(index: Array, D: Array) -> Array:
            own = Basis(basis.columns[index])
            dz, pulled = span.slab.block(index.astype(jnp.int32), lambda K: visit(c, K, D, own(beta)))
            return jnp.concatenate([own.transpose(D * dz), pulled])

        total = over_support(D[:n], span.slab.block_rows, part, jnp.zeros(p + len(c), D.dtype))
        return jnp.zeros_like(D[:n]), total[:p], total[p:]

    # Rows with no curvature add nothing to a product. Skipping them takes one more pass at the end, for dz.
    skips = span.slab.is_local and skips_zeros(D) and span.entries >= _SKIPPING
    sparse = skips and jnp.count_nonzero(D) < _SPARSE * n

    def apply(v: Array) -> tuple[Array, PyTree]:
        both = times_transpose(span.T, v[p:]), v[:p]
        dz, level, pulled = jax.lax.cond(sparse, over_curved, over_all, *both) if skips else over_all(*both)
        return jnp.concatenate([level, v[p:] + dot(span.T, pulled)]), (v, jnp.pad(dz, (0, span.centres)))

    def precondition(v: Array) -> Array:
        head = times_transpose(core, dot(core, v[: len(core)]))
        return jnp.concatenate([head, (v / diagonal)[len(core) :]])

    def is_enough(estimate: Estimate, right: Array) -> Array:
        # The objective feels the preconditioned residual, but the gap feels the plain one.
        (x, _), residual = estimate
        size, misfit = dot(residual, precondition(residual)), dot(residual[p:], residual[p:])
        allowed = accuracy.allowed(lam * (promised := dot(x, right)))
        closing = lam * size <= allowed
        enough = jnp.where(closing, lam * misfit <= allowed, size <= accuracy.relative * promised)
        return enough | (misfit <= (16 * epsilon(D)) ** 2 * dot(right, right))

    right = jnp.concatenate([basis.transpose(a[:n]), span.pull((a - alpha)[:n]) - dot(span.F, alpha[n:])])
    zeros = jnp.zeros_like(right), jnp.zeros_like(a)
    progress = stage.run(ConjugateGradients(apply, precondition, is_enough), zeros, right)
    x, dz = progress.best.x[0], progress.best.x[1][:n]
    c = times_transpose(span.T, x[p:])
    if skips:
        dz = jax.lax.cond(sparse & progress.done, lambda: times(span.slab, c) + basis(x[:p]), lambda: dz)
    K_delta = append_rows(dz - basis(x[:p]), span.kept * dot(span.inner, c))
    delta, dual = append_rows(0 * dz, c), a - D * append_rows(dz, 0 * c)
    return Direction(delta, K_delta, x[:p], dual), progress
